"""`fit`: training from a config, as the command line does."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from cnnlab.api.history import History
from cnnlab.api.model import Model, front_of
from cnnlab.api.trainer import Trainer, loop_of
from cnnlab.config import Config, Source
from cnnlab.model.core import ModelCore
from cnnlab.run.running import finish_run, open_run
from cnnlab.support.cluster import joined
from cnnlab.support.errors import explaining_the_system
from cnnlab.support.files import as_path
from cnnlab.training.callbacks import AnyCallback, as_callbacks
from cnnlab.training.loop import Loop
from cnnlab.training.progress import show_result


@dataclass(frozen=True)
class Run:
    model: Model  # the best on the validation set if there is one, else the last
    history: History  # metrics.csv
    result: dict[str, Any]  # result.json
    folder: Path

    def __repr__(self) -> str:
        count = len(self.history)
        epochs = "1 epoch" if count == 1 else f"{count} epochs"
        return f"<Run of {epochs} in {self.folder}: {show_result(self.result)}>"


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
    own = as_callbacks(callbacks)
    with explaining_the_system(), joined() as cluster, ExitStack() as locks:
        path = None if output is None else as_path(output)
        run, folder = open_run(config, overrides, path, resume, new_trainer, cluster, locks)
        result = finish_run(run, folder, own, quiet)
    return Run(run.trainer.model, run.trainer.history, result, folder)


def new_trainer(core: ModelCore, config: Config) -> tuple[Trainer, Loop]:
    """The trainer that a config describes, and its loop."""
    options = config.train.plain()
    options["total_epochs"] = options.pop("epochs")
    options["schedule"] = config.schedule
    options["augment"] = config.data and config.data.augment
    trainer = Trainer(front_of(core), config.optimizer, keep_best=True, **options)
    return trainer, loop_of(trainer)
