"""What a report is made from. A run hands it over as it ends, or it is read from the folder."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cnnlab.config import Config, load_config
from cnnlab.data.dataset import Dataset
from cnnlab.data.download import data_folder
from cnnlab.data.holdout import ARE_COPIES, Seen, with_fair_test
from cnnlab.formats import migrations, model_file, run_folder
from cnnlab.formats.model_file import BEST, LAST, ModelFile
from cnnlab.formats.run_folder import METRICS, RESULT
from cnnlab.model.core import ModelCore
from cnnlab.model.evaluation import examine
from cnnlab.support.errors import Error, InputError
from cnnlab.support.text import without_folders
from cnnlab.tasks import Answers, Task
from cnnlab.training.history import History, Row, best_epoch
from cnnlab.training.progress import show_scores

LEFT_OUT = "left out, because"  # by which a page that lacks the model or the data is known


@dataclass
class Record:
    folder: Path
    config: Config
    history: list[Row]
    result: dict[str, Any] | None  # None if the run has not finished
    core: ModelCore | None = None
    dataset: Dataset | None = None
    test_answers: Answers | None = None
    notices: list[str] = field(default_factory=list)  # what is left out, or does not agree
    notes: list[str] = field(default_factory=list)  # what the run said about its data

    @property
    def scores(self) -> dict[str, Any]:
        """Holds the test scores. Those that the run has not stored come from its model."""
        found = test_scores(self.core.task, self.test_answers) if self.core else {}
        return found | (self.result or {})


def notes_to_show(dataset: Dataset, config: Config) -> list[str]:
    """Without private paths. Those on copies are left to the page, which counts today's."""
    paths = [*config.paths().values(), str(data_folder())]
    return [without_folders(note, paths) for note in dataset.notes if ARE_COPIES not in note]


def read_record(folder: Path) -> Record:
    run_folder.require_run(folder)
    config, _ = load_config(folder / run_folder.CONFIG)
    record = Record(folder, config, run_folder.read_history(folder), run_folder.read_result(folder))
    if not any((folder / file).exists() for file in (BEST, LAST)):
        run_folder.require_room(folder)  # it may be a user's own, that happens to have a config
        record.notices.append(f"All that needs the model is {LEFT_OUT} none has been saved.")
        return record

    record.core = core = ModelCore.load(folder, "numpy" if config.backend == "numpy" else "auto")
    last = _catch_up_with_checkpoint(record)
    if last:
        record.notices += _notices_on_best_model(folder, last, record.history)
    try:
        dataset = _read_data(config, core)
        record.test_answers = dataset.test and examine(core, dataset.test)
        record.dataset = dataset
    except Error as error:
        record.notices.append(
            f"The predictions, the sample images and the feature maps are {LEFT_OUT} the "
            f"run's data cannot be used: {error}"
        )
        return record
    record.notes = record.notes or notes_to_show(dataset, config)
    if last and run_folder.change_of_data(last, dataset.fingerprints()):
        record.notices.append(
            "The training or validation data has changed since the run. The learning curves are "
            "of the old data, and the samples shown are of the new."
        )
    if record.result:
        found = _notices_on_scores(record.result, record.test_answers, core)
        copies = dataset.copies.get("test", 0)
        if found and copies > record.result.get("test_copies", 0):
            found = [f"{RESULT}'s test scores are replaced by today's, which leave out copies."]
        if found:
            record.notices += found
            record.result.pop("plain_test_accuracy", None)
            record.result |= test_scores(core.task, record.test_answers)  # as the page explains
    return record


def _catch_up_with_checkpoint(record: Record) -> ModelFile | None:
    """A crash, or a program that held one of them open, leaves the other files behind it."""
    try:
        last = model_file.read(record.folder / LAST)
        with model_file.reading(record.folder / LAST):
            history = History.parse((last.training or {}).get("history", []))
            record.notes = run_folder.notes_of(last)
    except InputError as error:
        record.notices.append(f"The run's files are not checked against its checkpoint: {error}")
        return None
    if len(history) > len(record.history):
        record.history = history
        record.notices.append(f"{METRICS} is out of date, so the curves are those of {LAST}.")
    if record.result and record.result.get("epochs") != len(record.history):
        record.result = None
        record.notices.append(f"{RESULT} is out of date, so it is not used.")
    return last


def _read_data(config: Config, core: ModelCore) -> Dataset:
    if config.data is None:
        raise InputError(f"{run_folder.CONFIG} names none.")
    config.data.expected_masks = core.expected_masks
    config.data.inherited = core.preprocessing.images
    migrations.keep_table_reading(config.data, core.data)
    dataset = config.data.read(core.network.input_shape)
    if dataset.classes != core.classes:
        raise InputError("its classes are not those that the model learned.")
    dataset = core.checked_dataset(dataset)
    dataset = config.data.divide(dataset, core.split_seed, core.task.has_labels, core.split_rule)
    return with_fair_test(dataset, core.seen or Seen.of(dataset))


# ---- Whether the run's files and today's data still belong together ----


# The share by which a loss may differ: as the run computed it, and on another backend or precision.
ROUNDING = 1e-4
OTHER_ROUNDING = 2e-2


def _notices_on_best_model(folder: Path, last: ModelFile, history: list[Row]) -> list[str]:
    if not (folder / BEST).exists():
        lost = f"{BEST} is missing, so the model shown is the last, and not the best."
        return [lost] if best_epoch(history) else []
    found = model_file.read(folder / BEST)
    expected = (last.training or {}).get("best")
    if best_epoch(history) and not found.training and run_folder.is_best_of(found, last, expected):
        return []
    return [f"{BEST} is not the model that this run picked, but it is the one shown."]


def _notices_on_scores(
    result: dict[str, Any], answers: Answers | None, core: ModelCore
) -> list[str]:
    loss = result["test_loss"]
    if answers is None:
        return (
            [] if loss is None else [f"The test set has gone, so {RESULT}'s scores are left out."]
        )
    if loss is None:
        return [f"The run had no test set. The test scores here are new, and not in {RESULT}."]
    ops = core.ops
    then = (result.get("backend"), result.get("precision"))
    now = (ops.name, ops.precision)
    rounding = ROUNDING if then == now else OTHER_ROUNDING
    close = math.isclose(loss, answers.scores["loss"], rel_tol=rounding, abs_tol=1e-6)
    accuracies = result["test_accuracy"] or 0, answers.scores["accuracy"] or 0
    if close and math.isclose(*accuracies, abs_tol=1e-7):
        return []
    cause = "The test data or the model has changed since the run"
    if close and then != now:
        cause = f"Here the model runs on {ops.name} in {ops.precision}, which rounds differently"
    return [
        f"{cause}: {RESULT} has test {show_scores(result, 'test_')}, but the report shows "
        f"today's {show_scores(answers.scores)}."
    ]


def test_scores(task: Task, answers: Answers | None) -> dict[str, Any]:
    """Under their keys in result.json."""
    scores = answers.scores if answers else {}
    names = (answers.task if answers else task).score_names
    named = {f"test_{name}": scores.get(name) for name in (*names, "accuracy", "loss")}
    plain = scores.get("plain_accuracy")
    return named if plain is None else named | {"plain_test_accuracy": plain}
