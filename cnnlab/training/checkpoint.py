"""A model file that also holds all that is needed to go on training.

Shuffling, augmentation and dropout are functions of the seed and the epoch, so there is no random
state to keep: the weights, the optimizer's averages, fp16's loss scale, the history and the place
in the epoch are everything.
"""

from dataclasses import replace
from pathlib import Path

from cnnlab.config import Config
from cnnlab.config.overrides import differences
from cnnlab.formats import model_file
from cnnlab.formats.model_file import Description, ModelFile
from cnnlab.support.errors import InputError, worded
from cnnlab.support.options import show
from cnnlab.training.loop import Loop

MAY_CHANGE = (
    "name",
    "backend",
    "precision",
    "fuse",
    "tune",
    "tensorboard",
    "data.path",
    "data.images",
    "model.weights",
    "train.epochs",
    "train.tolerance",
    "train.patience",
)


def save(path: Path, loop: Loop, config: Config) -> None:
    write(path, capture(loop), config, len(loop.history))


def restore(path: Path, loop: Loop, config: Config) -> None:
    """Puts a new loop where the one that saved the checkpoint stood."""
    content = model_file.read(path)
    with model_file.reading(path):
        _apply(content, loop, config)


def hand_out(loop: Loop, config: Config) -> None:
    """Puts every rank's loop where rank 0's stands, and has them learn together."""
    cluster = loop.cluster
    content = None
    if cluster.rank == 0:
        content = _completed(capture(loop), config, len(loop.history))
        content.description = content.description.plain()  # its layers hold the backend's arrays
    content = cluster.broadcast(content)
    with cluster.all_or_none():
        if cluster.rank and content:
            content.description = Description.parse(content.description)
            try:
                _apply(content, loop, config)
            except InputError as error:
                raise InputError(f"it differs from rank 0: {error}") from error
    loop.step.join(cluster)


def capture(loop: Loop) -> ModelFile:
    """A copy of the loop as it stands, to `write` later. It shares the growing history."""
    content = loop.core.state()
    content.training, content.training_tensors = loop.state()
    return content


def write(path: Path, content: ModelFile, config: Config, epochs: int) -> None:
    """Saves what was captured after that many epochs."""
    model_file.write(path, _completed(content, config, epochs))


def _completed(content: ModelFile, config: Config, epochs: int) -> ModelFile:
    place = content.training or {}
    training = {"config": config.plain(), **place, "history": place["history"][:epochs]}
    return replace(content, training=training)


def _apply(content: ModelFile, loop: Loop, config: Config) -> None:
    if content.training is None:
        raise InputError("it holds a model, but nothing to resume its training from.")
    require_same_run(Config.parse(content.training["config"]), config)
    if content.description.classes != loop.core.classes:
        raise InputError(f"its classes were {show(content.description.classes)}.")
    loop.restore(content.training, content.training_tensors or {})
    loop.core.restore(content)
    begun = len(loop.history) + bool(loop.unfinished)
    if begun > config.train.epochs:
        raise InputError(f"it has begun {begun} epochs already. Ask for at least that.")


def require_same_run(saved: Config, config: Config) -> None:
    for key, values in differences({0: saved.plain(), 1: config.plain()}, by_item=True):
        if key not in MAY_CHANGE:
            was, now = map(values.get, (0, 1))
            raise InputError(
                f"this run has {key} = {show(was)}, not {show(now)}. To continue it as it is, "
                f"give {worded('--resume RUN alone', 'its own config.yaml')}. To change that, "
                "start a new run in another folder."
            )
