"""Activations, softmax, products, dropout and sums."""

from collections.abc import Callable

import numpy as np

from cnnlab.backends.numpy import activations, scratch
from cnnlab.backends.numpy.threads import each_chunk, per_chunk
from cnnlab.backends.types import Function, Tick
from cnnlab.support.randomness import random_bits


def activate(
    function: Function, x: np.ndarray, slope: float = 0.0, out: np.ndarray | None = None
) -> np.ndarray:
    def formula(x: np.ndarray, out: np.ndarray) -> None:
        activations.apply(function, x, slope, out)

    return _in_chunks(formula, x, out=out, arrays_in_use=activations.arrays_in_use(function))


def activate_with_slopes(function: Function, x: np.ndarray, slope: float, out: np.ndarray) -> None:
    """Turns x into φ(x), and writes φ′(x) to `out`."""

    def formula(x: np.ndarray, out: np.ndarray) -> None:
        activations.apply_with_slopes(function, x, slope, out)

    _in_chunks(formula, x, out=out, arrays_in_use=activations.arrays_in_use(function))


def activate_backward(
    function: Function,
    dy: np.ndarray,
    kept: np.ndarray,
    slope: float = 0.0,
    out: np.ndarray | None = None,
) -> np.ndarray:
    def formula(dy: np.ndarray, kept: np.ndarray, out: np.ndarray) -> None:
        np.multiply(dy, activations.derivative(function, kept, slope), out=out)

    return _in_chunks(formula, dy, kept, out=out, arrays_in_use=activations.arrays_in_use(function))


def softmax(x: np.ndarray) -> np.ndarray:
    # Subtracting the largest value changes nothing, except that no power can overflow.
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def softmax_backward(dy: np.ndarray, y: np.ndarray) -> np.ndarray:
    return y * (dy - (dy * y).sum(axis=-1, keepdims=True))


def scale(x: np.ndarray, factor: float) -> np.ndarray:
    return _in_chunks(lambda x, out: np.multiply(x, factor, out=out), x)


def add(a: np.ndarray, b: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    return _in_chunks(np.add, a, b, out=out)


def multiply(a: np.ndarray, b: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    return _in_chunks(np.multiply, a, b, out=out)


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
    y = scratch.empty_like(samples)
    sample_keys = random_bits(random_bits(key, clock.epoch), clock.position + np.arange(len(x)))
    features = np.arange(1 if whole_samples else samples.shape[1], dtype=np.uint32)

    def work(some: slice) -> None:
        kept = random_bits(sample_keys[some, None], features) >= int(rate * 2**32)
        np.multiply(samples[some], kept, out=y[some])
        y[some] *= 1 / (1 - rate)

    each_chunk(work, len(x), per_chunk(samples.shape[1]))
    return y.reshape(x.shape)


def _in_chunks(
    formula: Callable[..., object],
    *arrays: np.ndarray,
    out: np.ndarray | None = None,
    arrays_in_use: int = 1,
) -> np.ndarray:
    """`out` or a new array, filled by formula(*arrays, out=…) a chunk at a time."""
    flat = [array.reshape(-1) for array in arrays]
    out = scratch.empty_like(flat[0]) if out is None else out.reshape(-1)
    each_chunk(
        lambda some: formula(*(array[some] for array in flat), out=out[some]),
        out.size,
        per_chunk(arrays_in_use),
    )
    return out.reshape(arrays[0].shape)
