"""A class for each pixel: the masks that a model predicts, and how well they fit the true ones."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from cnnlab.backends.types import IGNORED
from cnnlab.model.core import ModelCore
from cnnlab.model.inference import Batch


def as_masks(scores: np.ndarray, threshold: float) -> np.ndarray:
    """(N, H, W, K) → (N, H, W). A single score means the second class if it passes `threshold`."""
    classes = scores[..., 0] > threshold if scores.shape[-1] == 1 else scores.argmax(axis=-1)
    return classes.astype(np.uint8)


class Overlap(NamedTuple):
    """For each class, the labelled pixels that belong to it, are taken for it, or both."""

    both: np.ndarray
    taken: np.ndarray
    belong: np.ndarray

    @classmethod
    def of(cls, truth: np.ndarray, guesses: np.ndarray, classes: int) -> "Overlap":
        counts = np.zeros((3, classes), np.int64)
        for labels, guess in zip(truth, guesses, strict=True):
            labels, guess = labels[labels != IGNORED], guess[labels != IGNORED]
            pixels = labels[labels == guess], guess, labels
            counts += [np.bincount(some, minlength=classes) for some in pixels]
        return cls(*counts)

    def ious(self) -> list[float | None]:
        """Intersection over union. A class that is in neither mask has none."""
        unions = self.taken + self.belong - self.both
        return [float(i / u) if u else None for i, u in zip(self.both, unions, strict=True)]

    def mean_iou(self) -> float | None:
        found = [iou for iou in self.ious() if iou is not None]
        return sum(found) / len(found) if found else None


def segment(core: ModelCore, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, dict[str, Any]]:
    """The predicted masks and the scores. Each pixel's probabilities would be too many to keep."""
    found = []

    def noting_masks(batches: Iterable[Batch]) -> Iterator[Batch]:
        for batch in batches:
            found.append(as_masks(core.ops.download(batch.outputs), 0))
            yield batch

    with core.working():
        scores = core.scores(noting_masks(core.infer(x, y)), classifying=True)
    masks = np.concatenate(found)
    return masks, scores | {"mean_iou": Overlap.of(y, masks, core.class_count).mean_iou()}
