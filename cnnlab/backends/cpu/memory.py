"""Arrays whose memory is used again as soon as nothing refers to them.

Every training step asks for the same large arrays. From np.empty each would be fresh pages, which
the system must fault in and clear. A recycled block is ready, and often still in the cache.
"""

import bisect
import math
import sys
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from cnnlab.backends.types import Shape

CACHE_LINE = 64  # bytes. A vector that straddles two lines takes twice as long to load.
SMALL = 4096  # bytes. malloc recycles these well by itself.
MOST_WASTE = 2  # an array takes an idle block of up to this many times its size


class Block(NamedTuple):
    size: int
    memory: np.ndarray  # every array in it, and every view of those, holds a reference to this
    start: int  # of its first whole cache line

    @classmethod
    def of(cls, size: int) -> "Block":
        memory = np.empty(size + CACHE_LINE, np.uint8)
        return cls(size, memory, -memory.ctypes.data % CACHE_LINE)

    def references(self) -> int:
        return sys.getrefcount(self.memory)


IDLE = Block.of(0).references()  # the count differs between versions of Python


class Arena:
    """It is for one thread only, so it needs no lock."""

    def __init__(self) -> None:
        self._blocks: list[Block] = []  # from small to large

    def empty(self, shape: Shape, dtype: DTypeLike) -> np.ndarray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size <= SMALL:
            return np.empty(shape, dtype)
        block = self._idle_block(size)
        return np.ndarray(shape, dtype, block.memory, block.start)

    def _idle_block(self, size: int) -> Block:
        first = bisect.bisect_left(self._blocks, size, key=_size)
        for block in self._blocks[first:]:
            if block.size > MOST_WASTE * size:
                break
            if block.references() == IDLE:
                return block
        # Four sizes to each doubling, or batches that grow would each leave their blocks behind.
        step = 1 << (size.bit_length() - 3)
        block = Block.of(-(-size // step) * step)
        bisect.insort(self._blocks, block, key=_size)
        return block


def _size(block: Block) -> int:
    return block.size


def aligned_zeros(shape: Shape, dtype: DTypeLike) -> np.ndarray:
    """Like np.zeros, but it starts at a cache line."""
    memory = np.zeros(math.prod(shape) * np.dtype(dtype).itemsize + CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % CACHE_LINE)
