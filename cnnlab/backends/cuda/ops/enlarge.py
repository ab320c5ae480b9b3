"""Upsampling, and a transposed convolution's bias (kernels/cuda/ops/enlarge.cu)."""

from cnnlab.backends.cuda.runtime.array import DeviceArray
from cnnlab.backends.cuda.runtime.gpu import Gpu
from cnnlab.backends.cuda.runtime.grids import per_value


def upsample(gpu: Gpu, x: DeviceArray, factor: int, bilinear: bool) -> DeviceArray:
    count, height, width, channels = x.shape
    y = gpu.empty_real((count, factor * height, factor * width, channels))
    gpu.launch("enlarge.upsample", per_value(y.size), x, y, *y.shape[1:], factor, bilinear, y.size)
    return y


def upsample_backward(gpu: Gpu, dy: DeviceArray, factor: int, bilinear: bool) -> DeviceArray:
    count, height, width, channels = dy.shape
    dx = gpu.empty_real((count, height // factor, width // factor, channels))
    how = *dx.shape[1:], factor, bilinear, dx.size
    gpu.launch("enlarge.upsample_backward", per_value(dx.size), dy, dx, *how)
    return dx


def add_bias(gpu: Gpu, y: DeviceArray, b: DeviceArray) -> DeviceArray:
    """In place."""
    gpu.launch("enlarge.add_bias", per_value(y.size), y, b, len(b), y.size)
    return y
