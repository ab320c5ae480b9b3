"""The residual block (He, Zhang, Ren and Sun, 2015)."""

from dataclasses import dataclass, field

from cnnlab.backends.types import Array, Shape
from cnnlab.layers.base import Context, Layer, show_shape
from cnnlab.layers.chain import backward_all, build_all, forward_all
from cnnlab.support.errors import under
from cnnlab.support.options import Share
from cnnlab.support.randomness import stream_key


@dataclass
class Residual(Layer, kind="residual"):
    """Two branches from one input, added. An empty shortcut is the identity.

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
        with under(self.kind, "layers"):
            main = build_all(self.layers, shape)
        with under(self.kind, "shortcut"):
            side = build_all(self.shortcut, shape)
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
