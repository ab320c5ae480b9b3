"""Batch normalisation (Ioffe and Szegedy, 2015), with PyTorch's definitions."""

from dataclasses import dataclass
from typing import Annotated

from cnnlab.backends.block import Norm
from cnnlab.backends.types import Array, Shape
from cnnlab.layers.base import Context, Learner, grad_of, value_of
from cnnlab.support.options import Flag, Positive, rule


@dataclass
class BatchNorm(Learner, kind="batchnorm"):
    """Gives each channel mean 0 and variance 1, then a learned scale γ and shift β.

    Training uses the batch's own mean and variance and keeps running averages of them. Those
    averages serve for inference, for a frozen layer, and for a batch with one value a channel,
    which has no variance.
    """

    momentum: Annotated[float, rule("a number from 0 to 1", ge=0, le=1)] = 0.1
    eps: Positive = 1e-5
    scale: Flag = True

    def build(self, shape: Shape) -> Shape:
        channels = shape[-1:]
        self.gamma = self.declare("weight", channels, 1.0) if self.scale else None
        self.beta = self.declare("bias", channels, 0.0)
        self.running_mean = self.declare("running_mean", channels, 0.0, statistic=True)
        self.running_var = self.declare("running_var", channels, 1.0, statistic=True)
        return shape

    def arrays(self) -> Norm:
        learned = value_of(self.gamma), self.beta.value, grad_of(self.gamma), self.beta.grad
        running = self.running_mean.value, self.running_var.value
        return Norm(*learned, *running, self.momentum, self.eps)

    def forward(self, x: Array, ctx: Context) -> Array:
        """y = γ x̂ + β, where x̂ = (x − μ) / σ and σ = √(variance + eps)."""
        mean, variance, from_batch = ctx.ops.statistics(
            x, self.arrays(), ctx.training, ctx.learning
        )
        ctx.save(self, x, mean, variance, from_batch)
        return ctx.ops.normalize(x, mean, variance, value_of(self.gamma), self.beta.value, self.eps)

    def backward(self, dy: Array, ctx: Context) -> Array:
        """∂L/∂β = Σ dy,  ∂L/∂γ = Σ dy x̂,  ∂L/∂x = γ/σ · (dy − mean(dy) − x̂ · mean(dy x̂)).

        The last two terms are x's effect on μ and on σ, so running averages do without them.
        """
        x, mean, variance, from_batch = ctx.restore(self)
        gamma, dgamma = value_of(self.gamma), grad_of(self.gamma)
        return ctx.ops.normalize_backward(
            dy, x, mean, variance, gamma, self.eps, from_batch, dgamma, self.beta.grad
        )
