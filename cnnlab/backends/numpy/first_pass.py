"""The augmentations that come first: colour, the vertical flip and rotation (augmentation.py)."""

import numpy as np

from cnnlab.backends.augmentation import LUMA, Augment
from cnnlab.backends.types import IGNORED
from cnnlab.support.randomness import random_bits


def draws_for(key: int, epoch: int, rows: np.ndarray) -> np.ndarray:
    """(N, 18): each image's random numbers."""
    image_keys = random_bits(random_bits(key, epoch), rows)
    return random_bits(image_keys[:, None], np.arange(18)).astype(np.int64)


def of_images(images: np.ndarray, draws: np.ndarray, how: Augment, blank: np.ndarray) -> np.ndarray:
    """For floats, which it may overwrite. `blank` is the colour that normalising turns into 0."""
    if how.recolours:
        images = _recoloured(images, draws, how)
    _flip(images, draws, how)
    return _rotated(images, draws, how, blank) if how.rotate else images


def of_masks(masks: np.ndarray, draws: np.ndarray, how: Augment) -> np.ndarray:
    _flip(masks, draws, how)
    if not how.rotate:
        return masks
    count, height, width = masks.shape
    h, w = (np.floor(one + 0.5).astype(int) for one in _turned(height, width, draws, how))
    seen = masks[np.arange(count)[:, None, None], h.clip(0, height - 1), w.clip(0, width - 1)]
    return np.where((h >= 0) & (h < height) & (w >= 0) & (w < width), seen, np.uint8(IGNORED))


def _around(strength: float, draw: np.ndarray) -> np.ndarray:
    """(N, 1, 1)"""
    return strength * (2 * draw[:, None, None] / 2**32 - 1)


def _flip(maps: np.ndarray, draws: np.ndarray, how: Augment) -> None:
    if how.flip_vertical:
        odd = draws[:, 9] % 2 == 1
        maps[odd] = maps[odd, ::-1]


def _recoloured(images: np.ndarray, draws: np.ndarray, how: Augment) -> np.ndarray:
    """All three changes are linear, and come to a small matrix and a number for each image."""
    count, channels = len(images), images.shape[-1]
    strengths = {11: how.brightness, 12: how.contrast, 13: how.saturation}
    b, c, s = (1 + _around(strength, draws[:, i]) for i, strength in strengths.items())
    grey = np.array(LUMA if channels == 3 else [1 / channels] * channels, images.dtype)
    pixels = images.reshape(count, -1, channels)
    mean = (pixels @ grey).mean(axis=1)[:, None, None]
    pixels = pixels @ (b * c * (s * np.eye(channels) + (1 - s) * grey[:, None])).astype(grey.dtype)
    pixels += (b * (1 - c) * mean).astype(grey.dtype)
    return pixels.reshape(images.shape)


def _turned(
    height: int, width: int, draws: np.ndarray, how: Augment, dtype: type = np.float64
) -> list[np.ndarray]:
    """The row and the column (N, H, W) that each pixel shows, as fractions."""
    angle = np.radians(_around(how.rotate, draws[:, 10]))
    middle_h, middle_w = (height - 1) / 2, (width - 1) / 2
    y, x = np.arange(height)[:, None] - middle_h, np.arange(width) - middle_w
    cos, sin = np.cos(angle), np.sin(angle)
    terms = (middle_h + cos * y, sin * x), (middle_w - sin * y, cos * x)
    return [down.astype(dtype) + across.astype(dtype) for down, across in terms]


def _rotated(images: np.ndarray, draws: np.ndarray, how: Augment, blank: np.ndarray) -> np.ndarray:
    """With a border around the image, all four neighbours of any place are there to be read."""
    count, height, width, channels = images.shape
    planes = np.empty((channels, count, height + 3, width + 3), images.dtype)
    planes[...] = blank[:, None, None, None]
    planes[:, :, 1:-2, 1:-2] = np.moveaxis(images, -1, 0)
    h, w = _turned(height, width, draws, how, images.dtype.type)
    h, w = _inside(h, height, how.fill) + 1, _inside(w, width, how.fill) + 1
    top, left, row = np.floor(h), np.floor(w), width + 3
    first = (np.arange(count)[:, None, None] * (height + 3) + top.astype(int)) * row
    first += left.astype(int)
    down, across = h - top, w - left
    for channel, plane in enumerate(planes.reshape(channels, -1)):
        a, b, c, d = (plane[step:].take(first) for step in (0, 1, row, row + 1))
        upper, lower = a + across * (b - a), c + across * (d - c)
        images[..., channel] = upper + down * (lower - upper)
    return images


def _inside(place: np.ndarray, size: int, fill: str) -> np.ndarray:
    """A place from −1 to `size` that shows the same."""
    if fill == "zero":
        return place.clip(-1, size)
    period = max(2 * (size - 1), 1)
    return np.abs(place - period * np.rint(place / period)).clip(0, size - 1)
