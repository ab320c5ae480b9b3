"""Whether a run's files and today's data still belong together. Each check gives its notices."""

import math
from pathlib import Path
from typing import Any

from cnnlab.data.dataset import Dataset
from cnnlab.formats import model_file
from cnnlab.formats.model_file import BEST, ModelFile
from cnnlab.formats.run_folder import RESULT
from cnnlab.model import Model, core_of
from cnnlab.model.evaluation import Answers
from cnnlab.training import best_model
from cnnlab.training.history import Row, best_epoch
from cnnlab.training.progress import show_scores

# The share by which a loss may differ: as the run computed it, and on another backend or precision.
ROUNDING = 1e-4
OTHER_ROUNDING = 2e-2


def of_best_model(folder: Path, last: ModelFile, history: list[Row]) -> list[str]:
    if not (folder / BEST).exists():
        lost = f"{BEST} is missing, so the model shown is the last, and not the best."
        return [lost] if best_epoch(history) else []
    found = model_file.read(folder / BEST)
    expected = (last.training or {}).get("best")
    if best_epoch(history) and best_model.is_own(found, last.description, expected):
        return []
    return [f"{BEST} is not the model that this run picked, but it is the one shown."]


def of_training_data(dataset: Dataset, last: ModelFile) -> list[str]:
    saved = last.training or {}
    if all(saved.get(key, now) == now for key, now in dataset.fingerprints().items()):
        return []
    return [
        "The training or validation data has changed since the run. The learning curves are of "
        "the old data, and the samples shown are of the new."
    ]


def of_scores(result: dict[str, Any], answers: Answers | None, model: Model) -> list[str]:
    loss = result["test_loss"]
    accuracy = result["test_accuracy"]
    if answers is None:
        return (
            [] if loss is None else [f"The test set has gone, so {RESULT}'s scores are left out."]
        )
    if loss is None:
        return [f"The run had no test set. The test scores here are new, and not in {RESULT}."]
    ops = core_of(model).ops
    then = (result.get("backend"), result.get("precision"))
    now = (ops.name, ops.precision)
    rounding = ROUNDING if then == now else OTHER_ROUNDING
    close = math.isclose(loss, answers.loss, rel_tol=rounding, abs_tol=1e-6)
    if close and accuracy == answers.accuracy:
        return []
    cause = "The test data or the model has changed since the run"
    if close and then != now:
        cause = f"Here the model runs on {ops.name} in {ops.precision}, which rounds differently"
    return [
        f"{cause}: {RESULT} has test {show_scores(loss, accuracy)}, but the report shows "
        f"today's {show_scores(answers.loss, answers.accuracy)}."
    ]


def test_scores(answers: Answers | None) -> dict[str, Any]:
    """Under their keys in result.json."""
    return {
        "test_accuracy": answers and answers.accuracy,
        "plain_test_accuracy": answers and answers.plain_accuracy,
        "test_mean_iou": answers and answers.mean_iou,
        "test_loss": answers and answers.loss,
    }
