"""Activation functions: y = φ(x), and so ∂L/∂x = dy · φ′(x)."""

from dataclasses import dataclass, field
from typing import cast

from cnnlab.backends.types import KEEPS_OUTPUT, Array, Function
from cnnlab.layers.base import Context, Layer
from cnnlab.support.options import Flag, Number


@dataclass
class Activation(Layer):
    has_own_values = False
    keeps_features = True

    @property
    def function(self) -> Function:
        """The backends' name for φ."""
        return cast(Function, self.kind)

    def forward(self, x: Array, ctx: Context) -> Array:
        y = ctx.ops.activate(self.function, x, self.negative_slope())
        ctx.save(self, y if KEEPS_OUTPUT[self.function] else x)
        return y

    def backward(self, dy: Array, ctx: Context) -> Array:
        (kept,) = ctx.restore(self)
        return ctx.ops.activate_backward(self.function, dy, kept, self.negative_slope())

    def negative_slope(self) -> float:
        return 0.0


@dataclass
class ReLU(Activation, kind="relu"):
    """φ(x) = max(x, 0).  φ′ is 1 where x > 0, and 0 elsewhere.

    Example: [Conv(8), ReLU()]
    """


@dataclass
class LeakyReLU(Activation, kind="leaky_relu"):
    """φ(x) = x where x > 0, and slope · x elsewhere.  φ′ is 1 or the slope.

    Example: LeakyReLU(0.1)
    """

    slope: Number = 0.01

    def negative_slope(self) -> float:
        return self.slope


@dataclass
class ReLU6(Activation, kind="relu6"):
    """φ(x) = min(max(x, 0), 6).  φ′ is 1 where 0 < x < 6. A bounded output suits 8-bit numbers.

    Example: [Conv(8), ReLU6()]
    """


@dataclass
class GELU(Activation, kind="gelu"):
    """φ(x) = x g, with the gate g = ½ (1 + tanh u) and u = √(2/π) (x + 0.044715 x³).

    φ′ = g + 2 x g (1 − g) u′.

    That g is close to the normal distribution's Φ(x) = ½ (1 + erf(x / √2)), which `exact` takes.
    Then φ′ = Φ(x) + x e^(−x²/2) / √(2π).

    Example: GELU(exact=True)
    """

    exact: Flag = field(default=False, kw_only=True)

    @property
    def function(self) -> Function:
        return "exact_gelu" if self.exact else "gelu"


@dataclass
class SiLU(Activation, kind="silu"):
    """φ(x) = x σ(x), where σ is the sigmoid.  φ′ = σ (1 + x (1 − σ)).

    Example: [Conv(8), SiLU()]
    """


@dataclass
class HardSwish(Activation, kind="hardswish"):
    """φ(x) = x · hardsigmoid(x): SiLU without an exponential.

    φ′ is 0 up to −3, then x / 3 + ½, and 1 from 3 on.

    Example: [Conv(8), HardSwish()]
    """


@dataclass
class Sigmoid(Activation, kind="sigmoid"):
    """φ(x) = 1 / (1 + e⁻ˣ).  φ′ = y (1 − y).

    Example: [Flatten(), Dense(1), Sigmoid()]
    """


@dataclass
class HardSigmoid(Activation, kind="hardsigmoid"):
    """φ(x) = x / 6 + ½, held between 0 and 1.  φ′ is 1/6 where −3 < x < 3.

    Example: [Conv(8), HardSigmoid()]
    """


@dataclass
class Tanh(Activation, kind="tanh"):
    """φ(x) = tanh x.  φ′ = 1 − y².

    Example: [Conv(8), Tanh()]
    """


@dataclass
class Softmax(Layer, kind="softmax"):
    """Turns scores into probabilities, along the last axis.

    Example: [Flatten(), Dense(10), Softmax()]
    """

    has_own_values = False
    keeps_features = True

    def forward(self, x: Array, ctx: Context) -> Array:
        """yₖ = exp xₖ / Σⱼ exp xⱼ"""
        y = ctx.ops.softmax(x)
        ctx.save(self, y)
        return y

    def backward(self, dy: Array, ctx: Context) -> Array:
        """∂L/∂xₖ = yₖ (dyₖ − Σⱼ dyⱼ yⱼ)"""
        (y,) = ctx.restore(self)
        return ctx.ops.softmax_backward(dy, y)
