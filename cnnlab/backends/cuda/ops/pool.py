"""Pooling, which makes a map smaller, and upsampling, which makes it larger."""

from math import prod
from typing import Any

import numpy as np

from cnnlab.backends.cuda.ops import elementwise
from cnnlab.backends.cuda.runtime.device import DeviceArray
from cnnlab.backends.cuda.runtime.gpu import Gpu, per_value
from cnnlab.backends.geometry import Geometry, Window


def _launch(gpu: Gpu, kernel: str, result: DeviceArray, *arguments: Any) -> None:
    """A thread for each 16 bytes of the result if all arrays allow that, or else for each value."""
    arrays = (argument for argument in arguments if isinstance(argument, DeviceArray))
    wide = result.shape[-1] % gpu.pack == 0 and all(array.address % 16 == 0 for array in arrays)
    grid = per_value(result.size // gpu.pack if wide else result.size)
    gpu.launch(kernel, grid, *arguments, constants=(("WIDE", int(wide)),))


# ---- Max and average pooling (kernels/cuda/ops/pool.cu) ----

_MOST_CELLS = 64  # that one thread should add up, if their window is the whole map


def max_pool(gpu: Gpu, x: DeviceArray, geometry: Geometry) -> tuple[DeviceArray, DeviceArray]:
    g = pool_window(x, geometry)
    y = gpu.empty_real(g.y_shape)
    winners = gpu.empty(g.y_shape, np.int32)
    _launch(gpu, "pool.max_pool", y, x, y, winners, g)
    return y, winners


def max_pool_backward(
    gpu: Gpu, dy: DeviceArray, winners: DeviceArray, geometry: Geometry
) -> DeviceArray:
    g = pool_window(dy, geometry)
    dx = gpu.empty_real(g.x_shape)
    _launch(gpu, "pool.max_pool_backward", dx, dy, winners, dx, g)
    return dx


def avg_pool(gpu: Gpu, x: DeviceArray, geometry: Geometry) -> DeviceArray:
    g = pool_window(x, geometry)
    if _is_a_large_map(geometry):
        return elementwise.average(gpu, x).reshape(g.y_shape)
    y = gpu.empty_real(g.y_shape)
    _launch(gpu, "pool.avg_pool", y, x, y, g)
    return y


def avg_pool_backward(gpu: Gpu, dy: DeviceArray, geometry: Geometry) -> DeviceArray:
    g = pool_window(dy, geometry)
    if _is_a_large_map(geometry):
        return elementwise.average_backward(gpu, dy, g.H, g.W)
    dx = gpu.empty_real(g.x_shape)
    _launch(gpu, "pool.avg_pool_backward", dx, dy, dx, g)
    return dx


def pool_window(images: DeviceArray, geometry: Geometry) -> Window:
    if not geometry.is_plain:
        raise ValueError(f"a pool has only plain windows, not {geometry}")
    return Window.of(geometry, len(images), images.shape[-1], images.shape[-1])


def _is_a_large_map(geometry: Geometry) -> bool:
    """Whether its only window is all of one, as in a gate. A thread a pixel would leave few."""
    is_whole = geometry == Geometry.of(geometry.input, geometry.input, geometry.stride, "valid")
    return is_whole and prod(geometry.input) > _MOST_CELLS


# ---- Upsampling, and a transposed convolution's bias (kernels/cuda/ops/enlarge.cu) ----


def upsample(gpu: Gpu, x: DeviceArray, factor: int, bilinear: bool) -> DeviceArray:
    count, height, width, channels = x.shape
    y = gpu.empty_real((count, factor * height, factor * width, channels))
    _launch(gpu, "enlarge.upsample", y, x, y, *y.shape[1:], factor, bilinear, y.size)
    return y


def upsample_backward(gpu: Gpu, dy: DeviceArray, factor: int, bilinear: bool) -> DeviceArray:
    count, height, width, channels = dy.shape
    dx = gpu.empty_real((count, height // factor, width // factor, channels))
    how = *dx.shape[1:], factor, bilinear, dx.size
    _launch(gpu, "enlarge.upsample_backward", dx, dy, dx, *how)
    return dx


def add_bias(gpu: Gpu, y: DeviceArray, b: DeviceArray) -> DeviceArray:
    """In place."""
    _launch(gpu, "enlarge.add_bias", y, y, b, len(b), y.size)
    return y
