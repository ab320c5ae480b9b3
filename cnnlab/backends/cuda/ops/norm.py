"""Batch, group and layer norm. The formulas stand in backends/numpy/norm.py."""

from math import prod
from typing import Any

import numpy as np

from cnnlab.backends.cuda.ops.elementwise import add_partials
from cnnlab.backends.cuda.runtime import source
from cnnlab.backends.cuda.runtime.device import DeviceArray
from cnnlab.backends.cuda.runtime.gpu import (
    Gpu,
    Slices,
    ceil_div,
    down_columns,
    per_row,
    per_value,
    team_for,
    whole_columns,
)

# ---- Batch norm, with x seen as a matrix (rows, channels) (kernels/cuda/ops/norm.cu) ----


def moments(gpu: Gpu, x: DeviceArray) -> tuple[DeviceArray, DeviceArray]:
    rows, channels = _as_matrix(x)
    grid = down_columns(rows, channels)
    parts = grid.blocks[1]
    partial = gpu.empty((parts, 2, channels), np.float64)
    gpu.launch("norm.moment_sums", grid, x, partial, rows, channels)

    mean = gpu.empty((channels,))
    variance = gpu.empty((channels,))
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
    y = gpu.empty_real(x.shape)
    grid = down_columns(rows, channels)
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


# ---- Within a sample, for x (N, L, C) (layer_norm.cu and group_norm.cu) ----
#
# The statistics are an array (N, groups) of the struct in statistic.cuh.


def group_norm(
    gpu: Gpu, x: DeviceArray, groups: int, gamma: DeviceArray, beta: DeviceArray, eps: float
) -> tuple[DeviceArray, DeviceArray]:
    y = gpu.empty_real(x.shape)
    statistics = gpu.empty((len(x), groups), source.type_named("group_norm", "Statistic").dtype)
    if _is_layer_norm(x, groups):
        _per_row(Slices(gpu, x, gamma, beta), "layer_norm", x, gamma, beta, y, statistics, eps)
        return y, statistics
    slices = Slices(gpu, x, gamma, beta, by_sample=True)
    partial = slices.partial_sums()
    size = (slices.rows, slices.channels)
    slices.launch("group_norm.channel_sums", x, partial, *size)
    _per_group(slices, statistics, "group_statistics", x, partial, statistics, eps)
    slices.launch("group_norm.group_norm", x, statistics, gamma, beta, y, groups, *size)
    return y, statistics


def group_norm_backward(
    gpu: Gpu,
    dy: DeviceArray,
    x: DeviceArray,
    groups: int,
    statistics: DeviceArray,
    gamma: DeviceArray,
    dgamma: DeviceArray | None,
    dbeta: DeviceArray | None,
) -> DeviceArray:
    dx = gpu.empty_real(x.shape)
    learns = dgamma is not None or dbeta is not None
    slices = Slices(gpu, x, dy, gamma, by_sample=not _is_layer_norm(x, groups))
    given = (dy, x, statistics)
    partial = slices.partial_sums()
    size = (slices.rows, x.shape[-1])
    if _is_layer_norm(x, groups):
        _per_row(slices, "layer_norm_backward", *given, gamma, dx)
        if learns:
            slices.launch("layer_norm.layer_gradient_sums", *given, partial, *size)
    else:
        means = gpu.empty(statistics.shape, source.type_named("group_norm", "Means").dtype)
        slices.launch("group_norm.group_gradient_sums", *given, partial, groups, *size)
        _per_group(slices, statistics, "group_means", partial, gamma, means)
        slices.launch("group_norm.group_norm_backward", *given, means, gamma, dx, groups, *size)
    if learns:
        add_partials(gpu, x, partial, dbeta, dgamma)
    return dx


def _is_layer_norm(x: DeviceArray, groups: int) -> bool:
    return x.shape[1] == groups == 1


def _per_row(slices: Slices, kernel: str, *arguments: Any) -> None:
    """A team of threads for each row, with about two loads for each member."""
    grid = per_row(slices.rows, team_for(ceil_div(slices.channels, 2 * slices.width)))
    arguments += slices.rows, slices.channels
    slices.gpu.launch(f"layer_norm.{kernel}", grid, *arguments, constants=slices.constants)


def _per_group(slices: Slices, statistics: DeviceArray, kernel: str, *arguments: Any) -> None:
    """A warp for each sample and group, to finish the sums that `slices` made."""
    arguments += slices.parts, *statistics.shape, slices.rows, slices.channels
    grid = per_row(statistics.size)
    slices.gpu.launch(f"group_norm.{kernel}", grid, *arguments, constants=slices.constants)
