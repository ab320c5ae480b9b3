"""Small layers without parameters: flatten, reshape, dropout, scale and product."""

import math
from dataclasses import dataclass

from cnnlab.backends.types import Array, Shape
from cnnlab.layers.base import Context, Layer
from cnnlab.support.options import Count, Number, Share
from cnnlab.support.randomness import stream_key


@dataclass
class _Reshaping(Layer):
    """No value moves, so the gradient only needs its old shape back."""

    has_own_values = False
    keeps_features = True

    def forward(self, x: Array, ctx: Context) -> Array:
        return x.reshape(x.shape[0], *self.output_shape)

    def backward(self, dy: Array, ctx: Context) -> Array:
        return dy.reshape(dy.shape[0], *self.input_shape)


@dataclass
class Flatten(_Reshaping, kind="flatten"):
    """A map as a vector, in height, width, channel order. No value moves.

    Example: [Flatten(), Dense(10)]
    """

    def build(self, shape: Shape) -> Shape:
        return (math.prod(shape),)


@dataclass
class Reshape(_Reshaping, kind="reshape"):
    """The same values in the same order, as a vector or a map of another shape.

    Example: [Flatten(), Dense(32), Reshape([4, 4, 2])]
    """

    shape: list[Count]

    def build(self, shape: Shape) -> Shape:
        if len(self.shape) not in (1, 3):
            raise self.misfit(f"{self.shape} is neither [height, width, channels] nor [features].")
        if math.prod(self.shape) != math.prod(shape):
            raise self.misfit(f"{self.shape} holds {math.prod(self.shape):,} values.")
        return tuple(self.shape)


@dataclass
class Dropout(Layer, kind="dropout"):
    """In training, zeroes a random share of the values and scales the rest to keep the mean.

    Example: Dropout(0.2)
    """

    rate: Share = 0.5
    has_own_values = False
    keeps_features = True

    def forward(self, x: Array, ctx: Context) -> Array:
        """y = x · mask / (1 − rate)"""
        return self._mask(x, ctx)

    def backward(self, dy: Array, ctx: Context) -> Array:
        """∂L/∂x = dy · mask / (1 − rate). The same key and clock draw the same mask again."""
        return self._mask(dy, ctx)

    def _mask(self, values: Array, ctx: Context) -> Array:
        if not ctx.training:
            return values
        key = stream_key(ctx.seed, f"{self.name}.mask")
        return ctx.ops.dropout(values, self.rate, key, ctx.clock)


@dataclass
class Scale(Layer, kind="scale"):
    """y = factor · x, and so ∂L/∂x = factor · dy.

    Example: Scale(0.125)
    """

    factor: Number
    has_own_values = False
    keeps_features = True

    def forward(self, x: Array, ctx: Context) -> Array:
        return ctx.ops.scale(x, self.factor)

    def backward(self, dy: Array, ctx: Context) -> Array:
        return ctx.ops.scale(dy, self.factor)


@dataclass
class Product(Layer, kind="product"):
    """Multiplies each run of `group` features: the Π of a ΣΠ network.

    Example: [Flatten(), Dense(6), Product(2)]  # three products of two
    """

    group: Count

    def build(self, shape: Shape) -> Shape:
        if shape[-1] % self.group:
            raise self.misfit(f"{shape[-1]} features do not divide into groups of {self.group}.")
        return (*shape[:-1], shape[-1] // self.group)

    def forward(self, x: Array, ctx: Context) -> Array:
        ctx.save(self, x)
        return ctx.ops.product(x, self.group)

    def backward(self, dy: Array, ctx: Context) -> Array:
        """∂L/∂xᵢ = dy · the product of the group's other factors."""
        (x,) = ctx.restore(self)
        return ctx.ops.product_backward(dy, x, self.group)
