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
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from cnnlab.backends.geometry import Geometry
from cnnlab.backends.numpy import depthwise, scratch

LEAST_TAPS = 25
MOST_CELLS = 16  # of a tile's side; a longer tile has fewer points for each cell, but costs more
POINT_VALUES = 1 << 18  # in an array of points, of which a few must stay in the cache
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


class Axis(NamedTuple):
    """A map's cells along one axis, cut into tiles of `size` outputs.

    A tile's inputs reach `halo` cells further at each end. A lone tile has none: it leaves out the
    padding's columns of Bᵀ instead.
    """

    tiles: int
    size: int
    halo: int
    BT: np.ndarray  # (points, size + 2 · halo)
    G: np.ndarray  # (points, taps)
    A: np.ndarray  # (points, size)
    AT: np.ndarray


class Fourier:
    """A Convolution (conv.py). It takes a few channels of one column of tiles at a time.

    Such a strip is first transformed across, into rows (N, H, points across · C). Those are long
    enough for the larger transform, down, to run at full speed.
    """

    def __init__(self, w: np.ndarray, geometry: Geometry) -> None:
        self.w = w[..., 0].transpose(1, 2, 0)
        self.down, self.across = (_axis(geometry.input[i], w.shape[i + 1], w.dtype) for i in (0, 1))
        points = len(self.down.G) * len(self.across.G) * self.down.tiles
        fitting = min(max(POINT_VALUES // points, CHANNEL_STEP), MOST_CHANNELS)
        width = CHANNEL_STEP * math.ceil(len(w) / math.ceil(len(w) / fitting) / CHANNEL_STEP)
        self.channels = [slice(first, first + width) for first in range(0, len(w), width)]
        self.images_at_once = max(POINT_VALUES // (points * width), 1)

    def prepare(self, backward: bool) -> None:
        """U = G w Gᵀ for each run of channels: (points down, points across · C)."""
        w = self.w[::-1, ::-1] if backward else self.w
        halfway = (self.across.G @ w[..., some].copy() for some in self.channels)
        self.U = [self.down.G @ rows.reshape(len(w), -1) for rows in halfway]

    def forward(self, x: np.ndarray, y: np.ndarray) -> None:
        for some, U in zip(self.channels, self.U, strict=True):
            for strip in range(self.across.tiles):
                V = self._to_points(x[..., some], strip, with_halo=True)
                self._from_points(np.multiply(V, U, out=V), strip, y[..., some])

    def backward(
        self, dy: np.ndarray, x: np.ndarray, dx: np.ndarray | None, need_dw: bool
    ) -> np.ndarray:
        """The term is the flipped filters' gradient, (R, S, C)."""
        term = np.zeros(self.w.shape, dy.dtype)
        for index, some in enumerate(self.channels):
            for strip in range(self.across.tiles):
                V = self._to_points(dy[..., some], strip, with_halo=True)
                if need_dw:
                    M = self._to_points(x[..., some], strip, with_halo=False)
                    term[..., some] += self._to_taps(np.multiply(M, V, out=M))
                if dx is not None:
                    self._from_points(np.multiply(V, self.U[index], out=V), strip, dx[..., some])
        return term

    def finish(self, total: np.ndarray, dw: np.ndarray) -> None:
        dw[..., 0] = total[::-1, ::-1].transpose(2, 0, 1)

    def _to_points(self, maps: np.ndarray, strip: int, with_halo: bool) -> np.ndarray:
        """Bᵀ maps B, or without the halo A maps Aᵀ: (N, tiles, points down, points across · C)."""
        (count, height, width, channels), down, across = maps.shape, self.down, self.across
        top, left = (down.halo, across.halo) if with_halo else (0, 0)
        first, second = (across.BT, down.BT) if with_halo else (across.A, down.A)
        rows = scratch.empty(
            (count, down.tiles * down.size + 2 * top, len(first), channels), maps.dtype
        )
        rows[:, :top] = rows[:, top + height :] = 0
        start = strip * across.size - left
        cells = maps[:, :, max(start, 0) : start + first.shape[1]]
        np.matmul(first[:, max(-start, 0) : width - start], cells, out=rows[:, top : top + height])
        (image, row, *_), values = rows.strides, len(first) * channels
        strides = image, down.size * row, row, rows.itemsize
        tiles = np.ndarray(
            (count, down.tiles, second.shape[1], values), rows.dtype, rows, 0, strides
        )
        V = scratch.empty((count, down.tiles, len(second), values), maps.dtype)
        return np.matmul(second, tiles, out=V)

    def _from_points(self, M: np.ndarray, strip: int, maps: np.ndarray) -> None:
        """That strip of the maps = Aᵀ M A."""
        (count, height, _, channels), down, across = maps.shape, self.down, self.across
        rows = scratch.empty((count, down.tiles, down.size, M.shape[3]), M.dtype)
        np.matmul(down.AT, M, out=rows)
        rows = rows.reshape(count, -1, len(across.G), channels)[:, :height]
        cells = maps[:, :, strip * across.size : (strip + 1) * across.size]
        np.matmul(across.AT[: cells.shape[2]], rows, out=cells)

    def _to_taps(self, M: np.ndarray) -> np.ndarray:
        """Gᵀ M G, added up over the images and the tiles: (R, S, C)."""
        halfway = np.tile(self.down.G, (len(M) * M.shape[1], 1)).T @ M.reshape(-1, M.shape[3])
        return self.across.G.T @ halfway.reshape(len(halfway), len(self.across.G), -1)


@lru_cache(maxsize=256)
def _axis(cells: int, taps: int, dtype: np.dtype) -> Axis:
    """Even tiles. The transform wraps around, so its period must keep a tile's inputs apart."""
    tiles, padding = math.ceil(cells / MOST_CELLS), taps // 2
    size, halo = math.ceil(cells / tiles), padding if tiles > 1 else 0
    period = size + padding + halo  # the two ends of a lone tile can share their zeros
    BT, G, A = (matrix.astype(dtype) for matrix in _matrices(size, taps, period))
    BT = BT[:, padding - halo : padding + size + halo].copy()
    return Axis(tiles, size, halo, BT, G, A, A.T.copy())


def _matrices(size: int, taps: int, period: int) -> list[np.ndarray]:
    """Bᵀ, G and A in real numbers, with a row for each point.

    The frequencies f and −f of a real signal are conjugates, so one of them does for both. Its
    product of complex numbers takes three real ones:

        (a + ib)(c + id) = (k₁ − k₃) + i (k₁ + k₂)
        k₁ = (a + b) c      k₂ = a (d − c)      k₃ = b (c + d)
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
