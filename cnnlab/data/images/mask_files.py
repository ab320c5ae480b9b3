"""A mask's file, and its way to a model's size. Class numbers are never interpolated."""

from pathlib import Path
from typing import Any

import numpy as np

from cnnlab.backends.types import IGNORED, Shape
from cnnlab.data.images import decoding
from cnnlab.data.images.reading import Fitting, timm_place
from cnnlab.support.errors import InputError

Box = tuple[slice, slice]


def read(path: Path, size: tuple[int, int]) -> np.ndarray:
    """(H, W): grey values, palette indices or bits. `size` is its image's width and height."""
    picture = decoding.as_stored(path)
    values = np.asarray(picture.convert("L") if _is_grey(picture, path) else picture)
    problem = ""
    if picture.mode in ("RGB", "RGBA", "LA"):  # a paint program saves grey in this way too
        colours = values[..., : 1 if picture.mode == "LA" else 3]
        values = values[..., 0]
        if (colours != values[..., None]).any():
            problem = "is in colour. Save class numbers, as grey values or palette indices"
        elif "A" in picture.mode and not np.ptp(values) and np.ptp(np.asarray(picture)[..., -1]):
            problem = "differs only in its transparency. Save class numbers as grey values"
    if _is_lossy(path):
        problem = "is a JPEG or the like, which blurs class numbers. Save its original as PNG"
    elif picture.size != size:
        problem = "is {}×{}, but its image is {}×{}".format(*picture.size, *size)
    elif values.ndim != 2 or (values != values.astype(np.uint8)).any():
        problem = "holds other values than whole numbers from 0 to 255"
    if problem:
        raise InputError(f"The mask {path} {problem}.")
    return values != 0 if picture.mode == "1" else values.astype(np.uint8)


def _is_grey(picture: Any, path: Path) -> bool:
    """Whether its palette is only a way to store grey, so that its indices mean nothing."""
    if picture.mode != "P":
        return False
    palette = np.reshape(picture.getpalette(), (-1, 3))
    is_black_and_white = set(palette.flat) <= {0, 255} and [*palette[:, 0]].count(255) == 1
    return not np.ptp(palette, axis=1).any() and (
        path.suffix.lower() == ".gif" or is_black_and_white
    )


def _is_lossy(path: Path) -> bool:
    if path.suffix.lower() == ".webp":
        return b"VP8L" not in path.read_bytes()  # the name of its lossless part
    return path.suffix.lower() in (".jpg", ".jpeg", ".jfif", ".avif", ".heic", ".heif")


def fitted(mask: np.ndarray, size: Shape, how: Fitting) -> tuple[np.ndarray, Box]:
    """As its image is fitted to that height and width, and the part that is not padding."""
    axes = zip(size, place(mask.shape, size, how), strict=True)
    places = [(np.arange(new) + 0.5 - start) / scale for new, (start, scale) in axes]
    return _sampled(mask, places, IGNORED)


def place(old: Shape, new: Shape, how: Fitting) -> list[tuple[float, float]]:
    """For each axis, (start, scale): the image's place p lies at start + scale · p in the input."""
    scales = [n / o for o, n in zip(old, new, strict=True)]
    match how.fit:
        case "stretch":
            return [(0, scale) for scale in scales]
        case "tiles":  # one tile stands for them all
            return [(-(max(o - n, 0) // 2), 1) for o, n in zip(old, new, strict=True)]
        case "crop":
            scale = max(scales) / how.central_share
            return [((n - scale * o) / 2, scale) for o, n in zip(old, new, strict=True)]
        case "pad":  # to whole pixels
            sides = [max(round(min(scales) * o), 1) for o in old]
            return [((n - s) // 2, s / o) for o, n, s in zip(old, new, sides, strict=True)]
    axes = zip(old, timm_place(old, new, how), strict=True)
    return [(start, side / o) for o, (side, start) in axes]


def _sampled(mask: np.ndarray, places: list[np.ndarray], outside: int) -> tuple[np.ndarray, Box]:
    """The mask's cells at rising places along each axis, and the part that lies inside it."""
    rows, columns = places
    down = slice(*np.searchsorted(rows, [0, mask.shape[0]]))
    across = slice(*np.searchsorted(columns, [0, mask.shape[1]]))
    result = np.full((len(rows), len(columns)), outside, np.uint8)
    result[down, across] = mask[rows[down].astype(int)][:, columns[across].astype(int)]
    return result, (down, across)
