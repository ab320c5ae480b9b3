"""Max and average pooling.

A chunk of images is first copied into planes, one for each cell of the window: plane (r, s) holds
cell (r, s) of every window. Pooling is then elementwise work on contiguous arrays.
"""

import math
from collections.abc import Sequence

import numpy as np

from cnnlab.backends.geometry import Geometry
from cnnlab.backends.numpy import elementwise, scratch
from cnnlab.backends.numpy.channels import in_each_image, map_sums
from cnnlab.backends.numpy.threads import each_chunk, per_chunk
from cnnlab.backends.numpy.windows import copy_runs, extent, overlap, padded, windows


def max_pool(x: np.ndarray, geometry: Geometry) -> tuple[np.ndarray, np.ndarray]:
    y = scratch.empty((len(x), *geometry.output, x.shape[3]), x.dtype)
    winners = room_for_winners(y, geometry)
    max_pool_into(y, winners, x, geometry)
    return y, winners


def room_for_winners(y: np.ndarray, geometry: Geometry) -> np.ndarray:
    """(R·S − 1, N, P, Q, C): for each cell but the first, whether it beats all those before it.

    A window's winner is the last cell that does, or else its first: 1 5 2 5 gives true false false.
    """
    return scratch.empty((math.prod(geometry.kernel) - 1, *y.shape), bool)


def max_pool_into(
    y: np.ndarray, winners: np.ndarray | None, x: np.ndarray, geometry: Geometry
) -> None:
    def work(images: slice) -> None:
        if winners is None:
            _max_without_winners(y[images], x[images], geometry)
            return
        max_of_planes(y[images], winners[:, images], _planes(x[images], geometry, -np.inf))
        if geometry.padding != (0, 0):  # even at −∞, the first cell of the input beats padding
            is_input = _is_input(geometry)
            winners[:, images] |= (is_input & (is_input.cumsum(axis=0) == 1))[1:]

    each_chunk(work, len(x), 2 * per_chunk(x[0].size))


def max_of_planes(y: np.ndarray, winners: np.ndarray | None, planes: np.ndarray) -> None:
    """y = the largest of the planes. It fills in `winners` too, if they are given."""
    if winners is None or len(planes) == 1:
        _largest(planes, out=y)
        return
    best = planes[0]
    for plane, beats in zip(planes[1:], winners, strict=True):
        np.greater(plane, best, out=beats)
        best = np.maximum(best, plane, out=y)


def max_of_planes_backward(dy: np.ndarray, winners: np.ndarray) -> np.ndarray:
    """The planes' gradient. From the last, each takes dy where it beat those before it.

    What it takes is then gone from dy, and the first plane gets what is left.
    """
    planes = scratch.empty((len(winners) + 1, *dy.shape), dy.dtype)
    if not len(winners):
        planes[0] = dy
    for plane, beats in zip(planes[:0:-1], winners[::-1], strict=True):
        dy = np.subtract(dy, np.multiply(dy, beats, out=plane), out=planes[0])
    return planes


def _max_without_winners(y: np.ndarray, x: np.ndarray, geometry: Geometry) -> None:
    """Inference needs no planes: the largest of each window's rows, then of its columns."""
    frame, (p, q), (down, across) = padded(x, geometry, -np.inf), geometry.output, geometry.stride
    rows = scratch.empty((len(x), p, *frame.shape[2:]), x.dtype)
    _largest([frame[:, r::down][:, :p] for r in range(geometry.kernel[0])], out=rows)
    _largest([rows[:, :, s::across][:, :, :q] for s in range(geometry.kernel[1])], out=y)


def _largest(arrays: Sequence[np.ndarray] | np.ndarray, out: np.ndarray) -> None:
    np.maximum(arrays[0], arrays[-1], out=out)
    for array in arrays[1:-1]:
        np.maximum(out, array, out=out)


