"""What a report is made from. A run hands it over as it ends, or it is read from the folder."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cnnlab.config import Config, load_config
from cnnlab.data.dataset import Dataset
from cnnlab.model import Model, core_of, load
from cnnlab.model.evaluation import Answers, examine
from cnnlab.model.model_file import BEST, LAST
from cnnlab.support.errors import Error, InputError
from cnnlab.training import run_folder
from cnnlab.training.history import Row, best_epoch


@dataclass
class Record:
    folder: Path
    config: Config
    history: list[Row]
    result: dict[str, Any] | None  # None if the run has not finished
    model: Model | None = None
    dataset: Dataset | None = None
    test_answers: Answers | None = None
    left_out: str = ""  # without the model or the data: what the report lacks, and why

    @property
    def model_epoch(self) -> int:
        """The epoch that gave the model: the best on the validation set, or else the last."""
        return best_epoch(self.history) or self.history[-1]["epoch"]


def read_record(folder: Path) -> Record:
    run_folder.require_run(folder)
    config, _ = load_config(folder / run_folder.CONFIG)
    record = Record(folder, config, run_folder.read_history(folder), run_folder.read_result(folder))
    if not any((folder / file).exists() for file in (BEST, LAST)):
        record.left_out = "All that needs the model is left out, because none has been saved."
        return record

    record.model = model = load(folder, "numpy" if config.backend == "numpy" else "auto")
    try:
        dataset = _read_data(config, model)
        record.test_answers = dataset.test and examine(core_of(model), dataset.test)
        record.dataset = dataset
    except Error as error:
        record.left_out = (
            "The predictions, the sample images and the feature maps are left out, because the "
            f"run's data cannot be used: {error}"
        )
    return record


def _read_data(config: Config, model: Model) -> Dataset:
    if config.data is None:
        raise InputError(f"{run_folder.CONFIG} names none.")
    dataset = config.data.read(model.input_shape)
    if dataset.classes != model.classes:
        raise InputError("its classes are not those that the model learned.")
    return config.data.divide(core_of(model).checked_dataset(dataset), config.seed)
