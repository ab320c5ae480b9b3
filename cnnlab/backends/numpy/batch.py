"""Assembles a batch: picks the samples, and augments, normalises and mixes them.

backends/augmentation.py defines the augmentations. None is a matrix product here. The compiled
backend shares this code, and BLAS's threads, which spin for a while after each product, would take
the cores from its own.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cnnlab.backends.augmentation import LUMA, ONE, TABLE_SIZE, Augment
from cnnlab.backends.geometry import Pair
from cnnlab.backends.types import IGNORED, Tick
from cnnlab.support.randomness import random_bits


def draws_for(key: int, epoch: int, rows: np.ndarray) -> np.ndarray:
    """(N, 18): the random numbers of the images in those rows of the data set."""
    image_keys = random_bits(random_bits(key, epoch), rows)
    return random_bits(image_keys[:, None], np.arange(18)).astype(np.int64)


# ---- The first pass: colour, the vertical flip and rotation ----


def first_pass(
    images: np.ndarray, draws: np.ndarray, augment: Augment, blank: np.ndarray
) -> np.ndarray:
    """For float images, which it may overwrite. Normalising turns the colour `blank` into 0."""
    if augment.recolours:
        _recolour(images, draws, augment)
    if augment.flip_vertical:
        _flip_vertically(images, draws)
    return _rotated(images, draws, augment, blank) if augment.rotate else images


def first_pass_of_masks(masks: np.ndarray, draws: np.ndarray, augment: Augment) -> np.ndarray:
    """The same moves for masks (N, H, W), which it may overwrite."""
    if augment.flip_vertical:
        _flip_vertically(masks, draws)
    if not augment.rotate:
        return masks
    _, height, width = masks.shape
    h, w = _turned(height, width, draws, augment.rotate, np.dtype(np.float64))
    framed = np.pad(masks, ((0, 0), (1, 1), (1, 1)), constant_values=IGNORED)
    return nearest(framed, h.clip(-1, height) + 1, w.clip(-1, width) + 1)


def _around(strength: float, draw: np.ndarray) -> np.ndarray:
    """(N, 1, 1), from −strength to strength."""
    return strength * (2 * draw[:, None, None] / 2**32 - 1)


def _recolour(images: np.ndarray, draws: np.ndarray, augment: Augment) -> None:
    """Each change scales a value's distance from something: grey, the mean grey, and then 0."""
    channels = images.shape[3]
    luma = LUMA if channels == 3 else [1 / channels] * channels
    grey = np.einsum("nhwc,c->nhw", images, np.array(luma, images.dtype))
    mean = grey.mean(axis=(1, 2), dtype=np.float64, keepdims=True).astype(images.dtype)
    brightness = 1 + _around(augment.brightness, draws[:, 11]).astype(images.dtype)
    contrast = 1 + _around(augment.contrast, draws[:, 12]).astype(images.dtype)
    saturation = 1 + _around(augment.saturation, draws[:, 13]).astype(images.dtype)
    for channel in range(channels):
        values = grey + saturation * (images[..., channel] - grey)
        images[..., channel] = brightness * (mean + contrast * (values - mean))


def _flip_vertically(maps: np.ndarray, draws: np.ndarray) -> None:
    odd = draws[:, 9] % 2 == 1
    maps[odd] = maps[odd, ::-1]


def _rotated(
    images: np.ndarray, draws: np.ndarray, augment: Augment, blank: np.ndarray
) -> np.ndarray:
    count, height, width, _ = images.shape
    h, w = _turned(height, width, draws, augment.rotate, images.dtype)
    if augment.fill == "reflect":
        return bilinear(images, _reflected(h, height), _reflected(w, width))
    # A blank frame, one pixel wide, stands for all that lies outside.
    framed = np.tile(blank.astype(images.dtype), (count, height + 2, width + 2, 1))
    framed[:, 1:-1, 1:-1] = images
    return bilinear(framed, h.clip(-1, height) + 1, w.clip(-1, width) + 1)


