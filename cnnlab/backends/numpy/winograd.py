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
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from cnnlab.backends.geometry import Geometry
from cnnlab.backends.numpy import scratch
from cnnlab.backends.numpy.threads import each_chunk, each_share, per_chunk, thread_count

Matrix = tuple[tuple[float, ...], ...]


class Algorithm(NamedTuple):
    """Each matrix has a row for each point."""

    BT: Matrix
    G: Matrix
    A: Matrix


# The points are 0, 1, −1, 2, −2 and ∞.
FOUR_OUTPUTS = Algorithm(
    BT=(
        (4, 0, -5, 0, 1, 0),
        (0, -4, -4, 1, 1, 0),
        (0, 4, -4, -1, 1, 0),
        (0, -2, -1, 2, 1, 0),
        (0, 2, -1, -2, 1, 0),
        (0, 4, 0, -5, 0, 1),
    ),
    G=(
        (1 / 4, 0, 0),
        (-1 / 6, -1 / 6, -1 / 6),
        (-1 / 6, 1 / 6, -1 / 6),
        (1 / 24, 1 / 12, 1 / 6),
        (1 / 24, -1 / 12, 1 / 6),
        (0, 0, 1),
    ),
    A=((1, 0, 0, 0), (1, 1, 1, 1), (1, -1, 1, -1), (1, 2, 4, 8), (1, -2, 4, -8), (0, 0, 0, 1)),
)

# A padded map of two cells needs only three products, with no tap spent on the padding:
#   y₀ = g₁d₀ + g₂d₁ = g₁(d₀ + d₁) + (g₂ − g₁)d₁      y₁ = g₀d₀ + g₁d₁ = g₁(d₀ + d₁) + (g₀ − g₁)d₀
TWO_CELLS = Algorithm(
    BT=((1, 1), (0, 1), (1, 0)), G=((0, 1, 0), (0, -1, 1), (1, -1, 0)), A=((1, 1), (1, 0), (0, 1))
)

LEAST_CHANNELS = 24  # with fewer, the transforms cost more than they save
LEAST_TILES = 16  # with fewer, so does transforming the filters
WIDE_TILES = 512
NARROW = 128 * 64  # filters × channels, up to which U stays in the cache
PIECE_TILES = (4, 3, 5, 2, 7, 1)  # the first that divides an axis's tiles


