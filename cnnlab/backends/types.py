"""The words in which layers and backends speak to each other."""

from collections.abc import Callable, Hashable
from typing import Any, Literal, NamedTuple

Array = Any
"""An array in the backend's memory."""

Shape = tuple[int, ...]
Function = Literal["relu", "leaky_relu", "gelu", "sigmoid", "tanh"]
KEEPS_OUTPUT = {"relu": True, "leaky_relu": False, "gelu": False, "sigmoid": True, "tanh": True}
"""Where φ′ can be had from y = φ(x), backward gets y and not x: the next layer keeps it anyway."""

LossKind = Literal["cross_entropy", "binary_cross_entropy", "quadratic"]


class Tick(NamedTuple):
    """All that changes from one batch to the next."""

    step: int = 1  # the update that this batch belongs to, counted from 1 over the whole run
    epoch: int = 0  # counted from 0
    position: int = 0  # where the batch starts in the epoch's order of samples
    lr: float = 0.0


Clock = Any
"""A Tick in the backend's memory, where its ops can read it."""

Replay = Callable[[Hashable, Callable[[], None]], None]
"""replay(key, work) has the effect of work() on the backend's arrays."""


class Segment(NamedTuple):
    """A stretch of the flat parameter buffer that shares a learning rate and a weight decay."""

    start: int
    stop: int
    lr_factor: float
    weight_decay: float
