"""The losses: how wrong an output ŷ is, given its target t.

The two cross-entropies take the scores z *before* the final softmax or sigmoid. Taken together
with that function their gradient is simply ŷ − t, and no logarithm of a rounded 0 appears.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, ClassVar, Literal, get_args

import numpy as np

from cnnlab.backends.base import Backend
from cnnlab.backends.types import Array, Clock, LossKind
from cnnlab.support.errors import OptionError
from cnnlab.support.options import Choice, NonNegative, Share, rule

ClassWeights = Annotated[
    list[NonNegative] | Literal["balanced"], rule("a list of numbers, 0 or more, or balanced")
]


@dataclass
class Loss(Choice, family="loss"):
    reduction: Literal["mean", "sum"] = field(default="mean", kw_only=True)

    kind: ClassVar[LossKind]
    final: ClassVar[str | None] = None  # the kind of layer that this loss applies by itself

    def check(self) -> None:
        if getattr(self, "kind", None) not in get_args(LossKind):
            known = ", ".join(get_args(LossKind))
            raise OptionError(f"the backends cannot compute {type(self).__name__}. Use {known}.")

    def weight(self, samples: int) -> float:
        """What each of that many samples counts for in their total."""
        return 1 / samples if self.reduction == "mean" else 1.0

    def finish(self, ops: Backend, z: Array) -> Array:
        """The prediction ŷ."""
        return z

    def fitted(self, targets: np.ndarray, outputs: int) -> "Loss":
        """With any option that depends on the training set worked out."""
        return self


@dataclass
class CrossEntropy(Loss, kind="cross_entropy"):
    """L = −Σₖ tₖ ln ŷₖ with ŷ = softmax(z), so that ∂L/∂z = ŷ − t.

    Label smoothing ε makes the target (1 − ε) t + ε / K. Class weights multiply its entries.
    """

    label_smoothing: Share = 0.0
    class_weights: ClassWeights | None = None
    final = "softmax"

    def finish(self, ops: Backend, z: Array) -> Array:
        return ops.probabilities("softmax", z)

    def fitted(self, targets: np.ndarray, outputs: int) -> "Loss":
        """Balanced weights give each class the same total, and an average sample a weight of 1."""
        if self.class_weights != "balanced":
            return self
        counts = np.bincount(targets, minlength=outputs) if targets.ndim == 1 else targets.sum(0)
        fair_share = counts.sum() / np.count_nonzero(counts)
        weights = fair_share / np.where(counts > 0, counts, fair_share)
        return replace(self, class_weights=weights.tolist())


@dataclass
class BinaryCrossEntropy(Loss, kind="binary_cross_entropy"):
    """L = −Σₖ tₖ ln ŷₖ + (1 − tₖ) ln(1 − ŷₖ) with ŷ = sigmoid(z), so that ∂L/∂z = ŷ − t."""

    final = "sigmoid"

    def finish(self, ops: Backend, z: Array) -> Array:
        return ops.probabilities("sigmoid", z)


@dataclass
class Quadratic(Loss, kind="quadratic"):
    """L = ½ ‖ŷ − t‖², so that ∂L/∂ŷ = ŷ − t."""


class LossMeter:
    """Computes a loss batch by batch, and keeps the score in the backend's memory.

    Reading the score makes a GPU's host wait, so that happens only on request.
    """

    def __init__(self, loss: Loss, ops: Backend, loss_scale: Array | None = None) -> None:
        self.loss, self.ops, self.loss_scale = loss, ops, loss_scale
        self.totals = ops.zeros((3,), np.float64)
        self.samples = 0
        self.smoothing, self.class_weights = 0.0, None
        if isinstance(loss, CrossEntropy):
            self.smoothing = loss.label_smoothing
            if isinstance(loss.class_weights, list):
                self.class_weights = ops.upload(np.array(loss.class_weights, ops.dtype))

    def add(self, z: Array, targets: Array, weight: float, clock: Clock) -> Array:
        """Scores a batch, and returns ∂L/∂z with each sample counted at `weight`."""
        self.samples += z.shape[0]
        rows = z.reshape(z.shape[0], -1)
        gradient = self.ops.loss(
            self.loss.kind,
            rows,
            targets,
            weight,
            self.totals,
            clock,
            self.smoothing,
            self.class_weights,
            self.loss_scale,
        )
        return gradient.reshape(z.shape)

    def download(self) -> list[float]:
        """The sum of the losses, the right answers, and the first step with no finite loss or 0."""
        return self.ops.download(self.totals).tolist()

    def read(self, parts: Sequence[list[float]] = ()) -> tuple[float, float, int]:
        """The loss, the accuracy and that step: of this meter, or of several ranks' `parts`."""
        losses, right, bad_steps = zip(*parts or [self.download()], strict=True)
        bad_step = int(min(filter(None, bad_steps), default=0))
        return sum(losses) * self.loss.weight(self.samples), sum(right) / self.samples, bad_step

    def reset(self, samples: int = 0, parts: Sequence[list[float]] = ()) -> None:
        """Starts again: from nothing, or from the sum of what was downloaded earlier."""
        self.ops.write(self.totals, np.reshape(parts, (-1, 3)).sum(axis=0))
        self.samples = samples
