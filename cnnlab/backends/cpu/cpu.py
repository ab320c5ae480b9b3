"""What every op needs of the processor: a kernel to call, threads for it, and memory."""

import ctypes
import functools
import threading
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import DTypeLike

from cnnlab.backends.cpu import structures
from cnnlab.backends.cpu.library import Library
from cnnlab.backends.cpu.memory import Arena, Block
from cnnlab.backends.cpu.threads import Pool
from cnnlab.backends.types import Shape

WORTH_WAKING = 1 << 14  # values. For fewer, a kernel is over before a sleeping thread arrives.


class ThreadMemory(threading.local):
    """Each thread that calls has its own, so many can predict with one model."""

    def __init__(self) -> None:
        self.arena = Arena()
        self.workspace = Block.of(0)
        self.call = structures.Call()

    def grow_workspace(self) -> None:
        """Makes both of the call's rooms as large as its last kernel wanted."""
        call = self.call
        common = max(call.common_size, call.common_taken)
        own = max(call.own_size, call.own_taken)
        call.common_size = call.own_size = 0  # in case there is no memory
        self.workspace = Block.of(0)  # so that the old and the new are never both there
        self.workspace = Block.of(common + own * call.threads)
        call.common = self.workspace.memory.ctypes.data + self.workspace.start
        call.own = call.common + common
        call.common_size = common
        call.own_size = own


class Cpu:
    def __init__(self, library: Library, threads: int) -> None:
        self.functions = library.functions
        self.instruction_set = library.instruction_set
        self.threads = threads
        self._pool = _pool_of(library.functions)
        self.lanes: int = self.functions.vector_lanes()
        # What inference has worked out from each block's weights. It goes when they change.
        self.prepared: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
        self._memory = ThreadMemory()

    def empty(self, shape: Shape, dtype: DTypeLike = np.float32) -> np.ndarray:
        return self._memory.arena.empty(shape, dtype)

    def run(self, kernel: str, values: int, *arguments: Any) -> None:
        """Calls a kernel that will pass over about that many values."""
        memory = self._memory
        call = memory.call
        call.pool = self._pool.address
        call.threads = self.threads
        call.common_taken = call.own_taken = 0
        if values >= WORTH_WAKING:
            self._pool.wake(self.threads)
        getattr(self.functions, kernel)(call, *arguments)
        if call.common_taken > call.common_size or call.own_taken > call.own_size:
            memory.grow_workspace()  # the kernel did nothing but say what it needs
            self.run(kernel, values, *arguments)

    def weights_change(self) -> None:
        if self.prepared:
            self.prepared = WeakKeyDictionary()

    def release(self) -> None:
        """Gives back the memory that this thread keeps for its next kernels."""
        ThreadMemory.__init__(self._memory)


@functools.cache
def _pool_of(functions: ctypes.CDLL) -> Pool:
    structures.declare(functions)
    return Pool(functions)
