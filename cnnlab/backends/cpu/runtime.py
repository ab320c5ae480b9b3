"""What every op needs of the processor: memory, threads, and a way to call a kernel.

If several threads predict at once, one has the pool and the others work alone, with the same
results. No kernel calls BLAS. If a user's own layer does, BLAS's threads compete with the pool.
OPENBLAS_NUM_THREADS=1 stops that, and CNNLAB_THREADS then gives the pool its cores back.

`fit` gives back the recycled arrays when it ends. `step` and `predict` keep them for the next call.
"""

import bisect
import ctypes
import functools
import math
import os
import sys
import threading
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import DTypeLike

from cnnlab.backends.cpu import structures
from cnnlab.backends.cpu.library import Library
from cnnlab.backends.types import Shape

# ---- Arrays whose memory is used again as soon as nothing refers to them ----
#
# Every training step asks for the same large arrays. From np.empty each would be fresh pages, which
# the system must fault in and clear. A recycled block is ready, and often still in the cache.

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


# ---- The helper threads ----
#
# While there is work they stay in kernels/cpu/threads.cpp, without the GIL.


class Pool:
    """A process has one, as it has one set of cores. Each kernel says how many threads it wants."""

    def __init__(self, functions: ctypes.CDLL) -> None:
        self._functions = functions
        self._start_afresh()
        if hasattr(os, "register_at_fork"):  # a forked child has none of its parent's threads
            os.register_at_fork(after_in_child=self._start_afresh)

    def _start_afresh(self) -> None:
        self._memory = aligned_zeros((self._functions.pool_bytes(),), "uint8")
        self.address: int = self._memory.ctypes.data
        self._alarms: list[threading.Event] = []  # each helper's, which is set while it is awake
        self._hiring = threading.Lock()

    def wake(self, threads: int) -> None:
        """Calls enough helpers to make that many threads with the caller. It does not wait."""
        if len(self._alarms) < threads - 1:
            self._hire(threads - 1)
        for alarm in self._alarms[: threads - 1]:
            if not alarm.is_set():
                alarm.set()

    def _hire(self, helpers: int) -> None:
        with self._hiring:
            while len(self._alarms) < helpers:
                alarm = threading.Event()
                # Listed first, so that after a Ctrl-C here no two helpers can have one number.
                self._alarms.append(alarm)
                work = alarm, len(self._alarms)
                threading.Thread(target=self._serve, args=work, name="cnnlab", daemon=True).start()

    def _serve(self, alarm: threading.Event, number: int) -> None:
        while alarm.wait():
            self._functions.serve(self.address, number)
            alarm.clear()


# ---- Calling a kernel ----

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
