"""Activations, softmax, products, dropout and sums."""

import math
from collections.abc import Callable

import numpy as np

from cnnlab.backends.numpy import scratch
from cnnlab.backends.numpy.threads import CHUNK_VALUES, each_chunk, per_chunk
from cnnlab.backends.types import Function, Tick
from cnnlab.support.randomness import random_bits

GELU_SCALE = math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715


def sigmoid(x: np.ndarray) -> np.ndarray:
    """1 / (1 + e⁻ˣ). Where e⁻ˣ overflows the result is 0, as it should be."""
    return 1 / (1 + np.exp(-x))


# GELU takes many steps, so each works in place: a fresh array costs more than the arithmetic.


def _gelu_gate(x: np.ndarray) -> np.ndarray:
    """g = ½ + ½ tanh(u) with u = √(2/π) (x + 0.044715 x³): the share of x that passes."""
    gate = np.square(x, out=scratch.empty_like(x))
    gate *= GELU_SCALE * GELU_CUBIC
    gate += GELU_SCALE
    gate *= x
    np.tanh(gate, out=gate)
    gate *= 0.5
    gate += 0.5
    return gate


def _gelu_slope(x: np.ndarray) -> np.ndarray:
    """(x g)′ = g + x g′ = g (1 + 2 u′ x (1 − g))"""
    gate, slope = _gelu_gate(x), np.square(x, out=scratch.empty_like(x))
    slope *= 6 * GELU_SCALE * GELU_CUBIC
    slope += 2 * GELU_SCALE
    slope *= x
    slope *= np.subtract(1, gate, out=scratch.empty_like(x))
    slope += 1
    slope *= gate
    return slope


def activate(
    function: Function, x: np.ndarray, slope: float = 0.0, out: np.ndarray | None = None
) -> np.ndarray:
    formulas: dict[str, Callable[..., object]] = {
        # clip is twice as fast as maximum(x, 0), whose loop for a scalar is not vectorised.
        "relu": lambda x, out: x.clip(0, np.inf, out=out),
        "leaky_relu": lambda x, out: np.add(x.clip(0, np.inf), slope * x.clip(-np.inf, 0), out=out),
        "gelu": lambda x, out: np.multiply(x, _gelu_gate(x), out=out),
        "sigmoid": lambda x, out: np.copyto(out, sigmoid(x)),
        "tanh": np.tanh,
    }
    return _in_chunks(formulas[function], x, out=out)


def activate_backward(
    function: Function, dy: np.ndarray, kept: np.ndarray, slope: float = 0.0
) -> np.ndarray:
    slopes: dict[str, Callable[[np.ndarray], np.ndarray]] = {
        "relu": lambda y: y > 0,
        "leaky_relu": lambda x: (x > 0) + (x <= 0) * x.dtype.type(slope),
        "gelu": _gelu_slope,
        "sigmoid": lambda y: y * (1 - y),
        "tanh": lambda y: 1 - y * y,
    }
    derivative = slopes[function]
    return _in_chunks(lambda dy, kept, out: np.multiply(dy, derivative(kept), out=out), dy, kept)


def softmax(x: np.ndarray) -> np.ndarray:
    # Subtracting the largest value changes nothing, except that no power can overflow.
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def softmax_backward(dy: np.ndarray, y: np.ndarray) -> np.ndarray:
    return y * (dy - (dy * y).sum(axis=-1, keepdims=True))


def scale(x: np.ndarray, factor: float) -> np.ndarray:
    return _in_chunks(lambda x, out: np.multiply(x, factor, out=out), x)


def add(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return _in_chunks(np.add, a, b)


def product(x: np.ndarray, group: int) -> np.ndarray:
    return x.reshape(*x.shape[:-1], -1, group).prod(axis=-1)


def product_backward(dy: np.ndarray, x: np.ndarray, group: int) -> np.ndarray:
    """dy times the factors before each one and those after it. y / x would fail where x = 0."""
    factors = x.reshape(-1, group)
    others = np.ones_like(factors)
    others[:, 1:] *= np.cumprod(factors[:, :-1], axis=1)
    others[:, :-1] *= np.cumprod(factors[:, :0:-1], axis=1)[:, ::-1]
    return (dy.reshape(-1, 1) * others).reshape(x.shape)


def dropout(x: np.ndarray, rate: float, key: int, clock: Tick) -> np.ndarray:
    samples = x.reshape(len(x), -1)
    y = scratch.empty_like(samples)
    sample_keys = random_bits(random_bits(key, clock.epoch), clock.position + np.arange(len(x)))
    features = np.arange(samples.shape[1], dtype=np.uint32)

    def work(some: slice) -> None:
        kept = random_bits(sample_keys[some, None], features) >= int(rate * 2**32)
        np.multiply(samples[some], kept, out=y[some])
        y[some] *= 1 / (1 - rate)

    each_chunk(work, len(x), per_chunk(len(features)))
    return y.reshape(x.shape)


def _in_chunks(
    formula: Callable[..., object], *arrays: np.ndarray, out: np.ndarray | None = None
) -> np.ndarray:
    """`out` or a new array, filled by formula(*arrays, out=…) a chunk at a time."""
    flat = [array.reshape(-1) for array in arrays]
    out = scratch.empty_like(flat[0]) if out is None else out.reshape(-1)
    each_chunk(
        lambda some: formula(*(array[some] for array in flat), out=out[some]),
        out.size,
        CHUNK_VALUES,
    )
    return out.reshape(arrays[0].shape)
