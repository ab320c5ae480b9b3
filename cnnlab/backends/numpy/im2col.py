"""Convolution as a matrix product, for any kernel, stride and padding.

Copy each output pixel's window into a row of a matrix (pixels × R·S·C). With the filters as the
rows of another (K × R·S·C), the convolution is one product. That matrix is R·S times the size of
the input, so it is built a cache-sized piece at a time.
"""

import math
from dataclasses import replace

import numpy as np

from cnnlab.backends.geometry import Geometry
from cnnlab.backends.numpy import scratch
from cnnlab.backends.numpy.threads import UNSPLIT, each_chunk, each_share, per_chunk, sum_chunks
from cnnlab.backends.numpy.windows import copy_runs, padded, windows

LEAST_PIXELS = 512  # in a piece; with fewer, the product does too little for each weight it reads
SMALL_MATRIX = 1 << 17
# OpenBLAS does a product of up to this many multiply-adds without first rearranging its operands,
# which with a first layer's few weights would take as long as multiplying them.
SMALL_PRODUCT = 10**6
LEAST_BLOCK = 128
LEAST_PRODUCTS = 1 << 22  # multiply-adds that are worth waking a thread for


class Im2col:
    """A Convolution (conv.py). A piece is several small images, or some rows of a large one."""

    def __init__(self, w: np.ndarray, geometry: Geometry) -> None:
        self.w, self.geometry = w, geometry
        height, width = geometry.output
        pixels = max(2 * per_chunk(w[0].size + len(w)), LEAST_PIXELS)
        self.images_at_once = max(pixels // (height * width), 1)
        self.rows_at_once = max(pixels // width, 1)

    def prepare(self, backward: bool) -> None:
        if backward:
            down, across = map(min, self.geometry.stride, self.geometry.input)
            self.phases = {phase: self._phase(*phase) for phase in np.ndindex(down, across)}
            return
        self.matrix = self.w.reshape(len(self.w), -1).T
        if self.matrix.size < SMALL_MATRIX:
            self.matrix = self.matrix.copy()  # BLAS is quicker on small ones not transposed

    def forward(self, x: np.ndarray, y: np.ndarray) -> None:
        """y = windows · wᵀ"""

        def work(rows: slice) -> None:
            matrix = self._window_matrix(x, rows)
            out = y[:, rows].reshape(*matrix.shape[:2], -1)
            if len(matrix) == 1:  # if this is the only piece, the other threads are free
                shared_product(matrix[0], self.matrix, out[0])
            else:
                np.matmul(matrix, self.matrix, out=out)

        each_chunk(work, y.shape[1], self._rows_at_once(x))

    def backward(
        self, dy: np.ndarray, x: np.ndarray, dx: np.ndarray | None, need_dw: bool
    ) -> np.ndarray:
        """dw = dyᵀ · windows"""

        def work(rows: slice) -> np.ndarray:
            matrix = self._window_matrix(x, rows)
            deltas = dy[:, rows].reshape(*matrix.shape[:2], -1).transpose(0, 2, 1)
            terms = scratch.empty((len(matrix), len(self.w), self.w[0].size), dy.dtype)
            np.matmul(deltas, matrix, out=terms)
            return terms[0] if len(terms) == 1 else terms.sum(axis=0)

        if dx is not None:
            self._input_gradient(dy, dx)
        return sum_chunks(work, dy.shape[1], self._rows_at_once(x)) if need_dw else np.zeros(0)

    def finish(self, total: np.ndarray, dw: np.ndarray) -> None:
        dw[...] = total.reshape(dw.shape)

    def _input_gradient(self, dy: np.ndarray, dx: np.ndarray) -> None:
        down, across = self.geometry.stride
        for (row, column), convolution in self.phases.items():
            cells = dx[:, row::down, column::across]
            if convolution is None:
                cells[...] = 0
            elif cells.shape == dx.shape:
                convolution.forward(dy, dx)
            else:
                convolution.forward(dy, values := scratch.empty_like(cells))
                copy_runs(cells, values)

    def _phase(self, row: int, column: int) -> "Im2col | None":
        """The convolution of dy that gives dx[:, row::stride, column::stride], if any tap does.

        dx is dy correlated with the flipped filters, their roles of filter and channel swapped.
        With a stride, input row h is touched only by the taps r ≡ h + padding (mod stride), so
        each phase of rows and columns is a convolution of its own, at stride 1, with those taps.
        """
        geometry = self.geometry
        (height, width), (down, across) = geometry.input, geometry.stride
        p, first_r = divmod(row + geometry.padding[0], down)
        q, first_s = divmod(column + geometry.padding[1], across)
        flipped = self.w[:, first_r::down, first_s::across][:, ::-1, ::-1]
        if flipped.size == 0:
            return None
        _, r, s, _ = flipped.shape
        cells = len(range(row, height, down)), len(range(column, width, across))
        convolution = Im2col(
            flipped.transpose(1, 2, 0, 3).copy().transpose(3, 0, 1, 2),  # copied in runs of C
            Geometry(geometry.output, (r, s), (1, 1), (r - 1 - p, s - 1 - q), cells),
        )
        convolution.prepare(backward=False)
        return convolution

    def _rows_at_once(self, x: np.ndarray) -> int:
        """Only a single image is cut into bands: those of several would not be contiguous."""
        return self.rows_at_once if len(x) == 1 else UNSPLIT

    def _window_matrix(self, x: np.ndarray, rows: slice) -> np.ndarray:
        """(blocks, pixels, R·S·C): the windows of those output rows."""
        band = self.geometry
        if (height := rows.stop - rows.start) < band.output[0]:
            padding = band.padding[0] - rows.start * band.stride[0], band.padding[1]
            band = replace(band, padding=padding, output=(height, band.output[1]))
        return window_matrix(x, band, self.w.size)


def window_matrix(x: np.ndarray, geometry: Geometry, weights: int) -> np.ndarray:
    """(blocks, pixels, R·S·C), in blocks that suit a product with so many `weights`."""
    view = windows(padded(x, geometry), geometry)
    view = view.reshape(*view.shape[:4], -1)  # in NHWC a window's row, S·C values, is one run
    matrix = scratch.empty_like(view)
    copy_runs(matrix, view)
    pixels = math.prod(view.shape[:3])
    if (fitting := SMALL_PRODUCT // weights) >= LEAST_BLOCK:
        block = math.gcd(pixels, 1 << (fitting.bit_length() - 1))
        pixels = block if block >= LEAST_BLOCK else pixels
    return matrix.reshape(-1, pixels, math.prod(view.shape[3:]))


def shared_product(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> np.ndarray:
    """out = a · b, shared among the threads along its longer side."""
    rows, columns = out.shape
    if rows >= columns:
        least = LEAST_PRODUCTS // b.size
        each_share(lambda some: np.matmul(a[some], b, out=out[some]), rows, least)
    else:  # with a few rows, reading the weights takes as long as 8 rows' arithmetic
        least = LEAST_PRODUCTS // (max(rows, 8) * len(b))
        each_share(lambda some: np.matmul(a, b[:, some], out=out[:, some]), columns, least)
    return out
