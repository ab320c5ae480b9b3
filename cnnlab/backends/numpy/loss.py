"""The losses. Each formula returns the samples' losses (N,) and their gradients (N, K)."""

from typing import assert_never

import numpy as np

from cnnlab.backends.numpy.activations import sigmoid
from cnnlab.backends.types import LossKind, Tick


def loss(
    kind: LossKind,
    outputs: np.ndarray,
    targets: np.ndarray,
    scale: float,
    totals: np.ndarray,
    clock: Tick,
    smoothing: float = 0.0,
    class_weights: np.ndarray | None = None,
    loss_scale: None = None,
) -> np.ndarray:
    t = target_values(targets, outputs.shape[1], outputs.dtype)
    match kind:
        case "cross_entropy":
            losses, gradient = _cross_entropy(outputs, t, smoothing, class_weights)
        case "binary_cross_entropy":
            losses, gradient = _binary_cross_entropy(outputs, t)
        case "quadratic":
            losses, gradient = _quadratic(outputs, t)
        case "mse":
            losses, gradient = _mse(outputs, t)
        case "mae":
            losses, gradient = _mae(outputs, t)
        case _:
            assert_never(kind)
    _record(losses, _rightness(kind, outputs, targets), totals, clock)
    return gradient * scale


def own_loss(
    losses: np.ndarray,
    gradient: np.ndarray,
    outputs: np.ndarray,
    targets: np.ndarray,
    scale: float,
    totals: np.ndarray,
    clock: Tick,
    loss_scale: None = None,
) -> np.ndarray:
    _record(losses, _rightness("quadratic", outputs, targets), totals, clock)
    return np.ascontiguousarray(gradient, outputs.dtype) * scale


def target_values(targets: np.ndarray, classes: int, dtype: np.dtype) -> np.ndarray:
    if targets.ndim == 2:
        return targets
    labels = targets[:, None]
    return (labels if classes == 1 else labels == np.arange(classes)).astype(dtype)


def _rightness(kind: LossKind, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """1 or 0 for a choice among classes; for separate yes-or-no answers, the share that's right."""
    if outputs.shape[1] == 1 or (kind == "binary_cross_entropy" and targets.ndim == 2):
        threshold = 0.0 if kind in ("cross_entropy", "binary_cross_entropy") else 0.5
        return ((outputs > threshold) == (targets.reshape(outputs.shape) > 0.5)).mean(axis=1)
    return outputs.argmax(axis=1) == (targets if targets.ndim == 1 else targets.argmax(axis=1))


def _record(losses: np.ndarray, right: np.ndarray, totals: np.ndarray, clock: Tick) -> None:
    total = losses.sum(dtype=np.float64)
    totals[:2] += total, right.sum()
    if not np.isfinite(total) and totals[2] == 0:
        totals[2] = clock.step


def _cross_entropy(
    logits: np.ndarray, t: np.ndarray, smoothing: float, class_weights: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    t = (1 - smoothing) * t + smoothing / t.shape[1]
    if class_weights is not None:
        t = t * class_weights
    # ln softmax, taken from the logits: a probability that rounds to 0 still has a finite log.
    shifted = logits - logits.max(axis=1, keepdims=True)
    log_p = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return -(t * log_p).sum(axis=1), np.exp(log_p) * t.sum(axis=1, keepdims=True) - t


def _binary_cross_entropy(logits: np.ndarray, t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    # −t ln σ(z) − (1 − t) ln(1 − σ(z)) = ln(1 + eᶻ) − t·z
    return (np.logaddexp(0, logits) - t * logits).sum(axis=1), sigmoid(logits) - t


def _quadratic(outputs: np.ndarray, t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    error = outputs - t
    return 0.5 * (error * error).sum(axis=1), error


def _mse(outputs: np.ndarray, t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    error = outputs - t
    return (error * error).mean(axis=1), 2 * error / t.shape[1]


def _mae(outputs: np.ndarray, t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    error = outputs - t
    return np.abs(error).mean(axis=1), np.sign(error) / t.shape[1]
