"""The ops that layers are written in, and a block in those ops. The conventions are in base.py."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from math import prod
from typing import Any, Literal

from cnnlab.backends.block import (
    Activation,
    Affine,
    Block,
    Fused,
    Gradients,
    MaxPool,
    Norm,
    Shortcut,
)
from cnnlab.backends.geometry import Geometry
from cnnlab.backends.types import (
    KEEPS_OUTPUT,
    Array,
    Clock,
    Function,
)


class LayerOps(ABC):
    """Each layer's forward and backward pass. The formulas stand with the layers."""

    # ---- Convolution and dense layers ----

    @abstractmethod
    def conv(self, x: Array, w: Array, b: Array | None, geometry: Geometry) -> Array:
        """x (N, H, W, C) correlated with w (K, R, S, C / groups), plus b (K,): y (N, P, Q, K)."""

    @abstractmethod
    def conv_backward(
        self,
        dy: Array,
        x: Array,
        w: Array,
        geometry: Geometry,
        dw: Array | None,
        db: Array | None,
        need_dx: bool,
    ) -> Array | None:
        """Writes `dw` and `db` where given, and returns dx if it is needed."""

    @abstractmethod
    def conv_transpose(self, x: Array, w: Array, b: Array | None, geometry: Geometry) -> Array:
        """The dx that `conv_backward` gives for dy = x, plus b along the last axis."""

    def sum_channels(self, x: Array, out: Array) -> None:
        """Writes the sum over all but x's last axis to a parameter's gradient."""
        self.blend(out, 0, self.moments(x)[0], prod(x.shape[:-1]))

    @abstractmethod
    def dense(self, x: Array, w: Array, b: Array | None) -> Array:
        """x (N, C) times the transpose of w (K, C), plus b (K,): y (N, K)."""

    @abstractmethod
    def dense_backward(
        self, dy: Array, x: Array, w: Array, dw: Array | None, db: Array | None, need_dx: bool
    ) -> Array | None:
        """Writes `dw` and `db` where given, and returns dx if it is needed."""

    # ---- Pooling. Every window holds at least one cell of the input. ----

    @abstractmethod
    def max_pool(self, x: Array, geometry: Geometry) -> tuple[Array, Array]:
        """(y, winners). `winners` records each window's first largest cell, in a private form."""

    @abstractmethod
    def max_pool_backward(self, dy: Array, winners: Array, geometry: Geometry) -> Array: ...

    @abstractmethod
    def avg_pool(self, x: Array, geometry: Geometry) -> Array:
        """The mean of each window's cells, not counting padding."""

    @abstractmethod
    def avg_pool_backward(self, dy: Array, geometry: Geometry) -> Array: ...

    # ---- Upsampling ----

    @abstractmethod
    def upsample(self, x: Array, factor: int, bilinear: bool) -> Array: ...

    @abstractmethod
    def upsample_backward(self, dy: Array, factor: int, bilinear: bool) -> Array: ...

    # ---- Batch normalisation. The last axis is the channel; the others are summed over. ----

    @abstractmethod
    def moments(self, x: Array) -> tuple[Array, Array]:
        """Each channel's mean and biased variance, accurate even if the mean dwarfs the spread."""

    @abstractmethod
    def blend(self, target: Array, keep: float, source: Array, take: float) -> None:
        """Updates target ← keep · target + take · source. With keep = 0, target is not read."""

    def statistics(
        self, x: Array, norm: Norm, training: bool, learning: bool
    ) -> tuple[Array, Array, bool]:
        """The mean and variance to normalise x with, and whether they are x's own.

        While `learning`, x's own also move the running averages.
        """
        m = prod(x.shape[:-1])
        if not norm.from_batch(training, m):
            return norm.running_mean, norm.running_var, False
        mean, variance = self.moments(x)
        if learning:
            self.remember(norm, mean, variance, m)
        return mean, variance, True

    def remember(self, norm: Norm, mean: Array, variance: Array, m: int) -> None:
        """Moves the running averages towards the statistics of a batch with m values a channel.

        running_mean ← (1 − momentum) running_mean + momentum · mean
        running_var  ← (1 − momentum) running_var  + momentum · variance · m / (m − 1)
        """
        keep = 1 - norm.momentum
        unbiased = m / (m - 1)
        self.blend(norm.running_mean, keep, mean, norm.momentum)
        self.blend(norm.running_var, keep, variance, norm.momentum * unbiased)

    @abstractmethod
    def normalize(
        self, x: Array, mean: Array, variance: Array, gamma: Array | None, beta: Array, eps: float
    ) -> Array:
        """γ (x − mean) / √(variance + eps) + β. No γ means 1."""

    @abstractmethod
    def normalize_backward(
        self,
        dy: Array,
        x: Array,
        mean: Array,
        variance: Array,
        gamma: Array | None,
        eps: float,
        from_batch: bool,
        dgamma: Array | None,
        dbeta: Array | None,
    ) -> Array:
        """Writes `dgamma` and `dbeta` where given, and returns dx.

        `from_batch` says that mean and variance are x's own, so that the gradient passes through
        them too.
        """

    # ---- Normalisation within a sample ----

    @abstractmethod
    def group_norm(
        self, x: Array, groups: int, gamma: Array, beta: Array, eps: float
    ) -> tuple[Array, Any]:
        """(γ x̂ + β, the statistics in a private form) for x (N, L, C), with γ and β (C,).

        x̂ has mean 0 and variance 1 over the L × C / groups values of each sample and group. That
        is accurate even if the mean dwarfs the spread. Layer norm is the case L = groups = 1.
        """

    @abstractmethod
    def group_norm_backward(
        self,
        dy: Array,
        x: Array,
        groups: int,
        statistics: Any,
        gamma: Array,
        dgamma: Array | None,
        dbeta: Array | None,
    ) -> Array:
        """Writes `dgamma` and `dbeta` where given, and returns dx."""

    # ---- Element by element, or along the last axis ----

    @abstractmethod
    def activate(self, function: Function, x: Array, slope: float = 0.0) -> Array:
        """φ(x). `slope` is leaky_relu's."""

    @abstractmethod
    def activate_backward(
        self, function: Function, dy: Array, kept: Array, slope: float = 0.0
    ) -> Array:
        """dy · φ′(x). `kept` is y = φ(x) where KEEPS_OUTPUT says so, and otherwise x."""

    @abstractmethod
    def softmax(self, x: Array) -> Array: ...

    @abstractmethod
    def softmax_backward(self, dy: Array, y: Array) -> Array: ...

    def probabilities(self, function: Literal["softmax", "sigmoid"], z: Array) -> Array:
        """That function of the logits, in `self.dtype`: for the user, not for another op."""
        return self.softmax(z) if function == "softmax" else self.activate(function, z)

    @abstractmethod
    def scale(self, x: Array, factor: float) -> Array: ...

    @abstractmethod
    def add(self, a: Array, b: Array) -> Array: ...

    @abstractmethod
    def scale_channels(self, x: Array, w: Array) -> Array:
        """x times the parameter w (C,), along the last axis."""

    @abstractmethod
    def scale_channels_backward(self, dy: Array, x: Array, w: Array, dw: Array | None) -> Array:
        """Writes `dw` where given, and returns dx. Only `dw` needs x."""

    @abstractmethod
    def gate(self, x: Array, g: Array) -> Array:
        """x · g, where the activations g have the shape of x, or are (N, C) for x (N, H, W, C)."""

    @abstractmethod
    def gate_backward(self, dy: Array, x: Array, g: Array) -> tuple[Array, Array]:
        """(dx, dg)"""

    def excitation_backward(
        self, dy: Array, x: Array, g: Array, back: Callable[[Array], Array]
    ) -> Array:
        """dx for a gate whose g (N, C) was made from the means of x (N, H, W, C) over its map.

        back(dg) gives the gradient of those means.
        """
        direct, dg = self.gate_backward(dy, x, g)
        dmeans = back(dg).reshape(x.shape[0], 1, 1, -1)
        size = x.shape[1], x.shape[2]
        whole_map = Geometry.of(size, size, (1, 1), "valid")
        return self.add(direct, self.avg_pool_backward(dmeans, whole_map))

    @abstractmethod
    def concat(self, parts: Sequence[Array]) -> Array:
        """The parts, joined along their last axis."""

    @abstractmethod
    def split(self, x: Array, widths: Sequence[int]) -> list[Array]:
        """The parts of those widths that `concat` would join into x."""

    @abstractmethod
    def product(self, x: Array, group: int) -> Array:
        """The product of each run of `group` values along the last axis."""

    @abstractmethod
    def product_backward(self, dy: Array, x: Array, group: int) -> Array: ...

    @abstractmethod
    def dropout(
        self, x: Array, rate: float, key: int, clock: Clock, whole_samples: bool = False
    ) -> Array:
        """x / (1 − rate) where kept, else 0.

        Value j of sample i is kept if random_bits(sample_key, j) ≥ int(rate · 2³²), where
        sample_key = random_bits(random_bits(key, epoch), position + i). With `whole_samples`, all
        of a sample's values share the fate of its first.
        """


