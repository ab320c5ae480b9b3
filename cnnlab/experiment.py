"""A whole run: config → data, model and trainer → a run's folder."""

import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from cnnlab import model_file, run_folder, tensorboard
from cnnlab.config import Config, Source, load_config
from cnnlab.data.class_table import class_table
from cnnlab.data.dataset import Dataset
from cnnlab.errors import Error, InputError, RunError
from cnnlab.evaluation import Answers, examine
from cnnlab.files import as_path
from cnnlab.model import Model
from cnnlab.preparation import prepare
from cnnlab.progress import Progress
from cnnlab.report.record import Record
from cnnlab.trainer import History, Trainer


@dataclass(frozen=True)
class Run:
    model: Model  # the best on the validation set if there is one, else the last
    history: History  # metrics.csv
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
    folder = None if output is None else as_path(output)
    if resume and folder is None:
        raise InputError("resuming needs a run's folder: give --resume RUN, or --output.")
    with places.blame():
        if settings.tensorboard:
            tensorboard.require()
        from_checkpoint = resume and folder is not None and (folder / model_file.LAST).exists()
        trainer, dataset = prepare(settings, from_checkpoint)

    # Only now that the input is known to be good is anything written.
    if folder is None or not (resume and folder.is_dir()):
        folder, resume = run_folder.claim(folder, settings.name), False
    with run_folder.locked(folder):
        if resume:
            run_folder.reopen(folder, trainer, settings)
        return _run(settings, trainer, dataset, folder, Progress(settings.train.epochs, quiet))


def _run(
    config: Config, trainer: Trainer, dataset: Dataset, folder: Path, progress: Progress
) -> Run:
    if (done := len(trainer.history)) > config.train.epochs:
        raise InputError(f"{folder}: has trained for {done} epochs already. Ask for at least that.")
    recorder = run_folder.Recorder(folder, trainer, config)
    progress.note(_introduction(trainer, dataset, folder))
    for note in dataset.notes:  # even when quiet: they say what was left out
        print(f"note: {note}", file=sys.stderr)

    logs = [tensorboard.EventLog(folder)] if config.tensorboard else []
    trainer._listeners = [recorder, *logs, progress]
    try:
        if done < config.train.epochs and not trainer._reason_to_stop():
            trainer.fit(*dataset.train, config.train.epochs - done, dataset.validation)
    finally:
        for listener in trainer._listeners:
            listener.close()
    if reason := trainer._reason_to_stop():
        progress.note(f"stopped: {reason}")
    if (best := trainer._best_epoch()) is not None:
        progress.note(f"using the model of epoch {best}, which had the lowest validation loss")
        trainer.model.load_state_dict(model_file.read(folder / model_file.BEST).tensors)

    answers = dataset.test and examine(trainer.model, dataset.test)
    result = _result(trainer, dataset, answers)
    recorder.finish(result)
    _write_report(Record(folder, config, trainer.history, result, trainer.model, dataset, answers))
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


def _introduction(trainer: Trainer, dataset: Dataset, folder: Path) -> str:
    splits = {"training": dataset.train, "validation": dataset.validation, "test": dataset.test}
    sizes = ", ".join(f"{len(split.x):,} {name}" for name, split in splits.items() if split)
    classes = f"{class_table(dataset)}\n" if dataset.train.files else ""
    resumed = f", resumed after epoch {len(trainer.history)}" if trainer.history else ""
    return (
        f"backend: {trainer.model._backend_note}\n"
        f"model: {trainer.model.summary().total['parameters']:,} parameters\n"
        f"data: {sizes} samples\n{classes}"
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
