"""Upsampling. It works along one axis, and then along the other."""

import numpy as np

from cnnlab.backends.numpy import scratch
from cnnlab.backends.numpy.threads import each_chunk, per_chunk


def upsample(x: np.ndarray, factor: int, bilinear: bool) -> np.ndarray:
    count, height, width, channels = x.shape
    y = scratch.empty((count, factor * height, factor * width, channels), x.dtype)

    def work(some: slice) -> None:
        y[some] = _stretched(_stretched(x[some], 2, factor, bilinear), 1, factor, bilinear)

    each_chunk(work, count, per_chunk(y[0].size))
    return y


def upsample_backward(dy: np.ndarray, factor: int, bilinear: bool) -> np.ndarray:
    count, height, width, channels = dy.shape
    dx = scratch.empty((count, height // factor, width // factor, channels), dy.dtype)

    def work(some: slice) -> None:
        dx[some] = _collected(_collected(dy[some], 1, factor, bilinear), 2, factor, bilinear)

    each_chunk(work, count, per_chunk(dy[0].size))
    return dx


def _leanings(factor: int) -> list[float]:
    """How far each new cell's centre lies from its old cell's, between −½ and ½."""
    return [(i + 0.5) / factor - 0.5 for i in range(factor)]


def _stretched(x: np.ndarray, axis: int, factor: int, bilinear: bool) -> np.ndarray:
    """Along one axis. At an edge, a cell is its own neighbour."""
    y = x.repeat(factor, axis)
    if bilinear:
        old, new = np.moveaxis(x, axis, 0), np.moveaxis(y, axis, 0)
        rise = old[1:] - old[:-1]
        for i, leaning in enumerate(_leanings(factor)):
            cells = new[i::factor]
            cells[slice(1, None) if leaning < 0 else slice(-1)] += leaning * rise
    return y


def _collected(dy: np.ndarray, axis: int, factor: int, bilinear: bool) -> np.ndarray:
    """The gradient of `_stretched`."""
    parts = [np.moveaxis(dy, axis, 0)[i::factor] for i in range(factor)]
    dx = sum(parts[1:], parts[0].copy("K"))
    for part, leaning in zip(parts, _leanings(factor) if bilinear else [], strict=False):
        d_rise = leaning * (part[1:] if leaning < 0 else part[:-1])
        dx[1:] += d_rise
        dx[:-1] -= d_rise
    return np.moveaxis(dx, 0, axis)
