"""Sums, products, gates, joining and dropout."""

from collections.abc import Sequence

import numpy as np

from cnnlab.backends.numpy.norm import channel_sums
from cnnlab.backends.types import Tick
from cnnlab.support.randomness import random_bits


def scale(x: np.ndarray, factor: float) -> np.ndarray:
    return x * x.dtype.type(factor)


def add(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a + b


def scale_channels(x: np.ndarray, w: np.ndarray) -> np.ndarray:
    return x * w


def scale_channels_backward(
    dy: np.ndarray, x: np.ndarray, w: np.ndarray, dw: np.ndarray | None
) -> np.ndarray:
    if dw is not None:
        dw[...] = channel_sums(dy * x)
    return dy * w


def gate(x: np.ndarray, g: np.ndarray) -> np.ndarray:
    """x · g. A g of (N, C) is shared by all the pixels of x (N, H, W, C)."""
    return x * (g if g.shape == x.shape else g[:, None, None])


def gate_backward(dy: np.ndarray, x: np.ndarray, g: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    dg = dy * x
    if g.shape != x.shape:
        dg = dg.sum(axis=(1, 2), dtype=np.float64).astype(x.dtype)
    return gate(dy, g), dg


def concat(parts: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate(parts, axis=-1)


def split(x: np.ndarray, widths: Sequence[int]) -> list[np.ndarray]:
    return [part.copy() for part in np.split(x, np.cumsum(widths)[:-1], axis=-1)]


def product(x: np.ndarray, group: int) -> np.ndarray:
    return x.reshape(*x.shape[:-1], -1, group).prod(axis=-1)


def product_backward(dy: np.ndarray, x: np.ndarray, group: int) -> np.ndarray:
    """dy times the factors before each one and those after it. y / x would fail where x = 0."""
    factors = x.reshape(-1, group)
    others = np.ones_like(factors)
    others[:, 1:] *= np.cumprod(factors[:, :-1], axis=1)
    others[:, :-1] *= np.cumprod(factors[:, :0:-1], axis=1)[:, ::-1]
    return (dy.reshape(-1, 1) * others).reshape(x.shape)


def dropout(
    x: np.ndarray, rate: float, key: int, clock: Tick, whole_samples: bool = False
) -> np.ndarray:
    samples = x.reshape(len(x), -1)
    sample_keys = random_bits(random_bits(key, clock.epoch), clock.position + np.arange(len(x)))
    features = np.arange(1 if whole_samples else samples.shape[1])
    kept = random_bits(sample_keys[:, None], features) >= int(rate * 2**32)
    return scale(samples * kept, 1 / (1 - rate)).reshape(x.shape)
