"""From the maps that a model gives, to a mask of the image's own size.

Each pixel's class is chosen last, from probabilities that have been enlarged or blended. To enlarge
the chosen classes instead would give every edge steps. The work goes a band of rows at a time, as
the probabilities of a large image would take gigabytes.
"""

from collections import deque
from collections.abc import Callable
from itertools import product
from typing import NamedTuple

import numpy as np

from cnnlab.backends.types import IGNORED, Shape
from cnnlab.data import windows
from cnnlab.data.images import mask_files
from cnnlab.data.images.reading import Fitting

BAND_VALUES = 1 << 21


def as_masks(probabilities: np.ndarray) -> np.ndarray:
    """(…, K) → (…). A single probability is that of the second of two classes."""
    if probabilities.shape[-1] == 1:
        return (probabilities[..., 0] > 0.5).astype(np.uint8)
    return probabilities.argmax(axis=-1).astype(np.uint8)


class Assembly:
    """Takes an image's map, or those of its tiles in turn, and makes its mask of `size` (H, W)."""

    def __init__(self, size: Shape, inputs: Shape, how: Fitting) -> None:
        self._geometry = size, inputs[:2], how
        self._blend = Blend(size, inputs[:2], as_masks) if how.is_tiled else None

    def add(self, p: np.ndarray) -> np.ndarray | None:
        """The mask, once it has all its maps. What a crop kept from the model is IGNORED."""
        return self._blend.add(p) if self._blend else _enlarged(p, *self._geometry)


# ---- One map for the whole image ----


class Between(NamedTuple):
    """Along one axis: each of an image's pixels lies between two of a map's."""

    before: np.ndarray
    after: np.ndarray
    share: np.ndarray  # of the way from one to the other
    is_unseen: np.ndarray

    @classmethod
    def of(cls, pixels: int, start: float, scale: float, inputs: int, cells: int) -> "Between":
        in_input = start + scale * (np.arange(pixels) + 0.5)
        places = (in_input * cells / inputs - 0.5).clip(0, cells - 1)
        before = places.astype(int)
        share = (places - before).astype(np.float32)
        is_unseen = (in_input < 0) | (in_input >= inputs)
        return cls(before, np.minimum(before + 1, cells - 1), share, is_unseen)


def _enlarged(p: np.ndarray, size: Shape, inputs: Shape, how: Fitting) -> np.ndarray:
    """Bilinearly. A class that wins in all four cells around a pixel wins in any blend of them.

    So only the pixels near an edge between classes need to be worked out.
    """
    if tuple(size) == inputs == p.shape[:2] and how.central_share == 1:
        return as_masks(p)
    axes = zip(size, mask_files.place(size, inputs, how), inputs, p.shape[:2], strict=True)
    down, across = (Between.of(own, *place, seen, cells) for own, place, seen, cells in axes)
    classes = as_masks(p)
    around = np.pad(classes, (0, 1), "edge")
    is_edge = (around[1:, :-1] != classes) | (around[:-1, 1:] != classes)
    is_edge |= around[1:, 1:] != classes
    mask = classes[down.before][:, across.before]
    band = max(BAND_VALUES // (size[1] * p.shape[-1]), 1)
    for first in range(0, size[0], band):
        h, w = np.nonzero(is_edge[down.before[first : first + band]][:, across.before])
        h += first
        upper, lower = (
            _between(p[row, across.before[w]], p[row, across.after[w]], across.share[w])
            for row in (down.before[h], down.after[h])
        )
        mask[h, w] = as_masks(_between(upper, lower, down.share[h]))
    mask[down.is_unseen] = IGNORED
    mask[:, across.is_unseen] = IGNORED
    return mask


def _between(a: np.ndarray, b: np.ndarray, share: np.ndarray) -> np.ndarray:
    return a + share[:, None] * (b - a)


# ---- A map for each tile ----


class Blend:
    """Each pixel gets a weighted mean over the tiles that hold it, of which `keep` keeps a part."""

    def __init__(self, size: Shape, tile: Shape, keep: Callable[[np.ndarray], np.ndarray]) -> None:
        self._size = size
        self._keep = keep
        self._down = _weights(size[0], tile[0])
        self._across = _weights(size[1], tile[1])
        self._corners = deque(product(self._down, self._across))  # of the tiles that are to come
        self._kept: list[np.ndarray] = []  # of the rows that are finished
        self._sums = np.empty(0)  # (a tile's height, W, K), from the top of this row of tiles

    def add(self, p: np.ndarray) -> np.ndarray | None:
        top, left = self._corners.popleft()
        weights = np.outer(self._down[top], self._across[left])
        height, width = weights.shape
        if top == left == 0:
            self._sums = np.zeros((height, self._size[1], p.shape[-1]), np.float32)
        self._sums[:, left : left + width] += weights[..., None] * p[:height, :width]
        next_top = self._corners[0][0] if self._corners else self._size[0]
        if next_top > top:
            self._finish_rows(next_top - top)
        return None if self._corners else np.concatenate(self._kept)

    def _finish_rows(self, count: int) -> None:
        """No later tile holds these, so the sums can move on past them."""
        self._kept.append(self._keep(self._sums[:count]))
        self._sums[:-count] = self._sums[count:]
        self._sums[-count:] = 0


def _weights(size: int, side: int) -> dict[int, np.ndarray]:
    """Along one axis, each tile's by its start. At every pixel they add up to 1.

    A model knows least near a tile's edge, where it sees only half of the surroundings. So a weight
    rises from 0 there as sin², which also makes one tile fade into the next and leaves no seam.
    """
    starts = windows.tile_starts(size, side)
    side = min(side, size)
    rise = np.sin(np.pi * (np.arange(side) + 0.5) / side) ** 2
    totals = np.zeros(size)
    for start in starts:
        totals[start : start + side] += rise
    return {start: (rise / totals[start : start + side]).astype(np.float32) for start in starts}
