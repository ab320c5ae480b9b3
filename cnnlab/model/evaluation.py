"""Scoring a model on samples: in all, for each class, and for each sample."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cnnlab.data.dataset import Split
from cnnlab.model.core import DIVERGED, ModelCore
from cnnlab.support.errors import RunError
from cnnlab.tasks import Answers
from cnnlab.tasks.base import Cells, rounded

SAMPLE_COLUMNS = ("file", "label", "prediction", "probability", "loss")


def examine(core: ModelCore, samples: Split, only_scores: bool = False) -> Answers:
    """The scores and the predictions, from a single pass through samples that have been checked.

    For `only_scores` it may leave the predictions out, as a GPU's host must wait for each batch's.
    """
    task = core.task_for(samples.y)
    has_views = bool(core.preprocessing.test_augment)
    meter = core.meter()
    plain = core.meter()  # without test-time augmentation
    found = []
    with core.working():
        for batch in core.infer(*samples):
            if task.has_own_scores or not only_scores:
                found.append(task.decode(core.predictions(batch)))
            meter.add(batch.outputs, batch.targets, 1.0, batch.clock)
            if has_views:
                plain.add(batch.plain_outputs, batch.targets, 1.0, batch.clock)
        loss, accuracy, _ = meter.read()
        scores = {"loss": loss, "accuracy": accuracy if task.has_accuracy else None}
        if has_views:
            scores["plain_accuracy"] = plain.read()[1] if task.has_accuracy else None
    predictions = np.concatenate(found) if found else np.empty(0)
    scores |= task.own_scores(samples.y, predictions)
    return Answers(task, samples.x, samples.y, predictions, scores, samples.files)


def score(core: ModelCore, samples: Split, split: str = "test") -> Answers:
    """`examine`, for samples as a source gives them. It refuses a model that has diverged."""
    answers = examine(core, core.checked_samples(core.as_trained(samples), samples.y, split))
    require_finite(answers.scores["loss"])
    return answers


def as_json(answers: Answers, copies: int = 0) -> dict[str, Any]:
    """What `cnnlab evaluate --json` prints. The `copies` were left out of the samples."""
    return answers.scores | {
        "samples": len(answers.y),
        "copies": copies,
        "classes": answers.task.class_scores(answers),
        "misclassified": answers.task.mistakes(answers),
    }


def worst_first(core: ModelCore, samples: Split, origins: Sequence[str | int]) -> list[Cells]:
    """SAMPLE_COLUMNS, by falling loss. The first are the worst mistakes, or else wrong labels."""
    x, y = core.checked_samples(core.as_trained(samples), samples.y)
    task = core.task_for(y)
    meter = core.meter()
    rows: list[Cells] = []
    losses: list[float] = []
    with core.working():
        for batch in core.infer(x, y):
            for index, prediction in enumerate(task.decode(core.predictions(batch))):
                one = slice(index, index + 1)  # a meter keeps only a total
                meter.reset()
                meter.add(batch.outputs[one], batch.targets[one], 1.0, batch.clock)
                losses.append(meter.read()[0])
                cells = task.compare(y[len(rows)], prediction)
                rows.append([origins[len(rows)], *cells, rounded(losses[-1])])
    require_finite(losses)
    return [rows[index] for index in np.argsort(-np.array(losses), kind="stable")]


def require_finite(values: Any) -> None:
    if not np.isfinite(values).all():
        raise RunError(DIVERGED)
