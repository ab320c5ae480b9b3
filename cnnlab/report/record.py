"""What a report is made from. A run hands it over as it ends, or it is read from the folder."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cnnlab.config import Config, load_config
from cnnlab.data.dataset import Dataset
from cnnlab.formats import model_file, run_folder
from cnnlab.formats.model_file import BEST, LAST, ModelFile
from cnnlab.formats.run_folder import METRICS, RESULT
from cnnlab.model import Model, core_of, load
from cnnlab.model.evaluation import Answers, examine
from cnnlab.report import agreement
from cnnlab.support.errors import Error, InputError
from cnnlab.training.history import History, Row, best_epoch


@dataclass
class Record:
    folder: Path
    config: Config
    history: list[Row]
    result: dict[str, Any] | None  # None if the run has not finished
    model: Model | None = None
    dataset: Dataset | None = None
    test_answers: Answers | None = None
    notices: list[str] = field(default_factory=list)  # what is left out, or does not agree

    @property
    def model_epoch(self) -> int:
        """The epoch that gave the model: the best on the validation set, or else the last."""
        return best_epoch(self.history) or self.history[-1]["epoch"]


def read_record(folder: Path) -> Record:
    run_folder.require_run(folder)
    config, _ = load_config(folder / run_folder.CONFIG)
    record = Record(folder, config, run_folder.read_history(folder), run_folder.read_result(folder))
    if not any((folder / file).exists() for file in (BEST, LAST)):
        run_folder.require_room(folder)  # it may be a user's own, that happens to have a config
        record.notices.append("All that needs the model is left out, because none has been saved.")
        return record

    record.model = model = load(folder, "numpy" if config.backend == "numpy" else "auto")
    last = _catch_up_with_checkpoint(record)
    if last:
        record.notices += agreement.of_best_model(folder, last, record.history)
    try:
        dataset = _read_data(config, model)
        record.test_answers = dataset.test and examine(core_of(model), dataset.test)
        record.dataset = dataset
    except Error as error:
        record.notices.append(
            "The predictions, the sample images and the feature maps are left out, because the "
            f"run's data cannot be used: {error}"
        )
        return record
    if last:
        record.notices += agreement.of_training_data(dataset, last)
    if record.result and (found := agreement.of_scores(record.result, record.test_answers, model)):
        record.notices += found
        record.result |= agreement.test_scores(record.test_answers)  # those that the page explains
    return record


def _catch_up_with_checkpoint(record: Record) -> ModelFile | None:
    """A crash, or a program that held one of them open, leaves the other files behind it."""
    try:
        last = model_file.read(record.folder / LAST)
        with model_file.reading(record.folder / LAST):
            history = History.parse((last.training or {}).get("history", []))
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


def _read_data(config: Config, model: Model) -> Dataset:
    if config.data is None:
        raise InputError(f"{run_folder.CONFIG} names none.")
    dataset = config.data.read(model.input_shape)
    if dataset.classes != model.classes:
        raise InputError("its classes are not those that the model learned.")
    return config.data.divide(core_of(model).checked_dataset(dataset), config.seed)
