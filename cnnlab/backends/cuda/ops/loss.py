"""The loss, its gradient and the running totals (kernels/cuda/ops/loss.cu)."""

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
from cnnlab.backends.types import LossOptions, Tally

ONE_BLOCK_OUTPUTS = 1 << 14
"""Up to 16 outputs a thread. Beyond that, using the whole GPU is worth a second launch."""


def loss(
    gpu: Gpu,
    options: LossOptions,
    outputs: DeviceArray,
    targets: DeviceArray,
    scale: float,
    tally: Tally,
) -> DeviceArray:
    return _score(gpu, "loss.loss", _formula(options), outputs, targets, scale, tally)


def pixel_loss(
    gpu: Gpu,
    options: LossOptions,
    outputs: DeviceArray,
    masks: DeviceArray,
    scale: float,
    averaged: bool,
    tally: Tally,
) -> DeviceArray:
    pixels, classes = masks.size, outputs.shape[-1]
    counts = gpu.empty((min(ceil_div(pixels, 16 * BLOCK), 64),), np.float64)
    gpu.launch("loss.count_labelled", per_value(len(counts) * BLOCK), masks, counts, pixels)

    # Each thread takes several classes and several pixels, so that its sums are worth their cost.
    grid = per_row(ceil_div(pixels, 8), team_for(ceil_div(classes, 8)))
    gradient, scores = gpu.empty_real(outputs.shape), gpu.empty((grid.blocks[0], 2), np.float64)
    arrays = outputs, masks, gradient, scores, tally.totals, counts
    numbers = len(counts), tally.loss_scale, scale, averaged, pixels, classes
    gpu.launch("loss.pixel_loss", grid, *_formula(options), *arrays, *numbers)
    _add_to_totals(gpu, scores, tally)
    return gradient


def own_loss(
    gpu: Gpu,
    losses: Any,
    gradient: Any,
    outputs: DeviceArray,
    targets: DeviceArray,
    scale: float,
    tally: Tally,
) -> DeviceArray:
    given = (as_floats(gpu, losses), as_floats(gpu, gradient))
    return _score(gpu, "loss.own_loss", given, outputs, targets, scale, tally)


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


def _formula(options: LossOptions) -> tuple[Any, ...]:
    """The first arguments of the kernels that compute a built-in loss."""
    return options.kind, options.class_weights, options.smoothing


def _add_to_totals(gpu: Gpu, scores: DeviceArray, tally: Tally) -> None:
    grid = per_value(BLOCK)
    gpu.launch("loss.add_to_totals", grid, scores, tally.totals, tally.clock, len(scores))


def _score(
    gpu: Gpu,
    kernel: str,
    first_arguments: tuple[Any, ...],
    outputs: DeviceArray,
    targets: DeviceArray,
    scale: float,
    tally: Tally,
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

    arrays = (outputs, labels, values, gradient, scores)
    state = (tally.totals, tally.clock, tally.loss_scale)
    gpu.launch(kernel, grid, *first_arguments, *arrays, *state, scale, samples, classes)
    if scores is not None:
        _add_to_totals(gpu, scores, tally)
    return gradient
