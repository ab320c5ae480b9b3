"""A whole run: config → data, model and trainer → a run's folder.

Under MPI rank 0 leads: it alone downloads, prints and writes. The others follow.
"""

import math
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from cnnlab.config import Config, Places, Source, load_config
from cnnlab.data.classes import class_table
from cnnlab.data.dataset import Split
from cnnlab.formats.model_file import LAST
from cnnlab.model.evaluation import examine, validate
from cnnlab.model.summary import Summary
from cnnlab.report.pictures import import_matplotlib
from cnnlab.report.record import Record, test_scores
from cnnlab.run import folder as folders
from cnnlab.run import tensorboard
from cnnlab.run.interruption import Interruption
from cnnlab.run.preparation import Begun, NewTrainer, Prepared, prepare
from cnnlab.run.recorder import Recorder
from cnnlab.support.cluster import Cluster
from cnnlab.support.errors import Error, InputError, RunError, as_command, worded
from cnnlab.support.log import tell, tell_notes, warn
from cnnlab.tasks import Task
from cnnlab.training import checkpoint
from cnnlab.training.callbacks import Callback
from cnnlab.training.history import at_its_best
from cnnlab.training.loop import Loop
from cnnlab.training.progress import progress_of


def open_run(
    source: Source,
    overrides: Mapping[str, Any] | None,
    output: Path | None,
    resume: bool,
    new_trainer: NewTrainer,
    cluster: Cluster,
    locks: ExitStack,
) -> tuple[Prepared, Path]:
    """The run, ready for its next step, and its folder, which is its own until `locks` closes."""
    with cluster.all_or_none():
        if resume and output is None:
            how = worded("--resume RUN, or --output", "output")
            raise InputError(f"resuming needs a run's folder: give {how}.")
        resumed = output if resume and output and output.is_dir() else None
        config, places = _load_config(source, overrides, bool(resumed))
        if resumed:
            folders.migrate(resumed, config)
        if cluster.rank == 0:
            with places.blame():
                folders.require_savable(config)
                if config.tensorboard:
                    tensorboard.require()
                begun = (
                    Begun.read(resumed / LAST) if resumed and (resumed / LAST).exists() else None
                )
                run = prepare(config, begun, cluster, new_trainer)
            if output:
                folders.require_no_samples(output, run.dataset, run.config)
            if resumed:
                locks.enter_context(folders.locked(resumed))
                folders.reopen(resumed, run.loop, run.config)

    begun = cluster.broadcast(None if cluster.rank else Begun.of(run.loop.core))
    with cluster.all_or_none(), places.blame():
        if cluster.rank:  # by now rank 0 has fetched and cached the data
            run = prepare(config, begun, cluster, new_trainer)
    if cluster.size > 1:
        checkpoint.hand_out(run.loop, run.config)

    with cluster.all_or_none():  # only now that the input is known to be good is it written
        if cluster.rank == 0 and not resumed:
            output = folders.claim(output, config.name)
            locks.enter_context(folders.locked(output))
            locks.enter_context(folders.given_up_if_unwritable(output))
    return run, Path(cluster.broadcast(str(output)))


def _load_config(
    source: Source, overrides: Mapping[str, Any] | None, is_resumed: bool
) -> tuple[Config, Places]:
    if is_resumed:  # it needs its first weights no more, and their name may be enough
        with suppress(Error):
            return load_config(source, overrides, download=True)
    return load_config(source, overrides, download=not is_resumed)