# ---- A block computed op by op, on any backend: what every fused version of it must equal ----

Backward = Callable[[Array], Array]
"""Takes the gradient of a stage's output, and gives that of its input."""


class PlainBlock(Fused):
    """Each stage returns its output and its Backward. The formulas stand with the layers."""

    def __init__(self, ops: LayerOps, block: Block) -> None:
        self.ops = ops
        self.block = block

    def forward(
        self, x: Array, training: bool, learning: bool, shortcut: Array | None = None
    ) -> tuple[Array, list[Backward]]:
        backwards = []
        for stage in self.block.stages:
            match stage:
                case Affine():
                    x, backward = self._affine(x, stage)
                case Norm():
                    x, backward = self._norm(x, stage, training, learning)
                case Activation():
                    x, backward = self._activate(x, stage)
                case MaxPool():
                    x, backward = self._pool(x, stage.geometry)
                case Shortcut():
                    x, backward = self._add(x, shortcut)
            backwards.append(backward)
        return x, backwards

    def backward(
        self, dy: Array, saved: list[Backward], need_dx: bool, plus: Array | None = None
    ) -> Gradients:
        dshortcut = None
        for stage, backward in zip(reversed(self.block.stages), reversed(saved), strict=True):
            if isinstance(stage, Shortcut):
                dshortcut = dy  # both terms of a sum get its gradient
            dy = backward(dy)
        if plus is not None:
            dy = self.ops.add(dy, plus)
        return Gradients(dy if need_dx else None, dshortcut)

    def _affine(self, x: Array, a: Affine) -> tuple[Array, Backward]:
        ops = self.ops
        geometry = a.geometry
        if geometry is None:
            y = ops.dense(x, a.w, a.b)
            return y, lambda dy: ops.dense_backward(dy, x, a.w, a.dw, a.db, True)
        y = ops.conv(x, a.w, a.b, geometry)
        return y, lambda dy: ops.conv_backward(dy, x, a.w, geometry, a.dw, a.db, True)

    def _norm(self, x: Array, norm: Norm, training: bool, learning: bool) -> tuple[Array, Backward]:
        mean, variance, from_batch = self.ops.statistics(x, norm, training, learning)
        y = self.ops.normalize(x, mean, variance, norm.gamma, norm.beta, norm.eps)
        settings = (norm.gamma, norm.eps, from_batch, norm.dgamma, norm.dbeta)
        return y, lambda dy: self.ops.normalize_backward(dy, x, mean, variance, *settings)

    def _activate(self, x: Array, phi: Activation) -> tuple[Array, Backward]:
        y = self.ops.activate(phi.function, x, phi.slope)
        kept = y if KEEPS_OUTPUT[phi.function] else x
        return y, lambda dy: self.ops.activate_backward(phi.function, dy, kept, phi.slope)

    def _pool(self, x: Array, geometry: Geometry) -> tuple[Array, Backward]:
        y, winners = self.ops.max_pool(x, geometry)
        return y, lambda dy: self.ops.max_pool_backward(dy, winners, geometry)

    def _add(self, x: Array, shortcut: Array) -> tuple[Array, Backward]:
        return self.ops.add(x, shortcut), lambda dy: dy
