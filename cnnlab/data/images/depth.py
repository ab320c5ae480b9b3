"""Bringing pixels of more than 8 bits down to 8, as the file declares them.

Pillow's own conversion would clip 16-bit greys at 255, and leave an almost white picture.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from PIL.Image import Image as Picture
    from PIL.ImageFile import ImageFile

FULL = 65535
DIM = 1 / 8  # of white. Data of 12 bits in a 16-bit file reach 1/16.
BITS_PER_SAMPLE, PHOTOMETRIC, WHITE_IS_ZERO = 258, 262, 0  # TIFF's two tags, and a value
DEEP_COLOUR = re.compile(r"(RGB[AX]?|LA);16([BLN])")  # Pillow's names for such data


@contextmanager
def more_tiffs() -> Iterator[None]:
    """Lets Pillow open deep greys in each byte order, whichever end is white."""
    from PIL.TiffImagePlugin import II, MM, OPEN_INFO

    kinds = {(II, 12): ("I;16", "I;12"), (MM, 12): ("I;16", "I;12"), (MM, 16): ("I;16B", "I;16B")}
    added: dict[Any, tuple[str, str]] = {
        key: modes
        for (order, bits), modes in kinds.items()
        for photometric in (0, 1)
        if (key := (order, photometric, (1,), 1, (bits,), ())) not in OPEN_INFO
    }
    OPEN_INFO.update(added)
    try:
        yield
    finally:
        for key in added:
            OPEN_INFO.pop(key, None)


def to_8_bits(
    file: ImageFile, white_level: int | None, reopen: Callable[[], ImageFile]
) -> tuple[Picture, int | None]:
    """Loads the file. Gives its picture and, if it is deep and dim, its largest value."""
    # Loading forgets how the file stores its pixels.
    stored = _stored_as(file)
    maxval = _netpbm_maxval(file)
    file.load()
    if file.mode.startswith(("I", "F")):
        return _greys(file, white_level, maxval)
    if maxval > 255 and white_level:
        raise ValueError("data.white_level cannot be applied to a colour PPM. Save it as PNG")
    if not DEEP_COLOUR.fullmatch(stored):
        return file, None
    return _colours(file, white_level, reopen)


def _greys(file: ImageFile, white_level: int | None, maxval: int) -> tuple[Picture, int | None]:
    from PIL import Image

    values = np.asarray(file)
    tags = getattr(file, "tag_v2", {})
    if file.mode == "F" or values.min() < 0 or values.max() > FULL:
        raise ValueError("its pixels are neither 8-bit nor 16-bit values")
    white = white_level or (4095 if tags.get(BITS_PER_SAMPLE) == (12,) else FULL)
    stretch = FULL / maxval if maxval and white_level else 1  # Pillow has stretched a PGM's values
    greys = _scaled(values, white * stretch)
    if tags.get(PHOTOMETRIC) == WHITE_IS_ZERO:
        greys = 255 - greys
    if "transparency" in file.info:
        greys[values == file.info["transparency"]] = 255
    largest = int(values.max())
    is_dim = largest < DIM * white * stretch
    return Image.fromarray(greys), round(largest * (maxval or FULL) / FULL) if is_dim else None


def _colours(
    file: ImageFile, white_level: int | None, reopen: Callable[[], ImageFile]
) -> tuple[Picture, int | None]:
    """Pillow keeps only the high byte of a 16-bit colour, which is all that is usually needed."""
    from PIL import Image

    pixels = np.array(file)
    values = pixels[..., :3].astype(np.uint16) << 8
    if white_level:
        pixels[..., :3] = _scaled(values := values | _low_bytes(reopen())[..., :3], white_level)
    largest = int(values.max()) | (0 if white_level else 255)
    picture = Image.fromarray(pixels) if white_level else file
    return picture, largest if largest < DIM * (white_level or FULL) else None


def _low_bytes(file: ImageFile) -> np.ndarray:
    """Told that the bytes lie in the other order, Pillow keeps the other one."""
    channels, order = _stored_as(file).split(";16")
    if channels == "LA":
        raise ValueError("data.white_level cannot be applied to greys with transparency")
    swapped = f"{channels};16{'L' if order == 'B' or order + sys.byteorder == 'Nbig' else 'B'}"
    file.tile = [_with_arguments(tile, (swapped, *_arguments(tile)[1:])) for tile in file.tile]
    return np.asarray(file)


def _scaled(values: np.ndarray, white: float) -> np.ndarray:
    return np.rint(values / np.float32(white / 255)).clip(0, 255).astype(np.uint8)


# Pillow describes each stretch of a file as a tile: (decoder, box, offset, arguments).


def _arguments(tile: Any) -> tuple[Any, ...]:
    return tile[3] if isinstance(tile[3], tuple) else (tile[3],)


def _with_arguments(tile: Any, arguments: tuple[Any, ...]) -> Any:
    return tile._replace(args=arguments) if hasattr(tile, "_replace") else (*tile[:3], arguments)


def _stored_as(file: ImageFile) -> str:
    return str(_arguments(file.tile[0])[0]) if file.tile and _arguments(file.tile[0]) else ""


def _netpbm_maxval(file: ImageFile) -> int:
    """The white that a PGM or PPM declares, or 0 if it is the largest value of its type."""
    declares = file.tile and file.tile[0][0].startswith("ppm") and file.mode != "1"
    return int(_arguments(file.tile[0])[-1]) if declares else 0
