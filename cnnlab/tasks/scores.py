"""The scores' formulas. They give what scikit-learn's do, and NaN where nothing can be scored.

For one class or tag, `has` (N,) says which samples truly have it, and `p` (N,) is the model's
probability that they do.
"""

import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

Scores = dict[str, float | None]

Monitor = Literal[
    "loss",
    "accuracy",
    "balanced_accuracy",
    "f1",
    "auc",
    "average_precision",
    "mean_iou",
    "dice",
    "r2",
    "mae",
    "rmse",
]

TITLES = {
    "average_precision": "average precision",
    "mean_iou": "mean IoU",
    "r2": "R²",
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "auc": "AUC",
    "f1": "F1",
    "dice": "Dice",
    "mae": "MAE",
    "rmse": "RMSE",
}

MAIN_SCORES = ("average_precision", "mean_iou", "r2", "accuracy")  # other tasks have the last too
ERRORS = ("loss", "mae", "rmse")  # of these less is better. The best of any other is 1.


def is_share(name: str) -> bool:
    return name not in (*ERRORS, "r2")


def show_score(name: str, value: float | None) -> str:
    if value is None:
        return "n/a"
    return format(value, ".2%" if is_share(name) else "#.4g").removesuffix(".")


def main_name(scores: Mapping[str, Any], prefix: str = "") -> str | None:
    """The main score among the keys that start with `prefix`, or else any that is known."""
    names = *MAIN_SCORES, *TITLES
    known = (name for name in names if isinstance(scores.get(prefix + name), int | float))
    return next(known, None)


def mean_of(scores: ArrayLike) -> float | None:
    """The plain mean of those that could be scored, so a rare class counts like a common one."""
    values = np.ravel(scores)
    known = values[~np.isnan(values)]
    return float(known.mean()) if len(known) else None


def ratio(part: ArrayLike, whole: ArrayLike) -> np.ndarray:
    """NaN where the whole is 0."""
    return np.divide(part, np.where(np.equal(whole, 0), np.nan, whole))


# ---- Of yes-or-no answers ----


class Counts(NamedTuple):
    """For each of K classes or tags, a number of samples (K,)."""

    right: np.ndarray  # that belong to it and are taken for it: the true positives
    taken: np.ndarray  # for it
    belong: np.ndarray  # to it

    def precision(self) -> np.ndarray:
        """right / taken, or 0 if none is taken."""
        return self.right / np.maximum(self.taken, 1)

    def recall(self) -> np.ndarray:
        """right / belong"""
        return ratio(self.right, self.belong)

    def f1(self) -> np.ndarray:
        """2 right / (taken + belong), the harmonic mean of those two. For pixels it is Dice."""
        return ratio(2 * self.right, self.taken + self.belong)

    def iou(self) -> np.ndarray:
        """Intersection over union: right / (taken + belong − right)"""
        return ratio(self.right, self.taken + self.belong - self.right)


# ---- Of probabilities, at every threshold ----


def count_from(values: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """For each threshold, how many of the values are at least that."""
    return len(values) - np.searchsorted(np.sort(values), thresholds)


def roc_curve(has: np.ndarray, p: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The false and the true positive rates of p ≥ threshold, and the thresholds, which fall."""
    thresholds = np.append(np.inf, np.unique(p)[::-1])
    false_rate = ratio(count_from(p[~has], thresholds), (~has).sum())
    true_rate = ratio(count_from(p[has], thresholds), has.sum())
    return false_rate, true_rate, thresholds


def precision_recall_curve(
    has: np.ndarray, p: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The precision and the recall of p ≥ threshold, and the thresholds, which rise."""
    thresholds = np.unique(p)
    counts = Counts(count_from(p[has], thresholds), count_from(p, thresholds), has.sum())
    return counts.precision(), counts.recall(), thresholds


def auc(has: np.ndarray, p: np.ndarray) -> float:
    """The area under the ROC curve: P(p of a positive > p of a negative), with ½ for a tie."""
    positives = np.sort(p[has])
    negatives = np.sort(p[~has])
    below = np.searchsorted(negatives, positives, "left")
    below_or_tied = np.searchsorted(negatives, positives, "right")
    return float(ratio((below + below_or_tied).sum() / 2, len(positives) * len(negatives)))


def average_precision(has: np.ndarray, p: np.ndarray) -> float:
    """Σ (Rₙ − Rₙ₋₁) Pₙ: the mean precision, with a threshold at each positive's own p."""
    thresholds = np.sort(p[has])
    precisions = count_from(p[has], thresholds) / count_from(p, thresholds)
    return float(precisions.mean()) if has.any() else math.nan


def best_threshold(has: np.ndarray, p: np.ndarray) -> float:
    """The t at which p > t has the highest F1. It is ½ if none beats that, or if all are alike.

    It lies halfway between two samples, so that rounding moves neither across it.
    """
    if has.all() or not has.any():
        return 0.5
    levels = np.unique(np.append(p, 0).astype(np.float64))
    thresholds = np.append(0.5, (levels[1:] + levels[:-1])[::-1] / 2)
    above = np.nextafter(thresholds, np.inf)
    counts = Counts(count_from(p[has], above), count_from(p, above), has.sum())
    return float(thresholds[counts.f1().argmax()])
