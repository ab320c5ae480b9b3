"""The safety net under the fused kernels: on a small block, they must match the plain ops.

The plain ops run on the host, in float64. They then need no compiling, and a fault of the card
cannot spoil both sides alike.
"""

from collections.abc import Callable, Iterator
from copy import copy
from enum import Enum
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from cnnlab.backends.base import Backend
from cnnlab.backends.block import (
    Activation,
    Affine,
    Block,
    Fused,
    Gradients,
    MaxPool,
    Norm,
    Shortcut,
    Stage,
)
from cnnlab.backends.cuda.conv import Convolutions
from cnnlab.backends.cuda.conv.verification import Plain
from cnnlab.backends.cuda.fused import fused_kernels
from cnnlab.backends.cuda.fused.affine import pool_constants
from cnnlab.backends.cuda.fused.norm import FoldedNorm
from cnnlab.backends.cuda.runtime import verification
from cnnlab.backends.cuda.runtime.gpu import Gpu
from cnnlab.backends.geometry import Geometry
from cnnlab.backends.layer_ops import PlainBlock
from cnnlab.backends.numpy import NumpyBackend
from cnnlab.backends.types import Array, Function
from cnnlab.support.errors import RunError

Mode = Literal["training", "after a convolution", "frozen", "inference"]

# The pool has more cells than a thread loads at once, and leaves a row and a column over.
_MAP = (27, 31)
_POOL = Geometry.of(_MAP, (2, 3), (2, 3), "valid")
_OVERLAPPING = Geometry.of(_MAP, (3, 3), (2, 2), (1, 1))
_ONE_CELL = Geometry.of(_MAP, (1, 1), (1, 1), "valid")

# Their bends lie at ±3 or 6, which a norm's output reaches only with a larger γ.
_GAINS: dict[Function | None, int] = {"relu6": 4, "hardswish": 4, "hardsigmoid": 4}


class Kind(Enum):
    """The families of fused kernels, by their names in a warning."""

    AFFINE = "affine"
    NORM = "batch norm"
    POOL_NORM = "max pool + batch norm"
    RESIDUAL = "batch norm + sum"
    FOLDED = "folded batch norm + sum"

    @classmethod
    def of(cls, block: Block) -> "Kind":
        match block.stages:
            case [*_, MaxPool(), Norm()] | [*_, MaxPool(), Norm(), Activation()]:
                return cls.POOL_NORM
        if block.find(Shortcut):
            return cls.RESIDUAL
        return cls.NORM if block.find(Norm) else cls.AFFINE


class Variant(NamedTuple):
    """All that decides which fused kernels a block runs, and what they are compiled with."""

    kind: Kind
    function: Function | None
    pool: bool = False  # whether one ends the block
    wide: bool = True  # whether a thread moves 16 bytes at a time (slices.cuh)
    overlapping: bool = False  # of that pool (winners.cuh)
    training: bool = True  # if not, its trial leaves out the kernels that only training needs

    @classmethod
    def of(cls, block: Block, pack: int) -> "Variant":
        """Activations are whole allocations, and so aligned. Only the channels decide the width."""
        activation = block.find(Activation)
        last = block.stages[-1]
        pool = last.geometry if isinstance(last, MaxPool) else None
        return cls(
            Kind.of(block),
            activation.function if activation else None,
            pool=pool is not None,
            wide=_channels(block) % pack == 0,
            overlapping=bool(pool_constants(pool)),
        )

    @property
    def name(self) -> str:
        pool = "overlapping max pool" if self.overlapping else "max pool"
        stages = [self.kind.value, self.function, pool if self.pool else None]
        words = [" + ".join(filter(None, stages))]
        if not self.wide:
            words.append("narrow")
        if not self.training:
            words.append("in inference")
        return " ".join(words)

    @property
    def modes(self) -> list[Mode]:
        """Those of its trial."""
        if not self.training:
            return ["inference"]
        with_norm: list[Mode] = [] if self.kind is Kind.AFFINE else ["training", "frozen"]
        return [*with_norm, "after a convolution", "inference"]


FOLDED = Variant(Kind.FOLDED, "relu", training=False)
"""It stands for all folded blocks. They differ only in what the convolutions' own trials cover."""


def _channels(block: Block) -> int:
    """Those of the block's output."""
    for stage in block.stages:
        match stage:
            case Affine():
                return len(stage.w)
            case Norm():
                return len(stage.beta)
    raise ValueError("a block without parameters has no channels of its own")


def fused_difference(gpu: Gpu, variant: Variant) -> float:
    """`difference` for the fused kernels. The tuned convolutions have trials of their own."""
    small = copy(gpu)
    small.multiprocessors = 2  # so that each thread walks down many rows, as in real use
    convolutions = Convolutions(Plain(small))

    def make(block: Block) -> Fused | None:
        fused = fused_kernels(convolutions, block)
        return FoldedNorm(convolutions, block, fused) if fused and variant == FOLDED else fused

    return difference(small, variant, make)


def difference(gpu: Gpu, variant: Variant, make: Callable[[Block], Any]) -> float:
    """The largest relative difference from the plain ops of the Fused that `make` builds.

    The rounding of a result to 16 bits does not count. If a result is NaN, so is this.
    """
    host = NumpyBackend("fp64")
    differences = []
    for mode in variant.modes:
        trial = BlockTrial(variant, mode)
        on_gpu = trial.block(gpu)
        found = trial.run(gpu, make(on_gpu), on_gpu)
        with host.working():
            on_host = trial.block(host)
            expected = trial.run(host, PlainBlock(host, on_host), on_host)
            for ours, right in zip(found, expected, strict=True):
                rounding = gpu.real.epsilon / 2 if ours.dtype == gpu.real.dtype else 0
                error = np.abs(gpu.download(ours) - right) - rounding * np.abs(right)
                differences.append(np.max(error, initial=0) / np.abs(right).max())
    return float(np.max(differences))


