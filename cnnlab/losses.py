"""The losses: how wrong an output ŷ is, given its target t.

The two cross-entropies take the scores z *before* the final softmax or sigmoid. Taken together
with that function their gradient is simply ŷ − t, and no logarithm of a rounded 0 appears.

They also take a map of scores, H×W×K. Each pixel with a label then counts as a sample.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, ClassVar, Literal, Self, cast

import numpy as np

from cnnlab.backends.base import Backend
from cnnlab.backends.types import IGNORED, Array, Clock, LossKind, LossOptions, Shape, Tally
from cnnlab.support.errors import InputError
from cnnlab.support.kinds import Naming
from cnnlab.support.options import Choice, NonNegative, Share, rule

ClassWeights = Annotated[
    list[NonNegative] | Literal["balanced"], rule("a list of numbers, 0 or more, or balanced")
]

Ignore = Annotated[int, rule("a whole number", ge=-(2**31), lt=2**31)]

# Never add to these: users may own any other name by now.
FIRST_KINDS = frozenset({"cross_entropy", "binary_cross_entropy", "quadratic", "mse", "mae"})
NAMING = Naming("loss", "loss", FIRST_KINDS)


@dataclass
class Loss(Choice, family="loss"):
    """Its fields are its YAML options. A loss of your own has two methods:

    @dataclass
    class Quartic(cnnlab.losses.Loss, kind="quartic"):
        def forward(self, output, target, xp):
            return ((output - target) ** 4).sum(axis=1)

        def backward(self, output, target, xp):
            return 4 * (output - target) ** 3
    """

    reduction: Literal["mean", "sum"] = field(default="mean", kw_only=True)

    # The kind of layer that this loss applies by itself.
    final: ClassVar[Literal["softmax", "sigmoid"] | None] = None
    built_in: ClassVar[bool] = False  # True for those that each backend computes in one op
    capturable: ClassVar[bool] = False  # a user's own loss may promise to suit a CUDA graph

    def forward(self, output: Any, target: Any, xp: Any) -> Any:
        """Each sample's loss, (N,). `xp` is NumPy or CuPy, and labels arrive as one-hot rows."""
        raise NotImplementedError

    def backward(self, output: Any, target: Any, xp: Any) -> Any:
        """The gradient of each sample's loss by its output, shaped like `output`."""
        raise NotImplementedError

    @property
    def gives_probabilities(self) -> bool:
        """Otherwise predictions are the last layer's outputs, and targets may be any numbers."""
        return self.final is not None

    def takes_pixels(self, outputs: Shape) -> bool:
        """Whether each pixel of such an output is a sample of its own."""
        return self.gives_probabilities and len(outputs) == 3

    def weight(self, samples: int) -> float:
        """What each of that many samples counts for in their total."""
        return 1 / samples if self.reduction == "mean" else 1.0

    def finish(self, ops: Backend, z: Array) -> Array:
        """The prediction ŷ."""
        return z if self.final is None else ops.probabilities(self.final, z)

    def fitted(self, targets: np.ndarray, outputs: int) -> "Loss":
        """With any option that depends on the training set worked out."""
        return self

    def __init_subclass__(cls, kind: str = "") -> None:
        super().__init_subclass__()
        NAMING.register(Loss, cls, kind)

    def __post_init__(self) -> None:
        cls = type(self)
        for method in "forward", "backward":
            if not self.built_in and getattr(cls, method) is getattr(Loss, method):
                problem = f"cnnlab cannot compute {cls.__name__}."
                raise InputError(f"{problem} Give it a method {method}(self, output, target, xp).")
        super().__post_init__()

    @classmethod
    def lookup(cls, name: Any) -> type[Self]:
        return NAMING.find(cls.kinds, name)

    def plain(self) -> Any:
        return super().plain() | {"name": NAMING.exact_name(self)}


@dataclass
class ForClasses(Loss):
    """What the two cross-entropies share."""

    ignore: Ignore = field(default=IGNORED, kw_only=True)  # in a mask, the label that is left out


@dataclass
class CrossEntropy(ForClasses, kind="cross_entropy"):
    """L = −Σₖ tₖ ln ŷₖ with ŷ = softmax(z), so that ∂L/∂z = ŷ − t.

    Label smoothing ε makes the target (1 − ε) t + ε / K. Class weights multiply its entries.
    """

    label_smoothing: Share = 0.0
    class_weights: ClassWeights | None = None
    final = "softmax"

    def fitted(self, targets: np.ndarray, outputs: int) -> "Loss":
        """Balanced weights give each class the same total, and an average sample a weight of 1."""
        if self.class_weights != "balanced":
            return self
        counts, _ = _class_counts(targets, outputs)
        fair_share = counts.sum() / np.count_nonzero(counts)
        weights = fair_share / np.where(counts > 0, counts, fair_share)
        return replace(self, class_weights=weights.tolist())


@dataclass
class BinaryCrossEntropy(ForClasses, kind="binary_cross_entropy"):
    """L = −Σₖ tₖ ln ŷₖ + (1 − tₖ) ln(1 − ŷₖ) with ŷ = sigmoid(z), so that ∂L/∂z = ŷ − t.

    Class weights multiply the first term, so that to miss a rare class costs more.
    """

    class_weights: ClassWeights | None = field(default=None, kw_only=True)
    final = "sigmoid"

    def fitted(self, targets: np.ndarray, outputs: int) -> "Loss":
        """Balanced weights give each output's yes the same total as its no."""
        if self.class_weights != "balanced":
            return self
        yes, total = _class_counts(targets, outputs)
        has_both = (yes > 0) & (yes < total)
        weights = np.divide(total - yes, yes, out=np.ones(outputs), where=has_both)
        return replace(self, class_weights=weights.tolist())


