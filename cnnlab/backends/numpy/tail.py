"""The end of a fused block, z → pool → + bias → + shortcut → activation, a chunk at a time.

Adding a bias and ReLU both keep the order of a window's values. So the pool can go first with the
same result, and after a 2×2 pool the bias and ReLU have only a quarter of the values to work on.
"""

from collections.abc import Callable

import numpy as np

from cnnlab.backends.block import AffineBlock, NormBlock, ResidualBlock
from cnnlab.backends.numpy import elementwise, pool, scratch
from cnnlab.backends.numpy.channels import along, in_each_row, long_rows
from cnnlab.backends.numpy.windows import copy_runs
from cnnlab.backends.types import KEEPS_OUTPUT, Shape

Ending = AffineBlock | NormBlock | ResidualBlock


class Tail:
    """Turns a z of `shape` into y, and keeps what backward needs: y or φ′, and the pool's winners.

    φ′ takes the memory that φ's input would, and is cheapest to find together with φ.
    """

    def __init__(
        self,
        block: Ending,
        shape: Shape,
        dtype: np.dtype,
        bias: np.ndarray | None,
        training: bool,
        shortcut: np.ndarray | None = None,
        y: np.ndarray | None = None,
    ) -> None:
        self.function, self.slope, self.shape = block.function, block.slope, shape
        self.pool = None if isinstance(block, ResidualBlock) else block.pool
        if self.pool:
            shape = (shape[0], *self.pool.output, shape[3])
        self.y = scratch.empty(shape, dtype) if y is None else y
        self.bias = None if bias is None else along(long_rows(self.y[:1]), bias)
        self.shortcut = None if shortcut is None else shortcut.reshape(shape)
        self.winners = pool.room_for_winners(self.y, self.pool) if self.pool and training else None
        # ReLU6 is flat just where its y is 0 or 6, so it too can go back from y.
        from_y = self.function in (None, "relu6") or KEEPS_OUTPUT[str(self.function)]
        self.slopes = scratch.empty(shape, dtype) if training and not from_y else None

    def room_for_z(self, images: slice) -> np.ndarray:
        y = self.y[images]
        return scratch.empty((len(y), *self.shape[1:]), y.dtype) if self.pool else y

    def forward(self, z: np.ndarray, images: slice) -> None:
        y = self.y[images]
        self.through_pool(z, y, None if self.winners is None else self.winners[:, images])
        if self.bias is not None:
            in_each_row(np.add, y, self.bias, out=y)
        if self.shortcut is not None:
            elementwise.add(y, self.shortcut[images], out=y)
        if self.function and self.slopes is not None:
            elementwise.activate_with_slopes(self.function, y, self.slope, self.slopes[images])
        elif self.function:
            elementwise.activate(self.function, y, self.slope, out=y)

    def through_pool(self, z: np.ndarray, y: np.ndarray, winners: np.ndarray | None) -> None:
        if self.pool:
            pool.max_pool_into(y, winners, z, self.pool)

    def room_for_gradient(self, dy: np.ndarray) -> np.ndarray:
        """Where all of dy · φ′ can go. It may take the place of φ′, which is needed only once."""
        if not self.function:
            return dy
        return scratch.empty_like(dy) if self.slopes is None else self.slopes

    def back_through_activation(
        self, dy: np.ndarray, images: slice, room: np.ndarray | None = None
    ) -> np.ndarray:
        """dy · φ′ for those images, in their part of the `room_for_gradient` if that is given."""
        if not self.function:
            return dy[images]
        return self.times_slopes(dy[images], images, None if room is None else room[images])

    def times_slopes(self, values: np.ndarray, images: slice, out: np.ndarray | None) -> np.ndarray:
        """`values` times the φ′ of those images."""
        if self.slopes is not None:
            return elementwise.multiply(values, self.slopes[images], out)
        assert self.function
        return elementwise.activate_backward(self.function, values, self.y[images], out=out)

    def back_through_pool(self, dy: np.ndarray, images: slice) -> np.ndarray:
        if self.winners is None or not self.pool:
            return dy
        return pool.max_pool_backward(dy, self.winners[:, images], self.pool)


class TailOfPlanes(Tail):
    """The same after a convolution of pooled.py, whose z and dz are the pool's four planes.

    `arrange` views pooled maps in the order of a plane. A chunk's winners stay in that order, so
    the pass back must take the same chunks.
    """

    def __init__(
        self,
        block: Ending,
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
