"""The losses: how wrong an output ŷ is, given its target t.

Those for classes take the scores z *before* the final softmax or sigmoid. Taken together with that
function a cross-entropy's gradient is simply ŷ − t, and no logarithm of a rounded 0 appears.

They also take a map of scores, H×W×K. Each pixel with a label then counts as a sample.
"""

from dataclasses import dataclass, field, replace
from typing import Annotated, ClassVar, Literal

import numpy as np

from cnnlab.backends.types import IGNORED, Final, Shape
from cnnlab.losses.base import Loss
from cnnlab.support.errors import OptionError
from cnnlab.support.options import NonNegative, Share, rule

ClassWeights = Annotated[
    list[NonNegative] | Literal["balanced"], rule("a list of numbers, 0 or more, or balanced")
]


class ForClasses(Loss):
    """What the losses of probabilities share. Each places the option among its own."""

    class_weights: ClassWeights | None

    def check_outputs(self, outputs: Shape) -> None:
        weights = self.class_weights
        if isinstance(weights, list) and len(weights) != outputs[-1]:
            problem = f"there are {len(weights)} weights for {outputs[-1]} outputs."
            raise OptionError(problem, "class_weights")

    def fitted(self, targets: np.ndarray, outputs: int) -> Loss:
        if self.class_weights != "balanced":
            return self
        weights = self.balanced_weights(targets, outputs).tolist()
        return replace(self, class_weights=weights)  # type: ignore[call-arg]

    def balanced_weights(self, targets: np.ndarray, outputs: int) -> np.ndarray:
        """Under a softmax they give each class the same total, and an average sample a weight of 1.

        Under a sigmoid they give each output's yes the same total as its no.
        """
        yes, total = _class_counts(targets, outputs)
        if self.final == "softmax":
            fair_share = yes.sum() / np.count_nonzero(yes)
            return fair_share / np.where(yes > 0, yes, fair_share)
        has_both = (yes > 0) & (yes < total)
        return np.divide(total - yes, yes, out=np.ones(outputs), where=has_both)


def _class_counts(targets: np.ndarray, outputs: int) -> tuple[np.ndarray, np.ndarray]:
    """The sum of each output's targets, and the number of samples or pixels that have one."""
    if targets.dtype.kind == "f":
        rows = targets.reshape(-1, outputs)
        return np.nansum(rows, axis=0), np.count_nonzero(~np.isnan(rows), axis=0)
    classes = max(outputs, 2)  # a single output stands for the second
    counts = np.zeros(classes, np.int64)
    for labels in [targets] if targets.ndim == 1 else targets:  # masks may lie on disk
        counts += np.bincount(labels.ravel(), minlength=classes)[:classes]
    return counts[-outputs:], counts.sum()


@dataclass
class CrossEntropy(ForClasses, kind="cross_entropy"):
    """L = −Σₖ tₖ ln ŷₖ with ŷ = softmax(z), so that ∂L/∂z = ŷ − t.

    Label smoothing ε makes the target (1 − ε) t + ε / K. Class weights c multiply a sample's whole
    loss by its own label's, Σₖ cₖ tₖ / Σₖ tₖ. On the smoothed target's entries, a rare class's
    large weight would draw every sample towards it, as it does in PyTorch.
    """

    label_smoothing: Share = 0.0
    class_weights: ClassWeights | None = None
    final = "softmax"


@dataclass
class BinaryCrossEntropy(ForClasses, kind="binary_cross_entropy"):
    """L = −Σₖ tₖ ln ŷₖ + (1 − tₖ) ln(1 − ŷₖ) with ŷ = sigmoid(z), so that ∂L/∂z = ŷ − t.

    Class weights multiply the first term, so that to miss a rare class costs more. A target of NaN
    is not known, and has no term.
    """

    class_weights: ClassWeights | None = field(default=None, kw_only=True)
    final = "sigmoid"


@dataclass
class ForEither(ForClasses):
    """A loss that goes with a softmax or a sigmoid. The task or the network's end says which."""

    class_weights: ClassWeights | None = field(default=None, kw_only=True)
    activation: Literal["auto", "softmax", "sigmoid"] = field(default="auto", kw_only=True)

    @property
    def final(self) -> Final:
        return "softmax" if self.activation == "auto" else self.activation

    @property
    def is_undecided(self) -> bool:
        return self.activation == "auto"

    def decided(self, final: Final) -> Loss:
        return replace(self, activation=final) if self.is_undecided else self


@dataclass
class Focal(ForEither, kind="focal"):
    """A cross-entropy in which each term −t ln p becomes −t (1 − p)ᵞ ln p (Lin et al., 2017).

    So the many samples that are already right count for little. Class weights are those of the
    cross-entropy that has the same activation, which is also what γ = 0 gives.
    """

    gamma: Annotated[float, rule("a number from 0 to 100", ge=0, le=100)] = 2.0


@dataclass
class Dice(ForEither, kind="dice"):
    """For each image, L = 1 − Σₖ cₖ Dₖ / Σₖ cₖ over the classes k that its mask shows, where

    Dₖ = 2 Σ ŷₖ tₖ / Σ (ŷₖ + tₖ), with sums over the image's labelled pixels.

    A thin pole thus counts as much as the sky. An image's loss depends on no other image, and so
    not on how the samples fall into batches. A class that a mask lacks would have Dₖ = 0 whatever
    was predicted, so it is left out, and no denominator needs smoothing. One output stands for two
    classes, 1 − ŷ and ŷ, so that an empty mask teaches something too.
    """

    def check_outputs(self, outputs: Shape) -> None:
        if len(outputs) != 3:
            raise OptionError(
                "dice compares masks, so the model must end in a map. For classes or tags, use "
                "focal or a cross-entropy."
            )
        super().check_outputs(outputs)

    def balanced_weights(self, targets: np.ndarray, outputs: int) -> np.ndarray:
        """A class's size already makes no difference."""
        return np.ones(outputs)


@dataclass
class Distance(Loss):
    """The losses of values. They take no masks, so `ignore` is not among their options."""

    ignore: ClassVar[int] = IGNORED  # type: ignore[misc]


@dataclass
class Quadratic(Distance, kind="quadratic"):
    """L = ½ ‖ŷ − t‖², so that ∂L/∂ŷ = ŷ − t."""


@dataclass
class MeanSquaredError(Distance, kind="mse"):
    """L = Σₖ (ŷₖ − tₖ)² / K over a sample's K outputs, so that ∂L/∂ŷ = 2 (ŷ − t) / K."""


@dataclass
class MeanAbsoluteError(Distance, kind="mae"):
    """L = Σₖ |ŷₖ − tₖ| / K over a sample's K outputs, so that ∂L/∂ŷ = sign(ŷ − t) / K."""
