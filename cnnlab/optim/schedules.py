"""Schedules: what the learning rate is multiplied by at each step."""

import math
from dataclasses import dataclass, field
from typing import Any

from cnnlab.support.errors import OptionError
from cnnlab.support.options import Choice, Count, NonNegative, Positive, Share


@dataclass
class Schedule(Choice, family="schedule"):
    """Rises in a straight line over the first `warmup` share of the steps, then follows a curve."""

    warmup: Share = field(default=0.0, kw_only=True)

    @classmethod
    def lookup(cls, name: Any) -> type["Schedule"]:
        return super().lookup("constant" if str(name).lower() == "none" else name)

    def at(self, done: int, steps_per_epoch: int, epochs: int) -> float:
        """The factor for the step that follows `done` others."""
        total = steps_per_epoch * epochs
        warm = round(self.warmup * total)
        if done < warm:
            return self.rise((done + 1) / warm)
        return self.curve((done - warm) / (total - warm), done // steps_per_epoch)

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
    def curve(self, progress: float, epoch: int) -> float:
        return (1 + math.cos(math.pi * progress)) / 2


@dataclass
class Linear(Schedule, kind="linear"):
    """From `start` up to 1 during the warm-up, then down to `end`."""

    start: NonNegative = 0.0
    end: NonNegative = 0.0

    def check(self) -> None:
        if self.start and not self.warmup:
            raise OptionError("it is where the warm-up begins, so set warmup too.", "start")

    def rise(self, progress: float) -> float:
        return self.start + (1 - self.start) * progress

    def curve(self, progress: float, epoch: int) -> float:
        return 1 - (1 - self.end) * progress
