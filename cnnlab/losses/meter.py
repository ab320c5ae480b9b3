"""A loss at work: its gradient for each batch, and the running score."""

import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from cnnlab.backends.base import Backend
from cnnlab.backends.types import TOTALS, Array, Clock, LossKind, LossOptions, Shape, Tally
from cnnlab.losses.base import Loss, parts_of
from cnnlab.losses.functions import CrossEntropy, Dice, Focal, ForClasses
from cnnlab.support.errors import InputError


class LossMeter:
    """Computes a loss batch by batch, and keeps the score in the backend's memory.

    Reading the score makes a GPU's host wait, so that happens only on request. Each part of a sum
    has totals of its own, as one may be a mean over pixels and another over images.
    """

    def __init__(
        self,
        loss: Loss,
        ops: Backend,
        outputs: Shape,
        loss_scale: Array | None = None,
        units: Any = None,
        ends_in_final: bool = False,
    ) -> None:
        """With `units`, a mean and a std, a regression's outputs stand for standardised targets.

        `ends_in_final` says that the network's last layer is the one that the loss applies.
        """
        self.units = units
        self._units = None
        if units:
            each = [np.broadcast_to(values, outputs).ravel() for values in (units.mean, units.std)]
            self._units = ops.upload(np.array(each, ops.dtype))
        self.loss = loss
        self.ops = ops
        self.outputs = outputs
        self.loss_scale = loss_scale
        self.ends_in_final = ends_in_final
        self.parts = parts_of(loss)
        self.options = [self._options(part) for part in self.parts]
        self.totals = ops.zeros((len(self.parts), TOTALS), np.float64)
        self.samples = 0
        self.pixels_each = math.prod(outputs[:-1])

    def _options(self, part: Loss) -> LossOptions:
        """Focal is a cross-entropy with an exponent, and Dice counts right answers as one does."""
        if not isinstance(part, ForClasses):
            return LossOptions(cast(LossKind, part.kind), units=self._units)
        weights = part.class_weights
        return LossOptions(
            "cross_entropy" if part.final == "softmax" else "binary_cross_entropy",
            part.label_smoothing if isinstance(part, CrossEntropy) else 0.0,
            self.ops.upload(np.array(weights, self.ops.dtype)) if type(weights) is list else None,
            gamma=part.gamma if isinstance(part, Focal) else 0.0,
        )

    # ---- Scoring a batch ----

    def add(self, z: Array, targets: Array, weight: float, clock: Clock) -> Array:
        """Scores a batch, and returns ∂L/∂z with each sample counted at `weight`."""
        self.samples += z.shape[0]
        total = None
        for index, part in enumerate(self.parts):
            tally = Tally(self.totals[index : index + 1].reshape(TOTALS), clock, self.loss_scale)
            scale = weight * part.weight
            if isinstance(part, Dice):
                dz = self.ops.dice_loss(self.options[index], z, targets, scale, tally)
            elif part.built_in:
                dz = self._add_built_in(self.options[index], z, targets, scale, tally)
            else:
                dz = self._add_own(part, z, targets, scale, tally)
            total = dz if total is None else self.ops.add(total, dz)
        return total

    def _add_built_in(
        self, options: LossOptions, z: Array, targets: Array, weight: float, tally: Tally
    ) -> Array:
        averaged = self.loss.reduction == "mean"
        if targets.ndim == 3:  # a batch's mean over its pixels counts once for each of its samples
            weight *= z.shape[0] if averaged else 1
            return self.ops.pixel_loss(options, z, targets, weight, averaged, tally)
        rows = z.reshape(z.shape[0], -1)
        if self.loss.takes_pixels(self.outputs):
            rows = z.reshape(-1, z.shape[-1])
            targets = targets.reshape(rows.shape)
            weight /= self.pixels_each if averaged else 1
        return self.ops.loss(options, rows, targets, weight, tally).reshape(z.shape)

    def _add_own(self, loss: Loss, z: Array, targets: Array, weight: float, tally: Tally) -> Array:
        """It gets the last layer's output, even where another part of a sum applies that layer."""
        ops = self.ops
        if not self.ends_in_final:
            return self._run_own(loss, z, targets, weight, tally)
        if self.loss.final == "softmax":
            y = ops.softmax(z)
            return ops.softmax_backward(self._run_own(loss, y, targets, weight, tally), y)
        y = ops.activate("sigmoid", z)
        return ops.activate_backward("sigmoid", self._run_own(loss, y, targets, weight, tally), y)

    def _run_own(self, loss: Loss, y: Array, targets: Array, weight: float, tally: Tally) -> Array:
        """The user's methods get, and give back, arrays of `xp`. The backend does the rest."""
        ops = self.ops
        placeholder = ops.placeholder(y.shape)
        if placeholder is not None:
            return placeholder
        rows = y if targets.ndim == 3 else y.reshape(y.shape[0], -1)  # masks keep their maps
        targets = targets.reshape(rows.shape) if targets.ndim == 4 else targets
        output = ops.to_xp(y)
        target = ops.to_xp(ops.own_targets(targets, rows.shape[-1]).reshape(y.shape))
        with ops.running_layer(loss.kind):
            losses = loss.forward(output.copy(), target.copy(), ops.xp)
            _require_shape(losses, y.shape[:1], f"{loss.kind}: forward", "a loss for each sample")
            gradient = loss.backward(output.copy(), target.copy(), ops.xp)
            _require_shape(gradient, y.shape, f"{loss.kind}: backward", "a value for each output")
            dy = ops.own_loss(losses, gradient.reshape(rows.shape), rows, targets, weight, tally)
            return dy.reshape(y.shape)

    # ---- The score so far ----

    def download(self) -> list[float]:
        """The totals of `LossOps.loss`, for one part after another."""
        return self.ops.download(self.totals).ravel().tolist()

    def read(self, ranks: Sequence[list[float]] = ()) -> tuple[float, float, int]:
        """The loss, the accuracy, and the first step with no finite loss or 0.

        They are this meter's, or those of what several `ranks` have downloaded.
        """
        totals = np.reshape(ranks or [self.download()], (-1, len(self.parts), TOTALS))
        bad_step = int(min(filter(None, totals[..., 2].flat), default=0))
        losses, right, _, counts = totals.sum(axis=0).T.tolist()
        loss = 0.0
        for part, total, count in zip(self.parts, losses, counts, strict=True):
            by_pixel = part.takes_pixels(self.outputs) and not isinstance(part, Dice)
            terms = int(self._answers(part, count)) if by_pixel else self.samples
            loss += part.weight * total * part.per_sample(terms)
        # A user's own part cannot tell where yes begins.
        judge = next((index for index, part in enumerate(self.parts) if part.built_in), 0)
        answers = self._answers(self.parts[judge], counts[judge])
        return loss, right[judge] / answers if answers else 0.0, bad_step

    def _answers(self, part: Loss, count: float) -> float:
        """How many could be right, given the last total: labelled pixels, or unknown tags."""
        if len(self.outputs) != 3:
            return self.samples - count / math.prod(self.outputs)
        # Targets that are values have no pixel without one, and leave that total at 0.
        return count or self.samples * (self.pixels_each if part.gives_probabilities else 1)

    def reset(self, samples: int = 0, ranks: Sequence[list[float]] = ()) -> None:
        """Starts again: from nothing, or from the sum of what was downloaded earlier."""
        self.ops.write(self.totals, np.reshape(ranks, (-1, *self.totals.shape)).sum(axis=0))
        self.samples = samples


def _require_shape(result: Any, shape: Shape, method: str, meaning: str) -> None:
    found = getattr(result, "shape", None)
    if found != shape:
        what = f"a {type(result).__name__}" if found is None else f"shape {found}"
        what = "nothing" if result is None else what
        raise InputError(f"{method} must return {meaning}, an array of shape {shape}, not {what}.")
    if result.dtype.kind not in "biuf":
        raise InputError(f"{method} must return real numbers, not {result.dtype}.")
