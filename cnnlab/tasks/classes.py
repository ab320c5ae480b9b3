"""Classes, of which each sample has exactly one, and tags, of which it may have any number."""

from collections.abc import Callable, Iterator
from numbers import Real
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from cnnlab.data.preprocessing import as_finite, as_numbers
from cnnlab.support.errors import InputError
from cnnlab.tasks.base import Answers, Cells, Request, Result, Task, rounded, side_by_side
from cnnlab.tasks.scorecards import ClassCard, Scorecard, TagCard, by_class, labels_from


class Classes(Task):
    """Targets are labels (N,), or each class's probability (N, K)."""

    name = "classes"
    default_loss = "cross_entropy"
    auto_loss: ClassVar[dict[str, Any]] = {"label_smoothing": 0.1, "class_weights": "balanced"}
    auto_augment: ClassVar[dict[str, Any]] = {"flip": True, "crop": 0.5}
    source_targets = "labels"
    score_names: ClassVar[tuple[str, ...]] = ("accuracy", "balanced_accuracy", "f1", "auc")
    sections: ClassVar[tuple[str, ...]] = ("confusion", "each_class", "curves", "mistakes")
    columns: ClassVar[tuple[str, ...]] = ("class", "probability")
    has_labels = True

    def suits(self, y: np.ndarray) -> bool:
        return self.loss.gives_probabilities or self._are_labels(y)

    def _are_labels(self, y: np.ndarray) -> bool:
        """With one output, a float or a 7 can only be that output's value."""
        if y.size != len(y):
            return False
        return self.outputs > 1 or (y.dtype.kind != "f" and y.min() >= 0 and y.max() <= 1)

    def misfit(self) -> str:
        return "a vector of scores, not a map. End in a dense layer" if self.by_pixel else ""

    def targets(self, y: np.ndarray, dtype: np.dtype, name: str) -> np.ndarray:
        if self._are_labels(y):
            return self._as_labels(y, name)
        shares = self.as_values(y, dtype, name)
        if self.loss.final == "softmax" or (self.loss.final and self.outputs == 1):
            return shares
        is_one_hot = np.isin(shares, (0, 1)).all() and (by_class(shares).sum(axis=1) == 1).all()
        if not is_one_hot:
            raise InputError(f"{name} does not give each sample one class. Pass labels from 0.")
        return labels_from(shares).astype(np.int32)

    def _as_labels(self, y: np.ndarray, name: str) -> np.ndarray:
        y = as_finite(y.reshape(-1), np.dtype(np.float64), name)
        classes = self.class_count
        if (y != np.round(y)).any():
            raise InputError(
                f"{name} holds fractions, but with {classes} outputs one number for each sample "
                "must be a class label. To predict a number, use one output and the quadratic loss."
            )
        if y.min() < 0 or y.max() >= classes:
            hint = " Subtract 1." if (y.min(), y.max()) == (1, classes) else ""
            raise InputError(
                f"{name} has labels from {y.min():g} to {y.max():g}, but labels count from 0, so "
                f"{classes} outputs take 0 to {classes - 1}.{hint}"
            )
        return y.astype(np.int32)

    def notice(self, y: np.ndarray) -> None:
        """Outputs that stand for classes have no scale, even in a model that learned values."""
        self.how.targets = None

    def random_targets(self, generator: np.random.Generator, count: int) -> np.ndarray:
        return generator.integers(self.class_count, size=count)

    def scorecard(self) -> Scorecard:
        return ClassCard()

    def mistakes(self, answers: Answers) -> list[dict[str, Any]]:
        names = self.names
        labels = labels_from(answers.y)
        samples = zip(answers.files or [], labels, by_class(answers.predictions), strict=False)
        return [
            {
                "file": str(file),
                "class": names[label],
                "predicted": names[p.argmax()],
                "probability": float(p.max()),
            }
            for file, label, p in samples
            if p.argmax() != label
        ]

    def compare(self, target: np.ndarray, prediction: np.ndarray) -> Cells:
        label = labels_from(target[None])[0]
        p = by_class(prediction[None])[0]
        probability = rounded(p.max()) if self.loss.gives_probabilities else ""
        return [self.names[label], self.names[p.argmax()], probability]

    def as_targets(self, predictions: np.ndarray) -> np.ndarray:
        return labels_from(predictions)

    def answerer(self, request: Request) -> Callable[[Path, np.ndarray], Result]:
        return lambda file, prediction: self._answer(prediction, request.top)

    def _answer(self, prediction: np.ndarray, top: int) -> Result:
        names = self.names
        p = by_class(prediction[None])[0]
        order = np.argsort(-p, kind="stable")[:top]
        return {"predictions": [{"class": names[k], "probability": float(p[k])} for k in order]}

    def rows(self, result: Result) -> Iterator[Cells]:
        return (list(guess.values()) for guess in result["predictions"])

    def explain(self, prediction: np.ndarray, label: int | None = None) -> tuple[str, np.ndarray]:
        p = by_class(prediction[None])[0]
        label = int(p.argmax()) if label is None else label
        direction = np.zeros(self.outputs)
        if self.outputs == 1:  # the evidence for the first of two classes lowers the one score
            direction[0] = 1 if label else -1
        else:
            direction[label] = 1
        form = ".2%" if self.loss.gives_probabilities else ".4g"
        return f"{self.names[label]} ({p[label]:{form}})", direction