def _class_counts(targets: np.ndarray, outputs: int) -> tuple[np.ndarray, int]:
    """The sum of each output's targets, and the number of samples or pixels that they are of."""
    if targets.dtype.kind == "f":
        return targets.reshape(-1, outputs).sum(axis=0), targets.size // outputs
    classes = max(outputs, 2)  # a single output stands for the second
    rows = targets.reshape(1, -1) if targets.ndim == 1 else targets.reshape(len(targets), -1)
    counts = np.sum([np.bincount(row, minlength=classes)[:classes] for row in rows], axis=0)
    return counts[-outputs:], counts.sum()


@dataclass
class Quadratic(Loss, kind="quadratic"):
    """L = ½ ‖ŷ − t‖², so that ∂L/∂ŷ = ŷ − t."""


@dataclass
class MeanSquaredError(Loss, kind="mse"):
    """L = Σₖ (ŷₖ − tₖ)² / K over a sample's K outputs, so that ∂L/∂ŷ = 2 (ŷ − t) / K."""


@dataclass
class MeanAbsoluteError(Loss, kind="mae"):
    """L = Σₖ |ŷₖ − tₖ| / K over a sample's K outputs, so that ∂L/∂ŷ = sign(ŷ − t) / K."""


class LossMeter:
    """Computes a loss batch by batch, and keeps the score in the backend's memory.

    Reading the score makes a GPU's host wait, so that happens only on request.
    """

    def __init__(
        self, loss: Loss, ops: Backend, outputs: Shape, loss_scale: Array | None = None
    ) -> None:
        self.loss = loss
        self.ops = ops
        self.loss_scale = loss_scale
        self.by_pixel = loss.takes_pixels(outputs)
        self.totals = ops.zeros((3 + self.by_pixel,), np.float64)
        self.samples = 0
        self.pixels_each = math.prod(outputs[:-1])
        self.smoothing = loss.label_smoothing if isinstance(loss, CrossEntropy) else 0.0
        self.class_weights = None
        if isinstance(loss, CrossEntropy | BinaryCrossEntropy) and isinstance(
            loss.class_weights, list
        ):
            self.class_weights = ops.upload(np.array(loss.class_weights, ops.dtype))

    def add(self, z: Array, targets: Array, weight: float, clock: Clock) -> Array:
        """Scores a batch, and returns ∂L/∂z with each sample counted at `weight`."""
        self.samples += z.shape[0]
        tally = Tally(self.totals, clock, self.loss_scale)
        add = self._add_built_in if self.loss.built_in else self._add_own
        return add(z, targets, weight, tally).reshape(z.shape)

    def _add_built_in(self, z: Array, targets: Array, weight: float, tally: Tally) -> Array:
        options = LossOptions(cast(LossKind, self.loss.kind), self.smoothing, self.class_weights)
        averaged = self.loss.reduction == "mean"
        if not self.by_pixel:
            return self.ops.loss(options, z.reshape(z.shape[0], -1), targets, weight, tally)
        if targets.ndim == 3:  # a batch's mean over its pixels counts once for each of its samples
            weight *= z.shape[0] if averaged else 1
            return self.ops.pixel_loss(options, z, targets, weight, averaged, tally)
        pixels = z.reshape(-1, z.shape[-1])
        weight /= self.pixels_each if averaged else 1
        return self.ops.loss(options, pixels, targets.reshape(-1, z.shape[-1]), weight, tally)

    def _add_own(self, z: Array, targets: Array, weight: float, tally: Tally) -> Array:
        """The user's methods get, and give back, arrays of `xp`. The backend does the rest."""
        ops = self.ops
        loss = self.loss
        rows = z.reshape(z.shape[0], -1)
        placeholder = ops.placeholder(z.shape)
        if placeholder is not None:
            return placeholder
        output = ops.to_xp(z)
        target = ops.to_xp(ops.target_values(targets, rows.shape[1]).reshape(z.shape))
        with ops.running_layer(loss.kind):
            losses = loss.forward(output, target, ops.xp)
            _require_shape(losses, z.shape[:1], f"{loss.kind}: forward", "a loss for each sample")
            gradient = loss.backward(output, target, ops.xp)
            _require_shape(gradient, z.shape, f"{loss.kind}: backward", "a value for each output")
            return ops.own_loss(losses, gradient.reshape(rows.shape), rows, targets, weight, tally)

    def download(self) -> list[float]:
        """The sum of the losses, the right answers, and the first step with no finite loss or 0.

        For masks, the number of labelled pixels follows.
        """
        return self.ops.download(self.totals).tolist()

    def read(self, parts: Sequence[list[float]] = ()) -> tuple[float, float, int]:
        """The loss, the accuracy and that step: of this meter, or of several ranks' `parts`."""
        losses, right, bad_steps, *labelled = zip(*parts or [self.download()], strict=True)
        bad_step = int(min(filter(None, bad_steps), default=0))
        count = self.samples
        if self.by_pixel:  # targets that are values have no pixel without one
            count = int(sum(labelled[0])) or self.samples * self.pixels_each
        return sum(losses) * self.loss.weight(count), sum(right) / count, bad_step

    def reset(self, samples: int = 0, parts: Sequence[list[float]] = ()) -> None:
        """Starts again: from nothing, or from the sum of what was downloaded earlier."""
        self.ops.write(self.totals, np.reshape(parts, (-1, len(self.totals))).sum(axis=0))
        self.samples = samples


def _require_shape(result: Any, shape: Shape, method: str, meaning: str) -> None:
    found = getattr(result, "shape", None)
    if found != shape:
        what = f"a {type(result).__name__}" if found is None else f"shape {found}"
        raise InputError(f"{method} must return {meaning}, an array of shape {shape}, not {what}.")
