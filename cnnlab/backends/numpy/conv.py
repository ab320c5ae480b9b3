"""Convolution and dense layers. The shapes alone pick the algorithm, so a run repeats exactly."""

import numpy as np

from cnnlab.backends.geometry import Geometry
from cnnlab.backends.numpy import im2col, scratch, winograd
from cnnlab.backends.numpy.channels import channel_sums
from cnnlab.backends.numpy.threads import each_share

LEAST_PRODUCTS = 1 << 22  # multiply-adds that are worth waking a thread for


def conv(x: np.ndarray, w: np.ndarray, b: np.ndarray | None, geometry: Geometry) -> np.ndarray:
    if winograd.wins(len(x), w, geometry):
        return winograd.Convolution(w, geometry).forward(x, b)
    return im2col.forward(x, w, b, geometry)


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
    if winograd.wins(len(x), w, geometry):
        return winograd.Convolution(w, geometry).backward(dy, x, dw, need_dx)
    if dw is not None:
        im2col.weight_gradient(dy, x, geometry, dw)
    return im2col.input_gradient(dy, w, geometry) if need_dx else None


def dense(x: np.ndarray, w: np.ndarray, b: np.ndarray | None) -> np.ndarray:
    y = _matmul(x, w.T, scratch.empty((len(x), len(w)), x.dtype))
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
    if db is not None:
        db[...] = channel_sums(dy)
    if dw is not None:
        _matmul(dy.T, x, dw)
    return _matmul(dy, w, scratch.empty_like(x)) if need_dx else None


def _matmul(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> np.ndarray:
    """out = a · b, shared among the threads along its longer side."""
    rows, columns = out.shape
    if rows >= columns:
        least = LEAST_PRODUCTS // b.size
        each_share(lambda some: np.matmul(a[some], b, out=out[some]), rows, least)
    else:
        least = LEAST_PRODUCTS // a.size
        each_share(lambda some: np.matmul(a, b[:, some], out=out[:, some]), columns, least)
    return out