def max_pool_backward(dy: np.ndarray, winners: np.ndarray, geometry: Geometry) -> np.ndarray:
    dx = scratch.empty((len(dy), *geometry.input, dy.shape[3]), dy.dtype)

    def work(images: slice) -> None:
        add_planes(max_of_planes_backward(dy[images], winners[:, images]), geometry, dx[images])

    each_chunk(work, len(dy), 2 * per_chunk(dx[0].size))
    return dx


def avg_pool(x: np.ndarray, geometry: Geometry) -> np.ndarray:
    y = scratch.empty((len(x), *geometry.output, x.shape[3]), x.dtype)
    if _is_global(geometry):
        each_chunk(lambda some: _map_means(x[some], y[some]), len(x), per_chunk(x[0].size))
        return y
    cells = _is_input(geometry).sum(axis=0, dtype=x.dtype)

    def work(images: slice) -> None:
        np.add.reduce(_planes(x[images], geometry, 0), out=y[images])
        y[images] /= cells

    each_chunk(work, len(x), per_chunk(x[0].size))
    return y


def avg_pool_backward(dy: np.ndarray, geometry: Geometry) -> np.ndarray:
    dx = scratch.empty((len(dy), *geometry.input, dy.shape[3]), dy.dtype)
    if _is_global(geometry):
        shares = dy / math.prod(geometry.input)
        each_chunk(lambda some: copy_runs(dx[some], shares[some]), len(dy), per_chunk(dx[0].size))
        return dx
    cells = _is_input(geometry).sum(axis=0, dtype=dy.dtype)

    def work(images: slice) -> None:
        planes = scratch.empty((math.prod(geometry.kernel), *dy[images].shape), dy.dtype)
        planes[...] = dy[images] / cells
        add_planes(planes, geometry, dx[images])

    each_chunk(work, len(dy), per_chunk(dx[0].size))
    return dx


def avg_pool_backward_plus(dy: np.ndarray, geometry: Geometry, other: np.ndarray) -> np.ndarray:
    if not _is_global(geometry):
        return elementwise.add(other, avg_pool_backward(dy, geometry), out=other)
    shares = dy[:, 0, 0] / math.prod(geometry.input)
    each_chunk(
        lambda some: in_each_image(np.add, other[some], shares[some], out=other[some]),
        len(dy),
        per_chunk(other[0].size),
    )
    return other


def _is_global(geometry: Geometry) -> bool:
    """Whether its one window is the whole map, which then needs no planes."""
    return geometry == Geometry(geometry.input, geometry.input, geometry.stride, (0, 0), (1, 1))


def _map_means(x: np.ndarray, y: np.ndarray) -> None:
    np.divide(map_sums(x), math.prod(x.shape[1:3]), out=y[:, 0, 0])


def _by_cell(frame: np.ndarray, geometry: Geometry) -> np.ndarray:
    """A view (R, S, N, P, Q, C) of a padded map."""
    return windows(frame, geometry).transpose(3, 4, 0, 1, 2, 5)


def _planes(x: np.ndarray, geometry: Geometry, padding_value: float) -> np.ndarray:
    """(R·S, N, P, Q, C)"""
    view = _by_cell(padded(x, geometry, padding_value), geometry)
    planes = scratch.empty_like(view)
    copy_runs(planes, view)
    return planes.reshape(-1, *view.shape[2:])


def add_planes(planes: np.ndarray, geometry: Geometry, dx: np.ndarray) -> None:
    """The transpose of `_planes`: each cell of dx becomes the sum of its places in the planes."""
    planes = planes.reshape(*geometry.kernel, *planes.shape[1:])
    covered = extent(geometry)
    if geometry.kernel == geometry.reach == geometry.stride and geometry.padding == (0, 0):
        height, width = geometry.input
        if covered[0] <= height and covered[1] <= width:  # each cell has one place at most
            if covered != geometry.input:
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


def _is_input(geometry: Geometry) -> np.ndarray:
    """(R·S, 1, P, Q, 1): false where a window's cell is padding."""
    return _planes(np.ones((1, *geometry.input, 1), bool), geometry, 0)
