"""Plans a cheaper way to compute the same function, by grouping layers into blocks.

The plan is a list of layers of its own. Names, summaries and model files never see it.
"""

from collections.abc import Sequence
from copy import copy
from typing import Any

from cnnlab.backends.base import Array, Backend
from cnnlab.backends.block import Affine, Block, Fused, Norm
from cnnlab.layers import BatchNorm, Conv, Dense, MaxPool
from cnnlab.layers.activations import Activation
from cnnlab.layers.base import Context, Layer, grad_of, value_of

STAGES = ((Conv, Dense), BatchNorm, Activation, MaxPool)
"""A block takes at most one layer of each, in this order."""


class FusedLayer(Layer):
    """Stands in the plan for the layers of one block."""

    def __init__(self, layers: Sequence[Layer], fused: Fused) -> None:
        super().__init__(name=layers[0].name)
        self.parameters = [parameter for layer in layers for parameter in layer.parameters]
        self.fused = fused

    def forward(self, x: Array, ctx: Context) -> Array:
        y, saved = self.fused.forward(x, ctx.training, ctx.learning)
        ctx.save(self, saved)
        return y

    def backward(self, dy: Array, ctx: Context) -> Array:
        (saved,) = ctx.restore(self)
        return self.fused.backward(dy, saved, ctx.need_dx)


def plan(layers: Sequence[Layer], ops: Backend, training: bool) -> list[Layer]:
    """From left to right, takes the longest block that the backend can fuse, or else one layer."""
    planned: list[Layer] = []
    while layers:
        for count in range(_block_length(layers), 1, -1):
            if fused := ops.fuse(_block(layers[:count], training)):
                planned.append(FusedLayer(layers[:count], fused))
                break
        else:
            count = 1
            planned.append(_with_planned_branches(layers[0], ops, training))
        layers = layers[count:]
    return planned


def _block_length(layers: Sequence[Layer]) -> int:
    if not isinstance(layers[0], Conv | Dense | BatchNorm):
        return 0
    count = 0
    for stage in STAGES:
        count += count < len(layers) and isinstance(layers[count], stage)
    return count


def _block(layers: Sequence[Layer], training: bool) -> Block:
    parts: dict[str, Any] = {}
    for layer in layers:
        if isinstance(layer, Conv | Dense):
            geometry = layer.geometry if isinstance(layer, Conv) else None
            w, b = layer.w, layer.b
            parts["affine"] = Affine(w.value, value_of(b), w.grad, grad_of(b), geometry)
        elif isinstance(layer, BatchNorm):
            parts["norm"] = Norm(
                value_of(layer.gamma),
                layer.beta.value,
                grad_of(layer.gamma),
                layer.beta.grad,
                layer.running_mean.value,
                layer.running_var.value,
                layer.momentum,
                layer.eps,
            )
        elif isinstance(layer, Activation):
            parts |= {"function": layer.kind, "slope": layer.negative_slope()}
        elif isinstance(layer, MaxPool):
            parts["pool"] = layer.geometry
    return Block(**parts, training=training)


def _with_planned_branches(layer: Layer, ops: Backend, training: bool) -> Layer:
    planned = copy(layer)  # it shares the parameters
    for option, branch in layer.branches().items():
        setattr(planned, option, plan(branch, ops, training))
    return planned
