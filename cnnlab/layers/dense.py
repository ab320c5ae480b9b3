"""The fully connected layer."""

from dataclasses import dataclass

from cnnlab.backends.types import Array, Shape
from cnnlab.layers.base import Context, Learner, grad_of, value_of
from cnnlab.layers.parameters import WeightInit
from cnnlab.support.options import Count, Flag


@dataclass
class Dense(Learner, kind="dense"):
    """Every unit sees every input. W is units × inputs.

    Example: [Flatten(), Dense(10)]
    """

    units: Count
    bias: Flag = True
    init: WeightInit = "auto"

    def build(self, shape: Shape) -> Shape:
        if len(shape) != 1:
            raise self.misfit("it needs a vector. Put flatten or global_avgpool before it.")
        self.w = self.declare_weight((self.units, shape[0]), self.init)
        self.b = self.declare("bias", (self.units,), 0.0) if self.bias else None
        return (self.units,)

    def forward(self, x: Array, ctx: Context) -> Array:
        """y = x Wᵀ + b"""
        ctx.save(self, x)
        return ctx.ops.dense(x, self.w.value, value_of(self.b))

    def backward(self, dy: Array, ctx: Context) -> Array:
        """∂L/∂W = dyᵀ x,  ∂L/∂b = Σ dy,  ∂L/∂x = dy W."""
        (x,) = ctx.restore(self)
        return ctx.ops.dense_backward(
            dy, x, self.w.value, self.w.grad, grad_of(self.b), ctx.need_dx
        )

    def macs(self) -> int:
        return self.w.size
