"""Joining maps along their channels, cutting them apart again, and multiplying one by another."""

from collections.abc import Sequence

import numpy as np

from cnnlab.backends.numpy import scratch
from cnnlab.backends.numpy.channels import channel_sums, in_each_channel
from cnnlab.backends.numpy.elementwise import multiply
from cnnlab.backends.numpy.threads import each_chunk, per_chunk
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
    if dw is not None:
        dw[...] = channel_sums(multiply(dy, x))
    return scale_channels(dy, w)


def gate(x: np.ndarray, g: np.ndarray) -> np.ndarray:
    if g.shape == x.shape:
        return multiply(x, g)
    y = scratch.empty_like(x)
    each_chunk(
        lambda some: np.multiply(x[some], g[some, None, None], out=y[some]),
        len(x),
        per_chunk(x[0].size),
    )
    return y


def gate_backward(dy: np.ndarray, x: np.ndarray, g: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    dg = multiply(dy, x)
    if g.shape != x.shape:
        dg = dg.sum(axis=(1, 2), dtype=np.float64).astype(x.dtype)
    return gate(dy, g), dg
