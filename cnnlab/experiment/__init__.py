"""A whole run: config → data, model and trainer → a run's folder.

Under MPI rank 0 leads: it alone downloads, prints and writes. The others follow.
"""

import math
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from cnnlab.config import Config, Source, load_config
from cnnlab.data.class_table import class_table
from cnnlab.data.dataset import Dataset
from cnnlab.experiment.preparation import prepare
from cnnlab.model import Model, model_file
from cnnlab.model.evaluation import Answers, examine
from cnnlab.report.record import Record
from cnnlab.support.cluster import Cluster, joined
from cnnlab.support.errors import Error, InputError, RunError
from cnnlab.support.files import as_path
from cnnlab.training import checkpoint, run_folder, tensorboard
from cnnlab.training.history import History, best_epoch
from cnnlab.training.interruption import Interruption
from cnnlab.training.progress import Progress
from cnnlab.training.trainer import Listener, Trainer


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
    with joined() as cluster, ExitStack() as locks:
        with cluster.all_or_none():
            settings, places = load_config(config, overrides)
            folder = None if output is None else as_path(output)
            if resume and folder is None:
                raise InputError("resuming needs a run's folder: give --resume RUN, or --output.")
            resumed = folder if resume and folder is not None and folder.is_dir() else None
            if cluster.rank == 0:
                with places.blame():
                    trainer, dataset = _prepare_to_lead(settings, resumed, cluster)
                if resumed:
                    locks.enter_context(run_folder.locked(resumed))
                    run_folder.reopen(resumed, trainer, settings)

        with cluster.all_or_none(), places.blame():
            if cluster.rank:  # by now rank 0 has fetched and cached the data
                trainer, dataset = prepare(settings, True, cluster)
        if cluster.size > 1:
            checkpoint.hand_out(trainer, settings)

        with cluster.all_or_none():  # only now that the input is known to be good is it written
            if cluster.rank == 0 and not resumed:
                folder = run_folder.claim(folder, settings.name)
                locks.enter_context(run_folder.locked(folder))
        return _run(settings, trainer, dataset, Path(cluster.broadcast(str(folder))), quiet)


def _prepare_to_lead(
    config: Config, resumed: Path | None, cluster: Cluster
) -> tuple[Trainer, Dataset]:
    run_folder.require_savable(config)
    if config.tensorboard:
        tensorboard.require()
    return prepare(config, resumed is not None and (resumed / model_file.LAST).exists(), cluster)


def _run(config: Config, trainer: Trainer, dataset: Dataset, folder: Path, quiet: bool) -> Run:
    cluster, model = trainer._cluster, trainer.model
    result: dict[str, Any] = {}
    with (interruption := Interruption(folder, cluster)).listening():
        if cluster.rank:
            _train(config, trainer, dataset, [interruption])
        else:
            recorder = run_folder.Recorder(folder, trainer, config)
            progress = Progress(config.train.epochs, quiet)
            progress.note(_introduction(trainer, dataset, folder))
            for note in dataset.notes:  # even when quiet: they say what was left out
                print(f"note: {note}", file=sys.stderr)
            logs = [tensorboard.EventLog(folder)] if config.tensorboard else []
            _train(config, trainer, dataset, [recorder, *logs, progress, interruption])
        with cluster.all_or_none():
            if cluster.rank == 0:
                result = _conclude(config, trainer, dataset, recorder, progress)
        if cluster.size > 1:
            outcome = (model.state_dict(), trainer.history, result)
            weights, trainer.history, result = cluster.broadcast(outcome)
            model.load_state_dict(weights)
    return Run(model, trainer.history, result, folder)


def _conclude(
    config: Config,
    trainer: Trainer,
    dataset: Dataset,
    recorder: run_folder.Recorder,
    progress: Progress,
) -> dict[str, Any]:
    """Goes back to the best model, tests it, and writes the result and the report."""
    model, folder = trainer.model, recorder.folder
    if reason := trainer._reason_to_stop():
        progress.note(f"stopped: {reason}")
    if (best := best_epoch(trainer.history)) is not None:
        progress.note(f"using the model of epoch {best}, which had the lowest validation loss")
        model.load_state_dict(model_file.read(folder / model_file.BEST).tensors)
    answers = dataset.test and examine(model, dataset.test)
    result = _result(trainer, answers)
    recorder.finish(result)
    _write_report(Record(folder, config, trainer.history, result, model, dataset, answers))
    return result


def _train(config: Config, trainer: Trainer, dataset: Dataset, listeners: list[Listener]) -> None:
    trainer._listeners, epochs_left = listeners, config.train.epochs - len(trainer.history)
    try:
        if epochs_left and (trainer._unfinished or not trainer._reason_to_stop()):
            trainer.fit(*dataset.train, epochs_left, dataset.validation)
    finally:
        for listener in listeners:
            listener.close()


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
    ranks = f", on each of {trainer._cluster.size} ranks" if trainer._cluster.size > 1 else ""
    epoch = len(trainer.history)
    resumed = f", resumed after epoch {epoch}" if epoch else ""
    if trainer._unfinished:
        resumed = f", resumed after step {trainer._unfinished.steps} of epoch {epoch + 1}"
    return (
        f"backend: {trainer.model._backend_note}{ranks}\n"
        f"model: {trainer.model.summary().total['parameters']:,} parameters\n"
        f"data: {sizes} samples\n{classes}"
        f"run: {folder}{resumed}"
    )


def _result(trainer: Trainer, test: Answers | None) -> dict[str, Any]:
    if test is not None and not math.isfinite(test.loss):
        raise RunError(
            f"the test loss is NaN or infinite after step {trainer._steps_done}. "
            "Lower the learning rate."
        )
    seconds = sum(row["seconds"] for row in trainer.history)
    images = sum(row["seconds"] * row["images_per_second"] for row in trainer.history)
    plain = test and test.plain_accuracy
    return {
        "test_accuracy": test and test.accuracy,
        **({} if plain is None else {"plain_test_accuracy": plain}),
        "test_loss": test and test.loss,
        "epochs": len(trainer.history),
        "train_seconds": seconds,
        "images_per_second": images / seconds,
        "backend": trainer.model.backend,
        "precision": trainer.model._ops.precision,
    }
