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
from cnnlab.backends.numpy.threads import CHUNK_VALUES, each_chunk, per_chunk
from cnnlab.backends.numpy.tile_transforms import in_blocks
from cnnlab.backends.numpy.winograd import products

MOST_CHANNELS = 4  # for Patches; with more, its zeros cost about as much as they save


def choose(w: np.ndarray, geometry: Geometry, pool: Geometry, count: int) -> "Pooled | None":
    """Patches or Tiles, or None where a convolution and then a pool are as fast."""
    height, width = geometry.output
    if not geometry.is_plain or pool != Geometry.of((height, width), (2, 2), (2, 2), "valid"):
        return None
    if w.shape[3] <= MOST_CHANNELS and min(geometry.kernel) >= 3 and geometry.stride == (1, 1):
        patches = Patches(w, geometry, pool)
        # Only Im2col cuts an image into bands: to share a single one out, or to save memory.
        return patches if count > 1 and patches.are_small else None
    if winograd.wins(count, w, geometry) and winograd.is_narrow(w) and height % 4 == width % 4 == 0:
        return Tiles(w, geometry, count)
    return None


class Patches:
    """im2col for few channels, as in a first layer, where arithmetic is cheap and copying dear.

    The four outputs under a window of the pool come from one patch, a cell larger than the kernel:

        a b c d     plane (0, 0) sees a b c, e f g, i j k     plane (0, 1) sees b c d, f g h, j k l
        e f g h     plane (1, 0) sees e f g, i j k, m n o     plane (1, 1) sees f g h, j k l, n o p
        i j k l
        m n o p

    So each patch is copied once, and each plane is a product of its own. It takes whole rows of the
    patch, and its filters have zeros for the column that it does not see.
    """

    def __init__(self, w: np.ndarray, geometry: Geometry, pool: Geometry) -> None:
        filters, r, s, channels = w.shape
        self.w, self.geometry, self.pool = w, geometry, pool
        self.patch = Geometry(geometry.input, (r + 1, s + 1), (2, 2), geometry.padding, pool.output)
        copied = math.prod(pool.output) * (r + 1) * (s + 1) * channels  # for each image
        outputs = math.prod(geometry.output) * filters
        self.images_at_once = per_chunk(max(copied, outputs))
        self.are_small = copied <= max(outputs, 2 * CHUNK_VALUES)

    def arrange(self, pooled: np.ndarray) -> np.ndarray:
        return pooled

    def prepare(self, backward: bool) -> None:
        if backward:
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
            self._input_gradient(dy, x, dx)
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

    def _input_gradient(self, dy: np.ndarray, x: np.ndarray, dx: np.ndarray) -> None:
        """This has no short cut: the planes become maps again, and go through Im2col."""
        maps = scratch.empty((len(x), *self.geometry.output, len(self.w)), dy.dtype)
        add_planes(dy, self.pool, maps)
        windows = maps[0].size * math.prod(self.geometry.kernel)  # their values, for each image
        each_chunk(
            lambda some: self.usual.backward(maps[some], x[some], dx[some], need_dw=False),
            len(x),
            2 * per_chunk(windows),
        )

    def _seen(self, x: np.ndarray) -> np.ndarray:
        """A view (2, 1, blocks, pixels, values): the patches' upper R rows, and their lower R."""
        filters, r, s, channels = self.w.shape
        row = (s + 1) * channels
        patches = window_matrix(x, self.patch, r * row * filters)
        shape = (2, 1, *patches.shape[:2], r * row)
        return np.ndarray(shape, x.dtype, patches, strides=(row * x.itemsize, 0, *patches.strides))


class Tiles(winograd.Winograd):
    """Winograd's 4×4 tile of outputs is 2×2 windows of the pool, so it can end in the planes.

    Its dy comes tile by tile, so its pass back is the forward steps transposed:

        dM = A dy Aᵀ      dU = dMᵀ V      dw = Gᵀ dU G      dV = dM U      dx = B dV Bᵀ
    """

    def __init__(self, w: np.ndarray, geometry: Geometry, count: int) -> None:
        super().__init__(w, geometry, count)
        _, self.BT, self.A = winograd.transforms(geometry, w.dtype, may_gather=False)
        A = np.array(winograd.FOUR_OUTPUTS.A, w.dtype).reshape(6, 2, 2)  # point, window, cell
        # A along both axes at once: (36 points) × (cell down, across; window down, across).
        self.AA = np.einsum("ipr,jqs->ijrspq", A, A).reshape(36, 16)
        self.AAT = self.AA.T.copy()

    def arrange(self, pooled: np.ndarray) -> np.ndarray:
        """A view of pooled maps (N, P, Q, K) in the order that M has its tiles in.

        A tile gives 2×2 pooled cells. The axes are: the cell's row in its tile, and its column;
        the tile's place in its piece across (winograd.Axis), and that piece; the tile's row; N; K.
        """
        count, _, _, filters = pooled.shape
        down, across = self.A.down, self.A.across
        cells = pooled.reshape(count, down.tiles, 2, -1, across.per_piece, 2, filters)
        return cells.transpose(2, 5, 4, 3, 1, 0, 6)

    def prepare(self, backward: bool) -> None:
        self.arrange_filters(self.GG, backward)

    def forward(self, x: np.ndarray, y: np.ndarray) -> None:
        M = products(self.BT.to_points(x), self.U)
        np.matmul(self.AAT, in_blocks(M, 36), out=in_blocks(y, 16))

    def backward(
        self, dy: np.ndarray, x: np.ndarray, dx: np.ndarray | None, need_dw: bool
    ) -> np.ndarray:
        dM = scratch.empty((36, dy.size // (16 * len(self.w)), len(self.w)), dy.dtype)
        np.matmul(self.AA, in_blocks(dy, 16), out=in_blocks(dM, 36))
        if dx is not None:
            self.BT.from_points(products(dM, self.U), dx)
        return products(dM.transpose(0, 2, 1), self.BT.to_points(x)) if need_dw else np.zeros(0)

    def finish(self, total: np.ndarray, dw: np.ndarray) -> None:
        winograd.each_filter(self.GG.T, total.transpose(1, 0, 2), dw.reshape(len(dw), 9, -1))


Pooled = Patches | Tiles
