"""SGD, RMSprop and Adam, with PyTorch's formulas and defaults. g is the gradient of a weight w."""

from dataclasses import dataclass, field
from typing import Annotated, ClassVar

from cnnlab.backends.base import Backend
from cnnlab.backends.types import Clock
from cnnlab.optim.base import Buffers, Layout, Optimizer
from cnnlab.support.errors import OptionError
from cnnlab.support.options import Flag, NonNegative, Positive, Share, rule


@dataclass
class SGD(Optimizer, kind="sgd"):
    """Stochastic gradient descent.

    g ← g + weight_decay · w
    v ← momentum · v + g
    w ← w − lr · v, or with Nesterov's look-ahead w ← w − lr · (g + momentum · v)

    Example: SGD(lr=0.1, momentum=0.9)
    """

    momentum: Share = 0.0
    nesterov: Flag = field(default=False, kw_only=True)

    def check(self) -> None:
        if self.nesterov and not self.momentum:
            raise OptionError("Nesterov's method needs a momentum, such as 0.9.", "nesterov")

    def slots(self) -> tuple[str, ...]:
        return ("velocity",) if self.momentum else ()

    def update(self, ops: Backend, buffers: Buffers, layout: Layout, clock: Clock) -> None:
        w, g, slots, loss_scale = buffers
        v = slots.get("velocity")
        ops.sgd(w, g, v, layout.segments, clock, self.momentum, self.nesterov, loss_scale)


@dataclass
class RMSprop(Optimizer, kind="rmsprop"):
    """Divides each gradient by the root of its recent mean square.

    g ← g + weight_decay · w
    s ← alpha · s + (1 − alpha) g²
    v ← momentum · v + g / (√s + eps)
    w ← w − lr · v

    Example: RMSprop(lr=1e-3, momentum=0.9)
    """

    lr: NonNegative = 1e-2
    alpha: Share = 0.99
    eps: Positive = 1e-8
    momentum: Share = 0.0

    def slots(self) -> tuple[str, ...]:
        return ("square", "velocity") if self.momentum else ("square",)

    def update(self, ops: Backend, buffers: Buffers, layout: Layout, clock: Clock) -> None:
        w, g, slots, loss_scale = buffers
        s = slots["square"]
        v = slots.get("velocity")
        ops.rmsprop(
            w, g, s, v, layout.segments, clock, self.alpha, self.eps, self.momentum, loss_scale
        )


@dataclass
class Adam(Optimizer, kind="adam"):
    """Gives each weight a step size of its own (Kingma and Ba, 2014). At step t:

    g ← g + weight_decay · w
    m ← β₁ m + (1 − β₁) g          m̂ = m / (1 − β₁ᵗ)
    v ← β₂ v + (1 − β₂) g²         v̂ = v / (1 − β₂ᵗ)
    w ← w − lr · m̂ / (√v̂ + eps)

    Example: Adam(lr=1e-3)
    """

    betas: Annotated[tuple[Share, Share], rule("two numbers from 0 to below 1")] = (0.9, 0.999)
    eps: Positive = 1e-8

    decoupled: ClassVar[bool] = False

    def slots(self) -> tuple[str, ...]:
        return ("mean", "square")

    def update(self, ops: Backend, buffers: Buffers, layout: Layout, clock: Clock) -> None:
        w, g, slots, loss_scale = buffers
        m = slots["mean"]
        v = slots["square"]
        ops.adam(
            w, g, m, v, layout.segments, clock, self.betas, self.eps, self.decoupled, loss_scale
        )


@dataclass
class AdamW(Adam, kind="adamw"):
    """Adam with the decay kept out of the gradient: w ← w (1 − lr · weight_decay) comes first.

    Example: AdamW(lr=1e-3, weight_decay=0.05)
    """

    weight_decay: NonNegative = field(default=0.01, kw_only=True)

    decoupled = True
