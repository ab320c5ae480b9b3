"""Arrays as pictures: images, filters and feature maps, alone or side by side on a sheet.

A picture is uint8 of shape (H, W, 3).
"""

import io
import math
import os
import sys
import threading
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from types import ModuleType

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from cnnlab.support.errors import RunError
from cnnlab.support.files import write_atomically
from cnnlab.support.log import warn

TILE = 128  # pixels along a picture's longer side, give or take
GAP = 6
CHART = "chart"  # the title of a PNG of lines and letters on white


def of_images(x: np.ndarray, like: np.ndarray | None = None) -> np.ndarray:
    """Pictures of a batch (N, H, W, C). The images `like` say which values are black and white."""
    black, white = _pixel_range(x if like is None else like)
    # One at a time, as a batch of large images would take much memory as floats.
    return np.array([_as_rgb((one.astype(np.float64) - black) / (white - black)) for one in x])


def _pixel_range(x: np.ndarray) -> tuple[float, float]:
    if x.dtype == np.uint8:
        return 0, 255
    return min(float(x.min()), 0), max(float(x.max()), 1)


def of_filters(weights: np.ndarray) -> np.ndarray:
    """Pictures of filters (K, H, W, C). Zero is mid-grey, and each one's largest weight is ±½."""
    largest = np.abs(weights).max(axis=(1, 2, 3), keepdims=True)
    return _as_rgb(0.5 + 0.5 * weights / np.where(largest > 0, largest, 1))


def _as_rgb(shades: np.ndarray) -> np.ndarray:
    """From 0-1. Channels that are not red, green and blue are averaged into grey."""
    if shades.shape[-1] != 3:
        shades = shades.mean(axis=-1, keepdims=True).repeat(3, axis=-1)
    return np.rint(255 * shades.clip(0, 1)).astype(np.uint8)


def of_maps(maps: np.ndarray) -> np.ndarray:
    """A picture of each channel of (H, W, C), from its lowest value (dark) to its highest."""
    maps = np.moveaxis(maps, -1, 0).astype(np.float64)
    over = (1, 2) if maps[0].size > 1 else None  # single values can only be compared to each other
    low = maps.min(axis=over, keepdims=True)
    spread = np.ptp(maps, axis=over, keepdims=True)
    return colour((maps - low) / np.where(spread > 0, spread, 1), "viridis")


def colour(shares: np.ndarray, palette: str) -> np.ndarray:
    return import_matplotlib().colormaps[palette](shares, bytes=True)[..., :3]


def overlay(picture: np.ndarray, heat: np.ndarray) -> np.ndarray:
    """The heat, stretched smoothly over the picture: from blue for none to red for the most."""
    height, width = picture.shape[:2]
    shares = (heat / (heat.max() or 1)).astype(np.float32)
    stretched = Image.fromarray(shares).resize((width, height), Image.Resampling.BILINEAR)
    colours = colour(np.asarray(stretched), "turbo")
    return np.rint(0.55 * picture + 0.45 * colours).astype(np.uint8)


def resized(picture: np.ndarray, side: int = TILE) -> np.ndarray:
    """About `side` pixels long. A small picture's pixels become sharp, equal squares."""
    height, width = picture.shape[:2]
    times = side // max(height, width)
    if times >= 1:
        return picture.repeat(times, axis=0).repeat(times, axis=1)
    smaller = Image.fromarray(picture)
    smaller.thumbnail((side, side))
    return np.asarray(smaller)


def sheet(pictures: np.ndarray, columns: int = 8, side: int = TILE) -> np.ndarray:
    """The pictures in rows on white."""
    tiles = [resized(picture, side) for picture in pictures]
    height, width = tiles[0].shape[:2]
    rows = math.ceil(len(tiles) / columns)
    page = np.full((rows * (height + GAP) - GAP, columns * (width + GAP) - GAP, 3), 255, np.uint8)
    for index, tile in enumerate(tiles):
        top = index // columns * (height + GAP)
        left = index % columns * (width + GAP)
        page[top : top + height, left : left + width] = tile
    return page


def as_png(picture: np.ndarray) -> bytes:
    file = io.BytesIO()
    info = PngInfo()
    info.add_text("Software", "cnnlab")
    Image.fromarray(picture).save(file, "PNG", pnginfo=info)
    return file.getvalue()


def is_ours(png: Path) -> bool:
    """Whether `as_png` made the file, here or in charts.py."""
    with png.open("rb") as file:
        return b"Software\0cnnlab" in file.read(100)


def is_chart(png: bytes) -> bool:
    return f"Title\0{CHART}".encode() in png[:200]


def save(folder: Path | None, name: str, png: bytes) -> bytes:
    """Writes NAME.png if there is a folder for it, and hands the PNG back for a page to show."""
    if folder is None:
        return png
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise RunError(f"{folder}: cannot be a folder for pictures: {error.strerror}.") from error
    write_atomically(folder / f"{name}.png", png)
    return png


def offer(folder: Path | None, name: str, png: bytes) -> bytes:
    """As `save`, under a name that a user may have given a plot of their own, which then stays."""
    file = folder / f"{name}.png" if folder else None
    if file and file.is_file() and not is_ours(file):
        warn(f"note: {file} is not cnnlab's, so it is left as it is")
        return png
    return save(folder, name, png)


# ---- matplotlib ----


_IMPORTING = threading.Lock()


def import_matplotlib() -> ModuleType:
    """Imports it, whatever backend the environment asks for. Our plots use none.

    Jupyter sets MPLBACKEND for the commands that it starts, which may run in another Python.
    If that one lacks Jupyter's backend, a plain `import matplotlib` fails.
    """
    with _IMPORTING:
        if "matplotlib" in sys.modules or "MPLBACKEND" not in os.environ:
            return import_module("matplotlib")
        backend = os.environ.pop("MPLBACKEND")
        try:
            matplotlib = import_module("matplotlib")
        finally:
            os.environ["MPLBACKEND"] = backend
        with suppress(ValueError):  # where it does exist, the user's own plots still get it
            matplotlib.rcParams["backend"] = backend
        return matplotlib
