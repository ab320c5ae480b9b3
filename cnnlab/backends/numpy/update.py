"""The optimizers' steps, in place, on a cache-sized slice of the flat buffers at a time."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from cnnlab.backends.numpy import scratch
from cnnlab.backends.numpy.threads import CHUNK_VALUES, each_chunk, sum_chunks
from cnnlab.backends.types import Segment, Tick

SLICE_VALUES = 1 << 17  # Adam passes over five slices again and again, so they must stay cached
FLUSH_STEPS = 32


def blend(target: np.ndarray, keep: float, source: np.ndarray, take: float) -> None:
    def work(some: slice) -> None:
        taken = take * source[some]
        target[some] = taken + keep * target[some] if keep else taken

    each_chunk(work, len(target), CHUNK_VALUES)


def clip(gradients: np.ndarray, max_norm: float, loss_scale: None = None) -> None:
    def squares(some: slice) -> np.ndarray:
        values = gradients[some].astype(np.float64)  # a huge gradient's square must not overflow
        return np.array(values @ values)

    factor = max_norm / (math.sqrt(sum_chunks(squares, len(gradients), CHUNK_VALUES)) + 1e-6)
    if not factor >= 1:  # NaN too
        blend(gradients, 0, gradients, factor)


def sgd(
    weights: np.ndarray,
    gradients: np.ndarray,
    velocity: np.ndarray | None,
    segments: Sequence[Segment],
    clock: Tick,
    momentum: float,
    nesterov: bool,
    loss_scale: None = None,
) -> None:
    def work(some: slice, lr: float, decay: float) -> None:
        w, step = weights[some], scratch.empty_like(weights[some])
        direction = _with_decay(gradients[some], w, decay)
        if velocity is not None:
            v = velocity[some]
            v *= momentum
            v += direction
            if nesterov:
                direction = np.add(direction, np.multiply(v, momentum, out=step), out=step)
            else:
                direction = v
        w -= np.multiply(direction, lr, out=step)

    _each_slice(work, segments, clock)
    flush_now_and_then([weights] if velocity is None else [weights, velocity], segments, clock)


def adam(
    weights: np.ndarray,
    gradients: np.ndarray,
    mean: np.ndarray,
    square: np.ndarray,
    segments: Sequence[Segment],
    clock: Tick,
    betas: tuple[float, float],
    eps: float,
    decoupled: bool,
    loss_scale: None = None,
) -> None:
    beta1, beta2 = betas
    # Both averages start at 0; dividing by these undoes the pull towards it.
    mean_share, root_share = 1 - beta1**clock.step, math.sqrt(1 - beta2**clock.step)

    def work(some: slice, lr: float, decay: float) -> None:
        w, m, v, step = weights[some], mean[some], square[some], scratch.empty_like(weights[some])
        g = _with_decay(gradients[some], w, 0 if decoupled else decay)
        if decoupled:
            w *= 1 - lr * decay
        m *= beta1
        m += np.multiply(g, 1 - beta1, out=step)
        v *= beta2
        v += np.multiply(np.multiply(g, 1 - beta2, out=step), g, out=step)
        np.sqrt(v, out=step)
        step += eps * root_share
        np.divide(m, step, out=step)
        step *= lr * root_share / mean_share
        w -= step

    _each_slice(work, segments, clock)
    flush_now_and_then([weights, mean, square], segments, clock)


def rmsprop(
    weights: np.ndarray,
    gradients: np.ndarray,
    square: np.ndarray,
    velocity: np.ndarray | None,
    segments: Sequence[Segment],
    clock: Tick,
    alpha: float,
    eps: float,
    momentum: float,
    loss_scale: None = None,
) -> None:
    def work(some: slice, lr: float, decay: float) -> None:
        w, s, step = weights[some], square[some], scratch.empty_like(weights[some])
        g = _with_decay(gradients[some], w, decay)
        s *= alpha
        s += np.multiply(np.multiply(g, 1 - alpha, out=step), g, out=step)
        np.sqrt(s, out=step)
        step += eps
        direction = np.divide(g, step, out=step)
        if velocity is not None:
            direction = velocity[some]
            direction *= momentum
            direction += step
        w -= np.multiply(direction, lr, out=step)

    _each_slice(work, segments, clock)
    averages = [square] if velocity is None else [square, velocity]
    flush_now_and_then([weights, *averages], segments, clock)


def flush_now_and_then(arrays: list[np.ndarray], segments: Sequence[Segment], clock: Tick) -> None:
    """Sets subnormal numbers to 0, since many processors are far slower with them.

    A dead ReLU's gradient is 0, so its running averages shrink until they are subnormal. There they
    would stay, because 0.9 times the smallest number rounds back to that number.
    """

    def work(some: slice, lr: float, decay: float) -> None:
        for array in arrays:
            values = array[some]
            values[np.abs(values) < np.finfo(values.dtype).smallest_normal] = 0

    if clock.step % FLUSH_STEPS == 0:
        _each_slice(work, segments, clock)


def _with_decay(g: np.ndarray, w: np.ndarray, decay: float) -> np.ndarray:
    """g + decay · w"""
    if not decay:
        return g
    total = np.multiply(w, decay, out=scratch.empty_like(w))
    total += g
    return total


def _each_slice(
    work: Callable[[slice, float, float], None], segments: Sequence[Segment], clock: Tick
) -> None:
    """Calls work(slice, lr, weight decay) over all the segments."""
    jobs = [
        (slice(at, min(at + SLICE_VALUES, stop)), clock.lr * lr_factor, decay)
        for start, stop, lr_factor, decay in segments
        for at in range(start, stop, SLICE_VALUES)
    ]
    each_chunk(lambda job: work(*jobs[job.start]), len(jobs), 1)
