"""Convolutions that write straight into the four planes of the 2×2 max pool after them (pool.py).

That saves copying every output into its plane, and every gradient back. Each is a Convolution
(conv.py) whose y and dy are planes, and whose `arrange` gives the order of the cells in a plane.
"""

import math

import numpy as np

from cnnlab.backends.geometry import Geometry
from cnnlab.backends.numpy import scratch, winograd
from cnnlab.backends.numpy.im2col import Im2col, window_matrix
from cnnlab.backends.numpy.pool import add_planes
from cnnlab.backends.numpy.threads import per_chunk

MOST_CHANNELS = 4  # for Patches; with more, its zeros cost about as much as they save
KERNEL_SIZES = range(3, 8)  # likewise with smaller ones; larger ones need im2col's bands
BLOCK_COLUMNS = 1024  # keeps a product below im2col's SMALL_PRODUCT


def choose(w: np.ndarray, geometry: Geometry, pool: Geometry, count: int) -> "Pooled | None":
    """The one that is faster than a convolution and then a pool, if either is."""
    height, width = geometry.output
    if pool != Geometry.of((height, width), (2, 2), (2, 2), "valid"):
        return None
    small = w.shape[3] <= MOST_CHANNELS and all(size in KERNEL_SIZES for size in geometry.kernel)
    if small and geometry.stride == (1, 1) and count > 1:  # only im2col shares out a single image
        return Patches(w, geometry, pool)
    if winograd.wins(count, w, geometry) and winograd.is_narrow(w) and height % 4 == width % 4 == 0:
        return Tiles(w, geometry, count)
    return None


class Patches:
    """im2col for a first layer, whose few channels make arithmetic cheap and copying dear.

    The four outputs under a window of the pool come from one patch, a cell larger than the kernel:

        a b c d     plane (0, 0) sees a b c, e f g, i j k     plane (0, 1) sees b c d, f g h, j k l
        e f g h     plane (1, 0) sees e f g, i j k, m n o     plane (1, 1) sees f g h, j k l, n o p
        i j k l
        m n o p

    So each patch is copied once, and each plane is a product of its own. It takes whole rows of the
    patch, and its filters have zeros for the column that it does not see.
    """

    def __init__(self, w: np.ndarray, geometry: Geometry, pool: Geometry) -> None:
        filters, r, s, _ = w.shape
        self.w, self.geometry, self.pool = w, geometry, pool
        self.patch = Geometry(geometry.input, (r + 1, s + 1), (2, 2), geometry.padding, pool.output)
        self.images_at_once = per_chunk(math.prod(geometry.output) * filters)

    def arrange(self, pooled: np.ndarray) -> np.ndarray:
        return pooled

    def prepare(self, backward: bool) -> None:
        if backward:  # a first layer seldom needs dx, so that goes the usual way
            self.usual = Im2col(self.w, self.geometry)
            self.usual.prepare(backward=True)
            return
        filters, r, s, channels = self.w.shape
        left_and_right = np.zeros((2, r, s + 1, channels, filters), self.w.dtype)
        left_and_right[0, :, :-1] = left_and_right[1, :, 1:] = self.w.transpose(1, 2, 3, 0)
        self.filters = left_and_right.reshape(2, 1, -1, filters)

    def forward(self, x: np.ndarray, y: np.ndarray) -> None:
        seen = self._seen(x)
        np.matmul(seen, self.filters, out=y.reshape(2, 2, *seen.shape[2:4], -1))

    def backward(
        self, dy: np.ndarray, x: np.ndarray, dx: np.ndarray | None, need_dw: bool
    ) -> np.ndarray:
        if dx is not None:
            maps = scratch.empty((len(x), *self.geometry.output, len(self.w)), dy.dtype)
            add_planes(dy, self.pool, maps)
            self.usual.backward(maps, x, dx, need_dw=False)
        if not need_dw:
            return np.zeros(0)
        seen = self._seen(x)
        _, _, blocks, pixels, values = seen.shape
        terms = scratch.empty((2, 2, blocks, values, len(self.w)), dy.dtype)
        np.matmul(seen.swapaxes(3, 4), dy.reshape(2, 2, blocks, pixels, -1), out=terms)
        return terms.sum(axis=(0, 2))

    def finish(self, total: np.ndarray, dw: np.ndarray) -> None:
        filters, r, s, channels = dw.shape
        left, right = total.reshape(2, r, s + 1, channels, filters)
        dw[...] = (left[:, :-1] + right[:, 1:]).transpose(3, 0, 1, 2)

    def _seen(self, x: np.ndarray) -> np.ndarray:
        """A view (2, 1, blocks, pixels, values): the patches' upper R rows, and their lower R."""
        filters, r, s, channels = self.w.shape
        row = (s + 1) * channels
        patches = window_matrix(x, self.patch, r * row * filters)
        shape = (2, 1, *patches.shape[:2], r * row)
        return np.ndarray(shape, x.dtype, patches, strides=(row * x.itemsize, 0, *patches.strides))


class Tiles(winograd.Winograd):
    """Winograd's 4×4 tile of outputs is 2×2 windows of the pool, so it can end in the planes."""

    def __init__(self, w: np.ndarray, geometry: Geometry, count: int) -> None:
        super().__init__(w, geometry, count)
        A = np.array(winograd.FOUR_OUTPUTS.A, w.dtype).reshape(6, 2, 2)  # point, window, cell
        # A along both axes at once: (36 points) × (cell down, across; window down, across).
        self.AA = np.einsum("ipr,jqs->ijrspq", A, A).reshape(36, 16)
        self.AAT = self.AA.T.copy()

    def arrange(self, pooled: np.ndarray) -> np.ndarray:
        """A view of (N, P, Q, K): window down and across in its tile; tiles as in M; N; K."""
        count, _, _, filters = pooled.shape
        down, across = self.A.down, self.A.across
        cells = pooled.reshape(count, down.tiles, 2, -1, across.per_piece, 2, filters)
        return cells.transpose(2, 5, 4, 3, 1, 0, 6)

    def from_points(self, M: np.ndarray, y: np.ndarray) -> None:
        np.matmul(self.AAT, _in_blocks(M, 36), out=_in_blocks(y, 16))

    def to_points(self, dy: np.ndarray) -> np.ndarray:
        dM = scratch.empty((36, dy.size // (16 * len(self.w)), len(self.w)), dy.dtype)
        np.matmul(self.AA, _in_blocks(dy, 16), out=_in_blocks(dM, 36))
        return dM


Pooled = Patches | Tiles


def _in_blocks(values: np.ndarray, rows: int) -> np.ndarray:
    """A view (blocks, rows, columns) of `values` as a matrix of so many rows."""
    columns = math.gcd(values.size // rows, BLOCK_COLUMNS)
    return values.reshape(rows, -1, columns).swapaxes(0, 1)
