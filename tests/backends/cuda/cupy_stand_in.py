"""The parts of CuPy that cupy_device.py uses, over the emulator.

It holds the device to CuPy's rules for streams, and does copies only once they are waited for.
"""

import ctypes
import gc
import re
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import numpy as np

from cnnlab.backends.cuda import source
from tests.emulator.graphs import Allocation, Pool

OUT_OF_MEMORY = 2


class CudaError(RuntimeError):
    def __init__(self, status, message="cudaErrorSomething: it went wrong\nat length"):
        super().__init__(message)
        self.status = status


class Event:
    def __init__(self, *, disable_timing):
        self._stream = None

    def synchronize(self):
        self._stream.synchronize()


class Stream:
    def __init__(self, cupy, non_blocking):
        self._cupy, self.is_non_blocking = cupy, non_blocking
        self._copies, self._launches, self._spoilt = [], None, False
        cupy._streams.append(self)
        self.ptr = len(cupy._streams) - 1

    def __enter__(self):
        self._cupy._entered.append(self)
        self.use()

    def __exit__(self, *error):
        assert self._cupy._entered.pop() is self
        self._cupy._entered[-1].use()

    def use(self):
        self._cupy._current = self

    def synchronize(self):
        if self.is_capturing():
            self._spoilt = True
            raise CudaError(900, "cudaErrorStreamCaptureUnsupported")
        while self._copies:
            ctypes.memmove(*self._copies.pop(0))

    def record(self, event):
        event._stream = self
        return event

    def wait_event(self, event):
        event.synchronize()

    def is_capturing(self):
        return self._launches is not None

    def begin_capture(self):
        assert self.is_non_blocking and not self.is_capturing()
        self._launches, self._spoilt = [], False

    def end_capture(self):
        launches, self._launches, self._copies = self._launches, None, []
        if self._spoilt:
            raise CudaError(901, "cudaErrorStreamCaptureInvalidated")

        def launch(stream):
            assert stream.ptr and not stream.is_non_blocking
            self._cupy._emulator.replay(launches)

        return SimpleNamespace(launch=launch)


class MemoryPool:
    def __init__(self, allocator):
        self._allocator, self._pool = allocator, Pool(self._new_block)

    def _new_block(self, size):
        """As in CuPy: if cudaMalloc fails, give up the free blocks, and then garbage too."""
        for collects in False, True, False:
            try:
                return self._allocator(size)
            except CudaError as error:
                if error.status != OUT_OF_MEMORY:
                    raise
            if collects:
                gc.collect()
            self.free_all_blocks()
        raise MemoryError(f"Out of memory allocating {size:,} bytes")

    def malloc(self, size):
        return self._pool.take(size)

    def total_bytes(self):
        return sum(block.size for block in self._pool.free)

    def free_all_blocks(self, stream=None):
        self._pool.free.clear()


class Array(np.ndarray):
    """Its `data` is a pointer into the device's memory."""

    @property
    def data(self):
        return Allocation(self.ctypes.data, self.nbytes, self)


class StandIn:
    def __init__(self, emulator):
        self._emulator, self._streams = emulator, []
        self._current = Stream(self, False)
        self._entered = [self._current]
        self._default_pool = MemoryPool(self._malloc)
        self._allocators = [self._default_pool.malloc]
        card = {"name": b"Test Card", "major": 6, "minor": 1, "multiProcessorCount": 20}
        card["sharedMemPerBlockOptin"] = emulator.shared_limit
        runtime = SimpleNamespace(
            CUDARuntimeError=CudaError,
            getDevice=lambda: 0,
            getDeviceProperties=lambda number: card,
            memGetInfo=lambda: (emulator.memory_limit() - emulator.allocated, 1 << 30),
            memcpyAsync=self._copy,
            memcpyHostToDevice=1,
            memcpyDeviceToHost=2,
        )
        self.cuda = SimpleNamespace(
            runtime=runtime,
            Device=nullcontext,
            Event=Event,
            Stream=lambda non_blocking=False: Stream(self, non_blocking),
            get_current_stream=lambda: self._current,
            Memory=self._malloc,
            MemoryPool=lambda allocator=self._malloc: MemoryPool(allocator),
            alloc=self._allocate,
            using_allocator=self._using_allocator,
            PinnedMemory=bytearray,
            PinnedMemoryPointer=lambda memory, offset: memoryview(memory)[offset:],
            UnownedMemory=lambda ptr, size, owner, device: Allocation(ptr, size, owner),
            MemoryPointer=lambda memory, offset: memory,
        )
        self.RawModule = self._module

    def get_default_memory_pool(self):
        return self._default_pool

    def ndarray(self, shape, dtype, memptr):
        array = self._emulator.lend(memptr, memptr.ptr, shape).view(Array)
        assert (array.dtype, array.nbytes) == (dtype, memptr.size)
        return array

    def ascontiguousarray(self, a, dtype):
        memory = self._emulator.borrow(np.ascontiguousarray(a, dtype))
        return self.ndarray(a.shape, dtype, memory)

    def _malloc(self, size):
        try:
            return self._emulator.allocate(size)
        except MemoryError:
            raise CudaError(OUT_OF_MEMORY, "cudaErrorMemoryAllocation: out of memory") from None

    def _allocate(self, size):
        assert self._current.ptr, "the block would be another stream's"
        assert self._current.is_capturing() == (len(self._allocators) > 1)
        return self._allocators[-1](size)

    @contextmanager
    def _using_allocator(self, allocator):
        self._allocators.append(allocator)
        try:
            yield
        finally:
            self._allocators.pop()

    def _copy(self, target, source, size, direction, stream):
        assert stream
        on_device = {1: target, 2: source}[direction]
        self._emulator.copy_out(np.empty(size, np.uint8), on_device)  # fails if it is the host's
        self._streams[stream]._copies.append((target, source, size))

    def _module(self, *, code, options):
        assert options == source.OPTIONS
        names = re.findall(r"__global__ void\s+(?:__launch_bounds__\(.*?\)\s+)?(\w+)\(", code)
        kernels = self._emulator.compile(code, names)
        return SimpleNamespace(get_function=lambda name: self._function(kernels[name]))

    def _function(self, kernel):
        def call(grid, block, arguments, *, shared_mem):
            stream = self._current
            assert stream.ptr and type(arguments) is tuple
            assert shared_mem <= call.max_dynamic_shared_size_bytes
            assert all(isinstance(one, np.ndarray) == bool(one.dtype.names) for one in arguments)
            launch = (kernel, grid, block, [value[()] for value in arguments], shared_mem)
            if stream.is_capturing():
                stream._launches.append((launch, self._emulator._named_by(launch[3])))
            else:
                self._emulator.launch(*launch)

        call.max_dynamic_shared_size_bytes = 48 * 1024
        return call
