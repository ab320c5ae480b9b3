"""Plans a cheaper way to compute the same function, by grouping layers into blocks.

The plan is a list of layers of its own. Names, summaries and model files never see it.
"""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

from cnnlab.backends import block
from cnnlab.backends.base import Backend
from cnnlab.backends.block import Block, Fused
from cnnlab.backends.types import Array
from cnnlab.layers import BatchNorm, Conv, Dense, Gate, GlobalAvgPool, MaxPool, Residual
from cnnlab.layers.activations import Activation
from cnnlab.layers.base import Context, Layer, grad_of, value_of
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

    def forward(self, x: Array, ctx: Context, shortcut: Array | None = None) -> Array:
        if ctx.training and not (ctx.need_dx or self.learns()):
            return self.fused.forward_frozen(x, shortcut)
        y, saved = self.fused.forward(x, ctx.training, ctx.learning, shortcut)
        ctx.save(self, saved)
        return y

    def backward(self, dy: Array, ctx: Context) -> Array:
        return self.gradients(dy, ctx, ctx.need_dx).dx

    def gradients(
        self, dy: Array, ctx: Context, need_dx: bool, plus: Array | None = None
    ) -> block.Gradients:
        """The block's backward pass in full: see `Fused.backward`."""
        (saved,) = ctx.restore(self)
        return self.fused.backward(dy, saved, need_dx, plus)


class FusedResidual(Layer):
    """Stands for a residual layer and any activation after it: y = φ(layers(x) + shortcut(x)).

    `end` is one block of the main branch's last layers, the sum and φ. `start` is what precedes it.
    """

    def __init__(
        self, name: str | None, start: list[Layer], end: FusedLayer, shortcut: list[Layer]
    ) -> None:
        super().__init__(name=name)
        self.start = start
        self.end = end
        self.shortcut = shortcut

    def branches(self) -> dict[str, list[Layer]]:
        return {"layers": [*self.start, self.end], "shortcut": self.shortcut}

    def forward(self, x: Array, ctx: Context) -> Array:
        main = forward_all(self.start, x, ctx)
        side = forward_all(self.shortcut, x, ctx)
        # Backward reaches both branches through the end, even if that is frozen.
        ctx.need_dx = ctx.need_dx or (ctx.training and self.learns())
        return self.end.forward(main, ctx, side)

    def backward(self, dy: Array, ctx: Context) -> Array:
        need_dx = ctx.need_dx
        start_learns = any(layer.learns() for layer in self.start)
        main, dshortcut = self.end.gradients(dy, ctx, need_dx or start_learns)
        side = backward_all(self.shortcut, dshortcut, ctx, need_dx)
        match self.start:
            case [FusedLayer() as first, *rest] if need_dx:
                main = backward_all(rest, main, ctx, need_dx)
                return first.gradients(main, ctx, need_dx, plus=side).dx  # it adds as it stores dx
        main = backward_all(self.start, main, ctx, need_dx)
        return ctx.ops.add(main, side) if need_dx else None


class FusedGate(Layer):
    """Stands for a gate that starts with a global average pool, as squeeze-and-excitation does.

    What that pool hands back is the same at every pixel, so it need not be stored as a map.
    """

    def __init__(self, name: str | None, pool: GlobalAvgPool, rest: list[Layer]) -> None:
        super().__init__(name=name)
        self.pool = pool
        self.rest = rest

    def branches(self) -> dict[str, list[Layer]]:
        return {"layers": [self.pool, *self.rest]}

    def forward(self, x: Array, ctx: Context) -> Array:
        g = forward_all([self.pool, *self.rest], x, ctx)
        ctx.save(self, x, g)
        return ctx.ops.gate(x, g)

    def backward(self, dy: Array, ctx: Context) -> Array:
        need_dx = ctx.need_dx
        x, g = ctx.restore(self)
        back = partial(backward_all, self.rest, ctx=ctx, need_dx=need_dx)
        if need_dx:
            return ctx.ops.excitation_backward(dy, x, g, back)
        back(ctx.ops.gate_backward(dy, x, g)[1])
        return None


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
    for layer, following in pairwise(planned):
        _link(layer, following)
    return planned


def _link(layer: Layer, following: Layer) -> None:
    """Tells a block that its output goes straight to other blocks, and nowhere else."""
    last = layer.end if isinstance(layer, FusedResidual) else layer
    if not isinstance(last, FusedLayer):
        return
    match following:
        case FusedLayer():
            last.fused.feeds(following.fused)
        case FusedResidual(start=[FusedLayer() as first, *_], shortcut=[]):
            last.fused.feeds(first.fused, following.end.fused)


def _plan_first(layers: Sequence[Layer], ops: Backend, training: bool) -> tuple[Layer, int]:
    """The plan's next layer, and how many of the `layers` it stands for."""
    for count in range(_block_length(layers), 0, -1):
        fused = ops.fuse(Block(_stages(layers[:count])), training)
        if fused:
            return FusedLayer(layers[:count], fused), count
    match layers:
        case [Residual() as residual, *rest]:
            for after in _endings(rest):
                planned = _plan_residual(residual, after, ops, training)
                if planned:
                    return planned, 1 + len(after)
        case [Gate(layers=[GlobalAvgPool() as pool, *rest]) as gate, *_] if _by_channel(gate):
            return FusedGate(gate.name, pool, plan(rest, ops, training)), 1
    inside = [plan(branch, ops, training) for branch in layers[0].inside().values()]
    return layers[0].holding(inside), 1


def _by_channel(gate: Gate) -> bool:
    """Whether it has one factor for each channel, rather than for each value."""
    return len(gate.layers[-1].output_shape) == 1


def _endings(following: Sequence[Layer]) -> list[list[Layer]]:
    """What a residual layer's last block may take in from the layers that follow, longest first."""
    match following:
        case [Activation() as activation, *_]:
            return [[activation], []]
    return [[]]


def _plan_residual(
    residual: Residual, after: list[Layer], ops: Backend, training: bool
) -> Layer | None:
    """One block for the end of its main branch, the sum, and the layers `after` it."""
    if residual.drop and training:
        return None
    match written_out(residual.layers):
        case [*start, Conv() | Dense() as affine, BatchNorm() as norm]:
            last: list[Layer] = [affine, norm]
        case [*start, Conv() | Dense() | BatchNorm() as layer]:
            last = [layer]
        case _:
            return None
    stages = (*_stages(last), block.Shortcut(), *_stages(after))
    fused = ops.fuse(Block(stages), training)
    if not fused:
        return None
    end = FusedLayer([*last, *after], fused)
    start = plan(start, ops, training)
    if start:
        _link(start[-1], end)
    return FusedResidual(residual.name, start, end, plan(residual.shortcut, ops, training))


def _block_length(layers: Sequence[Layer]) -> int:
    """How many of the first layers come in the order of a block's stages."""
    if not isinstance(layers[0], Conv | Dense | BatchNorm | MaxPool):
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


def _stages(layers: Sequence[Layer]) -> tuple[block.Stage, ...]:
    return tuple(_stage(layer) for layer in layers)


def _stage(layer: Layer) -> block.Stage:
    match layer:
        case Conv() | Dense():
            geometry = layer.geometry if isinstance(layer, Conv) else None
            w = layer.w
            return block.Affine(w.value, value_of(layer.b), w.grad, grad_of(layer.b), geometry)
        case BatchNorm():
            return layer.arrays()
        case Activation():
            return block.Activation(layer.function, layer.negative_slope())
        case MaxPool():
            return block.MaxPool(layer.geometry)
    raise TypeError(f"no block holds a {layer.kind}")
