"""The end of a fused block, z → pool → + bias → activation, a chunk of images at a time.

Adding a bias and ReLU both keep the order of a window's values. So the pool can go first with the
same result, and after a 2×2 pool the bias and ReLU have only a quarter of the values to work on.
"""

from collections.abc import Callable

import numpy as np

from cnnlab.backends.block import AffineBlock, NormBlock
from cnnlab.backends.numpy import elementwise, pool, scratch
from cnnlab.backends.numpy.channels import along, in_each_row, long_rows
from cnnlab.backends.numpy.windows import copy_runs
from cnnlab.backends.types import Shape


class Tail:
    """Turns a z of `shape` into y, and keeps what backward needs: y and the pool's winners."""

    def __init__(
        self,
        block: AffineBlock | NormBlock,
        shape: Shape,
        dtype: np.dtype,
        bias: np.ndarray | None,
        training: bool,
    ) -> None:
        self.block, self.shape = block, shape
        if block.pool:
            shape = (shape[0], *block.pool.output, shape[3])
        self.y = scratch.empty(shape, dtype)
        self.bias = None if bias is None else along(long_rows(self.y[:1]), bias)
        self.winners = (
            pool.room_for_winners(self.y, block.pool) if block.pool and training else None
        )

    def room_for_z(self, images: slice) -> np.ndarray:
        y = self.y[images]
        return scratch.empty((len(y), *self.shape[1:]), y.dtype) if self.block.pool else y

    def forward(self, z: np.ndarray, images: slice) -> None:
        y = self.y[images]
        self.through_pool(z, y, None if self.winners is None else self.winners[:, images])
        if self.bias is not None:
            in_each_row(np.add, y, self.bias, out=y)
        if self.block.function:
            elementwise.activate(self.block.function, y, self.block.slope, out=y)

    def through_pool(self, z: np.ndarray, y: np.ndarray, winners: np.ndarray | None) -> None:
        if self.block.pool:
            pool.max_pool_into(y, winners, z, self.block.pool)

    def back_through_activation(self, dy: np.ndarray, images: slice) -> np.ndarray:
        if not self.block.function:
            return dy[images]
        return elementwise.activate_backward(self.block.function, dy[images], self.y[images])

    def back_through_pool(self, dy: np.ndarray, images: slice) -> np.ndarray:
        if self.winners is None or not self.block.pool:
            return dy
        return pool.max_pool_backward(dy, self.winners[:, images], self.block.pool)


class TailOfPlanes(Tail):
    """The same after a convolution of pooled.py, whose z and dz are the pool's four planes.

    `arrange` views pooled maps in the order of a plane. A chunk's winners stay in that order, so
    the pass back must take the same chunks.
    """

    def __init__(
        self,
        block: AffineBlock | NormBlock,
        shape: Shape,
        dtype: np.dtype,
        bias: np.ndarray | None,
        training: bool,
        arrange: Callable[[np.ndarray], np.ndarray],
    ) -> None:
        super().__init__(block, shape, dtype, bias, training)
        self.arrange = arrange
        self.chunks: set[tuple[int, int]] = set()

    def room_for_z(self, images: slice) -> np.ndarray:
        self.chunks.add((images.start, images.stop))
        return scratch.empty((4, *self.y[images].shape), self.y.dtype)

    def through_pool(self, z: np.ndarray, y: np.ndarray, winners: np.ndarray | None) -> None:
        if (cells := self.arrange(y)) is y:
            pool.max_of_planes(y, winners, z)
        else:
            pool.max_of_planes(largest := scratch.empty_like(y), winners, z)
            copy_runs(cells, largest.reshape(cells.shape))

    def back_through_pool(self, dy: np.ndarray, images: slice) -> np.ndarray:
        assert self.winners is not None and (images.start, images.stop) in self.chunks
        if (cells := self.arrange(dy)) is not dy:
            dy = scratch.empty_like(dy)
            copy_runs(dy.reshape(cells.shape), cells)
        return pool.max_of_planes_backward(dy, self.winners[:, images])
