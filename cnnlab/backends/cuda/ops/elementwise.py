"""Ops on each value, or along the last axis (kernels/cuda/ops/elementwise.cu and softmax.cu)."""

from math import prod
from typing import Literal

from cnnlab.backends.cuda.runtime import source
from cnnlab.backends.cuda.runtime.array import DeviceArray
from cnnlab.backends.cuda.runtime.gpu import Gpu
from cnnlab.backends.cuda.runtime.grids import Grid, ceil_div, per_row, per_value
from cnnlab.backends.cuda.runtime.real import Constants
from cnnlab.backends.types import Function


def fixed_function(function: Function | None) -> Constants:
    """For a kernel whose activation is fixed when it is compiled (fixed_function.cuh)."""
    number = source.type_named("elementwise", "Function").pack(function or "identity")
    return (("FUNCTION", number.item()),)


def activate(gpu: Gpu, function: Function, x: DeviceArray, slope: float = 0.0) -> DeviceArray:
    y = gpu.empty_real(x.shape)
    gpu.launch("elementwise.activate", _per_pack(gpu, x.size), function, x, y, slope, x.size)
    return y


def activate_backward(
    gpu: Gpu, function: Function, dy: DeviceArray, kept: DeviceArray, slope: float = 0.0
) -> DeviceArray:
    dx, grid = gpu.empty_real(dy.shape), _per_pack(gpu, dy.size)
    gpu.launch("elementwise.activate_backward", grid, function, dy, kept, dx, slope, dy.size)
    return dx


def softmax(gpu: Gpu, x: DeviceArray) -> DeviceArray:
    y, rows = gpu.empty_real(x.shape), prod(x.shape[:-1])
    gpu.launch("softmax.softmax", per_row(rows), x, y, rows, x.shape[-1])
    return y


def softmax_backward(gpu: Gpu, dy: DeviceArray, y: DeviceArray) -> DeviceArray:
    dx, rows = gpu.empty_real(y.shape), prod(y.shape[:-1])
    gpu.launch("softmax.softmax_backward", per_row(rows), dy, y, dx, rows, y.shape[-1])
    return dx


def probabilities(gpu: Gpu, function: Literal["softmax", "sigmoid"], z: DeviceArray) -> DeviceArray:
    y, rows = gpu.empty(z.shape), prod(z.shape[:-1])
    gpu.launch(f"softmax.{function}_probabilities", per_row(rows), z, y, rows, z.shape[-1])
    return y


def scale(gpu: Gpu, x: DeviceArray, factor: float) -> DeviceArray:
    y = gpu.empty_real(x.shape)
    gpu.launch("elementwise.scale", _per_pack(gpu, x.size), x, y, factor, x.size)
    return y


def add(gpu: Gpu, a: DeviceArray, b: DeviceArray) -> DeviceArray:
    y = gpu.empty_real(a.shape)
    gpu.launch("elementwise.add", _per_pack(gpu, a.size), a, b, y, a.size)
    return y


def multiply(gpu: Gpu, a: DeviceArray, b: DeviceArray) -> DeviceArray:
    y = gpu.empty_real(a.shape)
    gpu.launch("elementwise.multiply", _per_pack(gpu, a.size), a, b, y, a.size)
    return y


def product(gpu: Gpu, x: DeviceArray, group: int) -> DeviceArray:
    y = gpu.empty_real((*x.shape[:-1], x.shape[-1] // group))
    gpu.launch("elementwise.product", per_value(y.size), x, y, group, y.size)
    return y


def product_backward(gpu: Gpu, dy: DeviceArray, x: DeviceArray, group: int) -> DeviceArray:
    dx = gpu.empty_real(x.shape)
    gpu.launch("elementwise.product_backward", per_value(x.size), dy, x, dx, group, x.size)
    return dx


def dropout(
    gpu: Gpu, x: DeviceArray, rate: float, key: int, clock: DeviceArray, whole_samples: bool = False
) -> DeviceArray:
    y, grid = gpu.empty_real(x.shape), _per_pack(gpu, x.size)
    threshold, gain, width = int(rate * 2**32), 1 / (1 - rate), prod(x.shape[1:])
    settings = key, threshold, gain, whole_samples, width
    gpu.launch("elementwise.dropout", grid, x, y, clock, *settings, x.size)
    return y


def _per_pack(gpu: Gpu, count: int) -> Grid:
    """A thread for each 16 bytes (packs.cuh)."""
    return per_value(ceil_div(count, gpu.pack))
