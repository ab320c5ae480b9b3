"""SGD, RMSprop and Adam, with PyTorch's formulas and defaults, and Muon.

g is the gradient of a weight w.
"""

import math
from dataclasses import dataclass, field
from typing import Annotated

from cnnlab.backends.base import Backend
from cnnlab.backends.types import Clock, Matrix, MuonOptions, Shape
from cnnlab.optim.base import Buffers, Layout, Members, Optimizer
from cnnlab.support.errors import OptionError, under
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


@dataclass
class Muon(Optimizer, kind="muon"):
    """Moves a convolution's filters equally far in every direction that their gradient has.

    It is the work of Keller Jordan and others (2024).

    See the K filters as the rows of a matrix W, and write their gradient as G = U S Qᵀ, its
    singular value decomposition. Each singular value in S is the strength of one way in which the
    layer could change. A few are usually far larger than the others. SGD's rate must be small
    enough for those few, so the layer hardly moves in the many weak directions, though they matter
    too. Muon steps along U Qᵀ instead: the same directions, all with strength 1.

    A decomposition would be slow, and matrix products can do its work. With A = X Xᵀ,

        X ← 3.4445 X + (−4.7750 A + 2.0315 A²) X

    keeps U and Q, and turns each singular value s into 3.4445 s − 4.7750 s³ + 2.0315 s⁵. That more
    than triples a small s, and holds a large one between 0.68 and 1.21, which is near enough to 1.
    This is a step of Newton-Schulz. Dividing X by its norm first makes sure that no s is above 1.

    V ← momentum · V + G
    X ← G + momentum · V, or V without Nesterov's look-ahead
    X ← X / (‖X‖ + 10⁻⁷), and then that many `steps` of Newton-Schulz
    W ← W √K / ‖W‖, with `renormalize`, so that a filter's length stays about 1
    W ← W (1 − lr · weight_decay) − lr · X

    All other parameters, such as biases and dense layers, are left to the optimizer `rest`.

    Example: Muon(lr=0.02, rest=SGD(lr=0.1, momentum=0.9))
    """

    lr: NonNegative = 0.02
    momentum: Share = 0.95
    nesterov: Flag = True
    steps: Annotated[int, rule("a whole number from 1 to 100", ge=1, le=100)] = 5
    renormalize: Flag = False
    rest: Optimizer = field(default_factory=AdamW)

    def check(self) -> None:
        if isinstance(self.rest, Muon):
            raise OptionError("muon takes only filters, so it cannot take the rest.", "rest")

    def slots(self) -> tuple[str, ...]:
        """The two work on different parameters, so they can share a buffer."""
        return tuple(dict.fromkeys(["velocity", *self.rest.slots()]))

    @property
    def own(self) -> Optimizer | None:
        return self.rest.own

    @property
    def clock_lr(self) -> float:
        return self.lr or 1.0  # the rest must go on learning if the filters stand still

    def layout(
        self, spans: dict[str, slice], filters: dict[str, Shape], members: Members = lambda _: ()
    ) -> Layout:
        matrices = []
        for name, (lr_factor, decay) in self.settings(filters, members).items():
            rows = filters[name][0]
            columns = math.prod(filters[name][1:])
            lr_factor *= self.lr / self.clock_lr
            matrices.append(Matrix(spans[name].start, rows, columns, lr_factor, decay))
        with under("rest"):
            others = {name: span for name, span in spans.items() if name not in filters}
            rest = self.rest.layout(others, {}, members)
        ratio = self.rest.lr / self.clock_lr
        return Layout([s._replace(lr_factor=s.lr_factor * ratio) for s in rest.segments], matrices)

    def update(self, ops: Backend, buffers: Buffers, layout: Layout, clock: Clock) -> None:
        w, g, slots, loss_scale = buffers
        options = MuonOptions(self.momentum, self.nesterov, self.steps, self.renormalize)
        ops.muon(w, g, slots["velocity"], layout.matrices, clock, options, loss_scale)
        self.rest.update(ops, buffers, layout, clock)
