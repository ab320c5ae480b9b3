"""Each activation φ and its derivative φ′, and softmax.

A comparison stands for 1 where it holds and 0 elsewhere. Multiplying by it is far quicker than
np.where, and lets NaN through.
"""

import math
from typing import assert_never

import numpy as np

from cnnlab.backends.types import Function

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
