"""A model file that also holds all that is needed to go on training.

Shuffling, augmentation and dropout are functions of the seed and the epoch, so there is no random
state to keep: the weights, the optimizer's averages, fp16's loss scale and the history are
everything.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from cnnlab import model_file
from cnnlab.config import Config
from cnnlab.errors import InputError
from cnnlab.options import show
from cnnlab.parameters import download_all, write_all
from cnnlab.step import LOSS_SCALE, Step
from cnnlab.trainer import History, Trainer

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
    content = trainer.model._as_file()
    content.training = {
        "config": config.plain(),
        "data": trainer._fingerprint,
        "steps": trainer._steps_done,
        "history": trainer.history,
    }
    content.training_tensors = download_all(trainer.model._ops, trainer._step.state())
    model_file.write(path, content)


def restore(path: Path, trainer: Trainer, config: Config) -> None:
    """Puts a new trainer where the one that saved the checkpoint stood."""
    content, model = model_file.read(path), trainer.model
    with model_file.reading(path):
        if content.training is None:
            raise InputError("it holds a model, but nothing to resume its training from.")
        require_same_run(Config.parse(content.training["config"]), config)
        if content.description.classes != model.classes:
            raise InputError(f"its classes were {show(content.description.classes)}.")
        if (was := content.training["data"]) != trainer._fingerprint:
            raise InputError(f"the data has changed, from {was} to {trainer._fingerprint}.")
        model.load_state_dict(content.tensors)
        model._preprocessing = content.description.preprocessing
        _restore_step(trainer._step, content.training_tensors or {})
        trainer._steps_done = int(content.training["steps"])
        trainer.history = History(content.training["history"])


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
