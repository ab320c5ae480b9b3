"""The Device on a real GPU. This is the only module that imports CuPy.

CuPy supplies memory pools, a compiler with a disk cache, launches and graphs. Work goes to a stream
of our own. That stream and its card are CuPy's current ones only while cnnlab is at work.
"""

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from math import prod
from socket import gethostname
from typing import Any, cast

import cupy
import numpy as np

from cnnlab.backends.cuda.runtime import installation
from cnnlab.backends.cuda.runtime.device import Device, Dim3, Graph, Mark, Memory
from cnnlab.backends.cuda.runtime.source import OPTIONS
from cnnlab.backends.types import Shape
from cnnlab.support import machine
from cnnlab.support.cluster import Cluster
from cnnlab.support.errors import InputError

_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation


@contextmanager
def _on_card(number: int) -> Iterator[None]:
    """Makes that card the thread's, and afterwards puts back one that the thread was using.

    Every new thread starts out on card 0, without having opened it. Going back there, as
    `with cupy.cuda.Device(number)` does, would open it, though it may be another process's.
    """
    previous = cupy.cuda.runtime.getDevice()
    if previous == number:
        yield
        return
    was_in_use = bool(cupy.cuda.driver.ctxGetCurrent())
    cupy.cuda.Device(number).use()
    try:
        yield
    finally:
        if was_in_use:
            cupy.cuda.Device(previous).use()


def nvrtc_of_another_cuda() -> tuple[int, int] | None:
    """The major versions of CuPy's CUDA and of the NVRTC that it has loaded, if they differ."""
    try:
        versions = cupy.cuda.driver.get_build_version() // 1000, cupy.cuda.nvrtc.getVersion()[0]
    except (RuntimeError, ImportError):  # it has none
        return None
    return versions if versions[0] != versions[1] else None


class _PrivatePool:
    """A graph goes on using memory that Python has freed, so nothing else may be given it."""

    def __init__(self, stream: Any, lock: Any) -> None:
        kept: list[Any] = []
        self.blocks = cupy.cuda.MemoryPool(partial(_allocate_and_keep, kept))
        weakref.finalize(self, _release, self.blocks, kept, stream, lock).atexit = False


def _allocate_and_keep(kept: list[Any], size: int) -> Any:
    """A pool that runs short lets go of its free blocks, but recorded kernels still use them."""
    try:
        kept.append(cupy.cuda.Memory(size))
    except cupy.cuda.runtime.CUDARuntimeError as error:
        if error.status != _OUT_OF_MEMORY:
            raise
        # On CUDA's own error the pool would collect garbage and try again, in mid-capture.
        raise MemoryError(f"cannot allocate {size:,} more bytes for a step's graph") from error
    return cupy.cuda.MemoryPointer(kept[-1], 0)


def _release(blocks: Any, kept: list[Any], stream: Any, lock: Any) -> None:
    with lock, _on_card(stream.device_id):
        stream.synchronize()
        blocks.free_all_blocks()
        kept.clear()


@dataclass
class _Graph:
    graph: Any
    stream: Any
    pool: _PrivatePool

    def launch(self) -> None:
        with _on_card(self.stream.device_id):
            self.graph.launch(self.stream)


