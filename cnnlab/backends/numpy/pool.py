"""Pooling, which makes a map smaller, and upsampling, which makes it larger.

A pool loops over the few cells of its kernel, and takes that cell of all the windows at once.
"""

import math

import numpy as np

from cnnlab.backends.geometry import Geometry
from cnnlab.backends.numpy.conv import cells


def max_pool(x: np.ndarray, geometry: Geometry) -> tuple[np.ndarray, np.ndarray]:
    """y (N, P, Q, C), and the number of the cell that each value came from.

    The cells are numbered and visited from the last to the first, and each wins if it is at least
    as large as those before it. So a tie goes to the first, and even −∞ beats the padding.
    """
    y = np.full((len(x), *geometry.output, x.shape[3]), -np.inf, x.dtype)
    winners = np.zeros(y.shape, np.min_scalar_type(math.prod(geometry.kernel)))
    for number, cell in enumerate(reversed(cells(geometry))):
        values = x[cell.inputs].copy()  # it is read twice, and is quicker to read without gaps
        best = y[cell.outputs]
        winner = winners[cell.outputs]
        # The numbers rise, so this stores the number where the cell wins. np.where is far slower.
        np.maximum(winner, (values >= best) * winners.dtype.type(number), out=winner)
        np.maximum(best, values, out=best)
    return y, winners


def max_pool_backward(dy: np.ndarray, winners: np.ndarray, geometry: Geometry) -> np.ndarray:
    """Each window's winner gets all of its gradient."""
    dx = np.zeros((len(dy), *geometry.input, dy.shape[3]), dy.dtype)
    for number, cell in enumerate(reversed(cells(geometry))):
        dx[cell.inputs] += dy[cell.outputs] * (winners[cell.outputs] == number)
    return dx


def avg_pool(x: np.ndarray, geometry: Geometry) -> np.ndarray:
    if geometry.is_global:  # it has too many cells to loop over
        return x.mean(axis=(1, 2), dtype=np.float64, keepdims=True).astype(x.dtype)
    sums = np.zeros((len(x), *geometry.output, x.shape[3]), x.dtype)
    for cell in cells(geometry):
        sums[cell.outputs] += x[cell.inputs]
    return sums / _window_sizes(geometry, x.dtype)


def avg_pool_backward(dy: np.ndarray, geometry: Geometry) -> np.ndarray:
    """Each window's cells get equal shares of its gradient."""
    dx = np.zeros((len(dy), *geometry.input, dy.shape[3]), dy.dtype)
    if geometry.is_global:
        dx[...] = dy / math.prod(geometry.input)
        return dx
    shares = dy / _window_sizes(geometry, dy.dtype)
    for cell in cells(geometry):
        dx[cell.inputs] += shares[cell.outputs]
    return dx


def _window_sizes(geometry: Geometry, dtype: np.dtype) -> np.ndarray:
    """(1, P, Q, 1): how many of each window's cells are not padding."""
    sizes = np.zeros((1, *geometry.output, 1), dtype)
    for cell in cells(geometry):
        sizes[cell.outputs] += 1
    return sizes


def upsample(x: np.ndarray, factor: int, bilinear: bool) -> np.ndarray:
    """(N, H, W, C) → (N, factor · H, factor · W, C): across, and then down."""
    wide = _stretch(x, 2, factor, bilinear)
    return _stretch(wide, 1, factor, bilinear)


def upsample_backward(dy: np.ndarray, factor: int, bilinear: bool) -> np.ndarray:
    dwide = _stretch_backward(dy, 1, factor, bilinear)
    return np.ascontiguousarray(_stretch_backward(dwide, 2, factor, bilinear))


def _stretch(x: np.ndarray, axis: int, factor: int, bilinear: bool) -> np.ndarray:
    """Repeats each cell along one axis. If `bilinear`, each copy then leans towards a neighbour:

    new = old + leaning · (the rise from one old cell to the next, on the side that it leans to)
    """
    y = x.repeat(factor, axis)
    if bilinear:
        rise = np.diff(x.swapaxes(0, axis), axis=0)
        for i in range(factor):
            leaning, with_neighbour = _leaning(i, factor)
            copies = y.swapaxes(0, axis)[i::factor]
            copies[with_neighbour] += leaning * rise
    return y


def _stretch_backward(dy: np.ndarray, axis: int, factor: int, bilinear: bool) -> np.ndarray:
    dy = dy.swapaxes(0, axis)
    dx = np.zeros_like(dy[::factor])
    for i in range(factor):
        dcopies = dy[i::factor]
        dx += dcopies
        if bilinear:
            leaning, with_neighbour = _leaning(i, factor)
            drise = leaning * dcopies[with_neighbour]
            dx[1:] += drise
            dx[:-1] -= drise
    return dx.swapaxes(0, axis)


def _leaning(i: int, factor: int) -> tuple[float, slice]:
    """How far copy i lies from its old cell's centre, and the cells with a neighbour that way."""
    leaning = (i + 0.5) / factor - 0.5
    return leaning, slice(1, None) if leaning < 0 else slice(-1)
