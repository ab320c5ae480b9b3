"""The losses: how wrong an output ŷ is, given its target t.

The two cross-entropies take the scores z *before* the final softmax or sigmoid. Taken together
with that function their gradient is simply ŷ − t, and no logarithm of a rounded 0 appears.

They also take a map of scores, H×W×K. Each pixel with a label then counts as a sample.
"""

from dataclasses import dataclass, field, replace
from typing import Annotated, Any, ClassVar, Literal

import numpy as np

from cnnlab.backends.base import Backend
from cnnlab.backends.types import IGNORED, Array, Shape
from cnnlab.support.errors import InputError
from cnnlab.support.options import Choice, NonNegative, Share, rule

ClassWeights = Annotated[
    list[NonNegative] | Literal["balanced"], rule("a list of numbers, 0 or more, or balanced")
]

Ignore = Annotated[int, rule("a whole number", ge=-(2**31), lt=2**31)]


@dataclass
class Loss(Choice, family="loss", extensible=True):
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

    def __post_init__(self) -> None:
        cls = type(self)
        for method in "forward", "backward":
            if not self.built_in and getattr(cls, method) is getattr(Loss, method):
                problem = f"cnnlab cannot compute {cls.__name__}."
                raise InputError(f"{problem} Give it a method {method}(self, output, target, xp).")
        super().__post_init__()


@dataclass
class ForClasses(Loss):
    """What the two cross-entropies share."""

    ignore: Ignore = field(default=IGNORED, kw_only=True)  # in a mask, the label that is left out


@dataclass
class CrossEntropy(ForClasses, kind="cross_entropy"):
    """L = −Σₖ tₖ ln ŷₖ with ŷ = softmax(z), so that ∂L/∂z = ŷ − t.

    Label smoothing ε makes the target (1 − ε) t + ε / K. Class weights c multiply a sample's whole
    loss by its own label's, Σₖ cₖ tₖ / Σₖ tₖ. On the smoothed target's entries, a rare class's
    large weight would draw every sample towards it.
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
    counts = np.zeros(classes, np.int64)
    for labels in [targets] if targets.ndim == 1 else targets:  # masks may lie on disk
        counts += np.bincount(labels.ravel(), minlength=classes)[:classes]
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
