"""Arrays whose memory is used again as soon as nothing refers to them.

Every training step asks for the same large arrays. From np.empty each would be fresh pages, which
the system must fault in and clear; a recycled block is ready, and often still in the cache.
"""

import math
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import DTypeLike

SMALL = 1 << 16  # bytes; malloc recycles these well by itself
CACHE_LINE = 64

# Free blocks by (thread, size). A thread takes back its own, which its core has cached.
_free: defaultdict[tuple[int, int], list[memoryview]] = defaultdict(list)
_users: list[None] = []


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Like np.empty."""
    count = math.prod(shape)
    size = count * np.dtype(dtype).itemsize
    if size <= SMALL or not _users:
        return np.empty(shape, dtype)
    # Four sizes to each doubling: few enough to be reused, and at most a fifth is wasted.
    step = 1 << (size.bit_length() - 3)
    size = -(-size // step) * step
    blocks = _free[threading.get_ident(), size]
    block = blocks.pop() if blocks else _allocate(size)
    array = np.frombuffer(block, dtype, count)
    # Every view of the array keeps it alive, so this fires only after the last of them has gone.
    weakref.finalize(array, blocks.append, block)
    return array.reshape(shape)


def empty_like(array: np.ndarray) -> np.ndarray:
    return empty(array.shape, array.dtype)


@contextmanager
def recycling() -> Iterator[None]:
    """Keeps free blocks for reuse, and gives them back to the system when the work is over."""
    _users.append(None)
    try:
        yield
    finally:
        _users.pop()
        if not _users:
            _free.clear()


def _allocate(size: int) -> memoryview:
    memory = np.empty(size + CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % CACHE_LINE
    return memory[start : start + size].data
