"""Activation functions: y = φ(x), and so ∂L/∂x = dy · φ′(x)."""

from dataclasses import dataclass
from typing import ClassVar

from cnnlab.backends.types import KEEPS_OUTPUT, Array, Function
from cnnlab.layers.base import Context, Layer
from cnnlab.support.options import Number


@dataclass
class Activation(Layer):
    kind: ClassVar[Function]
    has_own_values, keeps_features = False, True

    def forward(self, x: Array, ctx: Context) -> Array:
        y = ctx.ops.activate(self.kind, x, self.negative_slope())
        ctx.save(self, y if KEEPS_OUTPUT[self.kind] else x)
        return y

    def backward(self, dy: Array, ctx: Context) -> Array:
        (kept,) = ctx.restore(self)
        return ctx.ops.activate_backward(self.kind, dy, kept, self.negative_slope())

    def negative_slope(self) -> float:
        return 0.0


@dataclass
class ReLU(Activation, kind="relu"):
    """φ(x) = max(x, 0).  φ′ is 1 where x > 0, and 0 elsewhere."""


@dataclass
class LeakyReLU(Activation, kind="leaky_relu"):
    """φ(x) = x where x > 0, and slope · x elsewhere.  φ′ is 1 or the slope."""

    slope: Number = 0.01

    def negative_slope(self) -> float:
        return self.slope


@dataclass
class GELU(Activation, kind="gelu"):
    """φ(x) = x g, with the gate g = ½ (1 + tanh u) and u = √(2/π) (x + 0.044715 x³).

    φ′ = g + 2 x g (1 − g) u′.
    """


@dataclass
class Sigmoid(Activation, kind="sigmoid"):
    """φ(x) = 1 / (1 + e⁻ˣ).  φ′ = y (1 − y)."""


@dataclass
class Tanh(Activation, kind="tanh"):
    """φ(x) = tanh x.  φ′ = 1 − y²."""


@dataclass
class Softmax(Layer, kind="softmax"):
    """Turns scores into probabilities, along the last axis."""

    has_own_values, keeps_features = False, True

    def forward(self, x: Array, ctx: Context) -> Array:
        """yₖ = exp xₖ / Σⱼ exp xⱼ"""
        y = ctx.ops.softmax(x)
        ctx.save(self, y)
        return y

    def backward(self, dy: Array, ctx: Context) -> Array:
        """∂L/∂xₖ = yₖ (dyₖ − Σⱼ dyⱼ yⱼ)"""
        (y,) = ctx.restore(self)
        return ctx.ops.softmax_backward(dy, y)
