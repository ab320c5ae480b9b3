"""The loss, its gradient and the running totals (kernels/cuda/ops/loss.cu), and loss scaling."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cnnlab.backends.cuda.ops.own_layers import as_floats
from cnnlab.backends.cuda.runtime.device import DeviceArray
from cnnlab.backends.cuda.runtime.gpu import (
    BLOCK,
    Gpu,
    all_rows,
    ceil_div,
    down_columns,
    per_row,
    per_value,
    team_for,
    whole_columns,
)
from cnnlab.backends.cuda.runtime.precision import FP16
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
    pixels = masks.size
    classes = outputs.shape[-1]
    counts = gpu.empty((min(ceil_div(pixels, 16 * BLOCK), 64),), np.float64)
    gpu.launch("loss.count_labelled", per_value(len(counts) * BLOCK), masks, counts, pixels)

    # Each thread takes several classes and several pixels, so that its sums are worth their cost.
    grid = per_row(ceil_div(pixels, 8), team_for(ceil_div(classes, 8)))
    gradient = gpu.empty_real(outputs.shape)
    scores = gpu.empty((grid.blocks[0], 2), np.float64)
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


def target_values(gpu: Gpu, targets: DeviceArray, classes: int) -> DeviceArray:
    if targets.ndim == 2:
        return targets
    values = gpu.empty((len(targets), classes))
    gpu.launch("loss.target_values", per_value(values.size), targets, values, classes, values.size)
    return values


def _formula(options: LossOptions) -> tuple[Any, ...]:
    """The first arguments of the kernels that compute a built-in loss."""
    factors = options.class_weights if options.units is None else options.units  # never both
    return options.kind, factors, options.smoothing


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
        grid = all_rows(samples, classes)
        scores = None
    else:
        grid = per_row(samples)
        scores = gpu.empty((grid.blocks[0], 2), np.float64)

    arrays = (outputs, labels, values, gradient, scores)
    state = (tally.totals, tally.clock, tally.loss_scale)
    gpu.launch(kernel, grid, *first_arguments, *arrays, *state, scale, samples, classes)
    if scores is not None:
        _add_to_totals(gpu, scores, tally)
    return gradient


# ---- Dynamic loss scaling, which keeps small gradients from vanishing in fp16 ----
#
# kernels/cuda/ops/loss_scale.cu has the rules. The host only says when they apply.

FACTORS = [2.0**power for power in range(16, -11, -2)]
"""Powers of 2, which change no digit of a gradient."""


def new_loss_scale(gpu: Gpu) -> DeviceArray | None:
    """The entries of loss_scale.cuh."""
    return gpu.upload(np.array([FACTORS[0], 0, 0, 0], np.float32)) if gpu.real is FP16 else None


def adjust_loss_scale(gpu: Gpu, loss_scale: DeviceArray, gradients: DeviceArray) -> None:
    """Decides whether the update that comes next is skipped."""
    partial = _find_overflow(gpu, [gradients])
    grid = whole_columns(partial.size, 1)
    gpu.launch("loss_scale.adjust_loss_scale", grid, partial, loss_scale, partial.size)


def all_finite(gpu: Gpu, arrays: Sequence[DeviceArray]) -> bool:
    """The search for an overflow serves here too, and only its few sums are downloaded."""
    return bool(np.isfinite(gpu.download(_find_overflow(gpu, arrays))).all())


def _find_overflow(gpu: Gpu, arrays: Sequence[DeviceArray]) -> DeviceArray:
    """A few sums, which are all finite only if every value is."""
    grids = [down_columns(array.size, 1) for array in arrays]
    partial = gpu.empty((sum(grid.blocks[1] for grid in grids),), np.float64)
    start = 0
    for array, grid in zip(arrays, grids, strict=True):
        gpu.launch("loss_scale.find_overflow", grid, array, partial[start:], array.size)
        start += grid.blocks[1]
    return partial
