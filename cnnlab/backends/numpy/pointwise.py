"""A 1×1 convolution at stride 1 is a dense layer for each pixel: one matrix product, with no copy.

It does not matter where a pixel lies. So a batch is viewed as many short runs of pixels, which then
stand for its images. A chunk can so be smaller than a real image, and stay in the cache.
"""

from dataclasses import replace

import numpy as np

from cnnlab.backends.geometry import Geometry
from cnnlab.backends.numpy import scratch
from cnnlab.backends.numpy.channels import in_runs, largest_divisor
from cnnlab.backends.numpy.im2col import SMALL_MATRIX, SMALL_PRODUCT
from cnnlab.backends.numpy.threads import per_piece

LEAST_PIXELS = 1024  # in a chunk; with fewer, the product does too little for each weight it reads
LEAST_BLOCK = 48


def takes(geometry: Geometry) -> bool:
    return geometry == Geometry(geometry.input, (1, 1), (1, 1), (0, 0), geometry.input)


def regrouped(x: np.ndarray, geometry: Geometry) -> tuple[np.ndarray, Geometry]:
    """x as runs of pixels and their geometry, if the convolution is pointwise. Else both as given."""
    if not takes(geometry):
        return x, geometry
    runs = in_runs(x)
    return runs, replace(geometry, input=runs.shape[1:3], output=runs.shape[1:3])


class Pointwise:
    """A Convolution (conv.py)."""

    def __init__(self, w: np.ndarray, geometry: Geometry) -> None:
        self.w, pixels = w.reshape(len(w), -1), geometry.input[0] * geometry.input[1]
        self.images_at_once = max(per_piece(pixels * sum(self.w.shape)), -(-LEAST_PIXELS // pixels))
        # BLAS is quickest on products so small that it need not rearrange their operands.
        block = largest_divisor(pixels, SMALL_PRODUCT // w.size)
        self.block = block if block >= LEAST_BLOCK else None

    def prepare(self, backward: bool) -> None:
        if not backward:
            self.transposed = self.w.T.copy() if self.w.size < SMALL_MATRIX else self.w.T

    def forward(self, x: np.ndarray, y: np.ndarray) -> None:
        """y = x wᵀ"""
        np.matmul(self._matrices(x), self.transposed, out=self._matrices(y))

    def backward(
        self, dy: np.ndarray, x: np.ndarray, dx: np.ndarray | None, need_dw: bool
    ) -> np.ndarray:
        """dx = dy w and dw = dyᵀ x"""
        deltas = self._matrices(dy)
        if dx is not None:
            np.matmul(deltas, self.w, out=self._matrices(dx))
        if not need_dw:
            return np.zeros(0)
        terms = scratch.empty((len(deltas), *self.w.shape), dy.dtype)
        np.matmul(deltas.swapaxes(1, 2), self._matrices(x), out=terms)
        return terms[0] if len(terms) == 1 else terms.sum(axis=0)

    def finish(self, total: np.ndarray, dw: np.ndarray) -> None:
        dw[...] = total.reshape(dw.shape)

    def _matrices(self, maps: np.ndarray) -> np.ndarray:
        """(blocks, pixels, C)"""
        channels = maps.shape[3]
        return maps.reshape(-1, self.block or maps.size // channels, channels)
