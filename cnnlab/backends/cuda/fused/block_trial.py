"""A small block on which the fused kernels can be compared with the plain ops.

The plain ops run on the host, in float64. They then need no compiling, and a fault of the card
cannot spoil both sides alike.
"""

from collections.abc import Callable, Iterator
from copy import copy
from typing import Literal, NamedTuple

import numpy as np

from cnnlab.backends.base import Array, Backend, Function
from cnnlab.backends.block import Affine, Block, Fused, Norm
from cnnlab.backends.cuda.conv.convolutions import ConvOps
from cnnlab.backends.geometry import Geometry
from cnnlab.backends.numpy import NumpyBackend
from cnnlab.backends.plain_block import PlainBlock

Mode = Literal["training", "after a convolution", "frozen", "inference"]

# The pool has more cells than a thread loads at once, and leaves a row and a column over.
_MAP = (27, 31)
_POOL = Geometry.of(_MAP, (2, 3), (2, 3), "valid")
_ONE_CELL = Geometry.of(_MAP, (1, 1), (1, 1), "valid")


class Variant(NamedTuple):
    """All that decides which fused kernels a block runs, and what they are compiled with."""

    norm: bool
    function: Function | None
    pool: bool = False
    pool_first: bool = False
    residual: bool = False
    wide: bool = True  # whether a thread moves 16 bytes at a time (slices.py)

    @classmethod
    def of(cls, block: Block, wide: bool) -> "Variant":
        norm, pool = block.norm is not None, block.pool is not None
        return cls(norm, block.function, pool, block.pool_first, block.residual, wide)

    @property
    def name(self) -> str:
        stages = [
            ("affine", not self.norm),
            ("max pool", self.pool_first),
            ("batch norm", self.norm),
            ("sum", self.residual),
            (str(self.function), self.function is not None),
            ("max pool", self.pool and not self.pool_first),
        ]
        name = " + ".join(stage for stage, is_there in stages if is_there)
        return name if self.wide else f"{name} narrow"


def difference(gpu: ConvOps, variant: Variant, make: Callable[[ConvOps, Block], Fused]) -> float:
    """The largest relative difference from the plain ops of what `make` builds, in any mode.

    The rounding of a result to 16 bits does not count. If a result is NaN, so is this.
    """
    small, host = _small(gpu), NumpyBackend("fp64")
    modes: list[Mode] = ["training", "frozen"] if variant.norm else []
    differences = []
    for mode in [*modes, "after a convolution", "inference"]:
        trial = BlockTrial(variant, mode)
        found = trial.run(small, make(small, block := trial.block(small)), block)
        with host.working():
            expected = trial.run(host, PlainBlock(host, block := trial.block(host)), block)
            for ours, right in zip(found, expected, strict=True):
                rounding = gpu.real.epsilon / 2 if ours.dtype == gpu.real.dtype else 0
                error = np.abs(gpu.download(ours) - right) - rounding * np.abs(right)
                differences.append(np.max(error, initial=0) / np.abs(right).max())
    return float(np.max(differences))


def _small(gpu: ConvOps) -> ConvOps:
    """The same backend with few blocks, so that each thread walks down many rows as in real use.

    Its convolutions are the plain ones: the tuned ones have trials of their own.
    """
    small = copy(gpu)
    small.multiprocessors, small.products = 2, gpu.products.plain  # type: ignore[assignment]
    return small


class BlockTrial:
    """Its inputs are eighths, which every format holds exactly, and its convolution only copies.

    So both sides see the same values, and agree on each pool's winner and on each ReLU's sign.
    """

    def __init__(self, variant: Variant, mode: Mode) -> None:
        self.variant, self.mode = variant, mode
        self.channels = 40 if variant.wide else 35  # just past a block's 32
        # Enough rows, after any pool, for every thread to reach its unrolled loop.
        samples = 4 if variant.pool and variant.norm and mode in ("training", "frozen") else 1
        self.shape = (samples, *_MAP, self.channels)

    def block(self, ops: Backend) -> Block:
        variant, rng, channels = self.variant, np.random.default_rng(0), self.channels
        affine = norm = None
        if self.mode == "after a convolution" or not variant.norm:
            w = np.eye(channels, dtype=ops.dtype).reshape(channels, 1, 1, channels)
            affine = Affine(ops.upload(w), None, None, None, _ONE_CELL)
        if variant.norm:
            signs = np.array([rng.choice([-1, 1], channels) for _ in range(3)] + [[1] * channels])
            values = (rng.uniform(0.5, 1, signs.shape) * signs).astype(np.float32)
            gamma, beta, mean, variance = (ops.upload(row.astype(ops.dtype)) for row in values)
            frozen = self.mode == "frozen"
            dgamma, dbeta = (None if frozen else ops.zeros((channels,)) for _ in range(2))
            norm = Norm(gamma, beta, dgamma, dbeta, mean, variance, momentum=0.25, eps=0.125)
        return Block(
            *(affine, norm, variant.function, 0.25, _POOL if variant.pool else None),
            pool_first=variant.pool_first,
            residual=variant.residual,
        )

    def run(self, ops: Backend, fused: Fused, block: Block) -> Iterator[Array]:
        """All that the block computes, forward and backward."""
        rng, training = np.random.default_rng(1), self.mode != "inference"

        def eighths(shape: tuple[int, ...]) -> Array:
            values = rng.integers(-12, 17, shape) / 8
            return ops.upload(ops.real.encode(values) if isinstance(ops, ConvOps) else values)

        x = (eighths(self.shape), eighths(self.shape)) if block.residual else eighths(self.shape)
        y, saved = fused.forward(x, training, learning=True)
        yield y
        if training:
            dx = fused.backward(eighths(y.shape), saved, need_dx=True)
            yield from dx if isinstance(dx, tuple) else [dx]
        if training and (norm := block.norm) and norm.dbeta is not None:
            yield from (norm.dgamma, norm.dbeta, norm.running_mean, norm.running_var)
