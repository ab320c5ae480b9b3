"""The layers, each with the options of its YAML kind, and `Layer`, the base of your own."""

from cnnlab.layers.activations import (
    GELU,
    HardSigmoid,
    HardSwish,
    LeakyReLU,
    ReLU,
    ReLU6,
    Sigmoid,
    SiLU,
    Softmax,
    Tanh,
)
from cnnlab.layers.base import Layer
from cnnlab.layers.containers import Concat, Gate, Repeat, Residual
from cnnlab.layers.conv import Conv, ConvTranspose
from cnnlab.layers.dense import Dense
from cnnlab.layers.norm import BatchNorm, ChannelScale, GroupNorm, LayerNorm
from cnnlab.layers.pool import AvgPool, GlobalAvgPool, MaxPool, Upsample
from cnnlab.layers.simple import Dropout, Flatten, Product, Reshape, Scale
from cnnlab.support import options

__all__ = [
    "GELU",
    "AvgPool",
    "BatchNorm",
    "ChannelScale",
    "Concat",
    "Conv",
    "ConvTranspose",
    "Dense",
    "Dropout",
    "Flatten",
    "Gate",
    "GlobalAvgPool",
    "GroupNorm",
    "HardSigmoid",
    "HardSwish",
    "Layer",
    "LayerNorm",
    "LeakyReLU",
    "MaxPool",
    "Product",
    "ReLU",
    "ReLU6",
    "Repeat",
    "Reshape",
    "Residual",
    "Scale",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Tanh",
    "Upsample",
]

options.shorten_help(Layer, *Layer.kinds.values())
