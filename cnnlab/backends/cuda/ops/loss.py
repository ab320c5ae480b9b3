"""The loss, its gradient and the running totals (loss.cu and dice.cu), and loss scaling."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cnnlab.backends.cuda.ops.own_layers import as_floats
from cnnlab.backends.cuda.runtime.device import DeviceArray, Grid
from cnnlab.backends.cuda.runtime.gpu import (
    BLOCK,
    WARP,
    Gpu,
    all_rows,
    ceil_div,
    down_columns,
    per_row,
    per_value,
    team_for,
    whole_columns,
)
from cnnlab.backends.cuda.runtime.precision import FP16, Constants
from cnnlab.backends.types import LossOptions, Tally

ONE_BLOCK_OUTPUTS = 1 << 14
"""Up to 16 outputs a thread. Beyond that, using the whole GPU is worth a second launch."""

SCORE = 3  # the numbers in a block's score, as in scores.cuh
CLASSES_EACH = 8  # of a pixel, for each thread of its team, as in dice.cu


def loss(
    gpu: Gpu,
    options: LossOptions,
    outputs: DeviceArray,
    targets: DeviceArray,
    scale: float,
    tally: Tally,
) -> DeviceArray:
    given = _formula(options)
    return _score(gpu, "loss.loss", given, outputs, targets, scale, tally, _constants(options))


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
    grid = _over_pixels(pixels, classes)
    gradient = gpu.empty_real(outputs.shape)
    scores = gpu.empty((grid.blocks[0], SCORE), np.float64)
    arrays = outputs, masks, gradient, scores, counts
    numbers = len(counts), tally.loss_scale, scale, averaged, pixels, classes
    given = _formula(options)
    gpu.launch("loss.pixel_loss", grid, *given, *arrays, *numbers, constants=_constants(options))
    _add_to_totals(gpu, scores, tally)
    return gradient


def dice_loss(
    gpu: Gpu,
    options: LossOptions,
    outputs: DeviceArray,
    targets: DeviceArray,
    scale: float,
    tally: Tally,
) -> DeviceArray:
    images, height, width, channels = outputs.shape
    pixels = height * width
    classes = max(channels, 2)
    labels, values = (targets, None) if targets.ndim == 3 else (None, targets)
    given = options.kind, outputs, labels, values

    one_image = _over_pixels(pixels, channels)
    blocks = min(one_image.blocks[0], 64)  # few enough for one warp to add up their sums
    parts = blocks * BLOCK // WARP
    sums = gpu.empty((images, parts, classes, 3))
    grid = Grid((images * blocks, 1, 1), one_image.threads)
    gpu.launch("dice.dice_sums", grid, *given, sums, blocks, pixels, channels)

    slopes = gpu.empty((images, classes, 2))
    losses = gpu.empty((images,))
    arrays = options.class_weights, sums, slopes, losses
    gpu.launch("dice.dice_slopes", per_row(images), *arrays, parts, images, channels)

    grid = _over_pixels(images * pixels, channels)
    gradient = gpu.empty_real(outputs.shape)
    scores = gpu.empty((grid.blocks[0], SCORE), np.float64)
    numbers = tally.loss_scale, scale, images, pixels, channels
    gpu.launch("dice.dice_gradient", grid, *given, slopes, losses, gradient, scores, *numbers)
    _add_to_totals(gpu, scores, tally)
    return gradient


def _over_pixels(pixels: int, classes: int) -> Grid:
    """Each thread takes several classes and several pixels, so that its sums are worth the cost."""
    return per_row(ceil_div(pixels, 8), team_for(ceil_div(classes, CLASSES_EACH)))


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
    if targets.ndim < 3:
        return _score(gpu, "loss.own_loss", given, outputs, targets, scale, tally)
    classes = outputs.shape[-1]
    grid = _over_pixels(targets.size, classes)
    scaled = gpu.empty_real(outputs.shape)
    scores = gpu.empty((grid.blocks[0], SCORE), np.float64)
    numbers = tally.loss_scale, scale, len(targets), targets.size, classes
    gpu.launch("loss.own_pixel_loss", grid, *given, outputs, targets, scaled, scores, *numbers)
    _add_to_totals(gpu, scores, tally)
    return scaled


def own_targets(gpu: Gpu, targets: DeviceArray, classes: int) -> DeviceArray:
    if targets.ndim == 1:
        return target_values(gpu, targets, classes)
    values = gpu.empty(targets.shape if targets.ndim == 2 else (*targets.shape, classes))
    grid = per_value(values.size)
    if targets.ndim == 2:
        gpu.launch("loss.known_values", grid, targets, values, values.size)
    else:
        gpu.launch("loss.mask_values", grid, targets, values, classes, values.size)
    return values


def target_values(gpu: Gpu, targets: DeviceArray, classes: int) -> DeviceArray:
    if targets.ndim == 2:
        return targets
    values = gpu.empty((len(targets), classes))
    gpu.launch("loss.target_values", per_value(values.size), targets, values, classes, values.size)
    return values


def _formula(options: LossOptions) -> tuple[Any, ...]:
    """The first arguments of the kernels that compute a built-in loss."""
    factors = options.class_weights if options.units is None else options.units  # never both
    return options.kind, factors, options.smoothing, options.gamma


def _constants(options: LossOptions) -> Constants:
    return (("FOCAL", 1),) if options.gamma else ()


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
    constants: Constants = (),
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
        scores = gpu.empty((grid.blocks[0], SCORE), np.float64)

    arrays = (outputs, labels, values, gradient, scores)
    state = (tally.totals, tally.clock, tally.loss_scale)
    numbers = (scale, samples, classes)
    gpu.launch(kernel, grid, *first_arguments, *arrays, *state, *numbers, constants=constants)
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


def unscale(gpu: Gpu, loss_scale: DeviceArray) -> float:
    """The last of the entries of loss_scale.cuh."""
    return float(gpu.download(loss_scale)[-1])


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