def _turned(
    height: int, width: int, draws: np.ndarray, degrees: float, dtype: np.dtype
) -> tuple[np.ndarray, np.ndarray]:
    """The row and the column (N, H, W) that each pixel shows after a turn about the centre."""
    angle = np.radians(_around(degrees, draws[:, 10]))
    cos = np.cos(angle).astype(dtype)
    sin = np.sin(angle).astype(dtype)
    y = np.arange(height, dtype=dtype)[:, None] - (height - 1) / 2
    x = np.arange(width, dtype=dtype) - (width - 1) / 2
    return (height - 1) / 2 + cos * y + sin * x, (width - 1) / 2 - sin * y + cos * x


def _reflected(places: np.ndarray, size: int) -> np.ndarray:
    """With a mirror at each edge: −1 shows 1, and `size` shows size − 2."""
    period = max(2 * (size - 1), 1)
    return np.abs(places - period * np.rint(places / period)).clip(0, size - 1)


# ---- The second pass: crop, flip, shift and cutout, which treat rows and columns apart ----


class Sampling(NamedTuple):
    """What each output pixel shows. Each `down` is (N, H), and each `across` (N, W)."""

    # The place in the source, in float64, from 0 to size − 1. It is whole unless there is a crop.
    down: np.ndarray
    across: np.ndarray
    # A pixel is 0 if either of these is set,
    outside_down: np.ndarray
    outside_across: np.ndarray
    # or if both of these are.
    cut_down: np.ndarray
    cut_across: np.ndarray


def sampling(
    size: tuple[int, ...], rows: np.ndarray, epoch: int, augment: Augment, key: int
) -> Sampling:
    """For the images of size (H, W) in those rows of the data set.

    It follows each output pixel back to its source, so it meets the last change first.
    """
    height, width = size
    draws = draws_for(key, epoch, rows)
    cut_down = _cut(height, draws[:, 3], augment.cutout)
    cut_across = _cut(width, draws[:, 4], augment.cutout)
    down, outside_down = _shifted(height, draws[:, 1], augment)
    across, outside_across = _shifted(width, draws[:, 2], augment)
    if augment.flip:
        coins = draws_for(key, 0, rows) + epoch if augment.flip == "alternate" else draws
        across = np.where(coins[:, :1] % 2, width - 1 - across, across)
    if augment.crop:
        u = draws / 2**32
        area = augment.crop + (1 - augment.crop) * u[:, 5]
        ratio = (4 / 3) ** (2 * u[:, 6] - 1)
        down = _cropped(down, np.sqrt(area / ratio), u[:, 7])
        across = _cropped(across, np.sqrt(area * ratio), u[:, 8])
    return Sampling(down, across, outside_down, outside_across, cut_down, cut_across)


def _cut(size: int, draw: np.ndarray, side: int) -> np.ndarray:
    """Along one axis, (N, size): whether each cell lies in the cut-out square."""
    first = draw[:, None] % size - side // 2
    return (np.arange(size) >= first) & (np.arange(size) < first + side)


def _shifted(size: int, draw: np.ndarray, augment: Augment) -> tuple[np.ndarray, np.ndarray]:
    """Along one axis, (N, size): the cell that each cell shows, and whether it shows 0 instead."""
    shift = draw[:, None] % (2 * augment.shift + 1) - augment.shift
    places = np.arange(size, dtype=np.float64) + shift
    inside = _reflected(places, size) if augment.shift else places
    return inside, (inside != places) & (augment.fill == "zero")


def _cropped(places: np.ndarray, share: np.ndarray, start: np.ndarray) -> np.ndarray:
    """Along one axis: where places (N, size) in a stretched box lie in the whole image."""
    size = places.shape[1]
    share = np.minimum(share, 1)[:, None]
    edge = start[:, None] * (1 - share) * size
    return (edge + (places + 0.5) * share - 0.5).clip(0, size - 1)


# ---- Reading maps at rows h and columns w, which are inside and broadcast to (N, P, Q) ----


def nearest(maps: np.ndarray, h: np.ndarray, w: np.ndarray) -> np.ndarray:
    """The nearest pixel of each image or mask."""
    numbers = _pixel_numbers(maps, np.floor(h + 0.5), np.floor(w + 0.5))
    return maps.reshape(-1, *maps.shape[3:]).take(numbers, axis=0)


