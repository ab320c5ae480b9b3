"""Pictures of four shapes, drawn on the spot: a data set that needs no download.

Each shape is a function that gives a point's distance outside its outline, negative inside. To
draw one anywhere, at any size and angle, move the pixels into the shape's own coordinates (u, v)
and paint those at a negative distance. Since colour and place say nothing about the class, a
linear classifier does little better than guessing, while a small CNN learns it in seconds.
"""

import numpy as np

from cnnlab.data.dataset import Dataset, Split
from cnnlab.data.sources.base import DataSource, Request
from cnnlab.support.errors import OptionError

SIDE = 32
TRAIN_SIZE = 8_000
TEST_SIZE = 2_000
SEED = 2009  # not the config's seed: every run is to see the same pictures


def _circle(u: np.ndarray, v: np.ndarray) -> np.ndarray:
    return np.sqrt(u * u + v * v) - 0.85


def _square(u: np.ndarray, v: np.ndarray) -> np.ndarray:
    return np.maximum(abs(u), abs(v)) - 0.7


def _triangle(u: np.ndarray, v: np.ndarray) -> np.ndarray:
    """The base, and two sides that mirror each other and lean in by 30°."""
    return np.maximum(v, (3**0.5 * abs(u) - v) / 2) - 0.5


def _cross(u: np.ndarray, v: np.ndarray) -> np.ndarray:
    """Two bars: a point is near one of the axes, and not too far along it."""
    across = np.minimum(abs(u), abs(v))
    along = np.maximum(abs(u), abs(v))
    return np.maximum(across - 0.25, along - 0.95)


# Each fits inside the circle of radius 1.
OUTLINES = {"circle": _circle, "square": _square, "triangle": _triangle, "cross": _cross}


class Shapes(DataSource, kind="shapes"):
    """Four generated shapes, which need no download."""

    offers = ("masks",)

    def check(self) -> None:
        super().check()
        if self.path is not None:
            raise OptionError("shapes is generated, so it takes no path.", "path")

    def load(self, request: Request) -> Dataset:
        """Balanced training and test sets of uint8 images (N, 32, 32, 3), the same every time."""
        with_masks = self.targets == "masks"
        train_rng, test_rng = np.random.default_rng(SEED).spawn(2)
        return Dataset(
            train=_draw_split(TRAIN_SIZE, train_rng, with_masks),
            test=_draw_split(TEST_SIZE, test_rng, with_masks),
            classes=["background", *OUTLINES] if with_masks else list(OUTLINES),
        )


def _draw_split(size: int, rng: np.random.Generator, with_masks: bool) -> Split:
    """The classes take turns, so that the first n images are balanced too."""
    labels = np.arange(size, dtype=np.int32) % len(OUTLINES)
    images = np.empty((size, SIDE, SIDE, 3), np.uint8)
    masks = np.empty((size, SIDE, SIDE), np.uint8)
    for label, outline in enumerate(OUTLINES.values()):
        places = np.flatnonzero(labels == label)
        for chunk in np.array_split(places, size // 200):  # small enough to stay in the CPU's cache
            u, v, radius = _random_pose(len(chunk), rng)
            distance = outline(u, v) * radius  # in pixels
            # A pixel that the outline runs through is partly covered, which smooths the edge.
            images[chunk] = _paint(np.clip(0.5 - distance, 0, 1), rng)
            masks[chunk] = (distance < 0) * np.uint8(label + 1)
    return Split(images, masks if with_masks else labels)


def _random_pose(n: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each pixel's coordinates u and v (n, H, W) in n shapes, and their radii (n, 1, 1)."""
    radius = _uniform(rng, 10.5, 14, (n, 1, 1))
    angle = _uniform(rng, 0, 2 * np.pi, (n, 1, 1))
    centre_x, centre_y = _uniform(rng, -1, 1, (2, n, 1, 1)) * (SIDE / 2 - radius)  # never cut off

    pixels = np.arange(SIDE, dtype=np.float32) - (SIDE - 1) / 2
    x = (pixels[None, :] - centre_x) / radius
    y = (pixels[:, None] - centre_y) / radius
    cos = np.cos(angle)
    sin = np.sin(angle)
    return x * cos + y * sin, y * cos - x * sin, radius


def _paint(coverage: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Images (n, H, W, 3) from the share (n, H, W) of each pixel that the shape covers."""
    n = len(coverage)
    # One colour is dark and one light, so that the shape shows; either may be the background.
    dark = _uniform(rng, 15, 110, (n, 3, 1, 1))
    light = _uniform(rng, 145, 240, (n, 3, 1, 1))
    on_dark = rng.random((n, 1, 1, 1)) < 0.5
    background = np.where(on_dark, dark, light)
    foreground = np.where(on_dark, light, dark)

    planes = background + coverage[:, None] * (foreground - background)  # (n, 3, H, W)
    # The colours above leave room for this noise within 0-255.
    planes += _uniform(rng, 0, 15, (n, 1, 1, 1)) * _uniform(rng, -1, 1, planes.shape)
    return planes.astype(np.uint8).transpose(0, 2, 3, 1)


def _uniform(
    rng: np.random.Generator, low: float, high: float, shape: tuple[int, ...]
) -> np.ndarray:
    """Like rng.uniform, but in float32, which halves the time to draw the set."""
    return low + (high - low) * rng.random(shape, np.float32)
