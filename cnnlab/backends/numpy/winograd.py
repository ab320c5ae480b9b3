"""3×3 convolution at stride 1 with a quarter of the multiplications.

Correlating a filter g of 3 taps with 6 inputs d gives 4 outputs, in 12 multiplications. Treat both
as polynomials, evaluate them at 6 points, multiply the values and interpolate, and it takes 6:

    y = Aᵀ [(G g) ⊙ (Bᵀ d)]

Along both axes, a 4×4 tile of output costs 36 multiplications instead of 144 (Lavin and Gray,
"Fast Algorithms for Convolutional Neural Networks", 2016). The sum over channels happens between
the transforms, so for each of the 36 points it is a matrix product:

    V = Bᵀ x B  (tiles × C)      U = G w Gᵀ  (K × C)      M = V Uᵀ      y = Aᵀ M A

Every step is linear, so the backward pass is the same steps transposed:

    dM = A dy Aᵀ      dU = dMᵀ V      dw = Gᵀ dU G      dV = dM U      dx = B dV Bᵀ
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from cnnlab.backends.geometry import Geometry, Pair
from cnnlab.backends.numpy import scratch
from cnnlab.backends.numpy.threads import each_chunk, each_share, per_chunk, sum_chunks
from cnnlab.backends.numpy.windows import overlap, pad_into


class Algorithm(NamedTuple):
    """Each matrix has a row for each point."""

    BT: list[list[float]]
    G: list[list[float]]
    A: list[list[float]]


# The points are 0, 1, −1, 2, −2 and ∞.
FOUR_OUTPUTS = Algorithm(
    BT=[
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ],
    G=[
        [1 / 4, 0, 0],
        [-1 / 6, -1 / 6, -1 / 6],
        [-1 / 6, 1 / 6, -1 / 6],
        [1 / 24, 1 / 12, 1 / 6],
        [1 / 24, -1 / 12, 1 / 6],
        [0, 0, 1],
    ],
    A=[[1, 0, 0, 0], [1, 1, 1, 1], [1, -1, 1, -1], [1, 2, 4, 8], [1, -2, 4, -8], [0, 0, 0, 1]],
)

# A padded map of two cells needs only three products, with no tap spent on the padding:
#   y₀ = g₁d₀ + g₂d₁ = g₁(d₀ + d₁) + (g₂ − g₁)d₁      y₁ = g₀d₀ + g₁d₁ = g₁(d₀ + d₁) + (g₀ − g₁)d₀
TWO_CELLS = Algorithm(
    BT=[[1, 1], [0, 1], [1, 0]], G=[[0, 1, 0], [0, -1, 1], [1, -1, 0]], A=[[1, 1], [1, 0], [0, 1]]
)

LEAST_CHANNELS = 24  # with fewer, the transforms cost more than they save
LEAST_TILES = 16  # with fewer, so does transforming the filters
CHUNK_TILES = 128
NARROW = 128 * 128  # filters × channels, up to which U stays in the cache


def wins(count: int, w: np.ndarray, geometry: Geometry) -> bool:
    """Whether this is faster than im2col, for a batch of `count` images."""
    filters, _, _, channels = w.shape
    return (
        geometry.kernel == (3, 3)
        and geometry.stride == (1, 1)
        and min(filters, channels) >= LEAST_CHANNELS
        and min(geometry.output) >= 2
        and count * math.prod(-(-size // 4) for size in geometry.output) >= LEAST_TILES
    )


class Convolution:
    """One layer's convolution, in both directions.

    A narrow layer takes a few images through every step while they are in the cache, each thread
    its own. A wide layer's U is too large to read again for every few images, so the whole batch
    goes through one step at a time and the threads share each step.
    """

    def __init__(self, w: np.ndarray, geometry: Geometry) -> None:
        tiny = geometry.input == geometry.output == (2, 2) and geometry.padding == (1, 1)
        algorithm = TWO_CELLS if tiny else FOUR_OUTPUTS
        self.BT, self.A = np.array(algorithm.BT, w.dtype), np.array(algorithm.A, w.dtype)
        self.GG = np.kron(algorithm.G, algorithm.G).astype(w.dtype)  # G along both axes at once
        self.w, self.geometry = w, geometry
        self.padding = (0, 0) if tiny else geometry.padding
        self.step = self.A.shape[1]
        self.tiles = -(-geometry.output[0] // self.step), -(-geometry.output[1] // self.step)
        self.narrow = w.shape[0] * w.shape[3] <= NARROW

    def forward(self, x: np.ndarray, b: np.ndarray | None) -> np.ndarray:
        y = scratch.empty((len(x), *self.geometry.output, len(self.w)), x.dtype)
        UT = self._filter_points().transpose(0, 2, 1)
        if self.narrow:
            UT = UT.copy()  # BLAS is quicker on small matrices that are not transposed

        def work(images: slice) -> None:
            M = _products(self._to_points(self.BT, x[images], self.padding), UT)
            if b is not None:
                M[self._point_of_ones()] += b
            self._from_points(self.A, M, (0, 0), y[images])

        each_chunk(work, len(x), self._images_at_once(len(x)))
        return y

    def backward(
        self, dy: np.ndarray, x: np.ndarray, dw: np.ndarray | None, need_dx: bool
    ) -> np.ndarray | None:
        dx = scratch.empty_like(x) if need_dx else None
        U = self._filter_points() if need_dx else None

        def work(images: slice) -> np.ndarray:
            dM = self._to_points(self.A, dy[images], (0, 0))
            if dx is not None and U is not None:
                self._from_points(self.BT, _products(dM, U), self.padding, dx[images])
            if dw is None:
                return np.zeros(0)
            return _products(
                dM.transpose(0, 2, 1), self._to_points(self.BT, x[images], self.padding)
            )

        dU = sum_chunks(work, len(x), self._images_at_once(len(x)))
        if dw is not None:
            _each_filter(self.GG.T, dU.transpose(1, 0, 2), dw.reshape(len(dw), 9, -1))
        return dx

    def _images_at_once(self, count: int) -> int:
        # Twice the batch is too large a chunk to split, which leaves the threads to the steps.
        return max(CHUNK_TILES // math.prod(self.tiles), 1) if self.narrow else 2 * count

    def _point_of_ones(self) -> int:
        """The point that adds to every output of a tile with weight 1: where a bias can go."""
        return int((self.A == 1).all(axis=1).argmax()) * (len(self.A) + 1)

    def _filter_points(self) -> np.ndarray:
        """U: (points, K, C)."""
        filters, _, _, channels = self.w.shape
        U = scratch.empty((filters, len(self.GG), channels), self.w.dtype)
        _each_filter(self.GG, self.w.reshape(filters, 9, channels), U)
        return U.transpose(1, 0, 2)

    def _to_points(self, matrix: np.ndarray, maps: np.ndarray, padding: Pair) -> np.ndarray:
        """matrix · tile · matrixᵀ for each tile of maps (N, H, W, C): (points, tiles·N, C)."""
        count, channels = len(maps), maps.shape[3]
        points, size = matrix.shape
        height, width = ((tiles - 1) * self.step + size for tiles in self.tiles)
        out = scratch.empty((points, points, *self.tiles, count * channels), maps.dtype)

        def work(images: slice) -> None:
            # With images and channels last, each small product runs along long contiguous rows.
            frame = scratch.empty((height, width, len(maps[images]), channels), maps.dtype)
            pad_into(frame.transpose(2, 0, 1, 3), maps[images], padding)
            rows = scratch.empty((self.tiles[0], points, frame[0].size), maps.dtype)
            np.matmul(matrix, self._cut(frame.reshape(height, -1), size), out=rows)
            rows = rows.reshape(self.tiles[0], points, width, -1)
            np.matmul(matrix, self._cut(rows, size), out=_by_tile(out, images, channels))

        each_chunk(work, count, per_chunk(height * width * channels // 2))
        return out.reshape(points * points, -1, channels)

    def _from_points(
        self, matrix: np.ndarray, values: np.ndarray, padding: Pair, maps: np.ndarray
    ) -> None:
        """The transpose of `_to_points`: writes maps (N, H, W, C) from (points, tiles·N, C)."""
        count, channels = len(maps), maps.shape[3]
        values = values.reshape(len(matrix), len(matrix), *self.tiles, count * channels)

        def work(images: slice) -> None:
            rows = self._join(matrix, _by_tile(values, images, channels))
            frame = self._join(matrix, rows.reshape(*rows.shape[:2], -1))
            frame = frame.reshape(len(frame), rows.shape[2], -1, channels).transpose(2, 0, 1, 3)
            _, in_frame = overlap(maps.shape[1:3], padding, frame.shape[1:3])
            maps[images] = frame[in_frame]

        each_chunk(work, count, per_chunk(values.size // count // 4))

    def _cut(self, line: np.ndarray, size: int) -> np.ndarray:
        """A view of (…, cells, L) as tiles (…, tiles, size, L), which may overlap."""
        *outer, cells, length = line.shape
        *outer_strides, cell, value = line.strides
        shape = (*outer, (cells - size) // self.step + 1, size, length)
        return as_strided(line, shape, (*outer_strides, cell * self.step, cell, value))

    def _join(self, matrix: np.ndarray, tiles: np.ndarray) -> np.ndarray:
        """matrixᵀ · (…, tiles, points, L), laid end to end and added where they overlap."""
        *outer, count, _, length = tiles.shape
        step, extra = self.step, matrix.shape[1] - self.step
        line = scratch.empty((*outer, count + (extra > 0), step, length), tiles.dtype)
        np.matmul(matrix.T[:step], tiles, out=line[..., :count, :, :])
        if extra:
            tails = scratch.empty((*outer, count, extra, length), tiles.dtype)
            line[..., count, :, :] = 0
            line[..., 1:, :extra, :] += np.matmul(matrix.T[step:], tiles, out=tails)
        return line.reshape(*outer, -1, length)


def _by_tile(values: np.ndarray, images: slice, channels: int) -> np.ndarray:
    """Some images of (point, point, tile, tile, N·C), viewed as (tile, point, tile, point, n·C)."""
    return values[..., images.start * channels : images.stop * channels].transpose(2, 0, 3, 1, 4)


def _products(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """a[point] · b[point] for each point: nearly all of the arithmetic."""
    out = scratch.empty((len(a), a.shape[1], b.shape[2]), a.dtype)
    each_share(lambda points: np.matmul(a[points], b[points], out=out[points]), len(a))
    return out


def _each_filter(matrix: np.ndarray, filters: np.ndarray, out: np.ndarray) -> None:
    """out[k] = matrix · filters[k]"""
    least = per_chunk(filters[0].size)
    each_share(lambda some: np.matmul(matrix, filters[some], out=out[some]), len(filters), least)
