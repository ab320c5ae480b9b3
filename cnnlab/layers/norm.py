"""Normalisation, with PyTorch's definitions. The kinds differ in which values share a mean."""

import math
from dataclasses import dataclass
from typing import Annotated

from cnnlab.backends.block import Norm
from cnnlab.backends.types import Array, Shape
from cnnlab.layers.base import Context, Learner, grad_of, value_of
from cnnlab.support.options import Count, Flag, Number, Positive, rule


@dataclass
class BatchNorm(Learner, kind="batchnorm"):
    """Gives each channel mean 0 and variance 1, then a learned scale γ and shift β.

    It is the work of Ioffe and Szegedy (2015).

    Training uses the batch's own mean and variance and keeps running averages of them. Those
    averages serve for inference, for a frozen layer, and for a batch with one value a channel,
    which has no variance.

    Example: [Conv(32, bias=False), BatchNorm(), ReLU()]  # β does what a bias would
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
        gamma = value_of(self.gamma)
        dgamma = grad_of(self.gamma)
        return ctx.ops.normalize_backward(
            dy, x, mean, variance, gamma, self.eps, from_batch, dgamma, self.beta.grad
        )


@dataclass
class _SampleNorm(Learner):
    """Normalises within each sample, so training and inference are alike at any batch size."""

    def layout(self) -> tuple[int, int, float]:
        """(the pixels that share their statistics, the groups of channels, eps)"""
        raise NotImplementedError

    def build(self, shape: Shape) -> Shape:
        self.gamma = self.declare("weight", shape[-1:], 1.0)
        self.beta = self.declare("bias", shape[-1:], 0.0)
        return shape

    def forward(self, x: Array, ctx: Context) -> Array:
        """y = γ x̂ + β, where x̂ = (x − μ) / σ and σ = √(variance + eps)."""
        pixels, groups, eps = self.layout()
        rows = x.reshape(-1, pixels, x.shape[-1])
        y, statistics = ctx.ops.group_norm(rows, groups, self.gamma.value, self.beta.value, eps)
        ctx.save(self, rows, statistics)
        return y.reshape(*x.shape)

    def backward(self, dy: Array, ctx: Context) -> Array:
        """∂L/∂β = Σ dy,  ∂L/∂γ = Σ dy x̂,  ∂L/∂x = (g − mean(g) − x̂ · mean(g x̂)) / σ with g = γ dy.

        The means are over the values that share μ and σ.
        """
        rows, statistics = ctx.restore(self)
        groups = self.layout()[1]
        learned = self.gamma.value, self.gamma.grad, self.beta.grad
        dx = ctx.ops.group_norm_backward(
            dy.reshape(*rows.shape), rows, groups, statistics, *learned
        )
        return dx.reshape(*dy.shape)


@dataclass
class LayerNorm(_SampleNorm, kind="layernorm"):
    """Gives each pixel's channels, or a vector, mean 0 and variance 1 (Ba and others, 2016).

    Example: [Conv(32), LayerNorm(eps=1e-6)]
    """

    eps: Positive = 1e-5

    def layout(self) -> tuple[int, int, float]:
        return 1, 1, self.eps


@dataclass
class GroupNorm(_SampleNorm, kind="groupnorm"):
    """Gives each run of channels mean 0 and variance 1 over a sample's map (Wu and He, 2018).

    Example: [Conv(32), GroupNorm(8)]  # 8 runs of 4 channels
    """

    groups: Count
    eps: Positive = 1e-5

    def build(self, shape: Shape) -> Shape:
        if shape[-1] % self.groups:
            raise self.misfit(f"{shape[-1]} channels do not divide into {self.groups} groups.")
        return super().build(shape)

    def layout(self) -> tuple[int, int, float]:
        return math.prod(self.input_shape[:-1]), self.groups, self.eps


@dataclass
class ChannelScale(Learner, kind="channel_scale"):
    """y = w x, with a learned factor for each channel.

    A small `start` at the end of a residual branch lets a deep network begin as a shallow one.

    Example: [Conv(8), ChannelScale(1e-6)]
    """

    start: Number = 1.0

    def build(self, shape: Shape) -> Shape:
        self.w = self.declare("weight", shape[-1:], self.start)
        return shape

    def forward(self, x: Array, ctx: Context) -> Array:
        ctx.save(self, x if self.w.trainable else None)
        return ctx.ops.scale_channels(x, self.w.value)

    def backward(self, dy: Array, ctx: Context) -> Array:
        """∂L/∂w = Σ dy x,  ∂L/∂x = w dy."""
        (x,) = ctx.restore(self)
        return ctx.ops.scale_channels_backward(dy, x, self.w.value, self.w.grad)