class CupyDevice(Device):
    """CuPy's current GPU: the first that CUDA_VISIBLE_DEVICES allows, or under MPI the rank's.

    If there is none, CuPy raises an error whose `status` is the CUDA runtime's error code.
    """

    xp = cupy

    def __init__(self) -> None:
        if machine.place.host_ranks > 1:
            cupy.cuda.runtime.setDevice(machine.place.on_host % cupy.cuda.runtime.getDeviceCount())
        self._number = cupy.cuda.runtime.getDevice()
        self.cuda_version = cupy.cuda.driver.get_build_version() // 1000
        properties = cupy.cuda.runtime.getDeviceProperties(self._number)
        self.name = properties["name"].decode()
        self.capability = (properties["major"], properties["minor"])
        self.multiprocessors = properties["multiProcessorCount"]
        self.shared_limit = properties["sharedMemPerBlockOptin"]
        # A blocking stream takes turns with the default one, where a user's own CuPy code runs.
        self._stream = cupy.cuda.Stream()
        self._copy_stream = cupy.cuda.Stream(non_blocking=True)
        # Capturing on a blocking stream would forbid every thread to use the default one.
        self._capture_stream = cupy.cuda.Stream(non_blocking=True)
        # A capture swaps the stream, so another model's thread must wait until it is over.
        self._lock = threading.RLock()
        self._pools: weakref.WeakSet[_PrivatePool] = weakref.WeakSet()

    def versions(self) -> str:
        nvrtc = cupy.cuda.nvrtc.getVersion()
        newest = installation.newest_cuda()
        return (
            f"CuPy {cupy.__version__} for CUDA {self.cuda_version}, NVRTC {nvrtc[0]}.{nvrtc[1]}, "
            f"a driver for CUDA {newest[0]}.{newest[1]}"
        )

    def memory_limit(self) -> int:
        with self._turn():
            free, _ = cupy.cuda.runtime.memGetInfo()
            pools = [cupy.get_default_memory_pool(), *(pool.blocks for pool in self._pools)]
            return free + sum(pool.total_bytes() for pool in pools)

    def allocate(self, size: int) -> Memory:
        with self._turn():  # a pool hands a freed block only to the stream that had it
            return cupy.cuda.alloc(size)

    def give_back(self) -> None:
        with self._turn():
            cupy.get_default_memory_pool().free_all_blocks(self._stream)

    def copy_in(self, address: int, values: np.ndarray) -> None:
        self._copy(address, values.ctypes.data, values.nbytes, cupy.cuda.runtime.memcpyHostToDevice)

    def copy_out(self, values: np.ndarray, address: int) -> None:
        self._copy(values.ctypes.data, address, values.nbytes, cupy.cuda.runtime.memcpyDeviceToHost)

    def _copy(self, target: int, source: int, size: int, direction: int) -> None:
        with self._turn():
            cupy.cuda.runtime.memcpyAsync(target, source, size, direction, self._stream.ptr)
            self._stream.synchronize()

    def compile(self, source: str, names: Sequence[str]) -> dict[str, Any]:
        with _on_card(self._number):
            module = cupy.RawModule(code=source, options=OPTIONS)
            return {name: module.get_function(name) for name in names}

    def launch(
        self, kernel: Any, grid: Dim3, block: Dim3, arguments: Sequence[np.generic], shared: int = 0
    ) -> None:
        # CuPy passes a struct by value if it comes as a NumPy array of one element.
        values = [np.asarray(value) if type(value) is np.void else value for value in arguments]
        with self._turn():
            # Without asking, a kernel may have 48 KB less what its __shared__ arrays take.
            if shared and shared > kernel.max_dynamic_shared_size_bytes:
                kernel.max_dynamic_shared_size_bytes = shared
            kernel(grid, block, tuple(values), shared_mem=shared)

    def synchronize(self) -> None:
        with self._turn():
            self._stream.synchronize()

    def mark(self) -> Mark:
        with self._turn():
            return self._stream.record(cupy.cuda.Event(disable_timing=True))

    def capture(self, work: Callable[[], None], sharing: Graph | None = None) -> Graph:
        with self._lock:
            self.give_back()
            usual = self._stream
            pool = cast(_Graph, sharing).pool if sharing else _PrivatePool(usual, self._lock)
            self._pools.add(pool)
            try:
                self._stream = self._capture_stream
                with self.working(), cupy.cuda.using_allocator(pool.blocks.malloc):
                    return _Graph(self._record(work), usual, pool)
            finally:
                self._stream = usual

    def _record(self, work: Callable[[], None]) -> Any:
        try:
            self._stream.begin_capture()
            work()
        except BaseException:
            # The stream must leave capture mode. If the capture is spoilt, that too raises.
            with suppress(RuntimeError):
                self._stream.end_capture()
            raise
        return self._stream.end_capture()

    def seconds(self, graph: Graph) -> float:
        with self._turn():
            graph.launch()  # this keeps the card busy while Python queues the one that is timed
            start = self._stream.record()
            graph.launch()
            stop = self._stream.record()
            stop.synchronize()
            return cupy.cuda.get_elapsed_time(start, stop) / 1000

    def connect(self, cluster: Cluster) -> Callable[[int, int], None]:
        """Through NCCL, which goes from GPU to GPU. MPI only introduces them to each other."""
        from cupy.cuda import nccl

        gpus = cluster.gather((gethostname(), cupy.cuda.Device(self._number).pci_bus_id))
        with cluster.all_or_none():
            if not nccl.available:
                advice = installation.nccl_advice(self.cuda_version)
                raise InputError(f"several GPUs need NCCL. {advice}")
            if len(set(gpus)) < len(gpus):
                raise InputError(
                    f"there are {len(gpus)} ranks for {len(set(gpus))} GPUs. Start one rank for "
                    "each GPU, or use --backend numpy."
                )
        meeting = cluster.broadcast(None if cluster.rank else nccl.get_unique_id())
        with self._turn():
            ring = nccl.NcclCommunicator(cluster.size, meeting, cluster.rank)

        def add_up(address: int, count: int) -> None:
            with self._turn():
                ring.allReduce(
                    address, address, count, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, self._stream.ptr
                )

        return add_up

    def allocate_pinned(self, size: int) -> np.ndarray:
        # Not from CuPy's pool, which rounds up to a power of 2 and never gives memory back.
        with self._turn():
            memory = cupy.cuda.PinnedMemoryPointer(cupy.cuda.PinnedMemory(size), 0)
        return np.frombuffer(memory, np.uint8, size)

    def copy_in_beside(self, address: int, pinned: np.ndarray, after: Mark) -> Mark:
        runtime = cupy.cuda.runtime
        stream = self._copy_stream
        with self._turn():
            stream.wait_event(after)
            runtime.memcpyAsync(
                address, pinned.ctypes.data, pinned.nbytes, runtime.memcpyHostToDevice, stream.ptr
            )
            arrived = stream.record(cupy.cuda.Event(disable_timing=True))
            self._stream.wait_event(arrived)
        return arrived

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with self._lock, self.working():
            yield

    @contextmanager
    def working(self) -> Iterator[None]:
        with self._lock:
            stream = self._stream
        with _on_card(self._number):
            previous = cupy.cuda.get_current_stream()
            if previous is stream:
                yield
                return
            try:
                with stream:
                    yield
            finally:
                previous.use()  # leaving a `with` forgets a stream that the user chose in this way

    def lend(self, owner: Memory, address: int, shape: Shape) -> Any:
        memory = cupy.cuda.UnownedMemory(address, 4 * prod(shape), owner, self._number)
        return cupy.ndarray(shape, np.float32, cupy.cuda.MemoryPointer(memory, 0))

    def borrow(self, values: Any) -> Memory:
        return values.data
