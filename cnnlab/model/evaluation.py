"""Scoring a model on samples: in all, for each class, and for each sample."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from cnnlab.backends.types import Array
from cnnlab.data import windows
from cnnlab.data.dataset import Split
from cnnlab.model.core import DIVERGED, ModelCore
from cnnlab.model.inference import Batch
from cnnlab.support.cluster import Cluster
from cnnlab.support.errors import RunError
from cnnlab.tasks import Answers, Scorecard, Task
from cnnlab.tasks.base import Cells, rounded

SAMPLE_COLUMNS = ("file", "label", "prediction", "probability", "loss")
FLATTERED = "the tags' thresholds were chosen on the validation split, which flatters its F1"


class Scoring:
    """One pass through checked samples, in order. The backend adds up the loss.

    Each download makes a GPU's host wait, so the outputs stay there until they fill a slab.
    """

    def __init__(self, core: ModelCore, task: Task, samples: Split, keeps: bool = False) -> None:
        self.meter = core.meter()
        self.card = task.scorecard()
        self.fed = windows.for_scoring(samples, core.preprocessing.images)  # to the network
        self.kept: list[np.ndarray] = []  # the predictions, if it `keeps` them
        self._core = core
        self._mark = task.marker(samples, self.card)
        self._keeps = keeps
        self._done = 0
        self._waiting: list[Array] = []

    def add(self, outputs: Array, batch: Batch) -> None:
        self.meter.add(outputs, batch.targets, 1.0, batch.clock)
        self._waiting.append(outputs)
        is_full = len(self._waiting) * outputs.size >= self._core.ops.slab_values
        if is_full or self.meter.samples == len(self.fed.y):
            self._fill_in()

    def _fill_in(self) -> None:
        predictions = self._core.predictions(self._core.ops.join_batches(self._waiting))
        self._waiting = []
        self._mark(self.fed.y[self._done : self.meter.samples], predictions)
        self._done = self.meter.samples
        if self._keeps:
            self.kept.append(predictions.reshape(len(predictions), -1))


def examine(core: ModelCore, samples: Split, only_scores: bool = False) -> Answers:
    """The scores and the predictions, from a single pass through samples that have been checked."""
    task = core.task_for(samples.y)
    scoring = Scoring(core, task, samples, task.keeps_predictions and not only_scores)
    # With test-time augmentation, a second card scores the images themselves.
    plain = Scoring(core, task, samples) if core.preprocessing.test_augment else None
    with core.working():
        for batch in core.infer(*scoring.fed):
            scoring.add(batch.outputs, batch)
            if plain:
                plain.add(batch.plain_outputs, batch)
        scores: dict[str, Any] = {"loss": scoring.meter.read()[0], **scoring.card.scores()}
    scores.setdefault("accuracy", None)
    if plain:
        scores["plain_accuracy"] = plain.card.scores().get("accuracy")
    predictions = np.concatenate(scoring.kept) if scoring.kept else np.empty(0)
    return Answers(task, samples.x, samples.y, predictions, scoring.card, scores, samples.files)


def validate(
    core: ModelCore, task: Task, samples: Split, cluster: Cluster
) -> tuple[float, Scorecard]:
    """The loss and the card, on every rank. Each takes a share. Call it inside `working()`.

    Test-time augmentation would make every epoch wait too long.
    """
    count = len(samples.y)
    mine = samples.take(np.array(cluster.share(count), int)) if cluster.size > 1 else samples
    scoring = Scoring(core, task, mine)
    if len(mine.y):
        for batch in core.infer(*scoring.fed, augmented=False):
            scoring.add(batch.outputs, batch)
    card = task.scorecard()
    for part in cluster.gather(scoring.card):
        card.join(part)
    scoring.meter.samples = sum(cluster.gather(scoring.meter.samples))
    return scoring.meter.read(cluster.gather(scoring.meter.download()))[0], card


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
        "columns": answers.task.column_scores(answers),
        "misclassified": answers.task.mistakes(answers),
    }


def worst_first(core: ModelCore, samples: Split, origins: Sequence[str | int]) -> list[Cells]:
    """A header, and the samples by falling loss: first the worst mistakes, or else wrong labels."""
    samples = core.checked_samples(core.as_trained(samples), samples.y)
    task = core.task_for(samples.y)
    rows: list[Cells] = []
    losses: list[float] = []
    each = _each_by_tiles if core.preprocessing.images.is_tiled else _each
    for index, (loss, prediction) in enumerate(each(core, samples)):
        losses.append(loss)
        target = samples.y[index]
        details = task.details(target, prediction)
        cells = task.compare(target, prediction)
        rows.append([origins[index], *cells, rounded(loss), *details.values()])
    require_finite(losses)
    order = np.argsort(-np.array(losses), kind="stable")
    return [[*SAMPLE_COLUMNS, *details], *(rows[index] for index in order)]


def _each(core: ModelCore, samples: Split) -> Iterator[tuple[float, np.ndarray]]:
    """Each sample's loss and flat prediction."""
    meter = core.meter()
    with core.working():
        for batch in core.infer(*samples):
            for index, prediction in enumerate(core.predictions(batch.outputs)):
                one = slice(index, index + 1)  # a meter keeps only a total
                meter.reset()
                meter.add(batch.outputs[one], batch.targets[one], 1.0, batch.clock)
                yield meter.read()[0], prediction.ravel()


def _each_by_tiles(core: ModelCore, samples: Split) -> Iterator[tuple[float, np.ndarray]]:
    for index in range(len(samples.y)):
        answers = examine(core, samples.take(np.array([index])))
        yield answers.scores["loss"], answers.predictions


def require_finite(values: Any) -> None:
    if not np.isfinite(values).all():
        raise RunError(DIVERGED)
