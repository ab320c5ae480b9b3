"""The losses. Each formula returns the samples' losses (N,) and their gradients (N, K)."""

import math
from typing import Any, assert_never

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
    if options.kind == "binary_cross_entropy":
        tally.totals[3] += np.count_nonzero(np.isnan(t))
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


def dice_loss(
    options: LossOptions, outputs: np.ndarray, targets: np.ndarray, scale: float, tally: Tally
) -> np.ndarray:
    classes = outputs.shape[-1]
    gradient = np.empty_like(outputs)
    for image, target, dz in zip(outputs, targets, gradient, strict=True):
        z = image.reshape(-1, classes)
        labels = target.reshape(-1) if targets.ndim == 3 else target.reshape(z.shape)
        labelled = labels != IGNORED if targets.ndim == 3 else np.ones(len(z), bool)
        t = target_values(labels, classes, z.dtype)
        # Stored class by class, as in pixel_loss.
        value, slopes = _dice(options, np.asfortranarray(z), np.asfortranarray(t), labelled)
        add_to(tally, value, (_rightness(options.kind, z, labels) * labelled).sum())
        tally.totals[3] += np.count_nonzero(labelled)
        dz[...] = (slopes * scale).reshape(dz.shape)
    return gradient


def _dice(
    options: LossOptions, z: np.ndarray, t: np.ndarray, labelled: np.ndarray
) -> tuple[float, np.ndarray]:
    """The loss of one image's pixels (P, K), and its gradient.

    With I = Σ p t, U = Σ (p + t) and the share s of each class,
    L = Σₖ s (1 − 2 I / U), so that ∂L/∂p = 2 s (I / U − t) / U.
    """
    classes = z.shape[1]
    weights = np.ones(classes) if options.class_weights is None else options.class_weights
    if classes == 1:  # σ(z) is the second of softmax(0, z)
        z = np.stack([np.zeros(len(z), z.dtype), z[:, 0]]).T
        t = np.stack([1 - t[:, 0], t[:, 0]]).T
        weights = np.append(1, weights)
    is_softmax = options.kind == "cross_entropy" or classes == 1
    p = (np.exp(_log_softmax(z)) if is_softmax else sigmoid(z)) * labelled[:, None]
    t = t * labelled[:, None]

    both, found, wanted = (values.sum(axis=0, dtype=np.float64) for values in (p * t, p, t))
    shares = weights * (wanted > 0)
    shares = shares / (shares.sum() or 1)
    either = np.where(wanted > 0, found + wanted, 1)
    dp = (2 * shares / either).astype(z.dtype) * ((both / either).astype(z.dtype) - t)
    dz = p * (dp - (p * dp).sum(axis=1, keepdims=True)) if is_softmax else p * (1 - p) * dp
    return float((shares * (1 - 2 * both / either)).sum()), dz[:, -classes:]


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
    if targets.ndim == 3:
        known = (targets != IGNORED)[..., None]
        right = _rightness("quadratic", outputs.reshape(targets.size, -1), targets.ravel())
        right = right * known.ravel()
        tally.totals[3] += np.count_nonzero(known)
    else:
        known = ~np.isnan(targets.reshape(len(targets), -1))
        right = _rightness("quadratic", outputs, targets)
    _record(tally, losses, right)
    return np.ascontiguousarray(np.where(known, gradient, 0), outputs.dtype) * scale


def own_targets(targets: np.ndarray, classes: int, dtype: np.dtype) -> np.ndarray:
    if targets.ndim != 3:
        return np.nan_to_num(target_values(targets, classes, dtype))
    t = target_values(targets.ravel(), classes, dtype).reshape(*targets.shape, classes)
    return t * (targets != IGNORED)[..., None]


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
        t = targets.reshape(outputs.shape)
        return np.where(outputs > threshold, t > 0.5, t <= 0.5).mean(axis=1)  # NaN is neither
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
            return _cross_entropy(options, outputs, t)
        case "binary_cross_entropy":
            return _binary_cross_entropy(options, outputs, t)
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
    options: LossOptions, logits: np.ndarray, t: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """−Σ t ln p, where p = softmax(logits). Its gradient is p Σt − t."""
    weights = 1 if options.class_weights is None else _sample_weights(t, options.class_weights)
    t = weights * ((1 - options.smoothing) * t + options.smoothing / t.shape[1])
    log_p = _log_softmax(logits)
    focus, slope = _focal_factors(log_p, options.gamma)
    pull = t * slope
    return -(t * focus * log_p).sum(axis=1), np.exp(log_p) * pull.sum(axis=1, keepdims=True) - pull


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    """Taken from the logits: a probability that rounds to 0 still has a finite log."""
    shifted = logits - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def _focal_factors(log_p: np.ndarray, gamma: float) -> tuple[Any, Any]:
    """What multiplies a term −ln p of the loss, and what multiplies that term's gradient.

    With q = 1 − p they are qᵞ, and ∂(qᵞ ln p)/∂(ln p) = qᵞ (1 − γ p ln p / q).
    """
    if not gamma:
        return 1, 1
    q = -np.expm1(log_p)
    ratio = np.divide(log_p, q, out=np.full_like(q, -1), where=q > 0)  # −1 is its limit
    focus = q**gamma
    return focus, focus * (1 - gamma * np.exp(log_p) * ratio)


def _sample_weights(t: np.ndarray, class_weights: np.ndarray) -> np.ndarray:
    """(N, 1): Σ c t / Σ t, which for a label is its class's weight. With no target it is 1."""
    total = t.sum(axis=1, keepdims=True)
    weighted = (t * class_weights).sum(axis=1, keepdims=True)
    return np.divide(weighted, total, out=np.ones_like(weighted), where=total != 0)


def _binary_cross_entropy(
    options: LossOptions, logits: np.ndarray, t: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """−c t ln σ(z) − (1 − t) ln(1 − σ(z)) = (1 − t + c t) ln(1 + eᶻ) − c t z"""
    ct = t if options.class_weights is None else options.class_weights * t
    if options.gamma:
        losses, gradient = _binary_focal(logits, ct, 1 - t, options.gamma)
    else:
        both = 1 + (ct - t)
        losses = both * np.logaddexp(0, logits) - ct * logits
        gradient = both * sigmoid(logits) - ct
    known = ~np.isnan(t)
    return np.where(known, losses, 0).sum(axis=1), np.where(known, gradient, 0)


def _binary_focal(
    logits: np.ndarray, yes: np.ndarray, no: np.ndarray, gamma: float
) -> tuple[np.ndarray, np.ndarray]:
    """With p = σ(z) and q = 1 − p, each output's −yes qᵞ ln p − no pᵞ ln q, and its gradient."""
    log_p = -np.logaddexp(0, -logits)
    log_q = -np.logaddexp(0, logits)
    p = np.exp(log_p)
    q = np.exp(log_q)
    yes = yes * q**gamma
    no = no * p**gamma
    gradient = no * (p - gamma * q * log_q) - yes * (q - gamma * p * log_p)
    return -yes * log_p - no * log_q, gradient
