"""A fused convolution for one image, as an application asks for, with every core at work.

A batch is shared out by images. One image is cut into bands of rows instead, and each thread takes
its band through the whole block. A small map with many filters stays whole, since each band would
have to read all the weights. There the threads share out those.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cnnlab.backends.block import ResidualBlock
from cnnlab.backends.geometry import Geometry
from cnnlab.backends.numpy import conv, few_pixels, scratch
from cnnlab.backends.numpy.channels import along, long_rows
from cnnlab.backends.numpy.im2col import Im2col
from cnnlab.backends.numpy.pointwise import Pointwise
from cnnlab.backends.numpy.tail import Ending, Tail
from cnnlab.backends.numpy.threads import each_chunk, thread_count
from cnnlab.backends.numpy.winograd import Winograd

LEAST_PRODUCTS = 1 << 23  # multiply-adds that are worth a band
LEAST_PIXELS = 300  # in a band


class Band(NamedTuple):
    read: slice  # the rows of x
    written: slice  # and of y
    convolution: conv.Convolution | few_pixels.FewPixels
    biases: np.ndarray | None  # repeated along a row
    shape: tuple[int, ...]  # of its output
    block: Ending


class SingleImage:
    """z = (x convolved with w) + b, and then the rest of the block."""

    def __init__(self, block: Ending, g: Geometry, w: np.ndarray, b: np.ndarray | None) -> None:
        pool = None if isinstance(block, ResidualBlock) else block.pool
        self.shape, self.bands = (1, *(pool or g).output, len(w)), list[Band]()
        for written in _cut(g, pool, w.size):
            rows, own_block = written, block
            if pool and not isinstance(block, ResidualBlock):
                rows, own_pool = _narrowed(pool, written)
                own_block = replace(block, pool=own_pool)
            read, own = _narrowed(g, rows)
            convolution = _prepared(w, own)
            first = self.bands[0].convolution if self.bands else None
            if isinstance(convolution, Winograd) and isinstance(first, Winograd):
                convolution.U = first.U  # one copy is enough
            y = np.empty((1, written.stop - written.start, *self.shape[2:]), w.dtype)
            biases = None if b is None else along(long_rows(y), b)
            shape = (1, *own.output, len(w))
            self.bands.append(Band(read, written, convolution, biases, shape, own_block))

    def forward(self, x: np.ndarray, shortcut: np.ndarray | None) -> np.ndarray:
        y, image = scratch.empty(self.shape, x.dtype), slice(1)

        def work(one: slice) -> None:
            band = self.bands[one.start]
            side = None if shortcut is None else shortcut[:, band.written]
            rows = y[:, band.written]
            tail = Tail(band.block, band.shape, x.dtype, band.biases, False, side, rows)
            band.convolution.forward(x[:, band.read], z := tail.room_for_z(image))
            tail.forward(z, image)

        each_chunk(work, len(self.bands), 1)
        return y


def takes(g: Geometry) -> bool:
    """Unless some windows see only padding, as a band of those would have no rows to read."""
    return g.padding[0] < g.reach[0]


def _prepared(w: np.ndarray, g: Geometry) -> conv.Convolution | few_pixels.FewPixels:
    convolution = conv.choose(w, g, 1)
    if isinstance(convolution, Im2col | Pointwise) and few_pixels.wins(w, g):
        return few_pixels.FewPixels(w, g)
    convolution.prepare(backward=False)
    return convolution


def _cut(g: Geometry, pool: Geometry | None, weights: int) -> list[slice]:
    """The bands' rows of y. They start at multiples of 4, which suits Winograd's tiles."""
    pixels, height = math.prod(g.output), (pool or g).output[0]
    fours = -(-height // 4)
    count = min(thread_count(), pixels * weights // LEAST_PRODUCTS, pixels // LEAST_PIXELS, fours)
    starts = [4 * (fours * band // count) for band in range(count)] or [0]
    return [slice(*ends) for ends in zip(starts, [*starts[1:], height], strict=True)]


def _narrowed(g: Geometry, rows: slice) -> tuple[slice, Geometry]:
    """The rows of the input that those of the output see, and the geometry between the two."""
    top = rows.start * g.stride[0] - g.padding[0]
    bottom = (rows.stop - 1) * g.stride[0] - g.padding[0] + g.reach[0]
    start, stop = max(top, 0), min(bottom, g.input[0])
    size, output = (stop - start, g.input[1]), (rows.stop - rows.start, g.output[1])
    padding = start - top, g.padding[1]
    return slice(start, stop), replace(g, input=size, padding=padding, output=output)
