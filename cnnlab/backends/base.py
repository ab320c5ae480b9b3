"""The ops that a backend provides. Layers, losses and optimizers are written against these alone.

They come in five interfaces, which `Backend` joins:

Machine     the hardware and its memory
BatchOps    gathering and augmenting
LayerOps    each layer's forward and backward pass; it is the longest, and stands in layer_ops.py
LossOps     the losses
UpdateOps   the optimizers

Conventions:

- Arrays are contiguous, and images are N×H×W×C. Above the backend, code may use an array's
  `shape`, `dtype` and `reshape`, and slice its first axis; everything else is an op.
- An op returns its result and leaves its inputs alone. The exceptions say so: the gradient of a
  parameter is written into its place in the flat buffer (`dw`, `db`, …), and state is updated.
- Activations and their gradients are in the backend's `precision`. Where that has 16 bits, they
  come only from `gather_inputs` and from other ops, and `download` gives them as float32.
- A sum always runs in the same order, so the same inputs give the same bits.
- NaN travels through every op, so that a diverged run shows in its loss.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from cnnlab.backends.augmentation import Augment
from cnnlab.backends.block import Block, Fused
from cnnlab.backends.geometry import Pair
from cnnlab.backends.layer_ops import LayerOps
from cnnlab.backends.types import (
    Array,
    Clock,
    LossOptions,
    Matrix,
    MuonOptions,
    Replay,
    Segment,
    Shape,
    Tally,
    Tick,
    Tuning,
)
from cnnlab.support.cluster import Cluster


class Machine(ABC):
    """The hardware and its memory."""

    name: str  # "numpy" or "cuda"
    precision: str  # the one in use, such as "fp32"; never "mixed"
    dtype: np.dtype  # of parameters, their gradients, statistics and targets

    # How many values of a large set to upload at once for inference. Each upload makes a GPU wait.
    slab_values = 1 << 25
    records = False  # whether it can note which ops some work asks for, and run none of them

    @abstractmethod
    def describe(self) -> str:
        """The hardware in a few words, such as "2 threads" or the GPU's name."""

    @abstractmethod
    def memory_limit(self) -> int | None:
        """The bytes that arrays could take up, or None if the system does not say."""

    def working(self) -> AbstractContextManager[object]:
        """Surrounds a run of ops, for a backend that has something to set up and restore."""
        return nullcontext()

    def release(self) -> None:
        """Gives back any memory that it keeps ready for more work of the same kind."""
        return

    @abstractmethod
    def zeros(self, shape: Shape, dtype: DTypeLike | None = None) -> Array:
        """A new array, of `self.dtype` by default."""

    @abstractmethod
    def upload(self, values: np.ndarray) -> Array:
        """The values, with their dtype, for ops to read. It may share their memory."""

    @abstractmethod
    def download(self, array: Array) -> np.ndarray:
        """A copy as a NumPy array, once all earlier ops have finished."""

    def join_batches(self, batches: Sequence[Array]) -> Array:
        """Activations (Nᵢ, …) as one array (Σ Nᵢ, …), so that one download can fetch them all."""
        return self.upload(np.concatenate([self.download(batch) for batch in batches]))

    @abstractmethod
    def write(self, array: Array, values: np.ndarray) -> None:
        """Overwrites `array` with values of the same shape, cast to its dtype."""

    @abstractmethod
    def clock(self, tick: Tick) -> Clock:
        """Puts `tick` where ops can read it. It holds until the next call."""

    def advance(self, clock: Clock, samples: int) -> Clock:
        """Moves the clock's position on. Only the clock that is returned holds."""
        return clock._replace(position=clock.position + samples)

    def all_finite(self, arrays: Sequence[Array]) -> bool:
        """Whether these arrays of `self.dtype` hold no NaN and no infinity."""
        return all(np.isfinite(self.download(array)).all() for array in arrays)

    def replayer(self) -> Replay:
        """A way to repeat work. A backend may record the ops of one call, and replay them.

        So work with the same key must ask for the same ops on the same arrays, and must not
        upload, download or write. Its Python code may run any number of times, or not at all.
        """
        return lambda key, work: work()

    def scratch_bytes(self, work: Callable[[], object]) -> int:
        """The memory that the arrays of `work` take, which has no effect here. See `records`."""
        raise NotImplementedError

    def tune(self, work: Callable[[], None], tuning: Tuning) -> dict[str, str]:
        """Chooses how to compute the convolutions of `work`, which has no effect here.

        It returns the choices, in the form that `tuning.known` takes.
        """
        return {}

    def connect(self, cluster: Cluster) -> Callable[[Array], None]:
        """A function that replaces a flat array by its sum over the ranks. All must ask at once."""
        return cluster.add_up

    # ---- For a user's own layer, loss or optimizer ----

    @property
    def xp(self) -> Any:
        """NumPy, or a library like it whose arrays are in this backend's memory."""
        return np

    def placeholder(self, shape: Shape) -> Array | None:
        """While the backend only notes which ops are asked for, this stands for its result."""
        return None

    def to_xp(self, array: Array) -> Any:
        """As an `xp` array of `self.dtype`. It shares the memory of one that has that type."""
        return array

    def from_xp(self, values: Any) -> Array:
        """Any `xp` array, as activations for the ops."""
        return np.require(values, self.dtype, ["C_CONTIGUOUS", "ALIGNED", "ENSUREARRAY"])

    def changed(self, array: Array) -> None:
        """`xp` has written to the array, so whatever the backend has made from it is outdated."""
        return

    def running_layer(self, name: str) -> AbstractContextManager[object]:
        """Surrounds the layer's own code, so that a backend can explain the errors it causes."""
        return nullcontext()


