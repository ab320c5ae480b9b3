"""Plans a cheaper way to compute the same function, by grouping layers into blocks.

The plan is a list of layers of its own. Names, summaries and model files never see it.
"""

from collections.abc import Sequence
from typing import Any

from cnnlab.backends.base import Backend
from cnnlab.backends.block import (
    Affine,
    AffineBlock,
    Block,
    Fused,
    MlpBlock,
    NormBlock,
    PoolNormBlock,
    ResidualBlock,
)
from cnnlab.backends.types import Array
from cnnlab.layers import (
    BatchNorm,
    ChannelScale,
    Conv,
    Dense,
    Gate,
    GlobalAvgPool,
    MaxPool,
    Residual,
)
from cnnlab.layers.activations import Activation
from cnnlab.layers.base import Context, Layer, grad_of, value_of, walk
from cnnlab.layers.chain import backward_all, forward_all
from cnnlab.layers.containers import written_out

STAGES = ((Conv, Dense), BatchNorm, Activation, MaxPool)
"""A block takes at most one layer of each, in this order."""

POOL_FIRST = (Conv, MaxPool, BatchNorm, Activation)
"""Or in this order, if it has the first three."""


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


class FusedResidual(Layer):
    """Stands for a residual layer and the activation after it: y = φ(layers(x) + shortcut(x)).

    `end` is one block of the main branch's last layers, the sum and φ. `start` is what precedes it.
    """

    def __init__(
        self, name: str | None, start: list[Layer], end: FusedLayer, shortcut: list[Layer]
    ) -> None:
        super().__init__(name=name)
        self.start, self.end, self.shortcut = start, end, shortcut

    def branches(self) -> dict[str, list[Layer]]:
        return {"layers": [*self.start, self.end], "shortcut": self.shortcut}

    def forward(self, x: Array, ctx: Context) -> Array:
        both = forward_all(self.start, x, ctx), forward_all(self.shortcut, x, ctx)
        return self.end.forward(both, ctx)

    def backward(self, dy: Array, ctx: Context) -> Array:
        need_dx = ctx.need_dx
        ctx.need_dx = need_dx or any(layer.learns() for layer in self.start)
        main, side = self.end.backward(dy, ctx)
        side = backward_all(self.shortcut, side, ctx, need_dx)
        is_ours = all(one.built_in for one in walk(self.shortcut))  # so `side` may be overwritten
        match self.start:
            case [FusedLayer() as first, *rest] if need_dx and is_ours:  # it adds as it stores dx
                main = backward_all(rest, main, ctx, need_dx)
                return first.fused.backward_plus(ctx.ops, main, ctx.restore(first)[0], side)
        main = backward_all(self.start, main, ctx, need_dx)
        return ctx.ops.add(main, side) if need_dx else None


class FusedGate(Layer):
    """Stands for a gate that starts with a global average pool, as squeeze-and-excitation does.

    What that pool hands back is the same at every pixel, so it need not be stored as a map.
    """

    def __init__(self, name: str | None, pool: GlobalAvgPool, rest: list[Layer]) -> None:
        super().__init__(name=name)
        self.pool, self.rest = pool, rest

    def branches(self) -> dict[str, list[Layer]]:
        return {"layers": [self.pool, *self.rest]}

    def forward(self, x: Array, ctx: Context) -> Array:
        g = forward_all([self.pool, *self.rest], x, ctx)
        ctx.save(self, x, g)
        return ctx.ops.gate(x, g)

    def backward(self, dy: Array, ctx: Context) -> Array:
        need_dx = ctx.need_dx
        direct, dg = ctx.ops.gate_backward(dy, *ctx.restore(self))
        dmeans = backward_all(self.rest, dg, ctx, need_dx)
        if not need_dx:
            return None
        dmeans = dmeans.reshape(dy.shape[0], 1, 1, -1)
        return ctx.ops.avg_pool_backward_plus(dmeans, self.pool.geometry, direct)


