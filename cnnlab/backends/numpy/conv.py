"""Convolution and dense layers.

    y[n, p, q, k] = b[k] + Σ x[n, h, w, c] · W[k, r, s, c] over r, s and c,

where h = p · stride − padding + r · dilation, and w likewise. Copy each window of x into a row of
a matrix, which is called im2col, and that sum is a matrix product, as in a dense layer:

    y = patches · Wᵀ        dW = dyᵀ · patches        dpatches = dy · W
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cnnlab.backends.geometry import Geometry
from cnnlab.backends.numpy.norm import channel_sums

PATCH_VALUES = 1 << 21
"""The patches are R·S times as large as x, so only about this many values are made at a time."""


def dense(x: np.ndarray, w: np.ndarray, b: np.ndarray | None) -> np.ndarray:
    """y = x Wᵀ + b"""
    y = x @ w.T
    if b is not None:
        y += b
    return y


def dense_backward(
    dy: np.ndarray,
    x: np.ndarray,
    w: np.ndarray,
    dw: np.ndarray | None,
    db: np.ndarray | None,
    need_dx: bool,
) -> np.ndarray | None:
    """db = Σ dy, dW = dyᵀ x and dx = dy W"""
    if db is not None:
        db[...] = channel_sums(dy)
    if dw is not None:
        np.matmul(dy.T, x, out=dw)
    return dy @ w if need_dx else None


def conv(x: np.ndarray, w: np.ndarray, b: np.ndarray | None, geometry: Geometry) -> np.ndarray:
    """x (N, H, W, C) and w (K, R, S, C / groups) give y (N, P, Q, K)."""
    y = np.empty((len(x), *geometry.output, len(w)), x.dtype)
    for images, rows, band in _pieces(len(x), w, geometry):
        piece = y[images, rows]
        piece[...] = _outputs(im2col(x[images], band), w, geometry.groups).reshape(piece.shape)
        if b is not None:
            piece += b
    return y


def conv_backward(
    dy: np.ndarray,
    x: np.ndarray,
    w: np.ndarray,
    geometry: Geometry,
    dw: np.ndarray | None,
    db: np.ndarray | None,
    need_dx: bool,
) -> np.ndarray | None:
    if db is not None:
        db[...] = channel_sums(dy)
    if dw is not None:
        dw[...] = 0
        for images, rows, band in _pieces(len(x), w, geometry):
            patches = im2col(x[images], band)
            dw += _filter_gradient(dy[images, rows], patches, geometry.groups).reshape(w.shape)
    return conv_transpose(dy, w, None, geometry) if need_dx else None


def conv_transpose(
    x: np.ndarray, w: np.ndarray, b: np.ndarray | None, geometry: Geometry
) -> np.ndarray:
    """A convolution run backwards: x (N, P, Q, K) gives y (N, H, W, C)."""
    y = np.zeros((len(x), *geometry.input, w.shape[3] * geometry.groups), x.dtype)
    for images, rows, band in _pieces(len(x), w, geometry):
        col2im(_patch_gradient(x[images, rows], w, geometry.groups), y[images], band)
    if b is not None:
        y += b
    return y


# ---- Windows ----


class Cell(NamedTuple):
    """Cell (r, s) of the kernel: the windows at y[outputs] see x[inputs] through it.

    Windows in which it falls on padding are left out, so x never has to be padded.
    """

    r: int
    s: int
    outputs: tuple[slice, ...]
    inputs: tuple[slice, ...]


def cells(geometry: Geometry) -> list[Cell]:
    """The kernel's cells, row by row."""
    images = slice(None)
    rows = list(_cells_along(0, geometry))
    columns = list(_cells_along(1, geometry))
    return [Cell(r, s, (images, p, q), (images, h, w)) for r, p, h in rows for s, q, w in columns]


