"""A block computed op by op, on any backend: what every fused version of it must equal."""

from collections.abc import Callable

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
from cnnlab.backends.layer_ops import LayerOps
from cnnlab.backends.types import KEEPS_OUTPUT, Array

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
