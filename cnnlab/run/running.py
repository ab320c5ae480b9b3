"""A whole run: config → data, model and trainer → a run's folder.

Under MPI rank 0 leads: it alone downloads, prints and writes. The others follow.
"""

import math
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from cnnlab.api.trainer import trainer_of
from cnnlab.config import Config, Source
from cnnlab.data.classes import class_table
from cnnlab.data.dataset import Dataset
from cnnlab.formats import model_file, run_folder
from cnnlab.model import Model, front_of
from cnnlab.model.evaluation import Answers, examine
from cnnlab.model.summary import Summary
from cnnlab.report.pictures import import_matplotlib
from cnnlab.report.record import Record
from cnnlab.run import tensorboard
from cnnlab.run.interruption import Interruption
from cnnlab.run.preparation import prepare
from cnnlab.run.recorder import Recorder
from cnnlab.support.cluster import Cluster, joined
from cnnlab.support.errors import (
    Error,
    InputError,
    RunError,
    as_command,
    explaining_the_system,
    worded,
)
from cnnlab.support.files import as_path
from cnnlab.support.log import warn
from cnnlab.training import checkpoint
from cnnlab.training.callbacks import AnyCallback, Callbacks
from cnnlab.training.history import History, best_epoch
from cnnlab.training.listener import Listener
from cnnlab.training.loop import Loop
from cnnlab.training.progress import Progress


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
    callbacks: Iterable[AnyCallback] = (),
) -> Run:
    """Trains as `cnnlab train` does. `config` is a path, a shipped name or a dict.

    run = cnnlab.fit("cnn4", {"train.epochs": 3})
    run.result["test_accuracy"], run.history.plot(), run.model

    `overrides` maps dotted keys to values. With `resume`, the run in `output` continues if there is
    one. `callbacks` are as for `Trainer.fit`.
    """
    calls = Callbacks(None, callbacks)
    with explaining_the_system(), joined() as cluster, ExitStack() as locks:
        with cluster.all_or_none():
            folder = None if output is None else as_path(output)
            if resume and folder is None:
                how = worded("--resume RUN, or --output", "output")
                raise InputError(f"resuming needs a run's folder: give {how}.")
            resumed = folder if resume and folder is not None and folder.is_dir() else None
            settings, places = run_folder.load_for(resumed, config, overrides)
            if cluster.rank == 0:
                with places.blame():
                    loop, dataset = _prepare_to_lead(settings, resumed, cluster)
                if resumed:
                    locks.enter_context(run_folder.locked(resumed))
                    run_folder.reopen(resumed, loop, settings)

        with cluster.all_or_none(), places.blame():
            if cluster.rank:  # by now rank 0 has fetched and cached the data
                loop, dataset = prepare(settings, True, cluster)
        if cluster.size > 1:
            checkpoint.hand_out(loop, settings)

        with cluster.all_or_none():  # only now that the input is known to be good is it written
            if cluster.rank == 0 and not resumed:
                folder = run_folder.claim(folder, settings.name)
                locks.enter_context(run_folder.locked(folder))
                locks.enter_context(run_folder.given_up_if_unwritable(folder))
        calls.trainer = trainer_of(loop)
        loop.listeners = [calls]
        return _run(settings, loop, dataset, Path(cluster.broadcast(str(folder))), quiet)


def _prepare_to_lead(
    config: Config, resumed: Path | None, cluster: Cluster
) -> tuple[Loop, Dataset]:
    run_folder.require_savable(config)
    if config.tensorboard:
        tensorboard.require()
    return prepare(config, resumed is not None and (resumed / model_file.LAST).exists(), cluster)


def _run(config: Config, loop: Loop, dataset: Dataset, folder: Path, quiet: bool) -> Run:
    cluster = loop.cluster
    model = front_of(loop.core)
    result: dict[str, Any] = {}
    with (interruption := Interruption(folder, cluster)).listening():
        if cluster.rank:
            _train(config, loop, dataset, [interruption])
        else:
            recorder = Recorder(folder, loop, config)
            progress = Progress(config.train.epochs, quiet)
            progress.note(_introduction(loop, dataset, folder))
            for note in dataset.notes:  # even when quiet: they say what was left out
                warn(f"note: {note}")
            logs = [tensorboard.EventLog(folder)] if config.tensorboard else []
            _train(config, loop, dataset, [*logs, recorder, progress, interruption])
        with cluster.all_or_none():
            if cluster.rank == 0:
                result = _conclude(config, loop, dataset, recorder, progress)
        if cluster.size > 1:
            outcome = (model.state_dict(), loop.history, result)
            weights, loop.history, result = cluster.broadcast(outcome)
            model.load_state_dict(weights)
    return Run(model, loop.history, result, folder)