def _cells_along(axis: int, geometry: Geometry) -> Iterator[tuple[int, slice, slice]]:
    """For each r: the outputs p whose h = p · stride + offset is inside the input, and those h."""
    stride = geometry.stride[axis]
    for r in range(geometry.kernel[axis]):
        offset = r * geometry.dilation[axis] - geometry.padding[axis]
        first = max(-(offset // stride), 0)
        last = min((geometry.input[axis] - 1 - offset) // stride, geometry.output[axis] - 1)
        if first <= last:
            inputs = slice(first * stride + offset, last * stride + offset + 1, stride)
            yield r, slice(first, last + 1), inputs


def im2col(x: np.ndarray, geometry: Geometry) -> np.ndarray:
    """The patches (N, P, Q, R, S, C): [n, p, q] is a copy of the window at (p, q) in image n."""
    patches = np.zeros((len(x), *geometry.output, *geometry.kernel, x.shape[3]), x.dtype)
    for r, s, outputs, inputs in cells(geometry):
        patches[..., r, s, :][outputs] = x[inputs]
    return patches


def col2im(dpatches: np.ndarray, dx: np.ndarray, geometry: Geometry) -> None:
    """The gradient of `im2col`: adds each value of a patch to the place that it was copied from."""
    for r, s, outputs, inputs in cells(geometry):
        dx[inputs] += dpatches[..., r, s, :][outputs]


def _pieces(
    count: int, w: np.ndarray, geometry: Geometry
) -> Iterator[tuple[slice, slice, Geometry]]:
    """Cuts the work into a few images at a time, or one large image into bands of output rows.

    It gives the images, the rows, and the geometry of a convolution with only those rows.
    """
    height, width = geometry.output
    top, left = geometry.padding
    values_in_row = width * math.prod(w.shape[1:]) * geometry.groups
    rows_at_once = max(PATCH_VALUES // values_in_row, 1)
    images_at_once = max(rows_at_once // height, 1)
    for p in range(0, height, rows_at_once):
        rows = min(rows_at_once, height - p)
        band = replace(geometry, padding=(top - p * geometry.stride[0], left), output=(rows, width))
        for n in range(0, count, images_at_once):
            yield slice(n, n + images_at_once), slice(p, p + rows), band


# ---- The three products ----
# Each of the G groups has a product of its own, and `@` takes the whole stack. In a depthwise
# convolution each channel is a group. That would make many tiny products, so einsum takes it.


def _outputs(patches: np.ndarray, w: np.ndarray, groups: int) -> np.ndarray:
    """y = patches · Wᵀ, with a row for each of the M = N·P·Q pixels."""
    if _is_depthwise(len(w), w.shape[3] * groups, groups):
        return np.einsum("npqrsc,rsc->npqc", patches, _channels_last(w))
    filters = w.reshape(groups, len(w) // groups, -1)
    y = _patches_by_group(patches, groups) @ filters.swapaxes(1, 2)
    return y.swapaxes(0, 1)


def _filter_gradient(dy: np.ndarray, patches: np.ndarray, groups: int) -> np.ndarray:
    """dW = dyᵀ · patches"""
    if _is_depthwise(dy.shape[3], patches.shape[5], groups):
        return np.einsum("npqc,npqrsc->rsc", dy, patches).transpose(2, 0, 1)
    return _pixels_by_group(dy, groups).swapaxes(1, 2) @ _patches_by_group(patches, groups)


def _patch_gradient(dy: np.ndarray, w: np.ndarray, groups: int) -> np.ndarray:
    """dpatches = dy · W: (N, P, Q, R, S, C)"""
    if _is_depthwise(len(w), w.shape[3] * groups, groups):
        return np.einsum("npqc,rsc->npqrsc", dy, _channels_last(w))
    dpatches = _pixels_by_group(dy, groups) @ w.reshape(groups, len(w) // groups, -1)
    by_group = dpatches.reshape(groups, *dy.shape[:3], *w.shape[1:])
    return np.moveaxis(by_group, 0, 5).reshape(*by_group.shape[1:6], -1)


def _patches_by_group(patches: np.ndarray, groups: int) -> np.ndarray:
    """(N, P, Q, R, S, C) → (G, M, R·S·C / G)"""
    by_group = np.moveaxis(patches.reshape(*patches.shape[:5], groups, -1), 5, 0)
    return by_group.reshape(groups, math.prod(patches.shape[:3]), -1)


def _pixels_by_group(y: np.ndarray, groups: int) -> np.ndarray:
    """(N, P, Q, K) → (G, M, K / G)"""
    return y.reshape(-1, groups, y.shape[3] // groups).swapaxes(0, 1)


def _is_depthwise(filters: int, channels: int, groups: int) -> bool:
    return filters == channels == groups > 1


def _channels_last(w: np.ndarray) -> np.ndarray:
    """Depthwise filters (C, R, S, 1) → (R, S, C), so that they lie in memory as a patch does."""
    return np.ascontiguousarray(w[..., 0].transpose(1, 2, 0))
