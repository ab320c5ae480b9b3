"""Normalises within a sample, for x (N, L, C) (kernels/cuda/ops/layer_norm.cu and group_norm.cu).

The statistics are an array (N, groups) of the struct in statistic.cuh.
"""

from typing import Any

from cnnlab.backends.cuda.ops.channels import add_partials
from cnnlab.backends.cuda.runtime import source
from cnnlab.backends.cuda.runtime.array import DeviceArray
from cnnlab.backends.cuda.runtime.gpu import Gpu
from cnnlab.backends.cuda.runtime.grids import ceil_div, per_row, team_for
from cnnlab.backends.cuda.runtime.slices import Slices


def group_norm(
    gpu: Gpu, x: DeviceArray, groups: int, gamma: DeviceArray, beta: DeviceArray, eps: float
) -> tuple[DeviceArray, DeviceArray]:
    y = gpu.empty_real(x.shape)
    statistics = gpu.empty((len(x), groups), source.type_named("group_norm", "Statistic").dtype)
    if _is_layer_norm(x, groups):
        _per_row(Slices(gpu, x, gamma, beta), "layer_norm", x, gamma, beta, y, statistics, eps)
        return y, statistics
    slices = Slices(gpu, x, gamma, beta, by_sample=True)
    partial, size = slices.partial_sums(), (slices.rows, slices.channels)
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
    dx, learns = gpu.empty_real(x.shape), dgamma is not None or dbeta is not None
    slices = Slices(gpu, x, dy, gamma, by_sample=not _is_layer_norm(x, groups))
    given, partial, size = (dy, x, statistics), slices.partial_sums(), (slices.rows, x.shape[-1])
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
