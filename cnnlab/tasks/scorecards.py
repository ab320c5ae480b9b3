"""Scorecards: what must be kept of each batch to score them all. That of masks is in masks.py."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np

from cnnlab.tasks.scores import (
    Counts,
    Scores,
    auc,
    average_precision,
    best_threshold,
    mean_of,
    ratio,
)


class Scorecard(ABC):
    """It holds only plain data, so that ranks can send theirs to each other."""

    @abstractmethod
    def add(self, y: np.ndarray, predictions: np.ndarray) -> None:
        """A batch: checked targets, and what `predict` gives."""

    @abstractmethod
    def join(self, other: Any) -> None:
        """Adds the samples of another card of the same task, after its own."""

    @abstractmethod
    def scores(self) -> Scores:
        """By name, the main one first. One that these samples cannot give is None."""

    @abstractmethod
    def each(self) -> dict[str, np.ndarray]:
        """Numbers (K,) for each class, tag or column, with NaN where it cannot be scored."""

    def choose_thresholds(self) -> list[float] | None:
        """If its answers need any: those that suit these samples. It then scores by them."""
        return None


class RankingCard(Scorecard):
    """It keeps every sample's probabilities, as AUC and average precision depend on their order."""

    def __init__(self) -> None:
        self.batches: list[tuple[np.ndarray, np.ndarray]] = []

    def join(self, other: "RankingCard") -> None:
        self.batches += other.batches

    def samples(self) -> tuple[np.ndarray, np.ndarray]:
        """The targets, and the probabilities (N, K)."""
        if len(self.batches) > 1:
            y, p = map(np.concatenate, zip(*self.batches, strict=True))
            self.batches = [(y, p)]
        return self.batches[0]

    @abstractmethod
    def questions(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each class or tag as the `has` and the `p` that the formulas and the curves take."""


class ClassCard(RankingCard):
    def add(self, y: np.ndarray, predictions: np.ndarray) -> None:
        self.batches.append((labels_from(y), by_class(predictions)))

    def questions(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        labels, p = self.samples()
        return ((labels == k, p[:, k].copy()) for k in range(p.shape[1]))

    def counts(self) -> Counts:
        labels, p = self.samples()
        guesses = p.argmax(axis=1)
        samples = labels[labels == guesses], guesses, labels
        return Counts(*(np.bincount(some, minlength=p.shape[1]) for some in samples))

    def scores(self) -> Scores:
        counts = self.counts()
        areas = [auc(has, p) for has, p in self.questions()]
        return {
            "accuracy": float(counts.right.sum() / counts.belong.sum()),
            "balanced_accuracy": mean_of(counts.recall()),
            "f1": mean_of(counts.f1()),
            "auc": mean_of(areas[1:] if len(areas) == 2 else areas),  # two pose one question
        }

    def each(self) -> dict[str, np.ndarray]:
        counts = self.counts()
        return shares_of(counts) | {"samples": counts.belong}


class TagCard(RankingCard):
    """A tag is given where p > its threshold. A target of NaN is unknown, and is left out."""

    def __init__(self, thresholds: list[float]) -> None:
        super().__init__()
        self.thresholds = thresholds

    def add(self, y: np.ndarray, predictions: np.ndarray) -> None:
        self.batches.append((y, predictions.reshape(y.shape)))

    def questions(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        y, p = self.samples()
        for targets, probabilities in zip(y.T, p.T, strict=True):
            known = ~np.isnan(targets)
            yield targets[known] > 0.5, probabilities[known]

    def choose_thresholds(self) -> list[float]:
        self.thresholds = [best_threshold(has, p) for has, p in self.questions()]
        return self.thresholds

    def scores(self) -> Scores:
        each = self.each()
        names = "average_precision", "auc", "f1", "accuracy"
        return {name: mean_of(each[name]) for name in names}

    def each(self) -> dict[str, np.ndarray]:
        y, p = self.samples()
        known = ~np.isnan(y)
        belong = y > 0.5
        taken = (p > np.array(self.thresholds)) & known
        counts = Counts((taken & belong).sum(axis=0), taken.sum(axis=0), belong.sum(axis=0))
        ranks = np.array([(average_precision(*one), auc(*one)) for one in self.questions()])
        return shares_of(counts) | {
            "average_precision": ranks[:, 0],
            "auc": ranks[:, 1],
            "accuracy": ratio(((taken == belong) & known).sum(axis=0), known.sum(axis=0)),
            "threshold": np.array(self.thresholds),
            "samples": counts.belong,
        }


class ValueCard(Scorecard):
    """It keeps only sums for each column, or each channel of a map. With the errors e = y − ŷ:

    MAE = mean |e|        RMSE = √(mean e²)        R² = 1 − Σ e² / Σ (y − ȳ)²
    """

    def __init__(self, columns: int) -> None:
        self.count = 0
        self.errors = np.zeros((2, columns))  # Σ |e| and Σ e²
        self.mean = np.zeros(columns)  # ȳ
        self.spread = np.zeros(columns)  # Σ (y − ȳ)²

    def add(self, y: np.ndarray, predictions: np.ndarray) -> None:
        batch = ValueCard(len(self.mean))
        y = y.reshape(-1, len(self.mean)).astype(np.float64)
        errors = y - predictions.reshape(y.shape)
        batch.count = len(y)
        batch.errors = np.array([np.abs(errors).sum(axis=0), (errors**2).sum(axis=0)])
        batch.mean = y[0] + (y - y[0]).mean(axis=0)  # exact for a column that never varies
        batch.spread = ((y - batch.mean) ** 2).sum(axis=0)
        self.join(batch)

    def join(self, other: "ValueCard") -> None:
        """The spread of both is that within each, and that between their means."""
        share = other.count / max(self.count + other.count, 1)
        gap = other.mean - self.mean
        self.spread += other.spread + gap**2 * self.count * share
        self.mean += gap * share
        self.errors += other.errors
        self.count += other.count

    def scores(self) -> Scores:
        """An error of NaN comes from a model that has diverged, and must not be passed over."""
        each = self.each()
        varies = self.spread > 0
        return {
            "r2": float(each["r2"][varies].mean()) if varies.any() else None,
            "mae": float(each["mae"].mean()),
            "rmse": float(each["rmse"].mean()),
        }

    def each(self) -> dict[str, np.ndarray]:
        absolute, squared = self.errors
        return {
            "r2": 1 - ratio(squared, self.spread),
            "mae": absolute / self.count,
            "rmse": np.sqrt(squared / self.count),
        }


def shares_of(counts: Counts) -> dict[str, np.ndarray]:
    return {"precision": counts.precision(), "recall": counts.recall(), "f1": counts.f1()}


def by_class(predictions: np.ndarray) -> np.ndarray:
    """(N, classes). A single output is the probability of the second of two classes."""
    p = predictions.reshape(len(predictions), -1)
    return np.hstack([1 - p, p]) if p.shape[1] == 1 else p


def labels_from(y: np.ndarray) -> np.ndarray:
    """Each sample's likeliest class, by its targets or by its predictions."""
    return y if y.ndim == 1 else by_class(y).argmax(axis=1)
