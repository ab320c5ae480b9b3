"""What a model is for: classes, tags, masks or values.

No code outside this package asks which it is. It calls the methods of a `Task` instead.
"""

import math
from typing import Any, Literal

import numpy as np

from cnnlab.backends.types import IGNORED
from cnnlab.data.classes import are_ticks, labels_of
from cnnlab.data.dataset import Dataset
from cnnlab.data.images.mask_values import Expected
from cnnlab.data.preprocessing import Preprocessing
from cnnlab.layers.network import Network
from cnnlab.losses import Loss
from cnnlab.losses.base import with_options
from cnnlab.support.options import convert
from cnnlab.tasks.base import Answers, Request, Task
from cnnlab.tasks.classes import Classes, Tags
from cnnlab.tasks.masks import Masks
from cnnlab.tasks.scorecards import Scorecard
from cnnlab.tasks.values import Values

__all__ = ["Answers", "Request", "Scorecard", "Task", "TaskName"]

TaskName = Literal["auto", "classes", "tags", "masks", "values"]

TASKS: dict[str, type[Task]] = {task.name: task for task in (Masks, Tags, Classes, Values)}
"""In the order in which `auto` tries them."""


def named(
    name: str,
    network: Network,
    loss: Loss,
    classes: list[str] | None = None,
    how: Preprocessing | None = None,
) -> Task:
    """Until `auto` has seen targets, it goes by the outputs."""
    if name == "auto" and loss.takes_pixels(network.output_shape):
        name = Masks.name
    elif name == "auto":
        name = Classes.name if loss.gives_probabilities or classes else Values.name
    return TASKS[name](network, loss, classes, how or Preprocessing())


def of_targets(y: np.ndarray, like: Task) -> Task:
    """What `auto` makes of these targets, for the model of that other task."""
    tasks = (task(like.network, like.loss, like.classes, like.how) for task in TASKS.values())
    return next(task for task in tasks if task.suits(y))


def of_data(dataset: Dataset) -> str:
    """What `auto` makes of a data set alone, when there is no loss to go by."""
    x, y = dataset.train
    is_whole = y.dtype.kind != "f"
    is_map = x.ndim == 4 and y.shape in (x.shape[:3], (*x.shape[:3], 1))
    if is_map and (is_whole or all(np.isin(mask, (0, 1, IGNORED)).all() for mask in y)):
        return Masks.name
    if y.size == len(y):
        return Classes.name if is_whole else Values.name
    is_yes_or_no = y.ndim == 2 and are_ticks(y)
    are_shares = y.ndim == 2 and y.min() >= 0 and np.allclose(y.sum(axis=1), 1, atol=1e-2)
    if is_yes_or_no and (dataset.classes or not are_shares):
        return Tags.name
    return Classes.name if are_shares else Values.name


def foreseen(name: Any, source: Any) -> str:
    """The task that a config's `task` and `data` tell as they are written, or else "auto"."""
    if str(name).lower() in TASKS:
        return str(name).lower()
    word = (source.get("targets") or source.get("name")) if isinstance(source, dict) else source
    told = (task.name for task in TASKS.values() if task.source_targets == str(word).lower())
    return next(told, "auto")


def choose_loss(given: Any, name: str, network: Network | None = None) -> Loss:
    """The loss that a config or a user has `given`, with all that it leaves open settled.

    A `network` whose end is fixed may have one output or a sigmoid, where no softmax can go.
    """
    task = TASKS.get(name, Classes)
    is_binary = task is Tags or bool(
        network and (network.output_shape[-1] == 1 or network.layers[-1].is_built_in("sigmoid"))
    )
    if is_auto(given):
        given = _auto_loss(task, options_of(given), is_binary)
    loss: Loss = convert(Loss, default_loss(name) if given is None else given)
    return loss.decided("sigmoid" if is_binary else "softmax")


def _auto_loss(task: type[Task], options: dict[str, Any], is_binary: bool) -> Any:
    """`loss: auto` in a config's words, with the user's `options` over those that suit the task."""
    first = {**task.auto_loss, "name": task.default_loss}
    if is_binary and task.default_loss == Classes.default_loss:
        first.pop("label_smoothing", None)
        first["name"] = Tags.default_loss
    parts = [one | {"name": Loss.built_in_name(one["name"])} for one in (first, *task.added_losses)]
    return with_options(parts, options) if task.added_losses else parts[0] | options


def is_auto(section: Any) -> bool:
    """Whether a config's section is `auto`, or `{name: auto}` with options."""
    return str(section.get("name") if isinstance(section, dict) else section).lower() == "auto"


def options_of(section: Any) -> dict[str, Any]:
    return {k: v for k, v in section.items() if k != "name"} if isinstance(section, dict) else {}


def default_loss(name: Any) -> str:
    return Loss.built_in_name(TASKS.get(name, Classes).default_loss)


def wanted_targets(name: str, loss: Loss) -> str | None:
    """How a source should read a table's 7, or the 255 in a map. None leaves it to the source."""
    if name != "auto":
        return TASKS[name].source_targets
    if loss.final == "sigmoid":
        return "labels or tags"
    return None if loss.gives_probabilities else Values.source_targets


def expected_masks(
    name: str, network: Network, loss: Loss, how: Preprocessing | None, new_head: bool = False
) -> Expected:
    """What a model says about the values in masks' files. `how` is what it has learned, if any."""
    if name == Values.name or not loss.takes_masks:
        return Expected(classes=IGNORED)  # every byte stands for itself
    how = how or Preprocessing()
    is_open = new_head or len(network.output_shape) != 3
    classes = None if is_open else max(network.output_shape[-1], 2)
    learned = how.mask_values, how.mask_colours, how.has_unlabelled
    return Expected(loss.ignore, classes, is_open, *learned)


def count_classes(dataset: Dataset, name: str, network: Network, loss: Loss) -> int | None:
    """None where the targets are not labels from 0. If that is a mistake, their check says so."""
    if dataset.classes is not None:
        return len(dataset.classes)
    if dataset.mask_values:
        return len(dataset.mask_values)
    y = dataset.train.y
    may_be_values = math.prod(network.output_shape) == 1 or (y.ndim == 2 and y.dtype.kind == "f")
    if name == Values.name or (may_be_values and not loss.gives_probabilities):
        return None
    splits = [split for split in (dataset.train, dataset.test) if split is not None]
    labels = [some for some in map(labels_of, splits) if some is not None]
    if len(labels) < len(splits) or min(some.min() for some in labels) != 0:
        return None
    return max(int(some.max()) for some in labels) + 1


def count_outputs(dataset: Dataset, network: Network, loss: Loss) -> int | None:
    """Of a head for targets that are not labels from 0: masks in arrays, tags or values."""
    if loss.gives_probabilities and of_data(dataset) == Masks.name:
        splits = (split for split in (dataset.train, dataset.validation, dataset.test) if split)
        held = {int(label) for split in splits for mask in split.y for label in np.unique(mask)}
        return max(held - {loss.ignore, IGNORED} | {1}) + 1
    y = dataset.train.y
    if len(network.output_shape) == 3 and y.ndim >= 3:  # each pixel's values
        return math.prod(y.shape[3:])
    are_wrong_labels = y.ndim != 2 and y.dtype.kind != "f" and loss.gives_probabilities
    return None if are_wrong_labels else y[0].size
