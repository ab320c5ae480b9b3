"""The loss, its gradient and the running totals (kernels/ops/loss.cu)."""

from typing import Any

import numpy as np

from cnnlab.backends.cuda.runtime.array import DeviceArray
from cnnlab.backends.cuda.runtime.gpu import Gpu
from cnnlab.backends.cuda.runtime.grids import (
    BLOCK,
    all_rows,
    ceil_div,
    per_row,
    per_value,
    team_for,
)
from cnnlab.backends.types import LossKind

ONE_BLOCK_OUTPUTS = 1 << 14
"""Up to 16 outputs a thread. Beyond that, using the whole GPU is worth a second launch."""


def loss(
    gpu: Gpu,
    kind: LossKind,
    outputs: DeviceArray,
    targets: DeviceArray,
    scale: float,
    totals: DeviceArray,
    clock: DeviceArray,
    smoothing: float = 0.0,
    class_weights: DeviceArray | None = None,
    loss_scale: DeviceArray | None = None,
) -> DeviceArray:
    formula = (kind, class_weights, smoothing)
    return _score(gpu, "loss.loss", formula, outputs, targets, scale, totals, clock, loss_scale)


def pixel_loss(
    gpu: Gpu,
    kind: LossKind,
    outputs: DeviceArray,
    masks: DeviceArray,
    scale: float,
    averaged: bool,
    totals: DeviceArray,
    clock: DeviceArray,
    smoothing: float = 0.0,
    class_weights: DeviceArray | None = None,
    loss_scale: DeviceArray | None = None,
) -> DeviceArray:
    pixels, classes = masks.size, outputs.shape[-1]
    counts = gpu.empty((min(ceil_div(pixels, 16 * BLOCK), 64),), np.float64)
    gpu.launch("loss.count_labelled", per_value(len(counts) * BLOCK), masks, counts, pixels)

    # Each thread takes several classes and several pixels, so that its sums are worth their cost.
    grid = per_row(ceil_div(pixels, 8), team_for(ceil_div(classes, 8)))
    gradient, scores = gpu.empty_real(outputs.shape), gpu.empty((grid.blocks[0], 2), np.float64)
    arrays = outputs, masks, gradient, scores, totals, counts
    numbers = len(counts), loss_scale, scale, averaged, pixels, classes
    gpu.launch("loss.pixel_loss", grid, kind, class_weights, smoothing, *arrays, *numbers)
    gpu.launch("loss.add_to_totals", per_value(BLOCK), scores, totals, clock, len(scores))
    return gradient


def own_loss(
    gpu: Gpu,
    losses: Any,
    gradient: Any,
    outputs: DeviceArray,
    targets: DeviceArray,
    scale: float,
    totals: DeviceArray,
    clock: DeviceArray,
    loss_scale: DeviceArray | None = None,
) -> DeviceArray:
    given = (as_floats(gpu, losses), as_floats(gpu, gradient))
    return _score(gpu, "loss.own_loss", given, outputs, targets, scale, totals, clock, loss_scale)


def as_floats(gpu: Gpu, values: Any) -> DeviceArray:
    """Any `xp` array as float32, for a kernel to read. It may share the memory."""
    memory = gpu.device.borrow(gpu.device.xp.ascontiguousarray(values, gpu.dtype))
    return DeviceArray(memory.ptr, values.shape, gpu.dtype, memory)


def target_values(gpu: Gpu, targets: DeviceArray, classes: int) -> DeviceArray:
    if targets.ndim == 2:
        return targets
    values = gpu.empty((len(targets), classes))
    gpu.launch("loss.target_values", per_value(values.size), targets, values, classes, values.size)
    return values


def _score(
    gpu: Gpu,
    kernel: str,
    first_arguments: tuple[Any, ...],
    outputs: DeviceArray,
    targets: DeviceArray,
    scale: float,
    totals: DeviceArray,
    clock: DeviceArray,
    loss_scale: DeviceArray | None,
) -> DeviceArray:
    """Launches either kernel. They differ only in their first arguments."""
    samples, classes = outputs.shape
    labels, values = (targets, None) if targets.ndim == 1 else (None, targets)
    gradient = gpu.empty_real(outputs.shape)
    if outputs.size <= ONE_BLOCK_OUTPUTS:
        grid, scores = all_rows(samples, classes), None
    else:
        grid = per_row(samples)
        scores = gpu.empty((grid.blocks[0], 2), np.float64)

    arrays = (outputs, labels, values, gradient, scores, totals, clock, loss_scale)
    gpu.launch(kernel, grid, *first_arguments, *arrays, scale, samples, classes)
    if scores is not None:
        gpu.launch("loss.add_to_totals", per_value(BLOCK), scores, totals, clock, len(scores))
    return gradient
