"""Padding a map, and viewing it as the windows that convolution and pooling slide over it."""

import numpy as np

from cnnlab.backends.geometry import Geometry, Pair
from cnnlab.backends.numpy import scratch

LONG_ROW = 2048  # values; with fewer, it is quicker to fill a whole frame than its four edges


def extent(geometry: Geometry) -> Pair:
    """The height and width that the windows cover, padding included."""
    (p, q), (r, s), (down, across) = geometry.output, geometry.reach, geometry.stride
    return (p - 1) * down + r, (q - 1) * across + s


def overlap(size: Pair, padding: Pair, frame: Pair) -> tuple[tuple[slice, ...], tuple[slice, ...]]:
    """Where a map of `size`, laid at `padding` on a `frame`, meets it: (in map, in frame).

    Both index N×H×W×C arrays. Negative padding cuts the map.
    """
    in_map, in_frame = [slice(None)], [slice(None)]
    for length, before, room in zip(size, padding, frame, strict=True):
        start = max(before, 0)
        stop = max(min(before + length, room), start)
        in_map.append(slice(start - before, stop - before))
        in_frame.append(slice(start, stop))
    return tuple(in_map), tuple(in_frame)


def padded(x: np.ndarray, geometry: Geometry, value: float = 0.0) -> np.ndarray:
    """All that the windows cover: x with its padding, or x itself if they need none."""
    height, width = extent(geometry)
    if geometry.padding == (0, 0) and height <= x.shape[1] and width <= x.shape[2]:
        return x
    frame = scratch.empty((len(x), height, width, x.shape[3]), x.dtype)
    in_map, in_frame = overlap(x.shape[1:3], geometry.padding, (height, width))
    _, rows, columns = in_frame
    if x.shape[2] * x.shape[3] < LONG_ROW:
        frame[...] = value
    else:
        frame[:, : rows.start] = frame[:, rows.stop :] = value
        frame[:, rows, : columns.start] = frame[:, rows, columns.stop :] = value
    frame[in_frame] = x[in_map]
    return frame


def windows(frame: np.ndarray, geometry: Geometry) -> np.ndarray:
    """A view (N, P, Q, R, S, C) of a contiguous, padded map: [n, p, q] is the window at (p, q)."""
    image, row, column, channel = frame.strides
    (down, across), (rows_apart, columns_apart) = geometry.stride, geometry.dilation
    shape = (len(frame), *geometry.output, *geometry.kernel, frame.shape[3])
    strides = (
        image,
        row * down,
        column * across,
        row * rows_apart,
        column * columns_apart,
        channel,
    )
    return np.ndarray(shape, frame.dtype, frame, strides=strides)


def copy_runs(target: np.ndarray, source: np.ndarray) -> None:
    """target[...] = source, for arrays whose last axis is short and contiguous.

    NumPy restarts its inner loop for every run along the last axis. Viewing each run as one opaque
    item moves that loop up an axis, where it is longer.
    """
    run = f"V{source.shape[-1] * source.itemsize}"
    target.view(run)[...] = source.view(run)
