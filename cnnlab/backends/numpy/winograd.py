"""3×3 convolution at stride 1 with a quarter of the multiplications.

Correlating a filter g of 3 taps with 6 inputs d gives 4 outputs, in 12 multiplications. Treat both
as polynomials, evaluate them at 6 points, multiply the values and interpolate, and it takes 6:

    y = Aᵀ [(G g) ⊙ (Bᵀ d)]

Along both axes, a 4×4 tile of output costs 36 multiplications instead of 144 (Lavin and Gray,
"Fast Algorithms for Convolutional Neural Networks", 2016). The sum over channels happens between
the transforms, so for each of the 36 points it is a matrix product:

    V = Bᵀ x B  (tiles × C)      U = G w Gᵀ  (K × C)      M = V Uᵀ      y = Aᵀ M A

dx is itself such a convolution: that of dy with the flipped filters. Its transform of dy also gives
the gradient of those filters, so the pass back needs the costly B only once:

    V = Bᵀ dy B      dx = Aᵀ (V U) A      dU = Vᵀ (A x Aᵀ)      dw = Gᵀ dU G, flipped back
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from cnnlab.backends.geometry import Geometry
from cnnlab.backends.numpy import blas, panels, scratch
from cnnlab.backends.numpy.im2col import LEAST_PRODUCTS
from cnnlab.backends.numpy.threads import UNSPLIT, each_share, per_chunk, thread_count
from cnnlab.backends.numpy.tile_transforms import Axis, Gathered, Transform, in_blocks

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
        self.w, self.geometry, self.narrow = w, geometry, is_narrow(w)
        self.GG, self.BT, self.A = transforms(geometry, w.dtype, self.narrow)
        values = len(self.GG) * (w.shape[0] + w.shape[3])  # of a tile, in M and V
        chunks = 2 if blas.has_small_kernel() else 1  # processors without it have less cache
        tiles = chunks * per_chunk(values) if self.narrow else WIDE_TILES
        self.images_at_once = max(tiles // self.A.tiles, 1)
        self.whole = not self.narrow and count < 2 * thread_count() * self.images_at_once
        if self.whole:
            self.images_at_once = UNSPLIT  # the threads share each step

    def prepare(self, backward: bool) -> None:
        self.arrange_filters(_flipped(self.GG) if backward else self.GG, backward)

    def arrange_filters(self, GG: np.ndarray, backward: bool) -> None:
        filters, _, _, channels = self.w.shape
        taps = self.w.reshape(filters, 9, channels)
        matrices = taps.transpose(1, 0, 2) if backward else taps.transpose(1, 2, 0)
        if panels.fit(*matrices.shape[1:]):
            self.U = each_panel(GG, panels.of(matrices))
            return
        U = scratch.empty((filters, len(GG), channels), self.w.dtype)
        each_filter(GG, taps, U)
        self.U = U.transpose(1, 0, 2) if backward else U.transpose(1, 2, 0)
        if self.narrow:
            self.U = self.U.copy()  # BLAS is quicker on small matrices that are not transposed

    def forward(self, x: np.ndarray, y: np.ndarray) -> None:
        self.A.from_points(products(self.BT.to_points(x), self.U), y)

    def backward(
        self, dy: np.ndarray, x: np.ndarray, dx: np.ndarray | None, need_dw: bool
    ) -> np.ndarray:
        _, BT, A = transforms(_reversed(self.geometry), dy.dtype, self.narrow)
        V = BT.to_points(dy)
        if dx is not None:
            A.from_points(products(V, self.U), dx)
            if self.whole:
                del self.U  # no other chunk needs it, so dU can have its memory
        return products(V.transpose(0, 2, 1), A.to_points(x)) if need_dw else np.zeros(0)

    def finish(self, total: np.ndarray, dw: np.ndarray) -> None:
        each_filter(_flipped(self.GG).T, total.transpose(1, 0, 2), dw.reshape(len(dw), 9, -1))


def _flipped(GG: np.ndarray) -> np.ndarray:
    """To turn a filter by half a circle is to read its nine taps from the last."""
    return GG[:, ::-1].copy()


def _reversed(g: Geometry) -> Geometry:
    """That of the convolution from dy to dx."""
    return Geometry(g.output, g.kernel, g.stride, (2 - g.padding[0], 2 - g.padding[1]), g.input)


@lru_cache(maxsize=256)
def transforms(
    geometry: Geometry, dtype: np.dtype, may_gather: bool
) -> tuple[np.ndarray, Any, Any]:
    """G along both axes at once, Bᵀ for the input's tiles and A for the output's."""
    tiny = geometry.input == geometry.output == (2, 2) and geometry.padding == (1, 1)
    algorithm = TWO_CELLS if tiny else FOUR_OUTPUTS
    GG = np.kron(algorithm.G, algorithm.G).astype(dtype)
    BT, A = np.array(algorithm.BT, dtype), np.array(algorithm.A, dtype)
    step = A.shape[1]
    tiles = [-(-size // step) for size in geometry.output]
    height, width = geometry.output
    if may_gather and height % 4 == width % 4 == 0 and not blas.has_small_kernel():
        read = Geometry(geometry.input, (6, 6), (4, 4), geometry.padding, (tiles[0], tiles[1]))
        written = Geometry(geometry.output, (4, 4), (4, 4), (0, 0), read.output)
        return GG, Gathered(BT, read), Gathered(A, written)
    padding = (0, 0) if tiny else geometry.padding
    inputs = (Axis(BT, step, tiles[i], geometry.input[i], padding[i]) for i in (0, 1))
    outputs = (Axis(A, step, tiles[i], geometry.output[i], 0) for i in (0, 1))
    return GG, Transform(*inputs), Transform(*outputs)


def products(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """a[point] · b[point] for each point: most of the arithmetic. b may be in panels."""
    in_panels = b.ndim == 4
    out = scratch.empty((*a.shape[:2], b.shape[-1] * (len(b) if in_panels else 1)), a.dtype)

    def work(some: slice) -> None:
        if in_panels:
            panels.multiply(a[some], b[:, some], out[some])
        else:
            np.matmul(a[some], b[some], out=out[some])

    each_share(work, len(a), max(LEAST_PRODUCTS // (out[0].size * a.shape[2]), 1), each=6)
    return out


def each_panel(matrix: np.ndarray, taps: np.ndarray) -> np.ndarray:
    """(panels, 9, C, 64) → (panels, points, C, 64), by that matrix (points × 9)."""
    U = scratch.empty((len(taps), len(matrix), *taps.shape[2:]), taps.dtype)

    def work(some: slice) -> None:
        gathered = scratch.empty_like(taps[0])
        for panel, points in zip(taps[some], U[some], strict=True):
            gathered[...] = panel
            np.matmul(matrix, in_blocks(gathered, 9), out=in_blocks(points, len(matrix)))

    each_share(work, len(taps), per_chunk(4 * taps[0].size), each=4)
    return U


def each_filter(matrix: np.ndarray, filters: np.ndarray, out: np.ndarray) -> None:
    """out[k] = matrix · filters[k]"""
    least = per_chunk(4 * filters[0].size)
    each_share(
        lambda some: np.matmul(matrix, filters[some], out=out[some]), len(filters), least, each=4
    )