def _conclude(
    config: Config,
    loop: Loop,
    dataset: Dataset,
    recorder: Recorder,
    progress: Progress,
) -> dict[str, Any]:
    """Goes back to the best model, tests it, and writes the result and the report."""
    model = front_of(loop.core)
    folder = recorder.folder
    reason = loop.reason_to_stop()
    if reason:
        progress.note(f"stopped: {reason}")
    best = best_epoch(loop.history)
    if best is not None:
        progress.note(f"using the model of epoch {best}, which had the lowest validation loss")
        model.load_state_dict(model_file.read(folder / model_file.BEST).tensors)
    answers = dataset.test and examine(loop.core, dataset.test)
    result = _result(loop, answers)
    recorder.finish(result)
    _write_report(Record(folder, config, loop.history, result, loop.core, dataset, answers))
    return result


def _train(config: Config, loop: Loop, dataset: Dataset, listeners: list[Listener]) -> None:
    loop.listeners += listeners
    epochs_left = config.train.epochs - len(loop.history)
    with ExitStack() as closing:  # in their order, and each even if another fails
        for listener in reversed(listeners):
            closing.callback(listener.close)
        if epochs_left and (loop.unfinished or not loop.reason_to_stop()):
            loop.core.preprocessing.learn_range(dataset.train.x)  # format 1 did not store it
            loop.run(dataset.train, epochs_left, dataset.validation)


def _write_report(record: Record) -> None:
    """The model and its result are on disk by now, and no failure to draw may undo the run."""
    try:
        import_matplotlib()
        from cnnlab.report.page import write_report

        write_report(record)
    except Exception as error:
        cause = str(error) if isinstance(error, Error) else f"{error!r}."
        warn(f"warning: the model is saved, but its report could not be written: {cause}")
        warn(f"To try again: {as_command('python', '-m', 'cnnlab', 'report', record.folder)}")


def _introduction(loop: Loop, dataset: Dataset, folder: Path) -> str:
    splits = {"training": dataset.train, "validation": dataset.validation, "test": dataset.test}
    sizes = ", ".join(f"{len(split.x):,} {name}" for name, split in splits.items() if split)
    classes = class_table(dataset) if dataset.train.files else ""
    classes += "\n" * bool(classes)
    ranks = f", on each of {loop.cluster.size} ranks" if loop.cluster.size > 1 else ""
    epoch = len(loop.history)
    resumed = f", resumed after epoch {epoch}" if epoch else ""
    if loop.unfinished:
        resumed = f", resumed after step {loop.unfinished.steps} of epoch {epoch + 1}"
    return (
        f"backend: {loop.core.backend_note}{ranks}\n"
        f"model: {Summary(loop.core.network).total['parameters']:,} parameters\n"
        f"data: {sizes} samples\n{classes}"
        f"run: {folder}{resumed}"
    )


def _result(loop: Loop, test: Answers | None) -> dict[str, Any]:
    if test is not None and not math.isfinite(test.loss):
        raise RunError(
            f"the test loss is NaN or infinite after step {loop.steps_done}. "
            "Lower the learning rate."
        )
    seconds = sum(row["seconds"] for row in loop.history)
    images = sum(row["seconds"] * row["images_per_second"] for row in loop.history)
    plain = test and test.plain_accuracy
    return {
        "test_accuracy": test and test.accuracy,
        **({} if plain is None else {"plain_test_accuracy": plain}),
        **({"test_mean_iou": test and test.mean_iou} if loop.core.segments else {}),
        "test_loss": test and test.loss,
        "epochs": len(loop.history),
        "train_seconds": seconds,
        "images_per_second": images / seconds,
        "backend": loop.core.ops.name,
        "precision": loop.core.ops.precision,
    }
