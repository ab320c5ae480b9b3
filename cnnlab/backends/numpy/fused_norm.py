"""Batch norm and the rest of its block, in two passes over the data each way.

A convolution before it adds no pass of its own. Each chunk of its output is measured while it is in
the cache, and on the way back each chunk of its gradient is made there.
"""

import math
from typing import Any

import numpy as np

from cnnlab.backends.base import Backend
from cnnlab.backends.block import Affine, Fused, NormBlock, ResidualBlock
from cnnlab.backends.geometry import Geometry
from cnnlab.backends.numpy import conv, norm, pointwise, scratch
from cnnlab.backends.numpy.channels import along, channel_sums, in_each_row, in_runs, long_rows
from cnnlab.backends.numpy.tail import Tail
from cnnlab.backends.numpy.threads import each_chunk, per_chunk


class FusedNorm(Fused):
    """(convolution) → batch norm → (+ shortcut) → activation"""

    def __init__(self, ops: Backend, block: NormBlock | ResidualBlock) -> None:
        self.ops, self.block, self.norm, self.affine = ops, block, block.norm, block.affine

    def forward(self, x: Any, training: bool, learning: bool) -> tuple[np.ndarray, Any]:
        x, shortcut = x if isinstance(self.block, ResidualBlock) else (x, None)
        n, (z, statistics) = self.norm, self._measured(x, training, learning)
        mean, variance, _ = statistics
        scale, shift = norm.scale_and_shift(mean, variance, n.gamma, n.beta, n.eps)
        runs = in_runs(z)
        tail = Tail(self.block, runs.shape, z.dtype, shift, training, shortcut)
        _through(tail, runs, scale, per_chunk(runs[0].size))
        return tail.y.reshape(z.shape), (x, z, statistics, tail)

    def _measured(self, x: np.ndarray, training: bool, learning: bool) -> Any:
        """(z, its statistics), where z is what the norm gets."""
        a, n = self.affine, self.norm
        if a is None or a.geometry is None:
            return x, self.ops.statistics(x, n, training, learning)
        m = len(x) * math.prod(a.geometry.output)
        if not n.from_batch(training, m):
            return conv.conv(x, a.w, a.b, a.geometry), (n.running_mean, n.running_var, False)
        parts: dict[int, tuple[int, np.ndarray, np.ndarray]] = {}

        def look(images: slice, z: np.ndarray) -> None:
            parts[images.start] = (z.size, *norm.moments(z))

        z = conv.conv(x, a.w, a.b, a.geometry, look)
        mean, variance = norm.joint_moments([parts[first] for first in sorted(parts)])
        if learning:
            self.ops.remember(n, mean, variance, m)
        return z, (mean, variance, True)

    def backward(self, dy: np.ndarray, saved: Any, need_dx: bool) -> Any:
        return self._backward(dy, saved, need_dx, None)

    def backward_plus(self, ops: Any, dy: np.ndarray, saved: Any, other: np.ndarray) -> np.ndarray:
        if self.affine is None:
            return super().backward_plus(ops, dy, saved, other)
        return self._backward(dy, saved, True, other)

    def _backward(self, dy: np.ndarray, saved: Any, need_dx: bool, other: Any) -> Any:
        (x, z, (mean, variance, from_batch), tail), a, n = saved, self.affine, self.norm
        deltas = dy.reshape(tail.y.shape)
        g = tail.room_for_gradient(deltas)  # ∂L/∂(the norm's output)
        sums = norm.gradient_sums(
            lambda some: tail.back_through_activation(deltas, some, g), z.reshape(g.shape), mean
        )
        places = n.dgamma, n.dbeta
        slopes = norm.Slopes.of(sums, z.size // len(mean), mean, variance, n.gamma, n.eps, *places)
        g, is_residual = g.reshape(z.shape), isinstance(self.block, ResidualBlock)
        if a and a.geometry:
            dx = _convolution_backward(a, a.geometry, slopes, from_batch, g, z, x, need_dx, other)
        else:
            is_ours = self.block.function and not is_residual
            dx = g if is_ours else scratch.empty_like(g)
            slopes.along(z, from_batch)(g, z, dx)
        return (dx, g) if is_residual else dx


def _convolution_backward(
    affine: Affine,
    geometry: Geometry,
    slopes: norm.Slopes,
    from_batch: bool,
    g: np.ndarray,
    z: np.ndarray,
    x: np.ndarray,
    need_dx: bool,
    other: np.ndarray | None,
) -> np.ndarray | None:
    runs, geometry = pointwise.regrouped(x, geometry)
    g, z = (one.reshape(len(runs), *geometry.output, -1) for one in (g, z))
    through_norm, bias_terms = slopes.along(z[:1], from_batch), {}

    def dz_of(images: slice) -> np.ndarray:
        through_norm(g[images], z[images], dz := scratch.empty_like(z[images]))
        if affine.db is not None:
            bias_terms[images.start] = channel_sums(dz)
        return dz

    convolution = conv.choose(affine.w, geometry, len(runs))
    dx = conv.backward_in_chunks(convolution, dz_of, runs, affine.dw, need_dx, other)
    if affine.db is not None:
        affine.db[...] = sum(bias_terms[first] for first in sorted(bias_terms))
    return None if dx is None else dx.reshape(x.shape)


class FusedNormPool(Fused):
    """batch norm → activation → pool"""

    def __init__(self, ops: Backend, block: NormBlock) -> None:
        self.ops, self.block, self.norm = ops, block, block.norm

    def forward(self, x: np.ndarray, training: bool, learning: bool) -> tuple[np.ndarray, Any]:
        n = self.norm
        mean, variance, from_batch = self.ops.statistics(x, n, training, learning)
        scale, shift = norm.scale_and_shift(mean, variance, n.gamma, n.beta, n.eps)
        tail = Tail(self.block, x.shape, x.dtype, shift, training)
        _through(tail, x, scale, 2 * per_chunk(x[0].size))
        return tail.y, (x, mean, variance, from_batch, tail)

    def backward(self, dy: np.ndarray, saved: Any, need_dx: bool) -> np.ndarray:
        (x, mean, variance, from_batch, tail), n, all_images = saved, self.norm, slice(None)
        dz = tail.back_through_pool(tail.back_through_activation(dy, all_images), all_images)
        return norm.normalize_backward(
            dz, x, mean, variance, n.gamma, n.eps, from_batch, n.dgamma, n.dbeta, over_dy=True
        )


def _through(tail: Tail, x: np.ndarray, scale: np.ndarray, images_at_once: int) -> None:
    """Sends scale · x through the tail, which adds the norm's shift."""
    scales = along(long_rows(x[:1]), scale)

    def work(images: slice) -> None:
        in_each_row(np.multiply, x[images], scales, out=(z := tail.room_for_z(images)))
        tail.forward(z, images)

    each_chunk(work, len(x), images_at_once)
