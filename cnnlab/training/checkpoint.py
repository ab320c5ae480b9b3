"""A model file that also holds all that is needed to go on training.

Shuffling, augmentation and dropout are functions of the seed and the epoch, so there is no random
state to keep: the weights, the optimizer's averages, fp16's loss scale, the history and the place
in the epoch are everything.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from cnnlab.config import Config
from cnnlab.layers.parameters import download_all, write_all
from cnnlab.model import model_file
from cnnlab.model.model_file import Description, ModelFile
from cnnlab.support.errors import InputError
from cnnlab.support.options import Whole, checked, show
from cnnlab.training.history import History, Unfinished
from cnnlab.training.step import LOSS_SCALE, Step
from cnnlab.training.trainer import Trainer

MAY_CHANGE = (
    "name",
    "backend",
    "precision",
    "tensorboard",
    "data.path",
    "model.weights",
    "train.epochs",
    "train.tolerance",
    "train.patience",
)


def save(path: Path, trainer: Trainer, config: Config) -> None:
    model_file.write(path, _capture(trainer, config))


def restore(path: Path, trainer: Trainer, config: Config) -> None:
    """Puts a new trainer where the one that saved the checkpoint stood."""
    content = model_file.read(path)
    with model_file.reading(path):
        _apply(content, trainer, config)


def hand_out(trainer: Trainer, config: Config) -> None:
    """Puts every rank's trainer where rank 0's stands, and has them learn together."""
    cluster, content = trainer._cluster, None
    if cluster.rank == 0:
        content = _capture(trainer, config)
        content.description = content.description.plain()  # its layers hold the backend's arrays
    content = cluster.broadcast(content)
    with cluster.all_or_none():
        if cluster.rank and content:
            content.description = Description.parse(content.description)
            try:
                _apply(content, trainer, config)
            except InputError as error:
                raise InputError(f"it differs from rank 0: {error}") from error
    trainer._step.join(cluster)


def _capture(trainer: Trainer, config: Config) -> ModelFile:
    content = trainer.model._as_file()
    content.training = {
        "config": config.plain(),
        **trainer._fingerprints,
        "steps": trainer._steps_done,
        "history": trainer.history,
        "unfinished": trainer._unfinished and trainer._unfinished.plain(),
    }
    content.training_tensors = download_all(trainer.model._ops, trainer._step.state())
    return content


def _apply(content: ModelFile, trainer: Trainer, config: Config) -> None:
    model, training = trainer.model, content.training
    if training is None:
        raise InputError("it holds a model, but nothing to resume its training from.")
    require_same_run(Config.parse(training["config"]), config)
    if content.description.classes != model.classes:
        raise InputError(f"its classes were {show(content.description.classes)}.")
    for key, now in trainer._fingerprints.items():
        if (was := training.get(key, now)) != now:  # format 1 has only the first
            raise InputError(f"the data has changed, from {was} to {now}.")
    model.load_state_dict(content.tensors)
    model._preprocessing = content.description.preprocessing
    _restore_step(trainer._step, content.training_tensors or {})
    trainer._steps_done = checked("steps", Whole, training["steps"])
    trainer.history = History.parse(training["history"])
    trainer._unfinished = checked("unfinished", Unfinished | None, training.get("unfinished"))
    if (begun := len(trainer.history) + bool(trainer._unfinished)) > config.train.epochs:
        raise InputError(f"it has begun {begun} epochs already. Ask for at least that.")


def _restore_step(step: Step, tensors: dict[str, np.ndarray]) -> None:
    """The precision may have changed, so a loss scale is restored only if both sides have one."""
    arrays = step.state()
    if LOSS_SCALE not in arrays or LOSS_SCALE not in tensors:
        arrays.pop(LOSS_SCALE, None)
        tensors = {name: tensor for name, tensor in tensors.items() if name != LOSS_SCALE}
    write_all(step.ops, arrays, tensors)


def require_same_run(saved: Config, config: Config) -> None:
    for key, was, now in _differences(saved.plain(), config.plain(), ""):
        if key not in MAY_CHANGE:
            raise InputError(
                f"this run has {key} = {show(was)}, not {show(now)}. To continue it as it is, "
                "give --resume RUN alone. To change that, start a new run in another folder."
            )


def _differences(was: Any, now: Any, key: str) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(was, list) and isinstance(now, list) and len(was) == len(now):
        was, now = dict(enumerate(was)), dict(enumerate(now))
    if isinstance(was, dict) and isinstance(now, dict) and was.keys() == now.keys():
        for name in was:
            yield from _differences(was[name], now[name], f"{key}.{name}" if key else name)
    elif was != now:
        yield key, was, now
