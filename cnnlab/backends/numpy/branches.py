"""Joining maps along their channels, cutting them apart again, and multiplying one by another."""

from collections.abc import Sequence

import numpy as np

from cnnlab.backends.numpy import scratch
from cnnlab.backends.numpy.channels import (
    along,
    by_channel,
    column_sums,
    in_each_channel,
    in_each_image,
    long_rows,
    map_sums,
    rows_per_sum,
)
from cnnlab.backends.numpy.elementwise import multiply
from cnnlab.backends.numpy.threads import each_chunk, per_chunk, sum_chunks
from cnnlab.backends.numpy.windows import copy_runs


def concat(parts: Sequence[np.ndarray]) -> np.ndarray:
    widths = [part.shape[-1] for part in parts]
    whole = scratch.empty((*parts[0].shape[:-1], sum(widths)), parts[0].dtype)

    def work(some: slice) -> None:
        for place, part in zip(_places(whole[some], widths), parts, strict=True):
            copy_runs(place, part[some])

    each_chunk(work, len(whole), per_chunk(whole[0].size))
    return whole


def split(x: np.ndarray, widths: Sequence[int]) -> list[np.ndarray]:
    parts = [scratch.empty((*x.shape[:-1], width), x.dtype) for width in widths]

    def work(some: slice) -> None:
        for place, part in zip(_places(x[some], widths), parts, strict=True):
            copy_runs(part[some], place)

    each_chunk(work, len(x), per_chunk(x[0].size))
    return parts


def _places(whole: np.ndarray, widths: Sequence[int]) -> list[np.ndarray]:
    return np.split(whole, np.cumsum(widths[:-1], dtype=int), axis=-1)


def scale_channels(x: np.ndarray, w: np.ndarray) -> np.ndarray:
    in_each_channel(np.multiply, x, w, out=(y := scratch.empty_like(x)))
    return y


def scale_channels_backward(
    dy: np.ndarray, x: np.ndarray, w: np.ndarray, dw: np.ndarray | None
) -> np.ndarray:
    if dw is None:
        return scale_channels(dy, w)
    deltas, rows = long_rows(dy), long_rows(x)
    dx, factors = scratch.empty_like(rows), along(rows, w)

    def work(some: slice) -> np.ndarray:
        sums = column_sums(np.multiply(deltas[some], rows[some], out=dx[some]))
        np.multiply(deltas[some], factors, out=dx[some])
        return sums

    dw[...] = by_channel(sum_chunks(work, len(rows), rows_per_sum(rows)), len(w))
    return dx.reshape(x.shape)


def gate(x: np.ndarray, g: np.ndarray) -> np.ndarray:
    if g.shape == x.shape:
        return multiply(x, g)
    y = scratch.empty_like(x)
    each_chunk(
        lambda some: in_each_image(np.multiply, x[some], g[some], y[some]),
        len(x),
        per_chunk(x[0].size),
    )
    return y


def gate_backward(dy: np.ndarray, x: np.ndarray, g: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if g.shape == x.shape:
        return multiply(dy, g), multiply(dy, x)
    dx, dg = scratch.empty_like(x), np.empty_like(g)

    def work(some: slice) -> None:
        dg[some] = map_sums(np.multiply(dy[some], x[some], out=dx[some]))
        in_each_image(np.multiply, dy[some], g[some], dx[some])

    each_chunk(work, len(x), per_chunk(x[0].size))
    return dx, dg
