"""The optimizers, with PyTorch's formulas and defaults. Below, g is the gradient of a weight w.

An optimizer holds only its settings. Its running averages belong to the Trainer that uses it.
"""

from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Annotated, ClassVar, NamedTuple

from cnnlab.backends.base import Backend
from cnnlab.backends.types import Array, Clock, Segment
from cnnlab.support.errors import OptionError
from cnnlab.support.options import Choice, Flag, NonNegative, Options, Positive, Share, Text, rule

__all__ = ["SGD", "Adam", "AdamW"]


class Buffers(NamedTuple):
    """What an update works on. The first three hold flat arrays with the same layout."""

    weights: Array
    gradients: Array
    slots: dict[str, Array]  # the running averages, by name
    loss_scale: Array | None = None  # only in fp16


@dataclass
class Group(Options):
    """Parameters whose names match a pattern such as `batchnorm*.bias`."""

    match: Text
    lr_factor: NonNegative = 1.0
    decay_factor: NonNegative = 1.0


@dataclass
class Optimizer(Choice, family="known optimizer"):
    lr: NonNegative = 1e-3
    weight_decay: NonNegative = field(default=0.0, kw_only=True)
    groups: list[Group] = field(default_factory=list, kw_only=True)

    def slots(self) -> tuple[str, ...]:
        """The names of the running averages that it keeps for every weight."""
        raise NotImplementedError

    def update(self, ops: Backend, buffers: Buffers, segments: list[Segment], clock: Clock) -> None:
        raise NotImplementedError

    def segments(self, spans: dict[str, slice]) -> list[Segment]:
        """The flat buffer in stretches of equal settings. The first group that matches counts."""
        for index, group in enumerate(self.groups):
            if not any(fnmatchcase(name, group.match) for name in spans):
                problem = f"'{group.match}' matches no trainable parameter. They have names like "
                raise OptionError(f"{problem}{next(iter(spans))}.", "groups", index, "match")
        segments: list[Segment] = []
        for name, span in spans.items():
            group = next((g for g in self.groups if fnmatchcase(name, g.match)), Group("*"))
            settings = group.lr_factor, self.weight_decay * group.decay_factor
            start = (
                segments.pop().start if segments and segments[-1][2:] == settings else span.start
            )
            segments.append(Segment(start, span.stop, *settings))
        return segments


@dataclass
class SGD(Optimizer, kind="sgd"):
    """Stochastic gradient descent.

    g ← g + weight_decay · w
    v ← momentum · v + g
    w ← w − lr · v, or with Nesterov's look-ahead w ← w − lr · (g + momentum · v)
    """

    momentum: Share = 0.0
    nesterov: Flag = field(default=False, kw_only=True)

    def check(self) -> None:
        if self.nesterov and not self.momentum:
            raise OptionError("Nesterov's method needs a momentum, such as 0.9.", "nesterov")

    def slots(self) -> tuple[str, ...]:
        return ("velocity",) if self.momentum else ()

    def update(self, ops: Backend, buffers: Buffers, segments: list[Segment], clock: Clock) -> None:
        w, g, slots, loss_scale = buffers
        v = slots.get("velocity")
        ops.sgd(w, g, v, segments, clock, self.momentum, self.nesterov, loss_scale)


@dataclass
class Adam(Optimizer, kind="adam"):
    """Gives each weight a step size of its own (Kingma and Ba, 2014). At step t:

    g ← g + weight_decay · w
    m ← β₁ m + (1 − β₁) g          m̂ = m / (1 − β₁ᵗ)
    v ← β₂ v + (1 − β₂) g²         v̂ = v / (1 − β₂ᵗ)
    w ← w − lr · m̂ / (√v̂ + eps)
    """

    betas: Annotated[tuple[Share, Share], rule("two numbers from 0 to below 1")] = (0.9, 0.999)
    eps: Positive = 1e-8

    decoupled: ClassVar[bool] = False

    def slots(self) -> tuple[str, ...]:
        return ("mean", "square")

    def update(self, ops: Backend, buffers: Buffers, segments: list[Segment], clock: Clock) -> None:
        w, g, slots, loss_scale = buffers
        m, v = slots["mean"], slots["square"]
        ops.adam(w, g, m, v, segments, clock, self.betas, self.eps, self.decoupled, loss_scale)


@dataclass
class AdamW(Adam, kind="adamw"):
    """Adam with the decay kept out of the gradient: w ← w (1 − lr · weight_decay) comes first."""

    weight_decay: NonNegative = field(default=0.01, kw_only=True)

    decoupled = True
