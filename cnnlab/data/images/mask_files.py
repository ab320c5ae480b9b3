"""A mask's file, and its way to a model's size. Class numbers are never interpolated."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cnnlab.backends.types import IGNORED, Shape
from cnnlab.data.images import decoding, mask_drawing
from cnnlab.data.images.reading import Fitting, timm_place
from cnnlab.support.errors import InputError

Box = tuple[slice, slice]

VERSION = 4  # raise it whenever a change here or in mask_values.py gives other masks or facts
SAMPLED_PIXELS = 1 << 20  # that tell how flat a large mask is
NEARLY = 8  # neighbours that differ by no more are in one flat area
MOST_FLAT = 128  # the colours that are noted of a mask that has very many
FEW = 16  # blurred edges have more values than this, unless they are very regular
REACH = 3  # the pixels over which an edge may be blurred


class Contents(NamedTuple):
    """What a mask's file holds. The lists have an entry for each of its values."""

    kind: str  # grey, bits, alpha, opaque (one grey, with alpha), palette or colour
    numbers: list[int]  # grey values or palette indices
    colours: list[str]
    solid: list[bool]  # whether it fills an area, rather than lines and specks
    flat: list[int]  # how many of its pixels are nearly the same as their neighbours
    is_lossy: bool
    has_spare: bool  # whether it has a full palette, not one that was cut down or padded
    turn: str | None  # its image's, if it may have been drawn on that image's stored pixels
    lies: str  # "upright" or "stored", if its image is turned and their sizes tell
    stands_for: list[str]  # if `predict` wrote it: the value that each index had in training masks


def read(path: Path, image: Path) -> tuple[np.ndarray, Contents]:
    """(H, W) positions in the lists of its contents, or (H, W, 3) if it has too many colours."""
    stored_size, turn = decoding.orientation(image)
    size = decoding.turned_size(stored_size, turn)
    file, own_turn = decoding.as_stored(path)
    picture = decoding.turned(file, own_turn)
    turn = None if own_turn else turn
    if picture.size not in (size, stored_size if turn else size):
        sizes = "is {}×{}, but its image is {}×{}".format(*picture.size, *size)
        raise InputError(f"The mask {path} {sizes}.")
    lies = ""
    if turn and size != stored_size:
        lies = "upright" if picture.size == size else "stored"
    is_lossy = _is_lossy(file, path)
    kind, values = _values(picture, file.format, is_lossy)
    if values.dtype.kind == "f" and not (np.isfinite(values) & (values == np.round(values))).all():
        raise InputError(f"The mask {path} holds other values than whole numbers.")
    codes = _packed(values) if kind == "colour" else values
    # Each value begins a run of equal ones somewhere, and those are far fewer than the pixels.
    distinct = np.union1d(codes[:, 0], codes[:, 1:][codes[:, 1:] != codes[:, :-1]])
    if len(distinct) > 256 and kind != "colour":
        raise InputError(f"The mask {path} holds {len(distinct):,} values, which is too many.")
    solid, flat = _areas(codes, values, distinct)
    if len(distinct) > 256:
        kept, flat = _commonest(distinct, flat)
        distinct = distinct[kept]
        solid = solid[kept]
    else:
        values = np.stack([np.searchsorted(distinct, row).astype(np.uint8) for row in codes])
    numbers = distinct.astype(int).tolist()
    palette = bytes(picture.getpalette() or []) if kind == "palette" else b""
    colours = ["#" + palette.ljust(768, b"\0")[3 * n : 3 * n + 3].hex() for n in numbers if palette]
    if kind == "colour":
        colours = [f"#{code:06x}" for code in numbers]
        numbers = []
    lists = numbers, colours, solid.tolist(), flat.tolist()
    has_spare = len({palette[n : n + 3] for n in range(0, len(palette), 3)}) > 128
    noted = file.info.get(mask_drawing.VALUES, "").split()
    is_intact = has_spare and set(numbers) <= {*range(len(noted)), IGNORED}
    return values, Contents(
        kind, *lists, is_lossy, has_spare, turn, lies, noted if is_intact else []
    )


