"""Masks for people to look at: in colours that can be told apart, and laid over their photos."""

import io
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np

from cnnlab.backends.types import IGNORED

MARK = "cnnlab mask"
VALUES = "mask_values"  # the name of a note in the file
NO_LABEL = (255, 255, 255)
OPACITY = 0.5
BAND_PIXELS = 1 << 20


def palette(own: Sequence[str] | None = None) -> np.ndarray:
    """uint8 (256, 3), by class. `own` are the training masks' colours, such as "#804080"."""
    colours = _distinct_colours().copy()
    for label, text in enumerate(own or ()):
        colours[label] = list(bytes.fromhex(text.removeprefix("#")))
    return colours


@cache
def _distinct_colours() -> np.ndarray:
    """Black, for the background. Then each is the colour that looks least like any before it.

    This is the method of Glasbey, van der Heijden, Toh and Gray (2007).
    """
    levels = np.linspace(0, 255, 12).round()
    candidates = np.stack(np.meshgrid(levels, levels, levels), axis=-1).reshape(-1, 3)
    looks = _cielab(candidates)
    colours = [np.zeros(3)]
    nearest = np.linalg.norm(looks - _cielab(np.array([NO_LABEL])), axis=1)
    nearest[looks[:, 0] < 35] = 0  # dark ones would be lost on a photo
    while len(colours) < IGNORED:
        nearest = np.minimum(nearest, np.linalg.norm(looks - _cielab(colours[-1][None]), axis=1))
        colours.append(candidates[nearest.argmax()])
    return np.array([*colours, NO_LABEL], np.uint8)


def _cielab(colours: np.ndarray) -> np.ndarray:
    """sRGB (N, 3) as lightness and two hues, where distance is how unlike two colours look."""
    to_xyz = np.array([[0.434, 0.376, 0.190], [0.213, 0.715, 0.072], [0.018, 0.109, 0.873]])
    xyz = (colours / 255) ** 2.2 @ to_xyz.T  # each as a share of white's
    x, y, z = np.where(xyz > 0.008856, np.cbrt(xyz), 7.787 * xyz + 16 / 116).T
    return np.stack([116 * y - 16, 500 * (x - y), 200 * (y - z)], axis=1)


def overlay(photo: np.ndarray, mask: np.ndarray, colours: np.ndarray) -> np.ndarray:
    """uint8 (H, W, 3), of a photo (H, W, 1 or 3). Pixels without a label stay as they are."""
    shown = np.empty((*mask.shape, 3), np.uint8)
    band = max(BAND_PIXELS // mask.shape[1], 1)
    for first in range(0, len(mask), band):
        rows = slice(first, first + band)
        opacity = np.float32(OPACITY) * (mask[rows, :, None] != IGNORED)
        shown[rows] = np.rint((1 - opacity) * photo[rows] + opacity * colours[mask[rows]])
    return shown


def as_png(mask: np.ndarray, colours: np.ndarray, values: Sequence[int | str] = ()) -> bytes:
    """A program that reads it gets the classes, and a viewer shows their colours.

    It notes the `values` that stood for those classes, so that it can join such masks as a label.
    """
    from PIL import Image, PngImagePlugin

    file = io.BytesIO()
    info = PngImagePlugin.PngInfo()
    info.add_text("Software", MARK)
    if values:
        info.add_text(VALUES, " ".join(map(str, values)))
    picture = Image.fromarray(mask)
    picture.putpalette(colours.tobytes())
    picture.save(file, "PNG", pnginfo=info)
    return file.getvalue()


def as_jpeg(photo: np.ndarray) -> bytes:
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(photo).save(file, "JPEG", quality=90, comment=f"Software\0{MARK}")
    return file.getvalue()


def is_predicted(path: Path) -> bool:
    """Whether `as_png` or `as_jpeg` made the file."""
    with suppress(OSError), path.open("rb") as file:
        return f"Software\0{MARK}".encode() in file.read(1000)
    return False
