"""Arrays whose memory is used again as soon as nothing refers to them.

Every training step asks for the same large arrays. From np.empty each would be fresh pages, which
the system must fault in and clear; a recycled block is ready, and often still in the cache.
"""

import math
import sys
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

SMALL = 1 << 16  # bytes; malloc recycles these well by itself
LARGE = 1 << 19
FEW = 1 << 26  # idle bytes in all
MOST_WASTE = 2
CACHE_LINE = 64


class Block(NamedTuple):
    memory: np.ndarray  # every array in it, and every view of those, holds a reference to this
    start: int  # of its first whole cache line


# By (thread, size). A thread takes only its own, which its core has cached, so none needs a lock.
_blocks: defaultdict[tuple[int, int], list[Block]] = defaultdict(list)
_users: list[None] = []


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Like np.empty."""
    size = _block_size(shape, np.dtype(dtype))
    if size <= SMALL or not _users:
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, *_free_block(size))


def empty_like(array: np.ndarray) -> np.ndarray:
    return empty(array.shape, array.dtype)


@contextmanager
def recycling() -> Iterator[None]:
    """Keeps blocks for reuse, and gives them back to the system when the work is over.

    If they are few it keeps them all the same, or each call on one image would start with none.
    """
    _users.append(None)
    try:
        yield
    finally:
        _users.pop()
        if not _users and _idle_bytes() > FEW:
            _blocks.clear()


def _idle_bytes() -> int:
    blocks = [block for some in list(_blocks.values()) for block in some]
    return sum(len(block.memory) for block in blocks if _references(block) == _UNUSED)


@lru_cache(maxsize=4096)
def _block_size(shape: tuple[int, ...], dtype: np.dtype) -> int:
    """In bytes, and at least SMALL. It is cached because every chunk asks, holding the GIL."""
    return _rounded_up(max(math.prod(shape) * dtype.itemsize, SMALL))


def _rounded_up(size: int) -> int:
    """Four sizes to each doubling: few enough to be reused, and at most a fifth is wasted."""
    step = 1 << (size.bit_length() - 3)
    return -(-size // step) * step


def _free_block(size: int) -> Block:
    """A large array takes a larger idle block before a new one, which lowers the peak."""
    thread, trying = threading.get_ident(), size
    while trying <= (size if size < LARGE else MOST_WASTE * size):
        for block in _blocks[thread, trying]:
            if _references(block) == _UNUSED:
                return block
        trying = _rounded_up(trying + 1)
    _blocks[thread, size].append(block := _allocate(size))
    return block


def _allocate(size: int) -> Block:
    memory = np.empty(size + CACHE_LINE, np.uint8)
    return Block(memory, -memory.ctypes.data % CACHE_LINE)


def _references(block: Block) -> int:
    return sys.getrefcount(block.memory)


_UNUSED = _references(_allocate(0))  # the count differs between versions of Python
