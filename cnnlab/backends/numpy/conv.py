"""Convolution and dense layers. No timing picks the algorithm, so a run repeats exactly."""

import math
from collections.abc import Callable
from typing import Protocol

import numpy as np

from cnnlab.backends.geometry import Geometry
from cnnlab.backends.numpy import depthwise, elementwise, fourier, pointwise, scratch, winograd
from cnnlab.backends.numpy.channels import (
    along,
    channel_sums,
    in_each_channel,
    in_each_row,
    long_rows,
)
from cnnlab.backends.numpy.grouped import Grouped
from cnnlab.backends.numpy.im2col import Im2col, shared_product
from cnnlab.backends.numpy.threads import each_chunk, sum_chunks


class Convolution(Protocol):
    """A way to convolve with given filters, `images_at_once` at a time."""

    images_at_once: int

    def prepare(self, backward: bool) -> None:
        """Arranges the filters for y, or with `backward` for dx."""

    def forward(self, x: np.ndarray, y: np.ndarray) -> None: ...

    def backward(
        self, dy: np.ndarray, x: np.ndarray, dx: np.ndarray | None, need_dw: bool
    ) -> np.ndarray:
        """Writes dx if it is given, and returns these images' term of the sum that gives dw."""

    def finish(self, total: np.ndarray, dw: np.ndarray) -> None:
        """Writes dw from the sum of those terms."""


def choose(w: np.ndarray, geometry: Geometry, count: int) -> Convolution:
    if pointwise.takes(geometry):
        return pointwise.Pointwise(w, math.prod(geometry.input))
    if fourier.wins(w, geometry):
        return fourier.Fourier(w, geometry)
    if depthwise.takes(w, geometry):
        return depthwise.Depthwise(w, geometry)
    if not geometry.is_plain:
        return Grouped(w, geometry)
    if winograd.wins(count, w, geometry):
        return winograd.Winograd(w, geometry, count)
    return Im2col(w, geometry)


def conv(
    x: np.ndarray,
    w: np.ndarray,
    b: np.ndarray | None,
    geometry: Geometry,
    look: Callable[[slice, np.ndarray], None] = lambda images, y: None,
) -> np.ndarray:
    """A fused block may `look` at each chunk of y while that is in the cache."""
    result = scratch.empty((len(x), *geometry.output, len(w)), x.dtype)
    x, geometry = pointwise.regrouped(x, geometry)
    y = result.reshape(len(x), *geometry.output, len(w))
    biases = None if b is None else along(long_rows(y[:1]), b)
    convolution = choose(w, geometry, len(x))
    convolution.prepare(backward=False)

    def work(images: slice) -> None:
        convolution.forward(x[images], y[images])
        if biases is not None:
            in_each_row(np.add, y[images], biases, out=y[images])
        look(images, y[images])

    each_chunk(work, len(x), convolution.images_at_once)
    return result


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
    runs, geometry = pointwise.regrouped(x, geometry)
    dy, convolution = dy.reshape(len(runs), *geometry.output, -1), choose(w, geometry, len(runs))
    dx = backward_in_chunks(convolution, lambda images: dy[images], runs, dw, need_dx)
    return None if dx is None else dx.reshape(x.shape)


def backward_in_chunks(
    convolution: Convolution,
    dy_of: Callable[[slice], np.ndarray],
    x: np.ndarray,
    dw: np.ndarray | None,
    need_dx: bool,
    other: np.ndarray | None = None,
) -> np.ndarray | None:
    """Asks for dy a few images at a time, so that a fused block can make it in the cache.

    If `other` is given, dx is added to it.
    """
    dx = scratch.empty_like(x) if need_dx and other is None else None
    if need_dx:
        convolution.prepare(backward=True)

    def work(images: slice) -> np.ndarray:
        some_dx = None if dx is None else dx[images]
        if other is not None:
            some_dx = scratch.empty_like(total_dx := other.reshape(x.shape)[images])
        term = convolution.backward(dy_of(images), x[images], some_dx, dw is not None)
        if other is not None and some_dx is not None:
            elementwise.add(total_dx, some_dx, out=total_dx)
        return term

    total = sum_chunks(work, len(x), convolution.images_at_once)
    if dw is not None:
        convolution.finish(total, dw)
    return dx if other is None else other


def conv_transpose(
    x: np.ndarray, w: np.ndarray, b: np.ndarray | None, geometry: Geometry
) -> np.ndarray:
    unread = np.empty((len(x), *geometry.input, w.shape[-1]), x.dtype)  # only dw would need it
    y = conv_backward(x, unread, w, geometry, None, None, need_dx=True)
    assert y is not None
    if b is not None:
        in_each_channel(np.add, y, b, out=y)
    return y


def sum_channels(x: np.ndarray, out: np.ndarray) -> None:
    out[...] = channel_sums(x)


def dense(x: np.ndarray, w: np.ndarray, b: np.ndarray | None) -> np.ndarray:
    y = shared_product(x, w.T, scratch.empty((len(x), len(w)), x.dtype))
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
        shared_product(dy.T, x, dw)
    return shared_product(dy, w, scratch.empty_like(x)) if need_dx else None
