"""A 1×1 convolution at stride 1 is a dense layer for each pixel: one matrix product, with no copy.

It does not matter where a pixel lies. So a batch is viewed as many short runs of pixels, which then
stand for its images. A chunk can so be smaller than a real image, and stay in the cache.
"""

from dataclasses import replace

import numpy as np

from cnnlab.backends.geometry import Geometry
from cnnlab.backends.numpy import scratch
from cnnlab.backends.numpy.channels import in_runs
from cnnlab.backends.numpy.panels import Product, rows_in_block
from cnnlab.backends.numpy.threads import per_chunk

LEAST_PIXELS = 1024  # in a chunk; with fewer, the product does too little for each weight it reads


def takes(geometry: Geometry) -> bool:
    window = geometry.kernel, geometry.stride, geometry.padding, geometry.output
    return geometry.is_plain and window == ((1, 1), (1, 1), (0, 0), geometry.input)


def regrouped(x: np.ndarray, geometry: Geometry) -> tuple[np.ndarray, Geometry]:
    """x as runs of pixels and their geometry for a pointwise convolution; else as given."""
    if not takes(geometry):
        return x, geometry
    runs = in_runs(x)
    return runs, replace(geometry, input=runs.shape[1:3], output=runs.shape[1:3])


class Pointwise:
    """A Convolution (conv.py), for images of so many pixels."""

    def __init__(self, w: np.ndarray, pixels: int) -> None:
        self.w, self.pixels = w.reshape(len(w), -1), pixels
        self.images_at_once = max(per_chunk(pixels * sum(self.w.shape)), -(-LEAST_PIXELS // pixels))

    def prepare(self, backward: bool) -> None:
        self.product = Product(self.w if backward else self.w.T, self.pixels)

    def forward(self, x: np.ndarray, y: np.ndarray) -> None:
        """y = x wᵀ"""
        self.product(x, y)

    def backward(
        self, dy: np.ndarray, x: np.ndarray, dx: np.ndarray | None, need_dw: bool
    ) -> np.ndarray:
        """dx = dy w and dw = dyᵀ x"""
        if dx is not None:
            self.product(dy, dx)
        if not need_dw:
            return np.zeros(0)
        # A block's term must be small beside the block, or adding them up takes what is saved.
        block = rows_in_block(self.pixels, 2 * self.w.size) or len(x) * self.pixels
        deltas, inputs = (maps.reshape(-1, block, maps.shape[3]) for maps in (dy, x))
        terms = scratch.empty((len(deltas), *self.w.shape), dy.dtype)
        np.matmul(deltas.swapaxes(1, 2), inputs, out=terms)
        return terms[0] if len(terms) == 1 else terms.sum(axis=0)

    def finish(self, total: np.ndarray, dw: np.ndarray) -> None:
        dw[...] = total.reshape(dw.shape)
