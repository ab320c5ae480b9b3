"""The losses. Each formula returns the samples' losses (N,) and their gradients (N, K)."""

import math
from typing import assert_never

import numpy as np

from cnnlab.backends.numpy.elementwise import sigmoid
from cnnlab.backends.types import IGNORED, LossKind, LossOptions, Tally

OUTPUTS_AT_ONCE = 1 << 17
"""A formula makes several arrays as large as its outputs, so pixels go to it a run at a time."""


def loss(
    options: LossOptions, outputs: np.ndarray, targets: np.ndarray, scale: float, tally: Tally
) -> np.ndarray:
    t = target_values(targets, outputs.shape[1], outputs.dtype)
    if options.units is None:
        losses, gradient = _formula(options, outputs, t)
    else:
        mean, std = options.units
        losses, _ = _formula(options, outputs * std + mean, t)
        _, gradient = _formula(options, outputs, (t - mean) / std)
    _record(tally, losses, _rightness(options.kind, outputs, targets))
    return gradient * scale


def pixel_loss(
    options: LossOptions,
    outputs: np.ndarray,
    masks: np.ndarray,
    scale: float,
    averaged: bool,
    tally: Tally,
) -> np.ndarray:
    classes = outputs.shape[-1]
    pixels = outputs.reshape(-1, classes)
    labels = masks.reshape(-1)
    labelled = labels != IGNORED
    scale = count_labelled(labelled, scale, averaged, tally)

    gradient = np.empty_like(pixels)
    run = max(OUTPUTS_AT_ONCE // classes, 1)
    for start in range(0, len(pixels), run):
        some = slice(start, start + run)
        # Stored class by class, a sum over a few classes is a few quick passes along long rows.
        z = np.asfortranarray(pixels[some])
        t = np.asfortranarray(target_values(labels[some], classes, z.dtype))
        losses, dz = _formula(options, z, t)
        right = _rightness(options.kind, pixels[some], labels[some])
        _record(tally, losses * labelled[some], right * labelled[some])
        gradient[some] = dz * labelled[some, None] * scale
    return gradient.reshape(outputs.shape)


def count_labelled(labelled: np.ndarray, scale: float, averaged: bool, tally: Tally) -> float:
    """Adds the pixels that have a label to the tally, and returns the scale of each one's loss."""
    count = int(np.count_nonzero(labelled))
    tally.totals[3] += count
    return scale / max(count, 1) if averaged else scale


def own_loss(
    losses: np.ndarray,
    gradient: np.ndarray,
    outputs: np.ndarray,
    targets: np.ndarray,
    scale: float,
    tally: Tally,
) -> np.ndarray:
    _record(tally, losses, _rightness("quadratic", outputs, targets))
    return np.ascontiguousarray(gradient, outputs.dtype) * scale


def target_values(targets: np.ndarray, classes: int, dtype: np.dtype) -> np.ndarray:
    """(N, K). A label stands for a one-hot row, or for itself if there is only one output."""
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


def _record(tally: Tally, losses: np.ndarray, right: np.ndarray) -> None:
    add_to(tally, losses.sum(dtype=np.float64), right.sum())


def add_to(tally: Tally, loss: float, right: float) -> None:
    tally.totals[0] += loss
    tally.totals[1] += right
    if not math.isfinite(loss) and tally.totals[2] == 0:
        tally.totals[2] = tally.clock.step


def _formula(
    options: LossOptions, outputs: np.ndarray, t: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    match options.kind:
        case "cross_entropy":
            return _cross_entropy(outputs, t, options.smoothing, options.class_weights)
        case "binary_cross_entropy":
            return _binary_cross_entropy(outputs, t, options.class_weights)
        case "quadratic":
            error = outputs - t
            return 0.5 * (error * error).sum(axis=1), error
        case "mse":
            error = outputs - t
            return (error * error).mean(axis=1), 2 * error / t.shape[1]
        case "mae":
            error = outputs - t
            return np.abs(error).mean(axis=1), np.sign(error) / t.shape[1]
        case _:
            assert_never(options.kind)


def _cross_entropy(
    logits: np.ndarray, t: np.ndarray, smoothing: float, class_weights: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """−Σ t ln p, where p = softmax(logits). Its gradient is p Σt − t."""
    weights = 1 if class_weights is None else _sample_weights(t, class_weights)
    t = weights * ((1 - smoothing) * t + smoothing / t.shape[1])
    # ln softmax, taken from the logits: a probability that rounds to 0 still has a finite log.
    shifted = logits - logits.max(axis=1, keepdims=True)
    log_p = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return -(t * log_p).sum(axis=1), np.exp(log_p) * t.sum(axis=1, keepdims=True) - t


def _sample_weights(t: np.ndarray, class_weights: np.ndarray) -> np.ndarray:
    """(N, 1): Σ c t / Σ t, which for a label is its class's weight. With no target it is 1."""
    total = t.sum(axis=1, keepdims=True)
    weighted = (t * class_weights).sum(axis=1, keepdims=True)
    return np.divide(weighted, total, out=np.ones_like(weighted), where=total != 0)


def _binary_cross_entropy(
    logits: np.ndarray, t: np.ndarray, class_weights: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """−c t ln σ(z) − (1 − t) ln(1 − σ(z)) = (1 − t + c t) ln(1 + eᶻ) − c t z"""
    ct = t if class_weights is None else class_weights * t
    both = 1 + (ct - t)
    return (both * np.logaddexp(0, logits) - ct * logits).sum(axis=1), both * sigmoid(logits) - ct
