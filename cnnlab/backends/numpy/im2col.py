"""Convolution as a matrix product, for any kernel, stride and padding.

Copy each output pixel's window into a row of a matrix (pixels × R·S·C). With the filters as the
rows of another (K × R·S·C), the convolution is one product. That matrix is R·S times the size of
the input, so it is built a cache-sized piece at a time.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from cnnlab.backends.geometry import Geometry
from cnnlab.backends.numpy import scratch
from cnnlab.backends.numpy.threads import each_chunk, sum_chunks
from cnnlab.backends.numpy.windows import copy_runs, padded, windows

PIECE_VALUES = 1 << 17  # in a piece's windows and outputs together
LEAST_PIXELS = 512  # in a piece; with fewer, the product does too little for each weight it reads


def forward(x: np.ndarray, w: np.ndarray, b: np.ndarray | None, geometry: Geometry) -> np.ndarray:
    """y = windows · wᵀ + b"""
    filters = len(w)
    y = scratch.empty((len(x), *geometry.output, filters), x.dtype)
    matrix = w.reshape(filters, -1).T
    if matrix.size < PIECE_VALUES:
        matrix = matrix.copy()  # BLAS is quicker on small matrices that are not transposed
    bias = None if b is None else np.tile(b, geometry.output[1])
    pieces = list(_pieces(len(x), w, geometry))

    def work(chunk: slice) -> None:
        images, rows = pieces[chunk.start]
        out = y[images, rows].reshape(-1, filters)
        np.matmul(_window_matrix(x[images], rows, geometry), matrix, out=out)
        if bias is not None:
            out.reshape(-1, bias.size)[...] += bias

    each_chunk(work, len(pieces), 1)
    return y


def weight_gradient(dy: np.ndarray, x: np.ndarray, geometry: Geometry, dw: np.ndarray) -> None:
    """dw = dyᵀ · windows"""
    filters = len(dw)
    pieces = list(_pieces(len(x), dw, geometry))

    def work(chunk: slice) -> np.ndarray:
        images, rows = pieces[chunk.start]
        term = scratch.empty((filters, dw[0].size), dw.dtype)
        deltas = dy[images, rows].reshape(-1, filters)
        return np.matmul(deltas.T, _window_matrix(x[images], rows, geometry), out=term)

    dw[...] = sum_chunks(work, len(pieces), 1).reshape(dw.shape)


def input_gradient(dy: np.ndarray, w: np.ndarray, geometry: Geometry) -> np.ndarray:
    """dx is dy correlated with the flipped filters, their roles of filter and channel swapped.

    With a stride, input row h is touched only by the taps r ≡ h + padding (mod stride). So each
    phase of rows and columns is a convolution of its own, at stride 1, with just those taps.
    """
    if geometry.stride == (1, 1):
        return _phase_gradient(dy, w, geometry, 0, 0)
    dx = scratch.empty((len(dy), *geometry.input, w.shape[3]), dy.dtype)
    down, across = geometry.stride
    for row in range(min(down, dx.shape[1])):
        for column in range(min(across, dx.shape[2])):
            dx[:, row::down, column::across] = _phase_gradient(dy, w, geometry, row, column)
    return dx


def _phase_gradient(
    dy: np.ndarray, w: np.ndarray, geometry: Geometry, row: int, column: int
) -> np.ndarray:
    """dx[:, row::stride, column::stride]"""
    (height, width), (down, across) = geometry.input, geometry.stride
    p, first_r = divmod(row + geometry.padding[0], down)
    q, first_s = divmod(column + geometry.padding[1], across)
    flipped = w[:, first_r::down, first_s::across][:, ::-1, ::-1].transpose(3, 1, 2, 0)
    channels, r, s, _ = flipped.shape
    cells = len(range(row, height, down)), len(range(column, width, across))
    if flipped.size == 0:  # the stride steps over these cells
        return np.zeros((len(dy), *cells, channels), dy.dtype)
    backwards = Geometry(geometry.output, (r, s), (1, 1), (r - 1 - p, s - 1 - q), cells)
    return forward(dy, flipped, None, backwards)


def _pieces(count: int, w: np.ndarray, geometry: Geometry) -> Iterator[tuple[slice, slice]]:
    """(images, output rows): several small images at a time, or a band of a large one."""
    height, width = geometry.output
    pixels = max(PIECE_VALUES // (w[0].size + len(w)), LEAST_PIXELS)
    images, rows = max(pixels // (height * width), 1), max(pixels // width, 1)
    if 2 * rows >= height:
        rows = height
    for image in range(0, count, images):
        for row in range(0, height, rows):
            yield slice(image, image + images), slice(row, min(row + rows, height))


def _window_matrix(x: np.ndarray, rows: slice, geometry: Geometry) -> np.ndarray:
    """(pixels, R·S·C): the windows of those output rows."""
    top, left = geometry.padding
    band = replace(
        geometry,
        padding=(top - rows.start * geometry.stride[0], left),
        output=(rows.stop - rows.start, geometry.output[1]),
    )
    view = windows(padded(x, band), band)
    view = view.reshape(*view.shape[:4], -1)  # in NHWC a window's row, S·C values, is contiguous
    matrix = scratch.empty_like(view)
    copy_runs(matrix, view)
    return matrix.reshape(-1, view.shape[3] * view.shape[4])
