"""The layers, each with the options of its YAML kind, and `Layer`, the base of your own."""

from cnnlab.layers.activations import GELU, LeakyReLU, ReLU, Sigmoid, Softmax, Tanh
from cnnlab.layers.base import Layer
from cnnlab.layers.conv import Conv
from cnnlab.layers.dense import Dense
from cnnlab.layers.norm import BatchNorm
from cnnlab.layers.pool import AvgPool, GlobalAvgPool, MaxPool
from cnnlab.layers.residual import Residual
from cnnlab.layers.simple import Dropout, Flatten, Product, Scale

__all__ = [
    "GELU",
    "AvgPool",
    "BatchNorm",
    "Conv",
    "Dense",
    "Dropout",
    "Flatten",
    "GlobalAvgPool",
    "Layer",
    "LeakyReLU",
    "MaxPool",
    "Product",
    "ReLU",
    "Residual",
    "Scale",
    "Sigmoid",
    "Softmax",
    "Tanh",
]
