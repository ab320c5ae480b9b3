"""Solutions to exercises.ipynb. Neither the notebook nor its checks need this file."""

from dataclasses import dataclass

import numpy as np

from cnnlab.layers import Layer
from cnnlab.losses import Loss
from cnnlab.optim import Optimizer


@dataclass
class MyDense(Layer, kind="my_dense"):
    units: int

    def build(self, shape):
        self.w = self.declare("weight", (self.units, shape[0]), "he")
        self.b = self.declare("bias", (self.units,), 0.0)
        return (self.units,)

    def forward(self, x, ctx):
        ctx.save(self, x)
        return x @ self.w.value.T + self.b.value

    def backward(self, dy, ctx):
        (x,) = ctx.restore(self)
        self.w.grad = dy.T @ x
        self.b.grad = dy.sum(axis=0)
        return dy @ self.w.value


@dataclass
class MyCrossEntropy(Loss, kind="my_cross_entropy"):
    def forward(self, output, target, xp):
        return -(target * self.log_softmax(output)).sum(axis=1)

    def backward(self, output, target, xp):
        return np.exp(self.log_softmax(output)) - target

    def log_softmax(self, scores):
        shifted = scores - scores.max(axis=1, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


@dataclass
class MyConv(Layer, kind="my_conv"):
    filters: int
    size: int = 3
    stride: int = 1
    padding: int = 1

    def build(self, shape):
        self.w = self.declare("weight", (self.filters, self.size, self.size, shape[2]), "he")
        self.b = self.declare("bias", (self.filters,), 0.0)
        sides = [(side + 2 * self.padding - self.size) // self.stride + 1 for side in shape[:2]]
        return (*sides, self.filters)

    def forward(self, x, ctx):
        border = (self.padding, self.padding)
        padded = np.pad(x, [(0, 0), border, border, (0, 0)])
        ctx.save(self, padded)
        y = np.zeros((len(x), *self.output_shape), x.dtype)
        for r, s in np.ndindex(self.size, self.size):
            y += self.cell(padded, r, s) @ self.w.value[:, r, s].T
        return y + self.b.value

    def backward(self, dy, ctx):
        (padded,) = ctx.restore(self)
        dpadded = np.zeros_like(padded)
        pixels = (0, 1, 2)
        for r, s in np.ndindex(self.size, self.size):
            self.w.grad[:, r, s] = np.tensordot(dy, self.cell(padded, r, s), (pixels, pixels))
            self.cell(dpadded, r, s)[...] += dy @ self.w.value[:, r, s]
        self.b.grad = dy.sum(axis=pixels)
        height, width, _ = self.input_shape
        return dpadded[:, self.padding :, self.padding :][:, :height, :width]

    def cell(self, images, r, s):
        """A view (N, P, Q, C) of what all the windows see at their cell (r, s)."""
        rows, columns, _ = self.output_shape
        return images[:, r :: self.stride, s :: self.stride][:, :rows, :columns]


@dataclass
class MyMaxPool(Layer, kind="my_maxpool"):
    size: int = 2
    stride: int = 2

    def build(self, shape):
        sides = [(side - self.size) // self.stride + 1 for side in shape[:2]]
        return (*sides, shape[2])

    def forward(self, x, ctx):
        cells = np.stack([self.cell(x, r, s) for r, s in np.ndindex(self.size, self.size)])
        ctx.save(self, cells.argmax(axis=0))
        return cells.max(axis=0)

    def backward(self, dy, ctx):
        (winners,) = ctx.restore(self)
        dx = np.zeros((len(dy), *self.input_shape), dy.dtype)
        for number, (r, s) in enumerate(np.ndindex(self.size, self.size)):
            self.cell(dx, r, s)[...] += dy * (winners == number)
        return dx

    def cell(self, images, r, s):
        """A view (N, P, Q, C) of what all the windows see at their cell (r, s)."""
        rows, columns, _ = self.output_shape
        return images[:, r :: self.stride, s :: self.stride][:, :rows, :columns]


@dataclass
class MyBatchNorm(Layer, kind="my_batchnorm"):
    momentum: float = 0.1
    eps: float = 1e-5

    def build(self, shape):
        self.gamma = self.declare("weight", shape[-1:], 1.0)
        self.beta = self.declare("bias", shape[-1:], 0.0)
        self.running_mean = self.declare("running_mean", shape[-1:], 0.0, statistic=True)
        self.running_var = self.declare("running_var", shape[-1:], 1.0, statistic=True)
        return shape

    def forward(self, x, ctx):
        pixels = (0, 1, 2)
        mean = x.mean(axis=pixels) if ctx.training else self.running_mean.value
        variance = x.var(axis=pixels) if ctx.training else self.running_var.value
        if ctx.learning:
            self.running_mean.value += self.momentum * (mean - self.running_mean.value)
            self.running_var.value += self.momentum * (variance - self.running_var.value)
        sigma = np.sqrt(variance + self.eps)
        x_hat = (x - mean) / sigma
        ctx.save(self, x_hat, sigma)
        return self.gamma.value * x_hat + self.beta.value

    def backward(self, dy, ctx):
        x_hat, sigma = ctx.restore(self)
        pixels = (0, 1, 2)
        self.gamma.grad = (dy * x_hat).sum(axis=pixels)
        self.beta.grad = dy.sum(axis=pixels)
        if ctx.training:
            dy = dy - dy.mean(axis=pixels) - x_hat * (dy * x_hat).mean(axis=pixels)
        return self.gamma.value / sigma * dy


@dataclass
class MyAdam(Optimizer, kind="my_adam"):
    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8

    def apply(self, w, grad, state, lr, xp):
        m = state.setdefault("m", xp.zeros_like(w))
        v = state.setdefault("v", xp.zeros_like(w))
        state["t"] = state.get("t", 0) + 1
        m[...] = self.beta1 * m + (1 - self.beta1) * grad
        v[...] = self.beta2 * v + (1 - self.beta2) * grad**2
        m_hat = m / (1 - self.beta1 ** state["t"])
        v_hat = v / (1 - self.beta2 ** state["t"])
        w -= lr * m_hat / (np.sqrt(v_hat) + self.eps)