def plan(layers: Sequence[Layer], ops: Backend, training: bool, fuse: bool = True) -> list[Layer]:
    """From left to right, takes the longest block that the backend can fuse, or else one layer."""
    if not fuse:
        return list(layers)
    planned: list[Layer] = []
    layers = written_out(list(layers))
    while layers:
        first, count = _plan_first(layers, ops, training)
        planned.append(first)
        layers = layers[count:]
    return planned


def _plan_first(layers: Sequence[Layer], ops: Backend, training: bool) -> tuple[Layer, int]:
    """The plan's next layer, and how many of the `layers` it stands for."""
    if mlp := _plan_mlp(layers, ops):
        return mlp
    for count in range(_block_length(layers), 1, -1):
        if fused := ops.fuse(_block(layers[:count]), training):
            return FusedLayer(layers[:count], fused), count
    match layers:
        case [Residual() as residual, Activation() as activation, *_]:
            if both := _plan_residual(residual, activation, ops, training):
                return both, 2
        case [Gate(layers=[GlobalAvgPool() as pool, *rest]) as gate, *_]:
            return FusedGate(gate.name, pool, plan(rest, ops, training)), 1
    inside = [plan(branch, ops, training) for branch in layers[0].inside().values()]
    return layers[0].holding(inside), 1


def _plan_mlp(layers: Sequence[Layer], ops: Backend) -> tuple[Layer, int] | None:
    """Not if the second convolution starts a block of its own."""
    match layers:
        case [Conv() as first, Activation() as activation, Conv() as second, *rest]:
            if _block_length(layers[2:]) > 1:
                return None
        case _:
            return None
    scale = rest[0].w if rest and isinstance(rest[0], ChannelScale) else None
    arrays = _affine(first), _affine(second), value_of(scale), grad_of(scale)
    block = MlpBlock(*arrays, function=activation.function, slope=activation.negative_slope())
    count, fused = 4 if scale else 3, ops.fuse_mlp(block)
    return (FusedLayer(layers[:count], fused), count) if fused else None


def _plan_residual(
    residual: Residual, activation: Activation, ops: Backend, training: bool
) -> Layer | None:
    if residual.drop and training:
        return None
    match written_out(residual.layers):
        case [*start, Conv() | Dense() as affine, BatchNorm() as norm]:
            end: list[Layer] = [affine, norm, activation]
        case [*start, BatchNorm() as norm]:
            end = [norm, activation]
        case _:
            return None
    if not (fused := ops.fuse(_block(end, residual=True), training)):
        return None
    start, shortcut = plan(start, ops, training), plan(residual.shortcut, ops, training)
    return FusedResidual(residual.name, start, FusedLayer(end, fused), shortcut)


def _block_length(layers: Sequence[Layer]) -> int:
    """How many of the first layers come in the order of a block's stages."""
    if not isinstance(layers[0], Conv | Dense | BatchNorm):
        return 0
    count = 0
    for stage in POOL_FIRST if pools_first(layers) else STAGES:
        if count < len(layers) and isinstance(layers[count], stage):
            count += 1
    return count


def pools_first(layers: Sequence[Layer]) -> bool:
    match layers:
        case [Conv(), MaxPool(), BatchNorm(), *_]:
            return True
    return False


def _block(layers: Sequence[Layer], residual: bool = False) -> Block:
    affine: Any = None
    norm: Any = None
    pool: Any = None
    activation: dict[str, Any] = {}
    for layer in layers:
        match layer:
            case Conv() | Dense():
                affine = _affine(layer)
            case BatchNorm():
                norm = layer.arrays()
            case Activation():
                activation = {"function": layer.function, "slope": layer.negative_slope()}
            case MaxPool():
                pool = layer.geometry
            case _:
                raise TypeError(f"no block holds a {layer.kind}")
    if residual:
        return ResidualBlock(affine, norm, **activation)
    if pools_first(layers):
        return PoolNormBlock(affine, pool, norm, **activation)
    if norm:
        return NormBlock(affine, norm, pool, **activation)
    return AffineBlock(affine, pool, **activation)


def _affine(layer: Conv | Dense) -> Affine:
    geometry = layer.geometry if isinstance(layer, Conv) else None
    return Affine(layer.w.value, value_of(layer.b), layer.w.grad, grad_of(layer.b), geometry)
