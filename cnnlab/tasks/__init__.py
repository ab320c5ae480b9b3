"""What a model is for: classes, tags, masks or values.

No code outside this package asks which it is. It calls the methods of a `Task` instead.
"""

import math
from typing import Any, Literal

import numpy as np

from cnnlab.data.classes import labels_of
from cnnlab.data.dataset import Dataset
from cnnlab.layers.network import Network
from cnnlab.losses import Loss
from cnnlab.tasks.base import Answers, Request, Task
from cnnlab.tasks.classes import Classes, Tags
from cnnlab.tasks.masks import Masks
from cnnlab.tasks.values import Values

__all__ = ["Answers", "Request", "Task", "TaskName"]

TaskName = Literal["auto", "classes", "tags", "masks", "values"]

TASKS: dict[str, type[Task]] = {task.name: task for task in (Masks, Tags, Classes, Values)}
"""In the order in which `auto` tries them."""


def named(name: str, network: Network, loss: Loss, classes: list[str] | None = None) -> Task:
    """Until `auto` has seen targets, it goes by the outputs."""
    if name != "auto":
        return TASKS[name](network, loss, classes)
    if loss.takes_pixels(network.output_shape):
        return Masks(network, loss, classes)
    if loss.gives_probabilities or classes:
        return Classes(network, loss, classes)
    return Values(network, loss, classes)


def of_targets(y: np.ndarray, network: Network, loss: Loss, classes: list[str] | None) -> Task:
    """What `auto` makes of these targets."""
    tasks = (task(network, loss, classes) for task in TASKS.values())
    return next(task for task in tasks if task.suits(y))


def default_loss(name: Any) -> str:
    return TASKS.get(name, Classes).default_loss


def wanted_targets(name: str, loss: Loss) -> str | None:
    """How a source should read a table's 7, or the 255 in a map. None leaves it to the source."""
    if name != "auto":
        return TASKS[name].source_targets
    return None if loss.gives_probabilities else Values.source_targets


def count_classes(dataset: Dataset, name: str, network: Network, loss: Loss) -> int | None:
    """None where the targets are not labels from 0. If that is a mistake, their check says so."""
    if dataset.classes is not None:
        return len(dataset.classes)
    y = dataset.train.y
    may_be_values = math.prod(network.output_shape) == 1 or (y.ndim == 2 and y.dtype.kind == "f")
    if name == Values.name or (may_be_values and not loss.gives_probabilities):
        return None
    splits = [split for split in (dataset.train, dataset.test) if split is not None]
    labels = [some for some in map(labels_of, splits) if some is not None]
    if len(labels) < len(splits) or min(some.min() for some in labels) != 0:
        return None
    return max(int(some.max()) for some in labels) + 1


def count_columns(y: np.ndarray, loss: Loss) -> int | None:
    """The tags or values of each sample, for targets that are not labels from 0."""
    are_wrong_labels = y.ndim != 2 and y.dtype.kind != "f" and loss.gives_probabilities
    return None if are_wrong_labels else y[0].size
