"""Blocks of layers computed a few images at a time, so that what passes between them stays in the
cache. Each is the plain ops composed, with these savings:

- The pool goes before the bias and ReLU (tail.py), and a convolution may write straight into its
  planes (pooled.py).
- In inference, batch norm is a·z + c with fixed a and c, which fold into the filters and the bias.
"""

from typing import Any

import numpy as np

from cnnlab.backends.base import Backend
from cnnlab.backends.block import Affine, AffineBlock, Block, Fused, NormBlock
from cnnlab.backends.geometry import Geometry
from cnnlab.backends.numpy import conv, norm, pooled
from cnnlab.backends.numpy.channels import channel_sums, in_each_channel
from cnnlab.backends.numpy.tail import Tail, TailOfPlanes
from cnnlab.backends.numpy.threads import each_chunk, per_chunk


def fuse(ops: Backend, block: Block, training: bool) -> Fused | None:
    """It takes only what is listed here."""
    if not isinstance(block, AffineBlock | NormBlock):
        return None
    # The tail pools before it activates, and keeps only y for the way back.
    if block.function not in (None, "relu") and (training or block.pool):
        return None
    match block:
        case NormBlock(affine=None):
            return FusedNorm(ops, block)
        case AffineBlock(affine=Affine(geometry=Geometry() as geometry) as affine):
            return FusedConv(block, affine, geometry)
        # In training, the batch's statistics need all of the convolution first.
        case NormBlock(affine=Affine(geometry=Geometry() as geometry) as affine) if not training:
            return FusedConv(block, affine, geometry)
    return None


class FusedConv(Fused):
    """convolution → (in inference, batch norm) → activation → pool"""

    def __init__(self, block: AffineBlock | NormBlock, affine: Affine, geometry: Geometry) -> None:
        self.block, self.affine, self.geometry = block, affine, geometry

    def forward(self, x: np.ndarray, training: bool, learning: bool) -> tuple[np.ndarray, Any]:
        w, b, scale = self.affine.w, self.affine.b, None
        shape = (len(x), *self.geometry.output, len(w))
        if isinstance(self.block, NormBlock):
            n = self.block.norm
            mean = n.running_mean if b is None else n.running_mean - b
            scale, b = norm.scale_and_shift(mean, n.running_var, n.gamma, n.beta, n.eps)
            if w.size < np.prod(shape):  # scale the filters or their outputs: the fewer
                w, scale = w * scale.astype(w.dtype)[:, None, None, None], None
        convolution = self._convolution(w, len(x))
        convolution.prepare(backward=False)
        if isinstance(convolution, pooled.Pooled):
            tail: Tail = TailOfPlanes(self.block, shape, x.dtype, b, training, convolution.arrange)
        else:
            tail = Tail(self.block, shape, x.dtype, b, training)

        def work(images: slice) -> None:
            convolution.forward(x[images], z := tail.room_for_z(images))
            if scale is not None:
                in_each_channel(np.multiply, z, scale, out=z)
            tail.forward(z, images)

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

        convolution = self._convolution(affine.w, len(x))
        dx = conv.backward_in_chunks(convolution, dz_of, x, affine.dw, need_dx)
        if affine.db is not None:
            affine.db[...] = sum(bias_terms[first] for first in sorted(bias_terms))
        return dx

    def _convolution(self, w: np.ndarray, count: int) -> conv.Convolution:
        if self.block.pool and (both := pooled.choose(w, self.geometry, self.block.pool, count)):
            return both
        return conv.choose(w, self.geometry, count)


class FusedNorm(Fused):
    """batch norm → activation → pool"""

    def __init__(self, ops: Backend, block: NormBlock) -> None:
        self.ops, self.block, self.norm = ops, block, block.norm

    def forward(self, x: np.ndarray, training: bool, learning: bool) -> tuple[np.ndarray, Any]:
        n = self.norm
        mean, variance, from_batch = self.ops.statistics(x, n, training, learning)
        scale, shift = norm.scale_and_shift(mean, variance, n.gamma, n.beta, n.eps)
        tail = Tail(self.block, x.shape, x.dtype, shift, training)

        def work(images: slice) -> None:
            in_each_channel(np.multiply, x[images], scale, out=(z := tail.room_for_z(images)))
            tail.forward(z, images)

        each_chunk(work, len(x), 2 * per_chunk(x[0].size))
        return tail.y, (x, mean, variance, from_batch, tail)

    def backward(self, dy: np.ndarray, saved: Any, need_dx: bool) -> np.ndarray:
        (x, mean, variance, from_batch, tail), n, all_images = saved, self.norm, slice(None)
        dz = tail.back_through_pool(tail.back_through_activation(dy, all_images), all_images)
        is_ours = bool(self.block.function or self.block.pool)  # and not the caller's dy
        return norm.normalize_backward(
            dz, x, mean, variance, n.gamma, n.eps, from_batch, n.dgamma, n.dbeta, is_ours
        )
