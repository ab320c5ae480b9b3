"""The losses. Each formula returns the samples' losses (N,) and their gradients (N, K)."""

from typing import assert_never

import numpy as np

from cnnlab.backends.numpy import scratch
from cnnlab.backends.numpy.activations import sigmoid
from cnnlab.backends.numpy.threads import per_chunk, sum_chunks
from cnnlab.backends.types import IGNORED, LossKind, Tick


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
    losses, gradient = _formula(kind, outputs, t, smoothing, class_weights)
    _record(losses, _rightness(kind, outputs, targets), totals, clock)
    return gradient * scale


def pixel_loss(
    kind: LossKind,
    outputs: np.ndarray,
    masks: np.ndarray,
    scale: float,
    averaged: bool,
    totals: np.ndarray,
    clock: Tick,
    smoothing: float = 0.0,
    class_weights: np.ndarray | None = None,
    loss_scale: None = None,
) -> np.ndarray:
    classes, labels = outputs.shape[-1], masks.reshape(-1)
    rows, gradient = outputs.reshape(-1, classes), scratch.empty_like(outputs)
    labelled = int(np.count_nonzero(labels != IGNORED))
    scale /= max(labelled, 1) if averaged else 1

    def work(some: slice) -> np.ndarray:
        # Stored class by class, a sum over a few classes is a few passes over long rows.
        z, counts = np.asfortranarray(rows[some]), labels[some] != IGNORED
        t = np.asfortranarray(target_values(labels[some], classes, z.dtype))
        losses, dz = _formula(kind, z, t, smoothing, class_weights)
        dz *= (counts * z.dtype.type(scale))[:, None]
        gradient.reshape(rows.shape)[some] = dz
        right = _rightness(kind, rows[some], labels[some])
        return np.array([np.sum(one * counts, dtype=np.float64) for one in (losses, right)])

    total, right = sum_chunks(work, len(rows), per_chunk(4 * classes))
    _record(total, right, totals, clock)
    totals[3] += labelled
    return gradient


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


def _formula(
    kind: LossKind,
    outputs: np.ndarray,
    t: np.ndarray,
    smoothing: float,
    class_weights: np.ndarray | None,
) -> tuple[np.ndarray, np.ndarray]:
    match kind:
        case "cross_entropy":
            return _cross_entropy(outputs, t, smoothing, class_weights)
        case "binary_cross_entropy":
            return _binary_cross_entropy(outputs, t, class_weights)
        case "quadratic":
            return _quadratic(outputs, t)
        case "mse":
            return _mse(outputs, t)
        case "mae":
            return _mae(outputs, t)
        case _:
            assert_never(kind)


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


def _binary_cross_entropy(
    logits: np.ndarray, t: np.ndarray, class_weights: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    # −c t ln σ(z) − (1 − t) ln(1 − σ(z)) = (1 − t + c t) ln(1 + eᶻ) − c t z
    ct = t if class_weights is None else class_weights * t
    both = 1 + (ct - t)
    return (both * np.logaddexp(0, logits) - ct * logits).sum(axis=1), both * sigmoid(logits) - ct


def _quadratic(outputs: np.ndarray, t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    error = outputs - t
    return 0.5 * (error * error).sum(axis=1), error


def _mse(outputs: np.ndarray, t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    error = outputs - t
    return (error * error).mean(axis=1), 2 * error / t.shape[1]


def _mae(outputs: np.ndarray, t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    error = outputs - t
    return np.abs(error).mean(axis=1), np.sign(error) / t.shape[1]
