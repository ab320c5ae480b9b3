"""Max and average pooling (kernels/ops/pool.cu)."""

import numpy as np

from cnnlab.backends.cuda.runtime.array import DeviceArray
from cnnlab.backends.cuda.runtime.gpu import Gpu
from cnnlab.backends.cuda.runtime.grids import per_value
from cnnlab.backends.cuda.runtime.window import Window
from cnnlab.backends.geometry import Geometry


def max_pool(gpu: Gpu, x: DeviceArray, geometry: Geometry) -> tuple[DeviceArray, DeviceArray]:
    g = pool_window(x, geometry)
    y, winners = gpu.empty_real(g.y_shape), gpu.empty(g.y_shape, np.int32)
    gpu.launch("pool.max_pool", per_value(y.size), x, y, winners, g)
    return y, winners


def max_pool_backward(
    gpu: Gpu, dy: DeviceArray, winners: DeviceArray, geometry: Geometry
) -> DeviceArray:
    g = pool_window(dy, geometry)
    dx = gpu.empty_real(g.x_shape)
    gpu.launch("pool.max_pool_backward", per_value(dx.size), dy, winners, dx, g)
    return dx


def avg_pool(gpu: Gpu, x: DeviceArray, geometry: Geometry) -> DeviceArray:
    g = pool_window(x, geometry)
    y = gpu.empty_real(g.y_shape)
    gpu.launch("pool.avg_pool", per_value(y.size), x, y, g)
    return y


def avg_pool_backward(gpu: Gpu, dy: DeviceArray, geometry: Geometry) -> DeviceArray:
    g = pool_window(dy, geometry)
    dx = gpu.empty_real(g.x_shape)
    gpu.launch("pool.avg_pool_backward", per_value(dx.size), dy, dx, g)
    return dx


def pool_window(images: DeviceArray, geometry: Geometry) -> Window:
    channels = images.shape[-1]
    return Window.of(geometry, len(images), channels, channels)
