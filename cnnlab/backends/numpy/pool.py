"""Max and average pooling.

A chunk of images is first copied into planes, one for each cell of the window: plane (r, s) holds
cell (r, s) of every window. Pooling is then elementwise work on contiguous arrays.
"""

import math

import numpy as np

from cnnlab.backends.geometry import Geometry
from cnnlab.backends.numpy import scratch
from cnnlab.backends.numpy.threads import each_chunk, per_chunk
from cnnlab.backends.numpy.windows import copy_runs, extent, overlap, padded, windows


def max_pool(x: np.ndarray, geometry: Geometry) -> tuple[np.ndarray, np.ndarray]:
    """The winners are planes of booleans, (R·S, N, P, Q, C), true once for each window."""
    y = scratch.empty((len(x), *geometry.output, x.shape[3]), x.dtype)
    winners = scratch.empty((math.prod(geometry.kernel), *y.shape), bool)

    def work(images: slice) -> None:
        planes = _planes(x[images], geometry, -np.inf)
        np.maximum.reduce(planes, out=y[images])
        won = np.equal(planes, y[images], out=winners[:, images])
        taken = won[0].copy()
        for plane in won[1:]:
            np.greater(plane, taken, out=plane)  # equal to the maximum, and no earlier cell was
            taken |= plane

    each_chunk(work, len(x), per_chunk(x[0].size // 2 + 1))
    return y, winners


def max_pool_backward(dy: np.ndarray, winners: np.ndarray, geometry: Geometry) -> np.ndarray:
    dx = scratch.empty((len(dy), *geometry.input, dy.shape[3]), dy.dtype)

    def work(images: slice) -> None:
        planes = scratch.empty(winners[:, images].shape, dy.dtype)
        planes[...] = winners[:, images]
        planes *= dy[images]
        _add_planes(planes, geometry, dx[images])

    each_chunk(work, len(dy), per_chunk(dx[0].size // 2 + 1))
    return dx


def avg_pool(x: np.ndarray, geometry: Geometry) -> np.ndarray:
    y = scratch.empty((len(x), *geometry.output, x.shape[3]), x.dtype)
    cells = _cells_in_each_window(geometry, x.dtype)

    def work(images: slice) -> None:
        np.add.reduce(_planes(x[images], geometry, 0), out=y[images])
        y[images] /= cells

    each_chunk(work, len(x), per_chunk(x[0].size))
    return y


def avg_pool_backward(dy: np.ndarray, geometry: Geometry) -> np.ndarray:
    dx = scratch.empty((len(dy), *geometry.input, dy.shape[3]), dy.dtype)
    cells = _cells_in_each_window(geometry, dy.dtype)

    def work(images: slice) -> None:
        planes = scratch.empty((math.prod(geometry.kernel), *dy[images].shape), dy.dtype)
        planes[...] = dy[images] / cells
        _add_planes(planes, geometry, dx[images])

    each_chunk(work, len(dy), per_chunk(dx[0].size))
    return dx


def _by_cell(frame: np.ndarray, geometry: Geometry) -> np.ndarray:
    """A view (R, S, N, P, Q, C) of a padded map."""
    return windows(frame, geometry).transpose(3, 4, 0, 1, 2, 5)


def _planes(x: np.ndarray, geometry: Geometry, padding_value: float) -> np.ndarray:
    """(R·S, N, P, Q, C)"""
    view = _by_cell(padded(x, geometry, padding_value), geometry)
    planes = scratch.empty_like(view)
    copy_runs(planes, view)
    return planes.reshape(-1, *view.shape[2:])


def _add_planes(planes: np.ndarray, geometry: Geometry, dx: np.ndarray) -> None:
    """The transpose of `_planes`: each cell of dx becomes the sum of its places in the planes."""
    planes = planes.reshape(*geometry.kernel, *planes.shape[1:])
    covered = extent(geometry)
    if geometry.kernel == geometry.stride and geometry.padding == (0, 0):
        height, width = geometry.input
        if covered[0] <= height and covered[1] <= width:  # each cell has one place at most
            dx[:, covered[0] :] = dx[:, :, covered[1] :] = 0
            copy_runs(_by_cell(dx, geometry), planes)
            return
    frame = scratch.empty((len(dx), *covered, dx.shape[3]), dx.dtype)
    frame[...] = dx[...] = 0
    view = _by_cell(frame, geometry)
    for cell in np.ndindex(geometry.kernel):
        view[cell] += planes[cell]
    in_map, in_frame = overlap(geometry.input, geometry.padding, covered)
    dx[in_map] = frame[in_frame]


def _cells_in_each_window(geometry: Geometry, dtype: np.dtype) -> np.ndarray:
    """(1, P, Q, 1), not counting padding."""
    return _planes(np.ones((1, *geometry.input, 1), dtype), geometry, 0).sum(axis=0)
