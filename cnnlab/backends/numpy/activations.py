"""Each activation φ and its derivative φ′. The formulas stand with the layers.

Those with many steps work in place, because a fresh array costs more than the arithmetic.
"""

import math
from collections.abc import Callable

import numpy as np

from cnnlab.backends.numpy import scratch
from cnnlab.backends.types import Function

GELU_SCALE = math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715

NORMAL_FRACTION = (3.06959393, -125.006573, 54.0156964, 8.47986228, 8.37913029)
"""NumPy has no erf. But the normal distribution's Φ(x) is within 10⁻⁶ of ½ + ½ tanh u, where

    u = x (a + b / (x² + c + d / (x² + e)))

These are a to e, fitted to make the largest error smallest. The usual GELU's u leaves 2·10⁻⁴."""

_erfc = np.vectorize(math.erfc, otypes=[np.float64])


def apply(function: Function, x: np.ndarray, slope: float, out: np.ndarray) -> None:
    """out = φ(x). They may be the same array."""
    formulas: dict[str, Callable[[], object]] = {
        # clip is twice as fast as maximum(x, 0), whose loop for a scalar is not vectorised.
        "relu": lambda: x.clip(0, np.inf, out=out),
        "leaky_relu": lambda: np.add(x.clip(0, np.inf), slope * x.clip(-np.inf, 0), out=out),
        "relu6": lambda: x.clip(0, 6, out=out),
        "gelu": lambda: np.multiply(x, _gelu_gate(x), out=out),
        "exact_gelu": lambda: np.multiply(x, _normal_share(x, _squared(x)), out=out),
        "silu": lambda: np.multiply(x, _sigmoid(x, scratch.empty_like(x)), out=out),
        "hardswish": lambda: np.multiply(x, _hardsigmoid(x, scratch.empty_like(x)), out=out),
        "sigmoid": lambda: np.copyto(out, sigmoid(x)),
        "hardsigmoid": lambda: _hardsigmoid(x, out),
        "tanh": lambda: np.tanh(x, out=out),
    }
    formulas[function]()


def derivative(function: Function, kept: np.ndarray, slope: float) -> np.ndarray:
    """φ′, from y where KEEPS_OUTPUT says so and otherwise from x. True stands for 1."""
    formulas: dict[str, Callable[[np.ndarray], np.ndarray]] = {
        "relu": lambda y: y > 0,
        "leaky_relu": lambda x: (x > 0) + (x <= 0) * x.dtype.type(slope),
        "relu6": lambda x: _between(x, 0, 6),
        "gelu": _gelu_slope,
        "exact_gelu": _exact_gelu_slope,
        "silu": _silu_slope,
        "hardswish": _hardswish_slope,
        "sigmoid": lambda y: y * (1 - y),
        "hardsigmoid": lambda x: _between(x, -3, 3) * x.dtype.type(1 / 6),
        "tanh": lambda y: 1 - y * y,
    }
    return formulas[function](kept)


def apply_with_slopes(function: Function, x: np.ndarray, slope: float, out: np.ndarray) -> None:
    """Turns x into φ(x), and writes φ′(x) to `out`. Two of them share most of that work."""
    if function == "silu":  # φ′ = σ + φ (1 − σ)
        share = _sigmoid(x, scratch.empty_like(x))
        x *= share
        np.subtract(1, share, out=out)
        out *= x
        out += share
    elif function == "exact_gelu":
        square = np.square(x, out=out)
        share = _normal_share(x, square)
        np.add(_times_density(x, square), share, out=out)
        x *= share
    else:
        out[...] = derivative(function, x, slope)
        apply(function, x, slope, x)


def arrays_in_use(function: Function) -> int:
    """How many arrays a formula passes over again and again. They should all stay in the cache."""
    return 1 if function in ("relu", "relu6") else 4


def sigmoid(x: np.ndarray) -> np.ndarray:
    """1 / (1 + e⁻ˣ). Where e⁻ˣ overflows the result is 0, as it should be."""
    return 1 / (1 + np.exp(-x))


def _sigmoid(x: np.ndarray, out: np.ndarray) -> np.ndarray:
    """½ + ½ tanh(x / 2), which is quicker, but inexact next to a σ that is itself tiny."""
    return _gate(np.multiply(x, 0.5, out=out))


def _gate(u: np.ndarray) -> np.ndarray:
    """Turns u into ½ + ½ tanh u."""
    np.tanh(u, out=u)
    u *= 0.5
    u += 0.5
    return u


def _silu_slope(x: np.ndarray) -> np.ndarray:
    """σ (1 + x (1 − σ))"""
    share = _sigmoid(x, scratch.empty_like(x))
    slope = np.subtract(1, share, out=scratch.empty_like(x))
    slope *= x
    slope += 1
    slope *= share
    return slope


def _between(x: np.ndarray, low: float, high: float) -> np.ndarray:
    inside = x > low
    inside &= x < high
    return inside


def _hardsigmoid(x: np.ndarray, out: np.ndarray) -> np.ndarray:
    np.multiply(x, 1 / 6, out=out)
    out += 0.5
    return out.clip(0, 1, out=out)


def _hardswish_slope(x: np.ndarray) -> np.ndarray:
    slope = np.multiply(x, 1 / 3, out=scratch.empty_like(x))
    slope += 0.5
    slope *= _between(x, -3, 3)
    slope += x >= 3
    return slope


def _squared(x: np.ndarray) -> np.ndarray:
    return np.square(x, out=scratch.empty_like(x))


def _gelu_gate(x: np.ndarray) -> np.ndarray:
    """g = ½ + ½ tanh u with u = √(2/π) (x + 0.044715 x³): the share of x that passes."""
    u = _squared(x)
    u *= GELU_SCALE * GELU_CUBIC
    u += GELU_SCALE
    u *= x
    return _gate(u)


def _gelu_slope(x: np.ndarray) -> np.ndarray:
    """(x g)′ = g + x g′ = g (1 + 2 u′ x (1 − g))"""
    gate, slope = _gelu_gate(x), _squared(x)
    slope *= 6 * GELU_SCALE * GELU_CUBIC
    slope += 2 * GELU_SCALE
    slope *= x
    slope *= np.subtract(1, gate, out=scratch.empty_like(x))
    slope += 1
    slope *= gate
    return slope


def _normal_share(x: np.ndarray, square: np.ndarray) -> np.ndarray:
    """Φ(x), given x² too. Float64 is for checking, so it takes Python's slow but exact function."""
    if x.dtype == np.float64:
        return _erfc(x / -math.sqrt(2)) / 2
    a, b, c, d, e = NORMAL_FRACTION
    u = np.add(square, e, out=scratch.empty_like(x))
    np.divide(d, u, out=u)
    u += square
    u += c
    np.divide(b, u, out=u)
    u += a
    u *= x
    return _gate(u)


def _times_density(x: np.ndarray, square: np.ndarray) -> np.ndarray:
    """Turns `square`, which is x², into x e^(−x²/2) / √(2π). 2ˣ is quicker than eˣ."""
    square *= -0.5 / math.log(2)
    np.exp2(square, out=square)
    square *= x
    square *= 1 / math.sqrt(2 * math.pi)
    return square


def _exact_gelu_slope(x: np.ndarray) -> np.ndarray:
    """Φ(x) + x e^(−x²/2) / √(2π)"""
    square = _squared(x)
    slope = _normal_share(x, square)
    slope += _times_density(x, square)
    return slope
