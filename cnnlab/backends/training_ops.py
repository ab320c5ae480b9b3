"""The ops that losses and optimizers are written in. The conventions stand in base.py."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from cnnlab.backends.types import (
    Array,
    Clock,
    LossOptions,
    Matrix,
    MuonOptions,
    Segment,
    Tally,
)


class LossOps(ABC):
    """A loss, its gradient and its running totals."""

    # What to multiply a loss by so that its gradients fit the precision: the first that does not
    # make them overflow. Only fp16 has too little range to do without.
    loss_factors: Sequence[float] = (1.0,)

    @abstractmethod
    def loss(
        self, options: LossOptions, outputs: Array, targets: Array, scale: float, tally: Tally
    ) -> Array:
        """scale · ∂(the sum of the samples' losses)/∂outputs. It also adds to `tally.totals`.

        `outputs` (N, K) are logits for the two cross-entropies. `targets` are values t (N, K), or
        int32 labels (N,) that stand for one-hot rows; where K = 1 the label is t itself.

        cross_entropy          −Σₖ cₖ ((1 − smoothing) tₖ + smoothing / K) ln softmax(outputs)ₖ
        binary_cross_entropy   −Σₖ cₖ tₖ ln σ(outputsₖ) + (1 − tₖ) ln(1 − σ(outputsₖ))
        quadratic              ½ Σₖ (outputsₖ − tₖ)²
        mse                    Σₖ (outputsₖ − tₖ)² / K
        mae                    Σₖ |outputsₖ − tₖ| / K

        The totals are three float64: the sum of the losses; the number of right answers; and the
        first step whose loss was not finite, or 0. A sample is right if its first largest output
        is at its first largest target. But where K = 1, or binary cross-entropy has values as
        targets, each output is a yes or no of its own, worth 1/K: right if (output > threshold)
        = (t > ½), the threshold being 0 for a logit and ½ for any other output.
        """

    @abstractmethod
    def pixel_loss(
        self,
        options: LossOptions,
        outputs: Array,
        masks: Array,
        scale: float,
        averaged: bool,
        tally: Tally,
    ) -> Array:
        """`loss` for outputs (N, H, W, K), with each pixel of the uint8 masks as a sample.

        Pixels that are IGNORED add nothing. The number of the others is added to a fourth total,
        and with `averaged` it divides the gradient.
        """

    @abstractmethod
    def target_values(self, targets: Array, classes: int) -> Array:
        """The values t (N, K) that `loss` takes these targets for, in `self.dtype`."""

    @abstractmethod
    def own_loss(
        self, losses: Any, gradient: Any, outputs: Array, targets: Array, scale: float, tally: Tally
    ) -> Array:
        """`loss`, where a user's code has computed the `xp` arrays losses (N,) and gradient (N, K).

        The gradient is scaled before it is rounded to the backend's precision. Right answers are
        counted as for the quadratic loss.
        """

    def new_loss_scale(self) -> Array | None:
        """The state with which a training run follows the best of the `loss_factors`, if needed.

        Given it as `loss_scale`, `loss` multiplies its gradient by the state's factor, and `clip`
        and the update divide by that again.
        """
        return None

    def adjust_loss_scale(self, loss_scale: Array, gradients: Array) -> None:
        """Comes before the update. After an overflow it lowers the factor, and cancels that."""
        raise NotImplementedError


class UpdateOps(ABC):
    """Each works in place on flat buffers, with lr = clock's lr · lr_factor."""

    @abstractmethod
    def clip(self, gradients: Array, max_norm: float, loss_scale: Array | None = None) -> None:
        """Multiplies the gradients by min(1, max_norm / (‖gradients‖ + 1e-6))."""

    @abstractmethod
    def sgd(
        self,
        weights: Array,
        gradients: Array,
        velocity: Array | None,
        segments: Sequence[Segment],
        clock: Clock,
        momentum: float,
        nesterov: bool,
        loss_scale: Array | None = None,
    ) -> None:
        """One step of torch.optim.SGD. `velocity` starts at 0, and is None without momentum."""

    @abstractmethod
    def adam(
        self,
        weights: Array,
        gradients: Array,
        mean: Array,
        square: Array,
        segments: Sequence[Segment],
        clock: Clock,
        betas: tuple[float, float],
        eps: float,
        decoupled: bool,
        loss_scale: Array | None = None,
    ) -> None:
        """Step number `clock.step` of torch.optim.Adam, or with `decoupled` of AdamW."""

    @abstractmethod
    def rmsprop(
        self,
        weights: Array,
        gradients: Array,
        square: Array,
        velocity: Array | None,
        segments: Sequence[Segment],
        clock: Clock,
        alpha: float,
        eps: float,
        momentum: float,
        loss_scale: Array | None = None,
    ) -> None:
        """One step of torch.optim.RMSprop. `velocity` is None without momentum."""

    @abstractmethod
    def muon(
        self,
        weights: Array,
        gradients: Array,
        velocity: Array,
        matrices: Sequence[Matrix],
        clock: Clock,
        options: MuonOptions,
        loss_scale: Array | None = None,
    ) -> None:
        """One step of optim.Muon for each matrix. Newton-Schulz runs in the backend's precision."""
