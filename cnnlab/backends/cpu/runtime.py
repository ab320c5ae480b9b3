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
        self.release()

    def release(self) -> None:
        self.call = structures.Call()
        self.rooms = 0  # that the workspace has, one for each of a kernel's threads
        self.workspace = Block.of(0)
        self.arena = Arena()

    def grow_workspace(self) -> None:
        """Makes the call's rooms as large and as many as its last kernel wanted."""
        call = self.call
        common = max(call.common_size, call.common_taken)
        own = max(call.own_size, call.own_taken)
        call.common_size = call.own_size = 0  # in case there is no memory
        self.rooms = max(self.rooms, call.threads)
        self.workspace = Block.of(0)  # so that the old and the new are never both there
        self.workspace = Block.of(common + own * self.rooms)
        call.common = self.workspace.memory.ctypes.data + self.workspace.start
        call.own = call.common + common
        call.common_size = common
        call.own_size = own


class Cpu:
    def __init__(self, library: Library, threads: int) -> None:
        self.functions = library.functions
        self.instruction_set = library.instruction_set
        self.threads = threads
        self._pool, self._memory = _shared_by_all_models(library.functions)
        self.lanes: int = self.functions.vector_lanes()
        # What inference has worked out from each block's weights.
        self.prepared: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()

    def empty(self, shape: Shape, dtype: DTypeLike = np.float32) -> np.ndarray:
        return self._memory.arena.empty(shape, dtype)

    def run(self, kernel: str, values: int, *arguments: Any) -> None:
        """Calls a kernel that will pass over about that many values.

        A kernel that finds too little scratch memory does nothing but note what it needs. It is
        then called again, with more.
        """
        memory = self._memory
        call = memory.call
        call.pool = self._pool.address
        call.threads = self.threads
        if self.threads > memory.rooms:
            memory.grow_workspace()
        call.common_taken = call.own_taken = 0
        if values >= WORTH_WAKING:
            self._pool.wake(self.threads)
        getattr(self.functions, kernel)(call, *arguments)
        if call.common_taken > call.common_size or call.own_taken > call.own_size:
            memory.grow_workspace()
            self.run(kernel, values, *arguments)

    def run_on_weights(self, kernel: str, values: int, *arguments: Any) -> None:
        """The same for a kernel that may change a weight or a running average."""
        try:
            self.run(kernel, values, *arguments)
        finally:  # Ctrl-C is noticed just as a kernel returns
            self.forget_prepared()

    def forget_prepared(self) -> None:
        # A new one, as a thread that is predicting may still add to the old.
        self.prepared = WeakKeyDictionary()

    def release(self) -> None:
        """Gives back the memory that is kept for the next kernels."""
        self._memory.release()
        self.forget_prepared()


@functools.cache
def _shared_by_all_models(functions: ctypes.CDLL) -> tuple[Pool, ThreadMemory]:
    """So ten models hold no more threads, and no more idle memory, than one."""
    structures.declare(functions)
    return Pool(functions), ThreadMemory()