class BatchOps(Machine):
    """Gathers each batch from a data set in the machine's memory, and augments it."""

    def stream(self, values: np.ndarray, rows: int) -> Array:
        """Like `upload`, but only to gather from. It may hold just a few times `rows` rows."""
        return self.upload(values)

    def fetch(self, streamed: Array, rows: np.ndarray, position: int) -> None:
        """Brings in the next rows to gather: those in the order from `position` on.

        `position` is a multiple of the rows that `stream` was given.
        """
        return  # the default `stream` has uploaded them all

    @abstractmethod
    def gather_inputs(
        self,
        inputs: Array,
        order: Array,
        count: int,
        clock: Clock,
        scale: Array,
        offset: Array,
        augment: Augment | None,
        key: int = 0,
    ) -> Array:
        """inputs[order[position : position + count]] · scale + offset, augmented with that `key`.

        `inputs` is uint8 or `self.dtype`, images or vectors, and may exceed 2³¹ values. `order`
        is int32. `scale` and `offset` have a value for each index of the last axis.
        """

    @abstractmethod
    def gather_targets(self, targets: Array, order: Array, count: int, clock: Clock) -> Array:
        """targets[order[position : position + count]]: int32 labels (N,) or values (N, …)."""

    @abstractmethod
    def gather_masks(
        self, masks: Array, order: Array, count: int, clock: Clock, augment: Augment, key: int
    ) -> Array:
        """The same for uint8 masks (N, H, W), which move as `gather_inputs` moves their images."""

    @abstractmethod
    def mix(
        self,
        batch: Array,
        order: Array,
        clock: Clock,
        augment: Augment,
        key: int,
        shares: Array,
        size: Pair,
    ) -> Array:
        """Mixup and cutmix for a gathered batch of images, masks or target values (N, K).

        `shares` are those of `augment.mixing_table()`, and `size` is the images'.
        """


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

        cross_entropy          −w Σₖ ((1 − smoothing) tₖ + smoothing / K) ln softmax(outputs)ₖ,
                               with the sample's weight w = Σₖ cₖ tₖ / Σₖ tₖ, or 1 if Σₖ tₖ = 0
        binary_cross_entropy   −Σₖ cₖ tₖ ln σ(outputsₖ) + (1 − tₖ) ln(1 − σ(outputsₖ))
        quadratic              ½ Σₖ (outputsₖ − tₖ)²
        mse                    Σₖ (outputsₖ − tₖ)² / K
        mae                    Σₖ |outputsₖ − tₖ| / K

        With `gamma`, each ln p of a cross-entropy is multiplied by (1 − p)ᵞ. In the binary one, a
        target of NaN is not known: it has no term, and its answer is not right.

        With `units`, the last three give the gradient for the targets (t − mean) / std,
        but add to the totals the loss of outputs · std + mean against t.

        The totals are four float64: the sum of the losses; the number of right answers; the first
        step whose loss was not finite, or 0; and the number of targets that are not known.

        A sample is right if its first largest output is at its first largest target. But where
        K = 1, or binary cross-entropy has values as targets, each output is a yes or no of its
        own, worth 1/K: right if (output > threshold) = (t > ½), the threshold being 0 for a logit
        and ½ for any other output.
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

        Pixels that are IGNORED add nothing. The number of the others is added to the fourth
        total, and with `averaged` it divides the gradient.
        """

    @abstractmethod
    def dice_loss(
        self, options: LossOptions, outputs: Array, targets: Array, scale: float, tally: Tally
    ) -> Array:
        """`loss` with the formula of losses.Dice, for logits (N, H, W, K). Each image is a sample.

        `targets` are uint8 masks, or values like the outputs. `options.kind` names the
        cross-entropy whose probabilities it takes. Pixels are counted as `pixel_loss` counts them.
        """

    @abstractmethod
    def target_values(self, targets: Array, classes: int) -> Array:
        """The values t (N, K) that `loss` takes these targets for, in `self.dtype`."""

    @abstractmethod
    def own_targets(self, targets: Array, classes: int) -> Array:
        """The same, and (N, H, W, K) for masks, with 0 for an IGNORED pixel and for NaN."""

    @abstractmethod
    def own_loss(
        self, losses: Any, gradient: Any, outputs: Array, targets: Array, scale: float, tally: Tally
    ) -> Array:
        """`loss`, where a user's code has computed the `xp` arrays losses (N,) and gradient (N, K).

        The gradient is scaled before it is rounded to the backend's precision, and is 0 where a
        target is NaN. Right answers are counted as for the quadratic loss. With masks, it and the
        outputs are (N, H, W, K), and pixels are left out and counted as in `pixel_loss`.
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

    def unscale(self, loss_scale: Array) -> float:
        """After that, what to multiply the gradients by, or 0 if cancelled. The host waits."""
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


class Backend(BatchOps, LayerOps, LossOps, UpdateOps, Machine):
    """See the module's docstring. The formulas stand with the layers, losses and optimizers."""

    def note(self) -> str:
        """Such as "numpy in fp32 (AVX2 kernels, 8 threads)"."""
        return f"{self.name} in {self.precision} ({self.describe()})"

    def unfused(self) -> "Backend":
        """The backend for `fuse: false`, which works on the same arrays."""
        return self

    def fuse(self, block: Block, training: bool = True) -> Fused | None:
        """A faster way to compute the block than op by op, if this backend has one.

        Without `training`, the caller promises to run it only for inference.
        """
        return None
