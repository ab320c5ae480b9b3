"""Ops on each value or along the last axis: activations, softmax, sums, gates and dropout."""

import math
from collections.abc import Sequence
from typing import assert_never

import numpy as np

from cnnlab.backends.numpy.norm import channel_sums
from cnnlab.backends.types import Function, Tick
from cnnlab.support.randomness import random_bits

# ---- Each activation φ and its derivative φ′, and softmax ----
#
# A comparison stands for 1 where it holds and 0 elsewhere. Multiplying by it is far quicker than
# np.where, and lets NaN through.

GELU_SCALE = math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715

NORMAL_FRACTION = (3.06959393, -125.006573, 54.0156964, 8.47986228, 8.37913029)
"""NumPy has no erf. But the normal distribution's Φ(x) is within 10⁻⁶ of ½ + ½ tanh u, where

    u = x (a + b / (x² + c + d / (x² + e)))

These are a to e, fitted to make the largest error smallest. The usual GELU's u leaves 2·10⁻⁴."""


def activate(function: Function, x: np.ndarray, slope: float = 0.0) -> np.ndarray:
    match function:
        case "relu":
            return x.clip(0, np.inf)
        case "leaky_relu":
            return x.clip(0, np.inf) + slope * x.clip(-np.inf, 0)
        case "relu6":
            return x.clip(0, 6)
        case "gelu":
            return x * _gelu_gate(x)
        case "exact_gelu":
            return x * _normal_cdf(x)
        case "silu":
            return x * sigmoid(x)
        case "hardswish":
            return x * _hardsigmoid(x)
        case "sigmoid":
            return sigmoid(x)
        case "hardsigmoid":
            return _hardsigmoid(x)
        case "tanh":
            return np.tanh(x)
        case _:
            assert_never(function)


def activate_backward(
    function: Function, dy: np.ndarray, kept: np.ndarray, slope: float = 0.0
) -> np.ndarray:
    """dy · φ′(x)"""
    x = y = kept  # KEEPS_OUTPUT says which of the two it is
    match function:
        case "relu":
            return dy * (y > 0)
        case "leaky_relu":
            return dy * (x > 0) + slope * dy * (x <= 0)
        case "relu6":
            return dy * ((x > 0) & (x < 6))
        case "gelu":
            gate = _gelu_gate(x)
            du = GELU_SCALE * (1 + 3 * GELU_CUBIC * x * x)
            return dy * (gate + x * 2 * gate * (1 - gate) * du)
        case "exact_gelu":
            density = np.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)
            return dy * (_normal_cdf(x) + x * density)
        case "silu":
            gate = sigmoid(x)
            return dy * (gate + x * gate * (1 - gate))
        case "hardswish":
            return dy * ((x / 3 + 0.5) * ((x > -3) & (x < 3)) + (x >= 3))
        case "sigmoid":
            return dy * y * (1 - y)
        case "hardsigmoid":
            return dy * ((x > -3) & (x < 3)) / 6
        case "tanh":
            return dy * (1 - y * y)
        case _:
            assert_never(function)


def sigmoid(x: np.ndarray) -> np.ndarray:
    """1 / (1 + e⁻ˣ). Where e⁻ˣ overflows the result is 0, as it should be."""
    return 1 / (1 + np.exp(-x))


def _hardsigmoid(x: np.ndarray) -> np.ndarray:
    return (x / 6 + 0.5).clip(0, 1)


def _gelu_gate(x: np.ndarray) -> np.ndarray:
    """½ + ½ tanh u, with u = √(2/π) (x + 0.044715 x³): the share of x that passes."""
    return 0.5 + 0.5 * np.tanh(GELU_SCALE * (x + GELU_CUBIC * x * x * x))


def _normal_cdf(x: np.ndarray) -> np.ndarray:
    """Φ(x). Float64 is for checking, so it takes Python's slow but exact function."""
    if x.dtype == np.float64:
        return np.vectorize(math.erfc, otypes=[np.float64])(-x / math.sqrt(2)) / 2
    a, b, c, d, e = NORMAL_FRACTION
    square = x * x
    return 0.5 + 0.5 * np.tanh(x * (a + b / (square + c + d / (square + e))))


def softmax(x: np.ndarray) -> np.ndarray:
    # Subtracting the largest value changes nothing, except that no power can overflow.
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def softmax_backward(dy: np.ndarray, y: np.ndarray) -> np.ndarray:
    return y * (dy - (dy * y).sum(axis=-1, keepdims=True))


# ---- Sums, products, gates, joining and dropout ----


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