class BlockTrial:
    """Its inputs are eighths, which every format holds exactly, and its convolution only copies.

    So both sides see the same values, and agree on each pool's winner and on each ReLU's sign.
    """

    def __init__(self, variant: Variant, mode: Mode) -> None:
        self.variant = variant
        self.mode = mode
        self.channels = 40 if variant.wide else 35  # just past a block's 32
        # Enough rows, after any pool, for every thread to reach its unrolled loop. In training the
        # norm also gets more than a SMALL_MAP, and after a convolution it gets less.
        pools = variant.pool or variant.kind is Kind.POOL_NORM
        samples = {"training": 16 if variant.kind is Kind.POOL_NORM else 4 if pools else 3}
        samples["frozen"] = 4 if pools else 1
        self.shape = (samples.get(mode, 1), *_MAP, self.channels)

    def block(self, ops: Backend | Gpu) -> Block:
        variant = self.variant
        pool = MaxPool(_OVERLAPPING if variant.overlapping else _POOL)
        stages: list[Stage] = []
        if self.mode == "after a convolution" or variant.kind in (Kind.AFFINE, Kind.FOLDED):
            w = np.eye(self.channels, dtype=ops.dtype)[:, None, None]
            b = np.linspace(-1, 1, self.channels, dtype=ops.dtype)
            bias = ops.upload(b) if variant.kind is Kind.FOLDED else None
            stages.append(Affine(ops.upload(w), bias, None, None, _ONE_CELL))
        if variant.kind is Kind.POOL_NORM:
            stages.append(pool)
        if variant.kind is not Kind.AFFINE:
            stages.append(self._norm(ops))
        if variant.kind in (Kind.RESIDUAL, Kind.FOLDED):
            stages.append(Shortcut())
        if variant.function:
            stages.append(Activation(variant.function, slope=0.25))
        if variant.pool:
            stages.append(pool)
        return Block(tuple(stages))

    def _norm(self, ops: Backend | Gpu) -> Norm:
        rng = np.random.default_rng(0)
        channels = self.channels
        signs = np.array([rng.choice([-1, 1], channels) for _ in range(3)] + [[1] * channels])
        values = (rng.uniform(0.5, 1, signs.shape) * signs).astype(np.float32)
        values[0] *= _GAINS.get(self.variant.function, 1)
        gamma, beta, mean, variance = (ops.upload(row.astype(ops.dtype)) for row in values)
        frozen = self.mode == "frozen"
        dgamma, dbeta = (None if frozen else ops.zeros((channels,)) for _ in range(2))
        return Norm(gamma, beta, dgamma, dbeta, mean, variance, momentum=0.25, eps=0.125)

    def run(self, ops: Backend | Gpu, fused: Fused, block: Block) -> Iterator[Array]:
        """All that the block computes, forward and backward."""
        rng = np.random.default_rng(1)
        training = self.mode != "inference"

        def eighths(shape: tuple[int, ...]) -> Array:
            values = rng.integers(-12, 17, shape) / 8
            return ops.upload(ops.real.encode(values) if isinstance(ops, Gpu) else values)

        x = eighths(self.shape)
        shortcut = eighths(self.shape) if block.find(Shortcut) else None
        y, saved = fused.forward(x, training, learning=True, shortcut=shortcut)
        yield y
        if not training:
            return
        gradients = fused.backward(eighths(y.shape), saved, need_dx=True)
        yield from (gradient for gradient in gradients if gradient is not None)
        norm = block.find(Norm)
        if norm and self.mode != "frozen":
            yield from (norm.dgamma, norm.dbeta, norm.running_mean, norm.running_var)


class Verified(Fused):
    """`fast` if its kernels pass their trial on this card, and otherwise `plain`.

    The plain ops share some code with the fused kernels, so they may be wrong as well. Before they
    take over, `plain_difference` gives them the same trial.
    """

    def __init__(
        self,
        gpu: Gpu,
        variant: Variant,
        fast: Fused,
        plain: Fused,
        plain_difference: Callable[[Variant], float],
    ) -> None:
        self.gpu = gpu
        self.variant = variant
        self.fast = fast
        self.plain = plain
        self._plain_difference = plain_difference

    def forward(
        self, x: Array, training: bool, learning: bool, shortcut: Array | None = None
    ) -> tuple[Array, Any]:
        return self._chosen(training).forward(x, training, learning, shortcut)

    def forward_frozen(self, x: Array, shortcut: Array | None = None) -> Array:
        """That is inference, which keeps nothing and can fold a norm."""
        y, _ = self.forward(x, False, False, shortcut)
        return y

    def backward(
        self, dy: Array, saved: Any, need_dx: bool, plus: Array | None = None
    ) -> Gradients:
        return self._chosen(training=True).backward(dy, saved, need_dx, plus)

    def _chosen(self, training: bool) -> Fused:
        variant = self.variant if training else self.variant._replace(training=False)
        name = f"fused kernel ({self.gpu.precision} {variant.name})"
        trial = partial(self._trial, variant, name)
        passed = verification.passes(self.gpu, name, trial, ["conv_plain.plain_forward"])
        return self.fast if passed else self.plain

    def _trial(self, variant: Variant, name: str) -> float:
        found = fused_difference(self.gpu, variant)
        most = verification.TOLERANCE
        if not (found <= most or self._plain_difference(variant) <= most):
            raise RunError(
                f"the {name} gives WRONG ANSWERS on the {self.gpu.device.name}, and so do the "
                "plain ops. Use backend numpy, and please report this, with the output of "
                "`cnnlab doctor`."
            )
        return found
