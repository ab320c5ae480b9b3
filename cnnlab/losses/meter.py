"""A loss at work: its gradient for each batch, and the running score."""

import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from cnnlab.backends.base import Backend
from cnnlab.backends.types import Array, Clock, LossKind, LossOptions, Shape, Tally
from cnnlab.losses.functions import BinaryCrossEntropy, CrossEntropy, Loss
from cnnlab.support.errors import InputError


class LossMeter:
    """Computes a loss batch by batch, and keeps the score in the backend's memory.

    Reading the score makes a GPU's host wait, so that happens only on request.
    """

    def __init__(
        self,
        loss: Loss,
        ops: Backend,
        outputs: Shape,
        loss_scale: Array | None = None,
        units: Any = None,
    ) -> None:
        """With `units`, a mean and a std, a regression's outputs stand for standardised targets."""
        self.units = units
        self._units = None
        if units:
            each = [np.broadcast_to(values, outputs).ravel() for values in (units.mean, units.std)]
            self._units = ops.upload(np.array(each, ops.dtype))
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
        kind = cast(LossKind, self.loss.kind)
        options = LossOptions(kind, self.smoothing, self.class_weights, self._units)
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
            losses = loss.forward(output.copy(), target.copy(), ops.xp)
            _require_shape(losses, z.shape[:1], f"{loss.kind}: forward", "a loss for each sample")
            gradient = loss.backward(output.copy(), target.copy(), ops.xp)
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
