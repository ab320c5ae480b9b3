"""The losses. Each function returns the samples' losses (N,) and their gradients (N, K)."""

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
    t = _as_values(targets, outputs)
    match kind:
        case "cross_entropy":
            losses, gradient = _cross_entropy(outputs, t, smoothing, class_weights)
        case "binary_cross_entropy":
            losses, gradient = _binary_cross_entropy(outputs, t)
        case "quadratic":
            losses, gradient = _quadratic(outputs, t)
        case _:
            assert_never(kind)

    if outputs.shape[1] == 1 or (kind == "binary_cross_entropy" and targets.ndim == 2):
        threshold = 0.5 if kind == "quadratic" else 0.0
        right = ((outputs > threshold) == (t > 0.5)).mean(axis=1)
    else:
        right = outputs.argmax(axis=1) == t.argmax(axis=1)
    total = losses.sum(dtype=np.float64)
    totals[:2] += total, right.sum()
    if not np.isfinite(total) and totals[2] == 0:
        totals[2] = clock.step
    return gradient * scale


def _as_values(targets: np.ndarray, outputs: np.ndarray) -> np.ndarray:
    if targets.ndim == 2:
        return targets
    labels, classes = targets[:, None], outputs.shape[1]
    return (labels if classes == 1 else labels == np.arange(classes)).astype(outputs.dtype)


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
