"""A block computed op by op, on any backend: what every fused version of it must equal."""

from collections.abc import Callable

from cnnlab.backends.base import Backend
from cnnlab.backends.block import (
    Affine,
    AffineBlock,
    Block,
    Fused,
    Norm,
    NormBlock,
    PoolNormBlock,
    ResidualBlock,
)
from cnnlab.backends.geometry import Geometry
from cnnlab.backends.types import KEEPS_OUTPUT, Array, Function

Backward = Callable[[Array], Array]
"""Takes the gradient of a stage's output, and gives that of its input."""

Stages = tuple[list[Backward], list[Backward]]
"""Those before the place where a shortcut joins, and those after it."""


class PlainBlock(Fused):
    """Each stage returns its output and its Backward. The formulas stand with the layers."""

    def __init__(self, ops: Backend, block: Block) -> None:
        self.ops, self.block = ops, block

    def forward(self, x: Array, training: bool, learning: bool) -> tuple[Array, Stages]:
        block = self.block
        before: list[Backward] = []
        after: list[Backward] = []
        x, shortcut = x if isinstance(block, ResidualBlock) else (x, None)
        if block.affine:
            x = self._affine(x, block.affine, before)
        if isinstance(block, PoolNormBlock):
            x = self._pool(x, block.pool, before)
        if not isinstance(block, AffineBlock):
            x = self._norm(x, block.norm, training, learning, before)
        if isinstance(block, ResidualBlock):
            x = self.ops.add(x, shortcut)
        if block.function:
            x = self._activate(x, block.function, after)
        if isinstance(block, AffineBlock | NormBlock) and block.pool:
            x = self._pool(x, block.pool, after)
        return x, (before, after)

    def backward(self, dy: Array, saved: Stages, need_dx: bool) -> Array | None:
        before, after = saved
        for stage in reversed(after):
            dy = stage(dy)
        dx = dy
        for stage in reversed(before):
            dx = stage(dx)
        dx = dx if need_dx else None
        return (dx, dy) if isinstance(self.block, ResidualBlock) else dx

    def _affine(self, x: Array, a: Affine, stages: list[Backward]) -> Array:
        ops, geometry = self.ops, a.geometry
        if geometry is None:
            stages.append(lambda dy: ops.dense_backward(dy, x, a.w, a.dw, a.db, True))
            return ops.dense(x, a.w, a.b)
        stages.append(lambda dy: ops.conv_backward(dy, x, a.w, geometry, a.dw, a.db, True))
        return ops.conv(x, a.w, a.b, geometry)

    def _norm(
        self, x: Array, norm: Norm, training: bool, learning: bool, stages: list[Backward]
    ) -> Array:
        ops = self.ops
        mean, variance, from_batch = ops.statistics(x, norm, training, learning)
        settings = (norm.gamma, norm.eps, from_batch, norm.dgamma, norm.dbeta)
        stages.append(lambda dy: ops.normalize_backward(dy, x, mean, variance, *settings))
        return ops.normalize(x, mean, variance, norm.gamma, norm.beta, norm.eps)

    def _activate(self, x: Array, function: Function, stages: list[Backward]) -> Array:
        ops, slope = self.ops, self.block.slope
        y = ops.activate(function, x, slope)
        kept = y if KEEPS_OUTPUT[function] else x
        stages.append(lambda dy: ops.activate_backward(function, dy, kept, slope))
        return y

    def _pool(self, x: Array, geometry: Geometry, stages: list[Backward]) -> Array:
        y, winners = self.ops.max_pool(x, geometry)
        stages.append(lambda dy: self.ops.max_pool_backward(dy, winners, geometry))
        return y