class Tags(Classes):
    """Each output is a yes-or-no question of its own. Targets are (N, K), from 0 to 1.

    A target of NaN is not known, and counts for nothing.
    """

    name = "tags"
    default_loss = "binary_cross_entropy"
    auto_loss: ClassVar[dict[str, Any]] = {}
    auto_augment: ClassVar[dict[str, Any]] = {"flip": True}  # a crop might cut a tagged thing out
    source_targets = "tags"
    score_names = ("average_precision", "auc", "f1", "accuracy")
    sections = ("each_class", "curves", "wrong_tags")
    columns = ("class", "probability", "threshold")
    has_labels = False

    def suits(self, y: np.ndarray) -> bool:
        return not self.misfit() and y.size > len(y)

    def misfit(self) -> str:
        if self.loss.final != "sigmoid":
            return f"the loss {self.default_loss}, or focal with a sigmoid, not {self.loss.kind}"
        if self.outputs == 1:
            return "two outputs or more. For a single yes or no, the task is classes"
        return super().misfit()

    def targets(self, y: np.ndarray, dtype: np.dtype, name: str) -> np.ndarray:
        if self._are_labels(y):
            y = self._as_labels(y, name)[:, None] == np.arange(self.outputs)
        unknown = np.isnan(y)
        t = self.as_values(np.where(unknown, 0, y), dtype, name)
        t[unknown.reshape(t.shape)] = np.nan
        return t

    @property
    def thresholds(self) -> list[float]:
        return list(self.how.thresholds or [0.5] * self.outputs)

    def set_thresholds(self, values: Any, name: str) -> None:
        if values is None:
            self.how.thresholds = None
            return
        given = as_numbers([float(values)] if isinstance(values, Real) else values, name)
        if given.shape not in ((1,), (self.outputs,)) or not ((given >= 0) & (given <= 1)).all():
            raise InputError(
                f"{name} must be a number from 0 to 1, or one for each of the {self.outputs} tags."
            )
        self.how.thresholds = np.broadcast_to(given, self.outputs).astype(float).tolist()

    def scorecard(self) -> Scorecard:
        return TagCard(self.thresholds)

    def mistakes(self, answers: Answers) -> list[dict[str, Any]]:
        return []

    def compare(self, target: np.ndarray, prediction: np.ndarray) -> Cells:
        names = np.array(self.names, object)
        given = prediction > np.array(self.thresholds)
        return [" | ".join(names[target > 0.5]), " | ".join(names[given]), ""]

    def details(self, target: np.ndarray, prediction: np.ndarray) -> dict[str, str | float]:
        return side_by_side(self.names, target, prediction, "probability")

    def as_targets(self, predictions: np.ndarray) -> np.ndarray:
        given = predictions.reshape(len(predictions), -1) > np.array(self.thresholds)
        return given.astype(predictions.dtype)

    def _answer(self, prediction: np.ndarray, top: int) -> Result:
        """The tags that it has, and then the likeliest others until there are `top`."""
        p = prediction.ravel()
        given = p > np.array(self.thresholds)
        order = np.lexsort((-p, ~given))[: max(top, given.sum())]
        return {
            "predictions": [{"class": self.names[k], "probability": float(p[k])} for k in order],
            "tags": [self.names[k] for k in order if given[k]],
        }

    def rows(self, result: Result) -> Iterator[Cells]:
        """Only its threshold tells a tag that is given from one that is merely the likeliest."""
        thresholds = dict(zip(self.names, self.thresholds, strict=True))
        for guess in result["predictions"]:
            yield [*guess.values(), rounded(thresholds[guess["class"]])]
