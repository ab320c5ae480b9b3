"""Schedules: what the learning rate is multiplied by at each step."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from cnnlab.support.errors import OptionError
from cnnlab.support.options import Choice, Count, NonNegative, Positive, Share, Whole

Row = Mapping[str, Any]


@dataclass
class Schedule(Choice, family="schedule"):
    """Rises in a straight line over the first `warmup` share of the steps, then follows a curve."""

    warmup: Share = field(default=0.0, kw_only=True)

    watches_validation: ClassVar[bool] = False
    follows_progress: ClassVar[bool] = False  # whether `curve` depends on how long the run is

    @property
    def needs_length(self) -> bool:
        return self.follows_progress or self.warmup > 0

    def levels(
        self, history: Sequence[Row], first: int, loss_of: Callable[[Row], float]
    ) -> Iterator[float]:
        """A further factor for each epoch to come, by the growing history from row `first` on."""
        return itertools.repeat(1.0)

    @classmethod
    def lookup(cls, name: Any) -> type["Schedule"]:
        return super().lookup("constant" if str(name).lower() == "none" else name)

    def at(self, done: int, steps_per_epoch: int, epochs: int, first: int = 0) -> float:
        """The factor for the step that follows `done` others. It spans from epoch `first` on."""
        total = steps_per_epoch * (epochs - first)
        warm = round(self.warmup * total)
        step = done - steps_per_epoch * first
        if step < warm:
            return self.rise((step + 1) / warm)
        return self.curve((step - warm) / (total - warm), done // steps_per_epoch)

    def rise(self, progress: float) -> float:
        """`progress` reaches 1 at the warm-up's last step."""
        return progress

    def curve(self, progress: float, epoch: int) -> float:
        """`progress` runs from 0 to 1 after the warm-up; `epoch` counts from 0."""
        raise NotImplementedError


@dataclass
class Constant(Schedule, kind="constant"):
    def curve(self, progress: float, epoch: int) -> float:
        return 1.0


@dataclass
class Step(Schedule, kind="step"):
    """Multiplies by `factor` after every `every` epochs."""

    every: Count = 10
    factor: Positive = 0.1

    def curve(self, progress: float, epoch: int) -> float:
        return self.factor ** (epoch // self.every)


@dataclass
class Cosine(Schedule, kind="cosine"):
    follows_progress = True

    def curve(self, progress: float, epoch: int) -> float:
        return (1 + math.cos(math.pi * progress)) / 2


@dataclass
class Linear(Schedule, kind="linear"):
    """From `start` up to 1 during the warm-up, then down to `end`."""

    start: NonNegative = 0.0
    end: NonNegative = 0.0
    follows_progress = True

    def check(self) -> None:
        if self.start and not self.warmup:
            raise OptionError("it is where the warm-up begins, so set warmup too.", "start")

    def rise(self, progress: float) -> float:
        return self.start + (1 - self.start) * progress

    def curve(self, progress: float, epoch: int) -> float:
        return 1 - (1 - self.end) * progress


@dataclass
class Plateau(Constant, kind="plateau"):
    """Multiplies by `factor` when the validation loss has not fallen for over `patience` epochs.

    As in PyTorch, a fall counts if it is more than a ten-thousandth of the lowest loss so far.
    Where training monitors a score that should rise, 1 − that score stands for the loss.
    """

    factor: Positive = 0.1
    patience: Whole = 10
    watches_validation = True

    def levels(
        self, history: Sequence[Row], first: int, loss_of: Callable[[Row], float]
    ) -> Iterator[float]:
        """It reads the earlier rows too, so that a checkpoint needs nothing more."""
        level = 1.0
        lowest = math.inf
        waited = 0
        for row in itertools.count(first):
            if row == len(history):
                yield level
            loss = loss_of(history[row])
            waited += 1
            if loss < lowest * (1 - 1e-4):
                lowest = loss
                waited = 0
            if waited > self.patience:
                level *= self.factor
                waited = 0
