"""Windows of a model's input size, cut from whole pictures that stay on disk.

With `fit: tiles` a picture keeps its own resolution. Training draws windows from it at random, and
scoring and prediction go over a grid of them. Training with `augment.crop` draws them too, from
pictures that are scaled but not yet cut to the input's proportions.
"""

import math
from typing import cast

import numpy as np
from numpy.typing import DTypeLike

from cnnlab.backends.augmentation import Augment
from cnnlab.backends.types import IGNORED, Shape
from cnnlab.data.dataset import Ragged, Rows, Split
from cnnlab.data.holdout import digests
from cnnlab.data.images.reading import Fitting
from cnnlab.support.errors import InputError
from cnnlab.support.randomness import random_bits, stream_key

OVERLAP = 0.25  # the least share of a tile's side that its neighbour covers too


class Windows:
    """Stands in for an array (N, *shape), and cuts only the windows that are asked for.

    Each row of `places` is (the whole's number, top, left). Past the edge lies `outside`.
    """

    def __init__(self, wholes: Ragged, places: np.ndarray, shape: Shape, outside: int) -> None:
        self.wholes = wholes
        self.places = places
        self.outside = outside
        self.shape = (len(places), *shape)
        self.ndim = len(self.shape)
        self.dtype = wholes.dtype
        self.nbytes = math.prod(self.shape) * self.dtype.itemsize

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, some: int | slice | np.ndarray) -> np.ndarray:
        places = self.places[some]
        windows = np.full((*places.shape[:-1], *self.shape[1:]), self.outside, self.dtype)
        for index in np.ndindex(places.shape[:-1]):
            part = self._part(*places[index].tolist())
            windows[index][: part.shape[0], : part.shape[1]] = part
        return windows

    def _part(self, whole: int, top: int, left: int) -> np.ndarray:
        height, width = self.shape[1:3]
        return self.wholes[whole][top : top + height, left : left + width]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def as_array(self) -> np.ndarray:
        """Itself. This tells the type checker that it goes wherever samples are only indexed."""
        return cast(np.ndarray, self)


class MaskWindows(Windows):
    """The masks under those windows. A mask has its own size, where its picture may be scaled."""

    def __init__(self, masks: Ragged, pictures: Windows) -> None:
        super().__init__(masks, pictures.places, pictures.shape[1:3], IGNORED)
        self._pictures = pictures.wholes

    def _part(self, whole: int, top: int, left: int) -> np.ndarray:
        mask = self.wholes[whole]
        picture = self._pictures.shapes[whole][:2]
        axes = zip((top, left), self.shape[1:], picture, mask.shape, strict=True)
        rows, columns = (
            (2 * np.arange(start, min(start + side, scaled)) + 1) * own // (2 * scaled)
            for start, side, scaled, own in axes
        )
        return mask[rows[:, None], columns]


def wholes_of(values: np.ndarray) -> Ragged | None:
    return values.wholes if isinstance(values, Rows) else None


def of_arrays(x: np.ndarray, y: np.ndarray, shape: Shape) -> Split:
    """Images and masks as the wholes. Each one's first tile stands for it."""
    rows = np.arange(len(x))
    pictures, masks = map(_as_ragged, (x, y))
    first = Windows(pictures, np.outer(rows, [1, 0, 0]), shape, 0)
    images = Rows(first[:], rows, digests=digests(x), wholes=pictures)
    targets = Rows(MaskWindows(masks, first)[:], rows, wholes=masks, are_tiles=True)
    return Split(images.as_array(), targets.as_array())


def as_arrays(samples: Split, fitting: Fitting) -> Split:
    """Copies in memory. With tiles those are the wholes, as no one tile is the sample."""
    if not fitting.is_tiled or wholes_of(samples.x) is None:
        return Split(np.array(samples.x), np.asarray(samples.y))
    rows = samples.rows
    pictures = cast(Ragged, wholes_of(samples.x))
    masks = wholes_of(samples.y)
    if len({tuple(pictures.shapes[row]) for row in rows}) > 1:
        raise InputError(
            "tiles keep each image's own size, and these differ, so they make no array. Choose "
            "another fit, or train from the folder with cnnlab.fit."
        )
    y = np.asarray(samples.y if masks is None else [masks[row] for row in rows])
    return Split(np.array([pictures[row] for row in rows]), y)