def bilinear(images: np.ndarray, h: np.ndarray, w: np.ndarray) -> np.ndarray:
    """A blend of the four pixels around each place, in which the nearer count for more."""
    top = np.floor(h)
    left = np.floor(w)
    down = (h - top).astype(images.dtype)
    across = (w - left).astype(images.dtype)
    corners = [_pixel_numbers(images, i, j) for i in (top, np.ceil(h)) for j in (left, np.ceil(w))]
    planes = []
    for channel in range(images.shape[3]):  # NumPy is slow along a last axis of only 3 values
        plane = images[..., channel].ravel()
        a, b, c, d = (plane.take(corner) for corner in corners)
        upper = a + across * (b - a)
        lower = c + across * (d - c)
        planes.append(upper + down * (lower - upper))
    return np.stack(planes, axis=-1)


def _pixel_numbers(maps: np.ndarray, h: np.ndarray, w: np.ndarray) -> np.ndarray:
    """Counted through the whole batch, since `take` is far quicker than maps[n, h, w]."""
    count, height, width = maps.shape[:3]
    return (np.arange(count)[:, None, None] * height + h.astype(int)) * width + w.astype(int)


# ---- The ops ----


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
    batch = inputs[rows].astype(scale.dtype, order="C")
    if not augment:
        return batch * scale + offset
    batch = first_pass(batch, draws_for(key, clock.epoch, rows), augment, blank=-offset / scale)
    where = sampling(batch.shape[1:3], rows, clock.epoch, augment, key)
    read = bilinear if augment.crop else nearest
    batch = read(batch, where.down[:, :, None], where.across[:, None]) * scale + offset
    outside = where.outside_down[:, :, None] | where.outside_across[:, None]
    cut_out = where.cut_down[:, :, None] & where.cut_across[:, None]
    batch[outside | cut_out] = 0
    return batch


def gather_targets(targets: np.ndarray, order: np.ndarray, count: int, clock: Tick) -> np.ndarray:
    return targets[order[clock.position : clock.position + count]]


def gather_masks(
    masks: np.ndarray, order: np.ndarray, count: int, clock: Tick, augment: Augment, key: int
) -> np.ndarray:
    rows = order[clock.position : clock.position + count]
    if not augment.moves:
        return masks[rows]
    batch = first_pass_of_masks(masks[rows], draws_for(key, clock.epoch, rows), augment)
    # What a shift uncovers has no label, even where the image shows a reflection.
    where = sampling(batch.shape[1:], rows, clock.epoch, replace(augment, fill="zero"), key)
    batch = nearest(batch, where.down[:, :, None], where.across[:, None])
    batch[where.outside_down[:, :, None] | where.outside_across[:, None]] = IGNORED
    return batch


def mix(
    batch: np.ndarray,
    order: np.ndarray,
    clock: Tick,
    augment: Augment,
    key: int,
    shares: np.ndarray,
    size: Pair,
) -> np.ndarray:
    """Mixup and cutmix: sample n takes in a part of sample N − 1 − n."""
    height, width = size
    draws = draws_for(key, clock.epoch, order[clock.position : clock.position + len(batch)])
    mixed = batch.copy()
    for n, (coin, entry, down, across) in enumerate(draws[:, 14:].tolist()):
        other = batch[-1 - n]
        cuts = coin % 2 if augment.mixup and augment.cutmix else int(augment.cutmix > 0)
        part = int(shares[cuts, entry % TABLE_SIZE])
        high = (height * part + ONE // 2) // ONE
        wide = (width * part + ONE // 2) // ONE
        if cuts and batch.ndim > 2:
            top = down % (height - high + 1)
            left = across % (width - wide + 1)
            box = np.s_[top : top + high, left : left + wide]
            mixed[n][box] = other[box]
        else:  # mixup, or the targets of cutmix, which follow the box's share of the area
            share = high * wide / (height * width) if cuts else part / ONE
            mixed[n] = batch[n] + share * (other - batch[n])
    return mixed
