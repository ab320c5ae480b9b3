"""Depthwise convolution with a large kernel, by the discrete Fourier transform.

This is Winograd's scheme (winograd.py) with the roots of unity as its points, which stay accurate
however many there are. Along one axis, a tile of outputs is

    y = Aᵀ [(G g) ⊙ (Bᵀ d)]

for the taps g and the inputs d. Along both, a 7×7 filter then costs about 4 multiplications for
each output instead of 49. The transforms cost more than they save, if counted. But they are the
same for every channel, so they are matrix products, and BLAS is ten times as fast as np.einsum.

dx is dy correlated with the flipped filters, whose gradient is Gᵀ [(A x) ⊙ (Bᵀ dy)]. So the pass
back needs only one transform of dy.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from cnnlab.backends.geometry import Geometry
from cnnlab.backends.numpy import depthwise, scratch

LEAST_TAPS = 25
MOST_CELLS = 16  # of a tile's side; a longer tile has fewer points for each cell, but costs more
POINT_VALUES = 1 << 17  # in an array of points, of which four must stay in the cache
CHANNEL_STEP = 16  # fills the widest vector registers
MOST_CHANNELS = 64


def wins(w: np.ndarray, geometry: Geometry) -> bool:
    """It takes an odd kernel at stride 1, whose padding keeps the map's size."""
    centre = tuple((taps - 1) / 2 for taps in geometry.kernel)
    return (
        depthwise.takes(w, geometry)
        and geometry.has_only("groups")
        and (geometry.stride, geometry.padding, geometry.output) == ((1, 1), centre, geometry.input)
        and math.prod(geometry.kernel) >= LEAST_TAPS
    )


class Tile(NamedTuple):
    inputs: slice
    BT: np.ndarray  # (points, inputs), with no columns for the padding
    outputs: slice
    A: np.ndarray  # (points, outputs)
    AT: np.ndarray


class Axis(NamedTuple):
    G: np.ndarray  # (points, taps)
    tiles: list[Tile]