def every_target(y: np.ndarray) -> np.ndarray:
    """For counting. With tiles, y holds just one of each mask, and this has every pixel once."""
    masks = wholes_of(y)
    if masks is None or not cast(Rows, y).are_tiles:
        return y
    height, width = y.shape[1:]
    places = [
        (row, top, left)
        for row in cast(Rows, y).rows.tolist()
        for top in range(0, masks.shapes[row][0], height)
        for left in range(0, masks.shapes[row][1], width)
    ]
    return Windows(masks, np.array(places), (height, width), IGNORED).as_array()


def _with_targets(windows: Windows, y: np.ndarray) -> Split:
    masks = wholes_of(y)
    return Split(windows.as_array(), y if masks is None else MaskWindows(masks, windows).as_array())


# ---- For training ----


class RandomWindows(Windows):
    """They lie elsewhere in each epoch, by the draws that backends/augmentation.py defines.

    A window starts u(7) of the way down its picture's room, and u(8) across. A crop's box takes the
    same two shares of the room in its window, so it falls evenly over the whole picture.
    """

    def __init__(
        self, x: Rows, wholes: Ragged, is_tiled: bool, augment: Augment, seed: int
    ) -> None:
        sizes = np.array([wholes.shapes[row][:2] for row in x.rows])
        counts = np.ceil(sizes / x.shape[1:3]).prod(axis=1).astype(int) if is_tiled else 1
        places = np.zeros((len(x), 3), int)
        places[:, 0] = x.rows
        super().__init__(wholes, places.repeat(counts, axis=0), x.shape[1:], 0)
        self._rooms = np.maximum(sizes - x.shape[1:3], 0).repeat(counts, axis=0)
        self._flips_vertically = augment.flip_vertical
        self._key = stream_key(seed, "augment")

    def draw(self, epoch: int) -> None:
        keys = random_bits(random_bits(self._key, epoch), np.arange(len(self)))
        draws = random_bits(keys[:, None], np.array([7, 8, 9]))
        starts = (draws[:, :2] / 2**32 * (self._rooms + 1)).astype(int)
        if self._flips_vertically:  # that comes before the crop, whose top is then the bottom
            starts[:, 0] = np.where(draws[:, 2] % 2, self._rooms[:, 0] - starts[:, 0], starts[:, 0])
        self.places[:, 1:] = starts


def for_training(train: Split, fitting: Fitting, augment: Augment, seed: int) -> Split:
    """With tiles, an epoch draws as many from each picture as it would take to cover it."""
    wholes = wholes_of(train.x)
    if wholes is None:
        return train
    windows = RandomWindows(cast(Rows, train.x), wholes, fitting.is_tiled, augment, seed)
    return _with_targets(windows, train.y)


# ---- For scoring and prediction ----


def tile_starts(size: int, side: int) -> list[int]:
    """Along one axis. They are evenly spaced, and the last tile ends where the picture does."""
    room = max(size - side, 0)
    steps = math.ceil(room / max(math.floor(side * (1 - OVERLAP)), 1))
    return [room * step // max(steps, 1) for step in range(steps + 1)]


def _tiles(wholes: Ragged, rows: np.ndarray, shape: Shape) -> Windows:
    """Those of each of these pictures in turn, row after row."""
    places = [
        (row, top, left)
        for row in rows.tolist()
        for top in tile_starts(wholes.shapes[row][0], shape[0])
        for left in tile_starts(wholes.shapes[row][1], shape[1])
    ]
    return Windows(wholes, np.array(places, int).reshape(-1, 3), shape, 0)


def tiles_of(x: np.ndarray, shape: Shape) -> np.ndarray:
    """Of images (N, H, W, C), or of the wholes that they stand for."""
    wholes = wholes_of(x)
    if wholes is None:
        return _tiles(_as_ragged(x), np.arange(len(x)), shape).as_array()
    return _tiles(wholes, cast(Rows, x).rows, shape).as_array()


def _as_ragged(values: np.ndarray) -> Ragged:
    return Ragged(np.ravel(values), [values.shape[1:]] * len(values))


def for_scoring(samples: Split, fitting: Fitting) -> Split:
    """What the network is given of these samples: their tiles, or else the samples themselves."""
    wholes = wholes_of(samples.x)
    if wholes is None or not fitting.is_tiled:
        return samples
    return _with_targets(_tiles(wholes, cast(Rows, samples.x).rows, samples.x.shape[1:]), samples.y)
