"""Clipping and the optimizers (kernels/cuda/ops/update.cu). One launch updates all segments."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cnnlab.backends.cuda.runtime.array import DeviceArray
from cnnlab.backends.cuda.runtime.gpu import Gpu
from cnnlab.backends.cuda.runtime.grids import down_columns, per_four
from cnnlab.backends.types import Segment


def clip(
    gpu: Gpu, gradients: DeviceArray, max_norm: float, loss_scale: DeviceArray | None = None
) -> None:
    count, grid = gradients.size, down_columns(gradients.size, 1)
    partial = gpu.empty((grid.blocks[1],), np.float64)
    gpu.launch("update.sum_of_squares", grid, gradients, partial, count)
    gpu.launch("update.clip", grid, gradients, partial, loss_scale, max_norm, count)


def sgd(
    gpu: Gpu,
    weights: DeviceArray,
    gradients: DeviceArray,
    velocity: DeviceArray | None,
    segments: Sequence[Segment],
    clock: DeviceArray,
    momentum: float,
    nesterov: bool,
    loss_scale: DeviceArray | None = None,
) -> None:
    arrays = weights, gradients, velocity
    _update(gpu, "sgd", arrays, segments, clock, loss_scale, momentum, nesterov)


def adam(
    gpu: Gpu,
    weights: DeviceArray,
    gradients: DeviceArray,
    mean: DeviceArray,
    square: DeviceArray,
    segments: Sequence[Segment],
    clock: DeviceArray,
    betas: tuple[float, float],
    eps: float,
    decoupled: bool,
    loss_scale: DeviceArray | None = None,
) -> None:
    settings = (1 - betas[0], 1 - betas[1], eps, decoupled)
    _update(gpu, "adam", (weights, gradients, mean, square), segments, clock, loss_scale, *settings)


def rmsprop(
    gpu: Gpu,
    weights: DeviceArray,
    gradients: DeviceArray,
    square: DeviceArray,
    velocity: DeviceArray | None,
    segments: Sequence[Segment],
    clock: DeviceArray,
    alpha: float,
    eps: float,
    momentum: float,
    loss_scale: DeviceArray | None = None,
) -> None:
    arrays = weights, gradients, square, velocity
    _update(gpu, "rmsprop", arrays, segments, clock, loss_scale, 1 - alpha, eps, momentum)


def _update(
    gpu: Gpu,
    optimizer: str,
    arrays: tuple[Any, ...],
    segments: Sequence[Segment],
    clock: DeviceArray,
    loss_scale: DeviceArray | None,
    *settings: Any,
) -> None:
    """`arrays` are the weights, their gradients, and then the optimizer's running averages."""
    if not segments:
        return
    weights, gradients, *averages = arrays
    table = gpu.table("update", "Segment", tuple(sorted(segments)))
    gpu.launch(
        f"update.{optimizer}",
        per_four(weights.size),
        *(weights, gpu.mirror_of(weights), gradients, *averages),
        *(table, len(table), clock, loss_scale, *settings, weights.size),
    )
