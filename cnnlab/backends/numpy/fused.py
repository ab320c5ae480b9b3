"""Blocks of layers computed a few images at a time, so that what passes between them stays in the
cache. Each is the plain ops composed, with two savings:

- Adding a bias and ReLU both keep the order of a window's values. So the pool goes first, which
  gives the same values and gradients, and leaves them a quarter of the work.
- In inference, batch norm is a·z + c with fixed a and c, which fold into the filters and the bias.
"""

from typing import Any

import numpy as np

from cnnlab.backends.base import Shape
from cnnlab.backends.block import Affine, Block, Fused, Norm
from cnnlab.backends.geometry import Geometry
from cnnlab.backends.numpy import conv, elementwise, norm, pool, scratch
from cnnlab.backends.numpy.channels import channel_sums, in_each_channel
from cnnlab.backends.numpy.threads import each_chunk, per_chunk
from cnnlab.backends.numpy.update import blend


def fuse(block: Block) -> Fused | None:
    if block.pool_first or block.residual:
        return None
    if block.function not in (None, "relu") and (block.training or block.pool):
        return None
    if block.affine is None:
        return NormBlock(block, block.norm) if block.norm else None
    if block.affine.geometry is None or (block.norm and block.training):
        return None  # the batch's statistics need all of the convolution first
    return ConvBlock(block, block.affine, block.affine.geometry)


class Tail:
    """One pass through a block's end, z → pool → + bias → activation, a chunk at a time."""

    def __init__(self, block: Block, shape: Shape, dtype: np.dtype, training: bool) -> None:
        self.block, self.shape = block, shape
        if block.pool:
            shape = (shape[0], *block.pool.output, shape[3])
        self.y = scratch.empty(shape, dtype)
        self.winners = (
            pool.room_for_winners(self.y, block.pool) if block.pool and training else None
        )

    def room_for_z(self, images: slice) -> np.ndarray:
        y = self.y[images]
        return scratch.empty((len(y), *self.shape[1:]), y.dtype) if self.block.pool else y

    def forward(self, z: np.ndarray, bias: np.ndarray | None, images: slice) -> None:
        y = self.y[images]
        if self.block.pool:
            winners = None if self.winners is None else self.winners[:, images]
            pool.max_pool_into(y, winners, z, self.block.pool)
        if bias is not None:
            in_each_channel(np.add, y, bias, out=y)
        if self.block.function:
            elementwise.activate(self.block.function, y, self.block.slope, out=y)

    def back_through_activation(self, dy: np.ndarray, images: slice) -> np.ndarray:
        if not self.block.function:
            return dy[images]
        return elementwise.activate_backward(self.block.function, dy[images], self.y[images])

    def back_through_pool(self, dy: np.ndarray, images: slice) -> np.ndarray:
        if self.winners is None or not self.block.pool:
            return dy
        return pool.max_pool_backward(dy, self.winners[:, images], self.block.pool)


class ConvBlock(Fused):
    """convolution → (in inference, batch norm) → activation → pool"""

    def __init__(self, block: Block, affine: Affine, geometry: Geometry) -> None:
        self.block, self.affine, self.geometry = block, affine, geometry

    def forward(self, x: np.ndarray, training: bool, learning: bool) -> tuple[np.ndarray, Any]:
        w, b, scale = self.affine.w, self.affine.b, None
        tail = Tail(self.block, (len(x), *self.geometry.output, len(w)), x.dtype, training)
        if n := self.block.norm:
            mean = n.running_mean if b is None else n.running_mean - b
            scale, b = norm.scale_and_shift(mean, n.running_var, n.gamma, n.beta, n.eps)
            if w.size < np.prod(tail.shape):  # scale the filters or their outputs: the fewer
                w, scale = w * scale.astype(w.dtype)[:, None, None, None], None
        convolution = conv.choose(w, self.geometry, len(x))
        convolution.prepare(backward=False)

        def work(images: slice) -> None:
            convolution.forward(x[images], z := tail.room_for_z(images))
            if scale is not None:
                in_each_channel(np.multiply, z, scale, out=z)
            tail.forward(z, b, images)

        each_chunk(work, len(x), convolution.images_at_once)
        return tail.y, (x, tail)

    def backward(self, dy: np.ndarray, saved: Any, need_dx: bool) -> np.ndarray | None:
        (x, tail), affine = saved, self.affine
        bias_terms: dict[int, np.ndarray] = {}

        def dz_of(images: slice) -> np.ndarray:
            gradient = tail.back_through_activation(dy, images)
            if affine.db is not None:
                bias_terms[images.start] = channel_sums(gradient)
            return tail.back_through_pool(gradient, images)

        dx = conv.backward_in_chunks(dz_of, x, affine.w, self.geometry, affine.dw, need_dx)
        if affine.db is not None:
            affine.db[...] = sum(bias_terms[first] for first in sorted(bias_terms))
        return dx


class NormBlock(Fused):
    """batch norm → activation → pool"""

    def __init__(self, block: Block, layer: Norm) -> None:
        self.block, self.norm = block, layer

    def forward(self, x: np.ndarray, training: bool, learning: bool) -> tuple[np.ndarray, Any]:
        n, m = self.norm, x.size // x.shape[-1]
        from_batch = n.from_batch(training, m)
        mean, variance = norm.moments(x) if from_batch else (n.running_mean, n.running_var)
        if from_batch and learning:
            blend(n.running_mean, 1 - n.momentum, mean, n.momentum)
            blend(n.running_var, 1 - n.momentum, variance, n.momentum * (m / (m - 1)))
        scale, shift = norm.scale_and_shift(mean, variance, n.gamma, n.beta, n.eps)
        tail = Tail(self.block, x.shape, x.dtype, training)

        def work(images: slice) -> None:
            in_each_channel(np.multiply, x[images], scale, out=(z := tail.room_for_z(images)))
            tail.forward(z, shift, images)

        each_chunk(work, len(x), 2 * per_chunk(x[0].size))
        return tail.y, (x, mean, variance, from_batch, tail)

    def backward(self, dy: np.ndarray, saved: Any, need_dx: bool) -> np.ndarray:
        (x, mean, variance, from_batch, tail), n, all_images = saved, self.norm, slice(None)
        dz = tail.back_through_pool(tail.back_through_activation(dy, all_images), all_images)
        is_ours = bool(self.block.function or self.block.pool)  # and not the caller's dy
        return norm.normalize_backward(
            dz, x, mean, variance, n.gamma, n.eps, from_batch, n.dgamma, n.dbeta, is_ours
        )