def _values(picture: Any, file_format: str | None, is_lossy: bool) -> tuple[str, np.ndarray]:
    """Its kind, and (H, W) numbers or (H, W, 3) colours."""
    if picture.mode == "1":
        return "bits", np.asarray(picture.convert("L")) // 255
    if picture.mode == "P" and not _is_grey(picture, file_format):
        return "palette", np.asarray(picture)
    if len(picture.getbands()) == 1:
        return "grey", np.asarray(picture.convert("L") if picture.mode == "P" else picture)
    has_alpha = picture.mode in ("RGBA", "LA", "PA")
    pixels = np.asarray(picture.convert("RGBA" if has_alpha else "RGB"))
    alpha = pixels[..., 3:]
    is_one_colour = has_alpha and not np.ptp(pixels[..., 1])
    is_unset = not (is_one_colour or alpha.any()) and pixels.max() < 64  # as a script may leave it
    if has_alpha and not is_unset:  # what is transparent counts as black, whatever lies under it
        is_soft = np.count_nonzero(picture.getchannel("A").histogram()) > FEW
        pixels = pixels[..., :3] * (alpha > (alpha.max() // 2 if is_soft else 0))
    red, green, blue = (pixels[..., channel] for channel in range(3))
    tint = np.maximum(np.maximum(red, green), blue) - np.minimum(np.minimum(red, green), blue)
    if tint.max() > (2 * NEARLY if is_lossy else 0):
        return "colour", pixels[..., :3]
    if not alpha.any() or (green.any() and not is_one_colour):  # a paint program saves grey so too
        return "grey", green
    return ("alpha", alpha[..., 0]) if np.ptp(alpha) else ("opaque", green)


def _is_grey(picture: Any, file_format: str | None) -> bool:
    """Whether its palette is surely only a way to store grey, so that its indices mean nothing."""
    palette = np.reshape(picture.getpalette(), (-1, 3))
    is_black_and_white = set(palette.flat) <= {0, 255} and [*palette[:, 0]].count(255) == 1
    return not np.ptp(palette, axis=1).any() and (file_format == "GIF" or is_black_and_white)


def _is_lossy(file: Any, path: Path) -> bool:
    if file.format == "WEBP":
        return b"VP8L" not in path.read_bytes()  # the name of its lossless part
    return file.format in ("JPEG", "AVIF", "HEIF") or "jpeg" in str(file.info.get("compression"))


def _packed(colours: np.ndarray) -> np.ndarray:
    """(H, W, 3) → (H, W), as 0xRRGGBB."""
    codes = np.zeros(colours.shape[:2], np.uint32)
    for channel in range(3):
        codes <<= 8
        codes |= colours[..., channel]
    return codes


def _areas(codes: np.ndarray, values: np.ndarray, distinct: np.ndarray) -> tuple[np.ndarray, ...]:
    """`solid` and `flat` of each distinct code. Of a large mask, only some rows are looked at."""
    rows = np.arange(0, len(codes), codes.size // SAMPLED_PIXELS + 1)
    places = np.searchsorted(distinct, codes[rows])
    steps = _steps(values, rows)
    every, inside, flat = (
        np.bincount(places[steps <= most], minlength=len(distinct)) for most in (np.inf, 0, NEARLY)
    )
    return (4 * inside >= every) & (inside > 0), flat


def _commonest(colours: np.ndarray, flat: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The positions of a few colours that stand for all similar ones, and the sums of `flat`."""
    order = np.argsort(-flat, kind="stable")
    _, first, group = np.unique(colours[order] & 0xF0F0F0, return_index=True, return_inverse=True)
    sums = np.bincount(group, flat[order]).astype(int)
    largest = np.argsort(-sums, kind="stable")[:MOST_FLAT]
    return order[first[largest]], sums[largest]


def _steps(pixels: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """For each pixel of those rows, the most by which it differs from one of its 4 neighbours."""
    pixels = np.atleast_3d(pixels)
    steps = np.zeros((len(rows), pixels.shape[1]), np.float32)
    for plane in np.moveaxis(pixels, 2, 0):
        own = plane[rows].astype(np.float32)
        beside = np.pad(own, [(0, 0), (1, 1)], "edge")
        above, below = (plane[(rows + step).clip(0, len(plane) - 1)] for step in (-1, 1))
        for other in above, below, beside[:, :-2], beside[:, 2:]:
            np.maximum(steps, np.abs(own - other), out=steps)
    return steps


def nearest_levels(pixels: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """(H, W) positions in `levels` (K, 3), for the blurred colours (H, W, 3).

    An edge from black to white passes through grey, which may be a third class. So a pixel that
    lies between flat areas of two classes or more chooses only among those.
    """
    anywhere = _nearest(pixels, levels, [True] * len(levels))
    if len(levels) < 3:
        return anywhere
    is_flat = _steps(pixels, np.arange(len(pixels))) <= 2 * NEARLY
    is_near = [_widened(is_flat & (anywhere == level)) for level in range(len(levels))]
    is_between = (np.sum(is_near, axis=0, dtype=np.uint8) > 1) & ~is_flat
    anywhere[is_between] = _nearest(pixels[is_between], levels, [n[is_between] for n in is_near])
    return anywhere


def _nearest(pixels: np.ndarray, levels: np.ndarray, allowed: list[Any]) -> np.ndarray:
    best = np.zeros(pixels.shape[:-1], np.uint8)
    least = np.full(best.shape, np.inf, np.float32)
    for position, level in enumerate(levels.astype(np.float32)):
        distance = sum(np.square(pixels[..., channel] - level[channel]) for channel in range(3))
        is_better = (distance < least) & allowed[position]
        best[is_better] = position
        np.copyto(least, distance, where=is_better)
    return best


def _widened(area: np.ndarray) -> np.ndarray:
    """By REACH pixels on every side."""
    for _ in range(REACH):
        area[1:] |= area[:-1]
        area[:-1] |= area[1:]
        area[:, 1:] |= area[:, :-1]
        area[:, :-1] |= area[:, 1:]
    return area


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
