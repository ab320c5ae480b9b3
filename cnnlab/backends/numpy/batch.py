"""Assembles a batch: picks the samples, normalises and augments them."""

from dataclasses import replace

import numpy as np

from cnnlab.backends.augmentation import Augment
from cnnlab.backends.numpy import first_pass, scratch
from cnnlab.backends.numpy.channels import along
from cnnlab.backends.numpy.first_pass import draws_for
from cnnlab.backends.numpy.threads import each_chunk, per_chunk
from cnnlab.backends.types import IGNORED, Tick


def gather_inputs(
    inputs: np.ndarray,
    order: np.ndarray,
    count: int,
    clock: Tick,
    scale: np.ndarray,
    offset: np.ndarray,
    augment: Augment | None,
    key: int = 0,
) -> np.ndarray:
    rows = order[clock.position : clock.position + count]
    batch = scratch.empty((count, *inputs.shape[1:]), scale.dtype)
    flat = batch.reshape(count, -1)
    scales, offsets = along(flat, scale), along(flat, offset)

    def work(some: slice) -> None:
        samples, blank = inputs[rows[some]], None
        if augment and (augment.has_first_pass or augment.crop):
            samples, draws = samples.astype(batch.dtype), draws_for(key, clock.epoch, rows[some])
            samples = first_pass.of_images(samples, draws, augment, -offset / scale)
            samples = _crop(samples, draws, augment.crop) if augment.crop else samples
        if augment:
            samples, blank = _augment(samples, rows[some], clock.epoch, augment, key)
        batch[some] = samples
        flat[some] *= scales
        flat[some] += offsets
        if blank is not None and blank.any():
            batch[some][blank] = 0

    each_chunk(work, count, per_chunk(flat.shape[1]))
    return batch


def gather_targets(targets: np.ndarray, order: np.ndarray, count: int, clock: Tick) -> np.ndarray:
    return targets[order[clock.position : clock.position + count]]


def gather_masks(
    masks: np.ndarray, order: np.ndarray, count: int, clock: Tick, augment: Augment, key: int
) -> np.ndarray:
    rows = order[clock.position : clock.position + count]
    draws = draws_for(key, clock.epoch, rows)
    batch = first_pass.of_masks(masks[rows], draws, augment)
    if augment.crop:
        h, w = (np.floor(c + 0.5).astype(int) for c in _box(batch.shape[1:], draws, augment.crop))
        batch = batch[np.arange(count)[:, None, None], h[:, :, None], w[:, None, :]]
    moves = replace(augment, cutout=0, fill="zero")
    batch, uncovered = _augment(batch[..., None], rows, clock.epoch, moves, key)
    if uncovered is not None:
        batch[uncovered] = IGNORED
    return batch[..., 0]


def _augment(
    images: np.ndarray, rows: np.ndarray, epoch: int, how: Augment, key: int
) -> tuple[np.ndarray, np.ndarray | None]:
    """The images flipped and shifted, and which of their pixels (N, H, W) must become 0.

    It may write to `images`.
    """
    count, height, width, channels = images.shape
    draws = draws_for(key, epoch, rows)
    flips = draws_for(key, 0, rows)[:, 0] + epoch if how.flip == "alternate" else draws[:, 0]
    mirrored = (flips % 2 == 1) & bool(how.flip)
    if not how.shift and not how.cutout:  # then no pixel needs an index of its own
        images[mirrored] = images[mirrored].take(np.arange(width)[::-1], axis=2)
        return images, None

    h, h_outside = _sources(height, draws[:, 1], how.shift)
    w, w_outside = _sources(width, draws[:, 2], how.shift)
    w = np.where(mirrored[:, None], width - 1 - w, w)
    pixels = (np.arange(count)[:, None, None] * height + h[:, :, None]) * width + w[:, None, :]

    h_cut, w_cut = _cut(height, draws[:, 3], how.cutout), _cut(width, draws[:, 4], how.cutout)
    blank = h_cut[:, :, None] & w_cut[:, None, :]
    if how.fill == "zero":
        blank |= h_outside[:, :, None] | w_outside[:, None, :]
    return images.reshape(-1, channels).take(pixels, axis=0), blank


def _crop(images: np.ndarray, draws: np.ndarray, least: float) -> np.ndarray:
    """A random box with at least that share of each image, stretched over all of it."""
    count, height, width, _ = images.shape
    down, across = (_weights(c).astype(images.dtype) for c in _box((height, width), draws, least))
    return across[:, None] @ (down @ images.reshape(count, height, -1)).reshape(images.shape)


def _box(size: tuple[int, ...], draws: np.ndarray, least: float) -> tuple[np.ndarray, np.ndarray]:
    """Where among the old cells each new row lies (N, H), and each new column (N, W)."""
    u = draws[:, 5:9] / 2**32
    area, ratio = least + (1 - least) * u[:, 0], (4 / 3) ** (2 * u[:, 1] - 1)
    high, wide = np.sqrt(area / ratio), np.sqrt(area * ratio)
    return _centres(size[0], high, u[:, 2]), _centres(size[1], wide, u[:, 3])


def _centres(size: int, share: np.ndarray, place: np.ndarray) -> np.ndarray:
    cells, share = np.arange(size), np.minimum(share, 1)[:, None]
    return (place[:, None] * (1 - share) * size + (cells + 0.5) * share - 0.5).clip(0, size - 1)


def _weights(centres: np.ndarray) -> np.ndarray:
    """Along one axis, (N, size, size): the weight of each old cell in each new one."""
    return np.maximum(1 - np.abs(centres[:, :, None] - np.arange(centres.shape[1])), 0)


def _sources(size: int, draw: np.ndarray, shift: int) -> tuple[np.ndarray, np.ndarray]:
    """Along one axis, (N, size): the cell that each cell shows, and whether it was reflected."""
    cells = np.arange(size) + (draw % (2 * shift + 1) - shift)[:, None]
    reflected = np.pad(np.arange(size), shift, mode="reflect")[cells + shift]
    return reflected, reflected != cells


def _cut(size: int, draw: np.ndarray, side: int) -> np.ndarray:
    """Along one axis, (N, size): whether each cell lies in the cut-out square."""
    from_first = np.arange(size) - (draw % size - side // 2)[:, None]
    return (from_first >= 0) & (from_first < side)
