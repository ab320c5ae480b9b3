"""Layers that hold other layers: residual, concat, gate and repeat."""

import re
from copy import copy, deepcopy
from dataclasses import dataclass, field
from functools import reduce
from typing import Self

from cnnlab.backends.types import Array, Shape
from cnnlab.layers.base import Context, Layer, show_shape, walk
from cnnlab.layers.chain import backward_all, build_inside, forward_all
from cnnlab.support.errors import Key, OptionError
from cnnlab.support.options import Count, Share
from cnnlab.support.randomness import stream_key


@dataclass
class Residual(Layer, kind="residual"):
    """Two branches from one input, added (He, Zhang, Ren and Sun, 2015).

    An empty shortcut is the identity.

    In training, a share `drop` of the samples skip `layers`, and the others' branch is divided by
    1 − drop to keep its mean. That is stochastic depth (Huang and others, 2016).

    Example: Residual([Conv(8), ReLU(), Conv(8)], shortcut=[Conv(8, kernel=1)])
    """

    layers: list[Layer]
    shortcut: list[Layer] = field(default_factory=list)
    drop: Share = field(default=0.0, kw_only=True)

    def branches(self) -> dict[str, list[Layer]]:
        return {"layers": self.layers, "shortcut": self.shortcut}

    def build(self, shape: Shape) -> Shape:
        main, side = build_inside(self, shape)
        if main != side:
            raise self.misfit(
                f"its layers give {show_shape(main)} and its shortcut {show_shape(side)}, which "
                "cannot be added. A 1×1 conv in the shortcut can match them."
            )
        return main

    def forward(self, x: Array, ctx: Context) -> Array:
        """y = layers(x) + shortcut(x)"""
        main = self._dropped(forward_all(self.layers, x, ctx), ctx)
        return ctx.ops.add(main, forward_all(self.shortcut, x, ctx))

    def backward(self, dy: Array, ctx: Context) -> Array:
        """Both branches get all of dy, and x gets the sum of what they hand back."""
        need_dx = ctx.need_dx
        main = backward_all(self.layers, self._dropped(dy, ctx), ctx, need_dx)
        side = backward_all(self.shortcut, dy, ctx, need_dx)
        return ctx.ops.add(main, side) if need_dx else None

    def _dropped(self, values: Array, ctx: Context) -> Array:
        if not (self.drop and ctx.training):
            return values
        key = stream_key(ctx.seed, f"{self.name}.mask")
        return ctx.ops.dropout(values, self.drop, key, ctx.clock, whole_samples=True)


@dataclass
class Concat(Layer, kind="concat"):
    """Gives one input to several branches, and joins their outputs along the channels.

    An empty branch is the input itself.

    Example: Concat([[], [Conv(8), ReLU()]])  # adds 8 channels to those that came in
    """

    branches: list[list[Layer]] = field()  # type: ignore[assignment]

    def check(self) -> None:
        if not self.branches:
            raise OptionError("it needs a branch. Write [] for the input itself.", "branches")

    def inside(self) -> dict[Key, list[Layer]]:
        return {("branches", index): branch for index, branch in enumerate(self.branches)}

    def holding(self, lists: list[list[Layer]]) -> Self:
        other = copy(self)
        other.branches = lists
        return other

    def build(self, shape: Shape) -> Shape:
        shapes = build_inside(self, shape)
        if len({one[:-1] for one in shapes}) > 1:
            raise self.misfit(
                f"its branches give {' and '.join(map(show_shape, shapes))}, which cannot be "
                "joined. They may differ only in their channels."
            )
        self.widths = [one[-1] for one in shapes]
        return (*shapes[0][:-1], sum(self.widths))

    def forward(self, x: Array, ctx: Context) -> Array:
        """y = [branch₁(x), branch₂(x), …]"""
        return ctx.ops.concat([forward_all(branch, x, ctx) for branch in self.branches])

    def backward(self, dy: Array, ctx: Context) -> Array:
        """Each branch gets its own channels of dy, and x gets the sum of what they hand back."""
        need_dx = ctx.need_dx
        parts = zip(self.branches, ctx.ops.split(dy, self.widths), strict=True)
        each = [backward_all(branch, part, ctx, need_dx) for branch, part in parts]
        return reduce(ctx.ops.add, each) if need_dx else None


@dataclass
class Gate(Layer, kind="gate"):
    """Multiplies its input by what its layers make of that input.

    Their output has the input's shape, or is a vector with a factor for each channel. The second
    is squeeze-and-excitation (Hu and others, 2018): the whole picture says which channels matter.

    Example: Gate([GlobalAvgPool(), Dense(3), Sigmoid()])  # for 3 channels
    """

    layers: list[Layer]

    def branches(self) -> dict[str, list[Layer]]:
        return {"layers": self.layers}

    def build(self, shape: Shape) -> Shape:
        (factors,) = build_inside(self, shape)
        if factors not in (shape, shape[-1:]):
            raise self.misfit(
                f"its layers give {show_shape(factors)}. They must give the input's shape, or "
                f"{show_shape(shape[-1:])} with a factor for each channel."
            )
        return shape

    def forward(self, x: Array, ctx: Context) -> Array:
        """y = x · g, where g = layers(x)."""
        g = forward_all(self.layers, x, ctx)
        ctx.save(self, x, g)
        return ctx.ops.gate(x, g)

    def backward(self, dy: Array, ctx: Context) -> Array:
        """∂L/∂g = dy · x, summed over the pixels that share a factor.

        x acts twice, so ∂L/∂x = dy · g + what the layers hand back for ∂L/∂g.
        """
        need_dx = ctx.need_dx
        direct, dg = ctx.ops.gate_backward(dy, *ctx.restore(self))
        through_g = backward_all(self.layers, dg, ctx, need_dx)
        return ctx.ops.add(direct, through_g) if need_dx else None


@dataclass
class Repeat(Layer, kind="repeat"):
    """Its layers, that many times over. Each copy has weights of its own.

    A name inside that ends in a number counts on: block2_2, block2_3 and so on. With `times: 1` and
    a name of its own, it makes a block that `freeze` and `optimizer.groups` can name.

    Example: Repeat(3, [Conv(16), ReLU()])
    """

    times: Count
    layers: list[Layer]
    has_own_values = False

    def branches(self) -> dict[str, list[Layer]]:
        return {"layers": self.layers}

    def write_out(self) -> None:
        """Makes the copies. A network does this before it names its layers."""
        copies = [deepcopy(self.layers) for _ in range(self.times if self.layers else 0)]
        for count, layers in enumerate(copies[1:], start=1):
            for layer in walk(layers):
                numbered = re.fullmatch(r"(.*?)(\d{1,9})", layer.name or "")
                if numbered:
                    layer.name = f"{numbered[1]}{int(numbered[2]) + count}"
        self.layers = [layer for layers in copies for layer in layers]
        self.times = 1

    def build(self, shape: Shape) -> Shape:
        return build_inside(self, shape)[0]

    def forward(self, x: Array, ctx: Context) -> Array:
        return forward_all(self.layers, x, ctx)

    def backward(self, dy: Array, ctx: Context) -> Array:
        return backward_all(self.layers, dy, ctx, ctx.need_dx)


def written_out(layers: list[Layer]) -> list[Layer]:
    """The layers with each `repeat` among them replaced by what it holds."""
    each = (written_out(one.layers) if isinstance(one, Repeat) else [one] for one in layers)
    return [layer for some in each for layer in some]
