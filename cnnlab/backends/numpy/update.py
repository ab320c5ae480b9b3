"""The optimizers' steps, in place on the flat buffers. w is a weight, and g its gradient."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from cnnlab.backends.types import NEWTON_SCHULZ, Matrix, MuonOptions, Segment, Tick

SLICE_VALUES = 1 << 16
"""A step takes this many weights at a time, so that no term of a formula is the model's size."""

FLUSH_STEPS = 32


def blend(target: np.ndarray, keep: float, source: np.ndarray, take: float) -> None:
    if keep:
        target[...] = keep * target + take * source
    else:
        np.multiply(source, take, out=target)


def clip(gradients: np.ndarray, max_norm: float, loss_scale: None = None) -> None:
    factor = max_norm / (_norm(gradients) + 1e-6)
    if not factor >= 1:  # NaN too
        gradients *= factor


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
    """v ← momentum · v + g, and w ← w − lr · v. Nesterov's step is g + momentum · v instead."""
    for some, lr, decay in _slices(segments, clock):
        w = weights[some]
        step = _with_decay(gradients[some], w, decay)
        if velocity is not None:
            v = velocity[some]
            v *= momentum
            v += step
            step = step + momentum * v if nesterov else v
        w -= lr * step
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
    """w ← w − lr · m̂ / (√v̂ + eps), where m and v are running averages of g and g²."""
    beta1, beta2 = betas
    for some, lr, decay in _slices(segments, clock):
        w = weights[some]
        g = gradients[some]
        if decoupled:
            w *= 1 - lr * decay
        else:
            g = _with_decay(g, w, decay)
        mean[some] = beta1 * mean[some] + (1 - beta1) * g
        square[some] = beta2 * square[some] + (1 - beta2) * g * g
        # Both averages start at 0. These divisions undo the pull towards it.
        m_hat = mean[some] / (1 - beta1**clock.step)
        root_v_hat = np.sqrt(square[some]) / math.sqrt(1 - beta2**clock.step)
        w -= lr * m_hat / (root_v_hat + eps)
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
    """SGD on g / (√s + eps), where s is a running average of g²."""
    for some, lr, decay in _slices(segments, clock):
        w = weights[some]
        g = _with_decay(gradients[some], w, decay)
        square[some] = alpha * square[some] + (1 - alpha) * g * g
        step = g / (np.sqrt(square[some]) + eps)
        if velocity is not None:
            velocity[some] = momentum * velocity[some] + step
            step = velocity[some]
        w -= lr * step
    averages = [square] if velocity is None else [square, velocity]
    flush_now_and_then([weights, *averages], segments, clock)


def muon(
    weights: np.ndarray,
    gradients: np.ndarray,
    velocity: np.ndarray,
    matrices: Sequence[Matrix],
    clock: Tick,
    options: MuonOptions,
    loss_scale: None = None,
) -> None:
    """SGD with momentum, whose step is made nearly orthogonal. See cnnlab/optim/optimizers.py."""
    for start, rows, columns, lr_factor, decay in matrices:
        stop = start + rows * columns
        w = weights[start:stop].reshape(rows, columns)
        g = gradients[start:stop].reshape(rows, columns)
        v = velocity[start:stop].reshape(rows, columns)
        v *= options.momentum
        v += g
        step = g + options.momentum * v if options.nesterov else v
        if options.renormalize:
            norm = _norm(w)
            w *= math.sqrt(rows) / norm if norm else 1
        lr = clock.lr * lr_factor
        w *= 1 - lr * decay
        w -= lr * newton_schulz(step, options.steps)
        flush_now_and_then([velocity], [Segment(start, stop, lr_factor, decay)], clock)


def newton_schulz(x: np.ndarray, steps: int) -> np.ndarray:
    """Moves all of X's singular values towards 1, by X ← a X + (b A + c A²) X with A = X Xᵀ."""
    if x.shape[0] > x.shape[1]:  # the result is the same, and A is the smaller square
        return newton_schulz(x.T, steps).T
    a, b, c = NEWTON_SCHULZ
    x = x / (_norm(x) + 1e-7)
    for _ in range(steps):
        square = x @ x.T
        x = a * x + (b * square + c * square @ square) @ x
    return x


def flush_now_and_then(arrays: list[np.ndarray], segments: Sequence[Segment], clock: Tick) -> None:
    """Sets subnormal numbers to 0, since many processors are far slower with them.

    A dead ReLU's gradient is 0, so its running averages shrink until they are subnormal. There they
    would stay, because 0.9 times the smallest number rounds back to that number.
    """
    if clock.step % FLUSH_STEPS:
        return
    for some, _, _ in _slices(segments, clock):
        for array in arrays:
            values = array[some]
            values[np.abs(values) < np.finfo(values.dtype).smallest_normal] = 0


def _slices(segments: Sequence[Segment], clock: Tick) -> Iterator[tuple[slice, float, float]]:
    """Each slice of the flat buffers, with its learning rate and its weight decay."""
    for start, stop, lr_factor, decay in segments:
        for first in range(start, stop, SLICE_VALUES):
            yield slice(first, min(first + SLICE_VALUES, stop)), clock.lr * lr_factor, decay


def _with_decay(g: np.ndarray, w: np.ndarray, decay: float) -> np.ndarray:
    return g + decay * w if decay else g


def _norm(x: np.ndarray) -> float:
    """√Σx², in float64 so that a huge value's square does not overflow."""
    flat = x.ravel("K")
    return math.sqrt(np.einsum("i,i->", flat, flat, dtype=np.float64))