def wins(count: int, w: np.ndarray, geometry: Geometry) -> bool:
    """Whether this is faster than im2col, for a batch of `count` images."""
    filters, _, _, channels = w.shape
    return (
        geometry.is_plain
        and geometry.kernel == (3, 3)
        and geometry.stride == (1, 1)
        and min(filters, channels) >= LEAST_CHANNELS
        and min(geometry.output) >= 2
        and max(geometry.padding) <= 2
        and count * math.prod(-(-size // 4) for size in geometry.output) >= LEAST_TILES
    )


def is_narrow(w: np.ndarray) -> bool:
    return w.shape[0] * w.shape[3] <= NARROW


class Winograd:
    """A Convolution (conv.py).

    A narrow layer takes a few images through every step while they are in the cache, each thread
    its own. A wide layer's U is too large to read again for every few images, so its chunks are
    larger. If the batch has too few of those, it goes whole through one step at a time.
    """

    def __init__(self, w: np.ndarray, geometry: Geometry, count: int) -> None:
        tiny = geometry.input == geometry.output == (2, 2) and geometry.padding == (1, 1)
        self.w, algorithm = w, TWO_CELLS if tiny else FOUR_OUTPUTS
        self.GG, self.BT, self.A = _transforms(algorithm, geometry, w.dtype)
        self.narrow = is_narrow(w)
        values = len(self.GG) * (w.shape[0] + w.shape[3])  # of a tile, in M and V
        tiles = 2 * per_chunk(values) if self.narrow else WIDE_TILES
        self.images_at_once = max(tiles // self.A.tiles, 1)
        self.whole = not self.narrow and count < 2 * thread_count() * self.images_at_once
        if self.whole:
            self.images_at_once = 2 * count  # too large to split: the threads share each step

    def prepare(self, backward: bool) -> None:
        filters, _, _, channels = self.w.shape
        U = scratch.empty((filters, len(self.GG), channels), self.w.dtype)
        _each_filter(self.GG, self.w.reshape(filters, 9, channels), U)
        self.U = U.transpose(1, 0, 2) if backward else U.transpose(1, 2, 0)
        if self.narrow:
            self.U = self.U.copy()  # BLAS is quicker on small matrices that are not transposed

    def forward(self, x: np.ndarray, y: np.ndarray) -> None:
        self.from_points(_products(self.BT.to_points(x), self.U), y)

    def backward(
        self, dy: np.ndarray, x: np.ndarray, dx: np.ndarray | None, need_dw: bool
    ) -> np.ndarray:
        dM = self.to_points(dy)
        if dx is not None:
            self.BT.from_points(_products(dM, self.U), dx)
            if self.whole:
                del self.U  # no other chunk needs it, so dU can have its memory
        return _products(dM.transpose(0, 2, 1), self.BT.to_points(x)) if need_dw else np.zeros(0)

    def finish(self, total: np.ndarray, dw: np.ndarray) -> None:
        _each_filter(self.GG.T, total.transpose(1, 0, 2), dw.reshape(len(dw), 9, -1))

    def from_points(self, M: np.ndarray, y: np.ndarray) -> None:
        """y = Aᵀ M A"""
        self.A.from_points(M, y)

    def to_points(self, dy: np.ndarray) -> np.ndarray:
        """dM = A dy Aᵀ"""
        return self.A.to_points(dy)


class Axis:
    """A transform of every tile along one axis of a map, as a few matrix products.

    Each piece is one matrix for a few neighbouring tiles, with the transform at each tile's
    place and no columns for the padding. Its zeros cost arithmetic, but the map is read where it
    lies: nothing is padded, cut into tiles or cropped.
    """

    def __init__(self, transform: np.ndarray, step: int, tiles: int, cells: int, padding: int):
        self.points, size = transform.shape
        self.tiles = tiles
        self.per_piece = next(count for count in PIECE_TILES if tiles % count == 0)
        matrix = np.zeros((self.points, self.per_piece, (self.per_piece - 1) * step + size))
        for tile in range(self.per_piece):
            matrix[:, tile, tile * step : tile * step + size] = transform
        matrix = matrix.reshape(self.points * self.per_piece, -1).astype(transform.dtype)
        self.pieces: list[tuple[slice, np.ndarray, np.ndarray]] = []
        for first in range(-padding, tiles * step - padding, self.per_piece * step):
            start, stop = max(first, 0), min(first + matrix.shape[1], cells)
            piece = matrix[:, start - first : stop - first]
            self.pieces.append((slice(start, stop), piece.copy(), piece.T.copy()))

    def to_points(self, line: np.ndarray, out: np.ndarray) -> None:
        """(…, cells, L) → (pieces, …, points · tiles in a piece, L)"""
        for (cells, matrix, _), values in zip(self.pieces, out, strict=True):
            np.matmul(matrix, line[..., cells, :], out=values)

    def from_points(self, points: np.ndarray, line: np.ndarray) -> None:
        """The transpose of `to_points`. Where two pieces share cells, their values add up."""
        done = 0
        for (cells, _, transposed), values in zip(self.pieces, points, strict=True):
            shared = line[..., cells.start : done, :]
            earlier = shared.copy() if shared.size else None
            np.matmul(transposed, values, out=line[..., cells, :])
            if earlier is not None:
                shared += earlier
            done = cells.stop


class Transform:
    """The same transform down the rows and across the columns of maps (N, H, W, C)."""

    def __init__(self, down: Axis, across: Axis) -> None:
        self.down, self.across = down, across
        self.tiles = down.tiles * across.tiles

    def to_points(self, maps: np.ndarray) -> np.ndarray:
        """(points, tiles · N, C)"""
        count, height, _, channels = maps.shape
        values = scratch.empty((self.down.points**2, self.tiles * count, channels), maps.dtype)
        by_piece = self._by_piece(values)

        def work(images: slice) -> None:
            some = maps[images]
            halfway, as_rows = self._halfway(some)
            self.down.to_points(some.reshape(len(some), height, -1), as_rows)
            self.across.to_points(halfway, by_piece[:, :, images])

        each_chunk(work, count, per_chunk(values.size // count // 2))
        return values

    def from_points(self, values: np.ndarray, maps: np.ndarray) -> None:
        """The transpose of `to_points`."""
        count, height, _, _ = maps.shape
        by_piece = self._by_piece(values)

        def work(images: slice) -> None:
            some = maps[images]
            halfway, as_rows = self._halfway(some)
            self.across.from_points(by_piece[:, :, images], halfway)
            self.down.from_points(as_rows, some.reshape(len(some), height, -1))

        each_chunk(work, count, per_chunk(values.size // count // 2))

    def _halfway(self, maps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Room for maps transformed down only, and its view as rows of W·C values.

        Its axes: piece down, image, point down, tile in that piece, W, C.
        """
        count, _, width, channels = maps.shape
        down, pieces = self.down, len(self.down.pieces)
        room = scratch.empty(
            (pieces, count, down.points, down.per_piece, width, channels), maps.dtype
        )
        return room, room.reshape(pieces, count, -1, width * channels)

    def _by_piece(self, values: np.ndarray) -> np.ndarray:
        """A view with the axes: piece across; those of `_halfway` up to W; a piece's rows; C."""
        down, across = self.down, self.across
        rows, pieces = across.points * across.per_piece, (len(across.pieces), len(down.pieces))
        view = values.reshape(down.points, rows, *pieces, down.per_piece, -1, values.shape[2])
        return view.transpose(2, 3, 5, 0, 4, 1, 6)


@lru_cache(maxsize=256)
def _transforms(
    algorithm: Algorithm, geometry: Geometry, dtype: np.dtype
) -> tuple[np.ndarray, Transform, Transform]:
    """G along both axes at once, Bᵀ for the input's tiles and A for the output's."""
    BT, A = np.array(algorithm.BT, dtype), np.array(algorithm.A, dtype)
    step = A.shape[1]
    tiles = [-(-size // step) for size in geometry.output]
    padding = (0, 0) if algorithm is TWO_CELLS else geometry.padding
    inputs = (Axis(BT, step, tiles[i], geometry.input[i], padding[i]) for i in (0, 1))
    outputs = (Axis(A, step, tiles[i], geometry.output[i], 0) for i in (0, 1))
    return np.kron(algorithm.G, algorithm.G).astype(dtype), Transform(*inputs), Transform(*outputs)


def _products(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """a[point] · b[point] for each point: most of the arithmetic."""
    out = scratch.empty((len(a), a.shape[1], b.shape[2]), a.dtype)
    each_share(lambda points: np.matmul(a[points], b[points], out=out[points]), len(a), 1, each=6)
    return out


def _each_filter(matrix: np.ndarray, filters: np.ndarray, out: np.ndarray) -> None:
    """out[k] = matrix · filters[k]"""
    least = per_chunk(4 * filters[0].size)
    each_share(
        lambda some: np.matmul(matrix, filters[some], out=out[some]), len(filters), least, each=4
    )