class Fourier:
    """A Convolution (conv.py). It takes a few channels and a row of tiles at a time."""

    def __init__(self, w: np.ndarray, geometry: Geometry) -> None:
        self.w = w[..., 0].transpose(1, 2, 0)
        self.down, self.across = (_axis(geometry.input[i], w.shape[i + 1], w.dtype) for i in (0, 1))
        points = len(self.down.G) * len(self.across.G) * len(self.across.tiles)
        fitting = POINT_VALUES // points // CHANNEL_STEP * CHANNEL_STEP
        width = min(max(fitting, CHANNEL_STEP), MOST_CHANNELS)
        self.channels = [slice(first, first + width) for first in range(0, len(w), width)]
        self.images_at_once = max(POINT_VALUES // (points * width), 1)

    def prepare(self, backward: bool) -> None:
        """U = G w Gᵀ for each run of channels, repeated for each tile of a row."""
        w, down, across = self.w[::-1, ::-1] if backward else self.w, self.down.G, self.across.G
        self.U = []
        for some in self.channels:
            halfway = np.tile(across @ w[..., some].copy(), (1, len(self.across.tiles), 1))
            self.U.append(down @ halfway.reshape(len(w), -1))

    def forward(self, x: np.ndarray, y: np.ndarray) -> None:
        for some, U in zip(self.channels, self.U, strict=True):
            rows = self._room(y[..., some])
            for tile, V in self._points(x[..., some]):
                np.matmul(tile.AT, np.multiply(V, U, out=V), out=rows[:, tile.outputs])
            self._from_rows(rows, y[..., some])

    def backward(
        self, dy: np.ndarray, x: np.ndarray, dx: np.ndarray | None, need_dw: bool
    ) -> np.ndarray:
        """The term is the flipped filters' gradient, (R, S, C)."""
        term = np.zeros(self.w.shape, dy.dtype)
        for index, some in enumerate(self.channels):
            rows = self._rows(x[..., some], halo=False) if need_dw else self._room(x[..., some])
            for tile, V in self._points(dy[..., some]):
                if need_dw:
                    term[..., some] += self._filter_gradient(tile, rows, V)
                if dx is not None:  # these rows of x have served, so those of dx take their place
                    V *= self.U[index]
                    np.matmul(tile.AT, V, out=rows[:, tile.outputs])
            if dx is not None:
                self._from_rows(rows, dx[..., some])
        return term

    def finish(self, total: np.ndarray, dw: np.ndarray) -> None:
        dw[..., 0] = total[::-1, ::-1].transpose(2, 0, 1)

    def _filter_gradient(self, tile: Tile, rows: np.ndarray, V: np.ndarray) -> np.ndarray:
        """Gᵀ [(A x Aᵀ) ⊙ V] G, added up over a row of tiles."""
        M = np.matmul(tile.A, rows[:, tile.outputs], out=scratch.empty_like(V))
        M *= V
        halfway = (self.down.G.T @ M).reshape(len(M), len(self.w), -1, *self._points_shape(M))
        return (self.across.G.T @ halfway).sum(axis=(0, 2))

    def _points_shape(self, rows: np.ndarray) -> tuple[int, int]:
        """(points, channels) of one tile in one row."""
        points = len(self.across.G)
        return points, rows.shape[2] // (points * len(self.across.tiles))

    def _points(self, maps: np.ndarray) -> Iterator[tuple[Tile, np.ndarray]]:
        """Each row of tiles, and its V = Bᵀ maps B: (N, points down, tiles · points across · C)."""
        rows = self._rows(maps, halo=True)
        V = scratch.empty((len(maps), len(self.down.G), rows.shape[2]), maps.dtype)
        for tile in self.down.tiles:
            yield tile, np.matmul(tile.BT, rows[:, tile.inputs], out=V)

    def _rows(self, maps: np.ndarray, halo: bool) -> np.ndarray:
        """Each row transformed across: by Bᵀ, which takes in a tile's `halo`, or else by A."""
        rows = self._room(maps)
        for tile, points in self._by_tile(rows):
            matrix, cells = (tile.BT, tile.inputs) if halo else (tile.A, tile.outputs)
            np.matmul(matrix, maps[:, :, cells], out=points)
        return rows

    def _from_rows(self, rows: np.ndarray, maps: np.ndarray) -> None:
        for tile, points in self._by_tile(rows):
            np.matmul(tile.AT, points, out=maps[:, :, tile.outputs])

    def _room(self, maps: np.ndarray) -> np.ndarray:
        """(N, H, tiles · points across · C)"""
        values = len(self.across.tiles) * len(self.across.G) * maps.shape[3]
        return scratch.empty((*maps.shape[:2], values), maps.dtype)

    def _by_tile(self, rows: np.ndarray) -> Iterator[tuple[Tile, np.ndarray]]:
        view = rows.reshape(*rows.shape[:2], -1, *self._points_shape(rows))
        return ((tile, view[:, :, index]) for index, tile in enumerate(self.across.tiles))


@lru_cache(maxsize=256)
def _axis(cells: int, taps: int, dtype: np.dtype) -> Axis:
    """Even tiles. The transform wraps around, so its period must keep a tile's inputs apart."""
    padding, size = taps // 2, math.ceil(cells / math.ceil(cells / MOST_CELLS))
    period = size + (padding if size == cells else 2 * padding)  # a lone tile's ends share zeros
    BT, G, A = (matrix.astype(dtype) for matrix in _matrices(size, taps, period))
    tiles = []
    for first in range(0, cells, size):
        start, stop = max(first - padding, 0), min(first + size + padding, cells)
        inside, ours = BT[:, start - first + padding :][:, : stop - start], A[:, : cells - first]
        outputs = slice(first, first + size)
        tiles.append(Tile(slice(start, stop), inside.copy(), outputs, ours.copy(), ours.T.copy()))
    return Axis(G, tiles)


def _matrices(size: int, taps: int, period: int) -> list[np.ndarray]:
    """Bᵀ, G and A in real numbers, with a row for each point.

    The frequencies f and −f of a real signal are conjugates, so one of them does for both. Its
    product of complex numbers takes three real ones:

        (a + ib)(c + id) = (k₁ − k₃) + i (k₁ + k₂),   k₁ = (a + b) c,  k₂ = a (d − c),  k₃ = b (c + d)
    """
    points = []
    for frequency in range(period // 2 + 1):
        wave = np.exp(2j * np.pi * frequency * np.arange(size + taps - 1) / period)
        a, b, c, d = wave.real, -wave.imag, wave.real[:taps], wave.imag[:taps]
        cos, sin = wave.real[:size] / period, wave.imag[:size] / period
        if 2 * frequency % period == 0:  # it is its own conjugate
            points += [(a, c, cos)]
        else:
            points += [(a + b, c, 2 * (cos - sin)), (a, d - c, -2 * sin), (b, c + d, -2 * cos)]
    return [np.array(rows) for rows in zip(*points, strict=True)]
