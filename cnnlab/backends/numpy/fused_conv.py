"""A convolution whose output goes through the rest of its block while it is in the cache.

- The pool goes before the bias and ReLU (tail.py), and a convolution may write straight into its
  planes (pooled.py).
- With fixed statistics, batch norm is a·z + c, which folds into the filters and the bias.
"""

from functools import partial
from typing import Any

import numpy as np

from cnnlab.backends.block import Affine, AffineBlock, Fused, ResidualBlock
from cnnlab.backends.geometry import Geometry
from cnnlab.backends.numpy import conv, norm, pointwise, pooled, single_image
from cnnlab.backends.numpy.channels import channel_sums, in_each_channel
from cnnlab.backends.numpy.prepared import Prepared
from cnnlab.backends.numpy.tail import Ending, Tail, TailOfPlanes
from cnnlab.backends.numpy.threads import each_chunk, thread_count
from cnnlab.backends.types import Shape

FEW_IMAGES = 64  # with more, to prepare the filters hardly counts, and is not worth the memory


class FusedConv(Fused):
    """convolution → (batch norm) → (+ shortcut) → activation → pool

    The norm takes its running statistics. `backward` gives the gradients of the filters and the
    bias that it was folded into.
    """

    def __init__(
        self, block: Ending, affine: Affine, geometry: Geometry, prepared: Prepared
    ) -> None:
        self.block, self.affine, self.geometry, self.prepared = block, affine, geometry, prepared
        self.pool = None if isinstance(block, ResidualBlock) else block.pool

    def forward(self, x: Any, training: bool, learning: bool) -> tuple[np.ndarray, Any]:
        x, shortcut = x if isinstance(self.block, ResidualBlock) else (x, None)
        count, filters = len(x), len(self.affine.w)
        case, size = (count, thread_count()), self.affine.w.nbytes
        if count == 1 and not training and single_image.takes(self.geometry):
            return self.prepared.get(self, case, size, self._for_one).forward(x, shortcut), None
        x, geometry = (x, self.geometry) if self.pool else pointwise.regrouped(x, self.geometry)
        shape = (len(x), *geometry.output, filters)
        prepare = partial(self._prepare, geometry, shape, training)
        is_kept = not training and count <= FEW_IMAGES
        w, b, scale, convolution = (
            self.prepared.get(self, case, size, prepare) if is_kept else prepare()
        )
        if isinstance(convolution, pooled.Pooled):
            tail: Tail = TailOfPlanes(self.block, shape, x.dtype, b, training, convolution.arrange)
        else:
            tail = Tail(self.block, shape, x.dtype, b, training, shortcut)

        def work(images: slice) -> None:
            convolution.forward(x[images], z := tail.room_for_z(images))
            if scale is not None:
                in_each_channel(np.multiply, z, scale, out=z)
            tail.forward(z, images)

        each_chunk(work, len(x), convolution.images_at_once)
        y = tail.y.reshape(count, *(self.pool or self.geometry).output, filters)
        return y, (x, w, geometry, tail)

    def backward(self, dy: np.ndarray, saved: Any, need_dx: bool) -> Any:
        (x, w, geometry, tail), affine = saved, self.affine
        bias_terms: dict[int, np.ndarray] = {}
        deltas, is_residual = dy.reshape(tail.y.shape), isinstance(self.block, ResidualBlock)
        dshortcut = tail.room_for_gradient(deltas) if is_residual else None

        def dz_of(images: slice) -> np.ndarray:
            gradient = tail.back_through_activation(deltas, images, dshortcut)
            if affine.db is not None:
                bias_terms[images.start] = channel_sums(gradient)
            return tail.back_through_pool(gradient, images)

        convolution = self._convolution(w, geometry, len(x))
        dx = conv.backward_in_chunks(convolution, dz_of, x, affine.dw, need_dx)
        if affine.db is not None:
            affine.db[...] = sum(bias_terms[first] for first in sorted(bias_terms))
        dx = None if dx is None else dx.reshape(len(dy), *self.geometry.input, -1)
        return dx if dshortcut is None else (dx, dshortcut.reshape(dy.shape))

    def _prepare(self, geometry: Geometry, shape: Shape, training: bool) -> tuple[Any, ...]:
        w, b, scale = self._folded(training or self.affine.w.size < np.prod(shape))
        (convolution := self._convolution(w, geometry, shape[0])).prepare(backward=False)
        return w, b, scale, convolution

    def _for_one(self) -> single_image.SingleImage:
        w, b, _ = self._folded(into_filters=True)
        return single_image.SingleImage(self.block, self.geometry, w, b)

    def _folded(self, into_filters: bool) -> tuple[np.ndarray, Any, Any]:
        """The filters, the bias, and a factor for the outputs if the filters do not have it."""
        w, b = self.affine.w, self.affine.b
        if isinstance(self.block, AffineBlock):
            return w, b, None
        n = self.block.norm
        mean = n.running_mean if b is None else n.running_mean - b
        scale, b = norm.scale_and_shift(mean, n.running_var, n.gamma, n.beta, n.eps)
        if into_filters:
            return w * scale.astype(w.dtype)[:, None, None, None], b, None
        return w, b, scale

    def _convolution(self, w: np.ndarray, geometry: Geometry, count: int) -> conv.Convolution:
        if self.pool and (both := pooled.choose(w, geometry, self.pool, count)):
            return both
        return conv.choose(w, geometry, count)
