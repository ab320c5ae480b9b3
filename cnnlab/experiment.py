"""A whole run: config → data, model and trainer → a run's folder."""

import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from cnnlab import model_file, run_folder
from cnnlab.config import Config, Source, load_config
from cnnlab.data.dataset import Dataset, Split
from cnnlab.data.normalization import Normalization
from cnnlab.data.source import DataSource, labels_of
from cnnlab.errors import Error, InputError, OptionError, RunError, under
from cnnlab.evaluation import Answers, examine
from cnnlab.layers.base import show_shape
from cnnlab.losses import Quadratic
from cnnlab.model import Model
from cnnlab.progress import Progress
from cnnlab.report.record import Record
from cnnlab.targets import check_outputs
from cnnlab.trainer import Row, Trainer


@dataclass(frozen=True)
class Run:
    model: Model  # the best on the validation set if there is one, else the last
    history: list[Row]  # metrics.csv
    result: dict[str, Any]  # result.json
    folder: Path


def fit(
    config: Source,
    overrides: Mapping[str, Any] | None = None,
    output: str | PathLike[str] | None = None,
    *,
    resume: bool = False,
    quiet: bool = False,
) -> Run:
    """Trains as `cnnlab train` does. `config` is a path, a shipped name or a dict.

    `overrides` maps dotted keys to values: {"train.epochs": 3}. With `resume`, the run in `output`
    continues if there is one.
    """
    settings, places = load_config(config, overrides)
    folder = None if output is None else Path(output)
    if resume and folder is None:
        raise InputError("resuming needs a run's folder: give --resume RUN, or --output.")
    with places.blame():
        trainer, dataset = _prepare(settings)

    # Only now that the input is known to be good is anything written.
    if resume and folder is not None:
        run_folder.reopen(folder, trainer, settings)
    else:
        folder = run_folder.claim(folder, settings.name)
    if len(trainer.history) > settings.train.epochs:
        done = len(trainer.history)
        raise InputError(f"{folder}: has trained for {done} epochs already. Ask for at least that.")
    recorder = run_folder.Recorder(folder, trainer, settings)

    progress = Progress(settings.train.epochs, quiet)
    progress.note(_introduction(trainer, dataset, folder))
    trainer._listeners = [recorder, progress]
    remaining = settings.train.epochs - len(trainer.history)
    try:
        if remaining and not trainer._reason_to_stop():
            trainer.fit(*dataset.train, remaining, dataset.validation)
    finally:
        progress.close()
    if reason := trainer._reason_to_stop():
        progress.note(f"stopped: {reason}")
    if (best := trainer._best_epoch()) is not None:
        progress.note(f"using the model of epoch {best}, which had the lowest validation loss")
        trainer.model.load_state_dict(model_file.read(folder / model_file.BEST).tensors)

    answers = dataset.test and examine(trainer.model, dataset.test)
    result = _result(trainer, dataset, answers)
    recorder.finish(result)
    record = Record(folder, settings, trainer.history, result, trainer.model, dataset, answers)
    _write_report(record)
    return Run(trainer.model, trainer.history, result, folder)


def _write_report(record: Record) -> None:
    """The model and its result are on disk by now, and no failure to draw may undo the run."""
    try:
        from cnnlab.report.page import write_report  # and with it matplotlib

        write_report(record)
    except Exception as error:
        cause = str(error) if isinstance(error, Error) else f"{error!r}."
        print(
            f"warning: the model is saved, but its report could not be written: {cause}\n"
            f"To try again: cnnlab report {record.folder}",
            file=sys.stderr,
        )


def _prepare(config: Config) -> tuple[Trainer, Dataset]:
    """Builds and checks everything, the quickest first."""
    if config.data is None:
        raise OptionError("'data' is missing, and training needs it. Try data: {name: shapes}.")
    check_outputs(config.network, config.loss)
    model = Model._from_settings(config)
    settings = config.train.plain()
    del settings["epochs"]
    trainer = Trainer(
        model, config.optimizer, schedule=config.schedule, augment=config.data.augment, **settings
    )
    dataset = _load_data(config, config.data, model)
    trainer._prepare_for(dataset.train.y, dataset.validation is not None)
    if config.data.normalize is True:
        model._preprocessing.normalization = Normalization.measure(dataset.train.x)
    model.classes, model._data = dataset.classes, config.data.plain()
    return trainer, dataset


def _load_data(config: Config, source: DataSource, model: Model) -> Dataset:
    with under("data"):
        dataset = source.read(model.input_shape)
    if (shape := dataset.train.x.shape[1:]) != model.input_shape:
        problem = f"the model takes {show_shape(model.input_shape)}, but each sample of the data is"
        raise OptionError(f"{problem} {show_shape(shape)}.", "model", "input")
    _check_class_count(config, dataset)

    def check(split: Split, name: str) -> Split:
        try:
            return Split(*model._samples(*split, name))
        except InputError as error:
            raise InputError(f"{source.path or source.name}: {error}") from error

    train = check(dataset.train, "train")
    model._preprocessing.learn_range(train.x)
    test = dataset.test and check(dataset.test, "test")
    validation = dataset.validation and check(dataset.validation, "validation")
    with under("data"):
        return source.divide(Dataset(train, test, validation, dataset.classes), config.seed)


def _check_class_count(config: Config, dataset: Dataset) -> None:
    outputs = math.prod(config.network.output_shape)
    if dataset.classes is not None:
        classes = len(dataset.classes)
    else:
        labels = [labels_of(split) for split in (dataset.train, dataset.test) if split is not None]
        regression = isinstance(config.loss, Quadratic) and outputs == 1
        if regression or any(some is None for some in labels):
            return
        if min(some.min() for some in labels if some is not None) != 0:
            return  # if they count from 1, the check of the targets says so
        classes = max(int(some.max()) for some in labels if some is not None) + 1
    if classes != outputs and (classes, outputs) != (2, 1):
        layers = config.network.layers
        index = max((i for i, layer in enumerate(layers) if layer.has_own_values), default=0)
        problem = (
            f"{layers[index].name} gives {outputs} outputs, but the data has {classes} classes."
        )
        raise OptionError(f"{problem} Make them equal.", "model", "layers", index)


def _introduction(trainer: Trainer, dataset: Dataset, folder: Path) -> str:
    splits = {"training": dataset.train, "validation": dataset.validation, "test": dataset.test}
    sizes = ", ".join(f"{len(split.x):,} {name}" for name, split in splits.items() if split)
    resumed = f", resumed after epoch {len(trainer.history)}" if trainer.history else ""
    return (
        f"backend: {trainer.model._backend_note}\n"
        f"model: {trainer.model.summary().total['parameters']:,} parameters\n"
        f"data: {sizes} samples\n"
        f"run: {folder}{resumed}"
    )


def _result(trainer: Trainer, dataset: Dataset, test: Answers | None) -> dict[str, Any]:
    model, epochs = trainer.model, len(trainer.history)
    if test is not None and not math.isfinite(test.loss):
        raise RunError(
            f"the test loss is NaN or infinite after step {trainer._steps_done}. "
            "Lower the learning rate."
        )
    seconds = sum(row["seconds"] for row in trainer.history)
    return {
        "test_accuracy": test and test.accuracy,
        "test_loss": test and test.loss,
        "epochs": epochs,
        "train_seconds": seconds,
        "images_per_second": epochs * len(dataset.train.x) / seconds,
        "backend": model.backend,
        "precision": model._ops.precision,
    }