def finish_run(run: Prepared, folder: Path, own: list[Callback], quiet: bool) -> dict[str, Any]:
    """Trains for the epochs that are left, with the user's `own` callbacks. Returns the result."""
    config, trainer, loop, dataset = run
    cluster = loop.cluster
    say = (lambda text: None) if quiet else tell
    result: dict[str, Any] = {}
    interruption = Interruption(folder, cluster)
    with interruption.listening():
        callbacks = list(own)  # each must see a row before the next: log, save, show, then stop
        if cluster.rank == 0:
            recorder = Recorder(folder, loop, config)
            callbacks += [tensorboard.EventLog(folder)] if config.tensorboard else []
            callbacks += [recorder] if quiet else [recorder, progress_of(loop, config.train.epochs)]
            say(_introduction(run, folder))
            tell_notes(dataset.notes)  # even when quiet: they say what was left out

        epochs = config.train.epochs - len(loop.history)
        if epochs and (loop.unfinished or not loop.reason_to_stop()):
            loop.run(dataset.train, epochs, dataset.validation, [*callbacks, interruption], trainer)
        interruption.after_last_step()
        loop.weights.use_best()

        with cluster.all_or_none():
            if cluster.rank == 0:
                if loop.reason_to_stop():
                    say(f"stopped: {loop.reason_to_stop()}")
                best = loop.weights.best_epoch
                if best:
                    why = at_its_best(config.train.monitor)
                    say(f"using the model of epoch {best}, which had {why}")
                result = _conclude(run, recorder)
        if cluster.size > 1:
            how = loop.core.preprocessing
            outcome = loop.core.weights(), how.thresholds, loop.history, result
            weights, how.thresholds, loop.history, result = cluster.broadcast(outcome)
            loop.core.load_weights(weights)
    return result


def _introduction(run: Prepared, folder: Path) -> str:
    _, _, loop, dataset = run
    splits = {"training": dataset.train, "validation": dataset.validation, "test": dataset.test}
    sizes = ", ".join(f"{len(split.x):,} {name}" for name, split in splits.items() if split)
    ranks = f", on each of {loop.cluster.size} ranks" if loop.cluster.size > 1 else ""
    epoch = len(loop.history)
    resumed = f", resumed after epoch {epoch}" if epoch else ""
    if loop.unfinished:
        resumed = f", resumed after step {loop.unfinished.steps} of epoch {epoch + 1}"
    lines = [
        f"backend: {loop.core.backend_note}{ranks}",
        f"model: {Summary(loop.core.network).total['parameters']:,} parameters",
        f"data: {sizes} samples",
        dataset.layout,
        class_table(dataset) if dataset.train.files else "",
        f"run: {folder}{resumed}",
    ]
    return "\n".join(filter(None, lines))


def _conclude(run: Prepared, recorder: Recorder) -> dict[str, Any]:
    """Tests the model, and writes the result and the report."""
    config, _, loop, dataset = run
    answers = dataset.test and examine(loop.core, dataset.test)
    if answers and not math.isfinite(answers.scores["loss"]):
        raise RunError(
            f"the test loss is NaN or infinite after step {loop.steps_done}. "
            "Lower the learning rate."
        )
    seconds = sum(row["seconds"] for row in loop.history)
    images = sum(row["seconds"] * row["images_per_second"] for row in loop.history)
    task = loop.core.task_for(dataset.train.y)
    result = {
        **test_scores(task, answers),
        **_validation_scores(loop, task, dataset.validation),
        "test_copies": dataset.copies.get("test", 0),
        "validation_copies": dataset.copies.get("validation", 0),
        "epochs": len(loop.history),
        "train_seconds": seconds,
        "images_per_second": images / seconds,
        "backend": loop.core.ops.name,
        "precision": loop.core.ops.precision,
    }
    recorder.finish(result)
    record = Record(recorder.folder, config, loop.history, result, loop.core, dataset, answers)
    record.notes = loop.notes
    _write_report(record)
    return result


def _validation_scores(loop: Loop, task: Task, validation: Split | None) -> dict[str, Any]:
    """Those of the model that is kept. A resumed run's history may lack some of them."""
    keys = [f"validation_{name}" for name in (*task.score_names, "accuracy", "loss")]
    epoch = loop.weights.best_epoch
    row = loop.history[epoch - 1] if epoch else {}
    if validation and not row.keys() >= set(keys):
        with loop.core.working():
            _, card = validate(loop.core, task, validation, Cluster())
        row = {f"validation_{name}": score for name, score in card.scores().items()} | row
    return {key: row.get(key) for key in keys}


def _write_report(record: Record) -> None:
    """The model and its result are on disk by now, and no failure to draw may undo the run."""
    try:
        import_matplotlib()
        from cnnlab.report.page import write_report

        write_report(record)
    except Exception as error:
        cause = str(error) if isinstance(error, Error) else f"{error!r}."
        warn(
            f"warning: the model is saved, but its report could not be written: {cause}\n"
            f"To try again: {as_command('python', '-m', 'cnnlab', 'report', record.folder)}"
        )
