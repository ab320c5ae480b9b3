"""Whether a folder's best.safetensors is the model that its run picked, and not another run's."""

from pathlib import Path
from typing import Any

import numpy as np

from cnnlab.formats import model_file
from cnnlab.formats.model_file import BEST, LAST, Description, ModelFile
from cnnlab.support.errors import InputError
from cnnlab.support.log import warn
from cnnlab.training.history import Row, best_epoch
from cnnlab.training.loop import Loop


def checksum(weights: dict[str, np.ndarray]) -> str:
    return model_file.checksum({}, weights)


def stands_at_best(loop: Loop) -> bool:
    return not loop.unfinished and best_epoch(loop.history) == len(loop.history)


def require(folder: Path, loop: Loop) -> None:
    """The run may end with an earlier epoch's model. If that is lost, the time to say so is now."""
    epoch = best_epoch(loop.history)
    file = folder / BEST
    if epoch is None:
        if file.exists():  # it would be taken for the run's model
            raise InputError(
                f"{file}: is another run's, as this one has picked none. Move it away."
            )
    elif stands_at_best(loop):  # the checkpoint holds that model too
        if file.exists() and not holds_latest(file, loop):
            warn(f"warning: {file} is not the model of epoch {epoch}, so it is written again.")
    elif not file.exists():
        raise _lost(folder, epoch, "is missing")
    elif is_stand_in(found := model_file.read(file), loop.history):
        warn(f"warning: {file} is a copy of {LAST}, and stands in for the model of epoch {epoch}.")
    elif not is_own(found, loop.core.state().description, loop.best_checksum):
        raise _lost(folder, epoch, "has been replaced by another")


def is_own(found: ModelFile, run: Description, expected: str | None) -> bool:
    """Earlier releases' checkpoints lack the checksum, so there only the settings can tell."""
    same_weights = expected is None or checksum(found.tensors) == expected
    return same_weights and _settings(found.description) == _settings(run)


def is_stand_in(found: ModelFile, history: list[Row]) -> bool:
    """Whether it is one of this run's checkpoints. No other run has the same timings."""
    rows = (found.training or {}).get("history")
    return isinstance(rows, list) and bool(rows) and rows == history[: len(rows)]


def holds_latest(file: Path, loop: Loop) -> bool:
    """For a loop that stands at its best. A file that is missing or damaged holds nothing."""
    expected = loop.best_checksum or checksum(loop.core.weights())
    try:
        return is_own(model_file.read(file), loop.core.state().description, expected)
    except InputError:
        return False


def _settings(description: Description) -> list[Any]:
    """Those that cannot change in the course of a run."""
    fixed = [description.model.plain(), description.seed, description.classes]
    return [*fixed, description.preprocessing.normalization]


def _lost(folder: Path, epoch: int, how: str) -> InputError:
    return InputError(
        f"{folder}: its {BEST}, the model of epoch {epoch}, {how}. Put that back, or to do "
        f"without it, copy {LAST} to that name."
    )
