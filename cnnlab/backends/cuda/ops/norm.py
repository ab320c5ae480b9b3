"""Batch normalisation (kernels/cuda/ops/norm.cu), with x seen as a matrix (rows, channels)."""

from math import prod

import numpy as np

from cnnlab.backends.cuda.runtime.array import DeviceArray
from cnnlab.backends.cuda.runtime.gpu import Gpu
from cnnlab.backends.cuda.runtime.grids import down_columns, per_value, whole_columns


def moments(gpu: Gpu, x: DeviceArray) -> tuple[DeviceArray, DeviceArray]:
    rows, channels = _as_matrix(x)
    grid = down_columns(rows, channels)
    parts = grid.blocks[1]
    partial = gpu.empty((parts, 2, channels), np.float64)
    gpu.launch("norm.moment_sums", grid, x, partial, rows, channels)

    mean, variance = gpu.empty((channels,)), gpu.empty((channels,))
    grid = whole_columns(parts, channels)
    gpu.launch("norm.moments", grid, partial, mean, variance, parts, rows, channels)
    return mean, variance


def blend(gpu: Gpu, target: DeviceArray, keep: float, source: DeviceArray, take: float) -> None:
    gpu.launch("norm.blend", per_value(target.size), target, keep, source, take, target.size)
    gpu.refresh_mirror(target)


def normalize(
    gpu: Gpu,
    x: DeviceArray,
    mean: DeviceArray,
    variance: DeviceArray,
    gamma: DeviceArray | None,
    beta: DeviceArray,
    eps: float,
) -> DeviceArray:
    rows, channels = _as_matrix(x)
    y, grid = gpu.empty_real(x.shape), down_columns(rows, channels)
    gpu.launch("norm.normalize", grid, x, mean, variance, gamma, beta, y, eps, rows, channels)
    return y


def normalize_backward(
    gpu: Gpu,
    dy: DeviceArray,
    x: DeviceArray,
    mean: DeviceArray,
    variance: DeviceArray,
    gamma: DeviceArray | None,
    eps: float,
    from_batch: bool,
    dgamma: DeviceArray | None,
    dbeta: DeviceArray | None,
) -> DeviceArray:
    rows, channels = _as_matrix(x)
    # If the statistics are the batch's, dx needs both sums even where the caller does not.
    need_sums = from_batch or dgamma is not None or dbeta is not None
    dgamma = gpu.empty((channels,)) if dgamma is None else dgamma
    dbeta = gpu.empty((channels,)) if dbeta is None else dbeta
    grid = down_columns(rows, channels)
    if need_sums:
        parts = grid.blocks[1]
        partial = gpu.empty((parts, 2, channels), np.float64)
        gpu.launch("norm.gradient_sums", grid, dy, x, mean, partial, rows, channels)
        arguments = (partial, variance, dgamma, dbeta, eps, parts, channels)
        gpu.launch("norm.parameter_gradients", whole_columns(parts, channels), *arguments)

    dx = gpu.empty_real(x.shape)
    arrays = (dy, x, mean, variance, gamma, dgamma, dbeta, dx)
    gpu.launch("norm.normalize_backward", grid, *arrays, eps, from_batch, rows, channels)
    return dx


def _as_matrix(x: DeviceArray) -> tuple[int, int]:
    return prod(x.shape[:-1]), x.shape[-1]
