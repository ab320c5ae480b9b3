"""All that the CUDA backend asks of a GPU, and an array in its memory.

cupy_device.py implements Device with CuPy, and the tests' emulator on the CPU, so everything
above this seam and every kernel runs in the tests. Work happens in the order of asking.
"""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from math import inf, prod
from typing import Any, NamedTuple, Protocol

import numpy as np

from cnnlab.backends.types import Shape
from cnnlab.support.cluster import Cluster

Dim3 = tuple[int, int, int]


class Grid(NamedTuple):
    blocks: Dim3
    threads: Dim3  # of a block


class Memory(Protocol):
    """An allocation. It lasts as long as this object does."""

    @property
    def ptr(self) -> int: ...


class Mark(Protocol):
    """A point in the queue of work: a CUDA event."""

    def synchronize(self) -> None:
        """Waits for the work before it."""


class Graph(Protocol):
    """Recorded launches. It keeps the memory that was allocated while recording, and no other."""

    def launch(self) -> None:
        """Queues them all, with the arguments that they had then."""


class Device(ABC):
    name: str
    capability: tuple[int, int]  # (9, 0) for sm_90
    multiprocessors: int
    shared_limit: int  # the most bytes of shared memory that a block can ask for
    xp: Any  # the array library of a user's own layer
    safety_net = True  # whether a tuned kernel is checked before its first use (verification.py)
    packs_arrays = True  # whether a step's arrays share one allocation (see Arena)
    cuda_version: int  # the major one that `xp` was built for

    def versions(self) -> str:
        """Those of the software beneath it, for a report."""
        return ""

    @abstractmethod
    def memory_limit(self) -> int:
        """The bytes that this process holds or could still allocate."""

    @abstractmethod
    def allocate(self, size: int) -> Memory:
        """`size` bytes of anything, aligned to 256. Raises MemoryError if they do not fit."""

    def give_back(self) -> None:
        """Frees the memory that it keeps ready for `allocate`."""
        return

    @abstractmethod
    def copy_in(self, address: int, values: np.ndarray) -> None:
        """Copies a contiguous array to the device. The caller may reuse it at once."""

    @abstractmethod
    def copy_out(self, values: np.ndarray, address: int) -> None:
        """Fills a contiguous array from the device, after all earlier work."""

    @abstractmethod
    def compile(self, source: str, names: Sequence[str]) -> dict[str, Any]:
        """The named `extern "C" __global__` kernels of a source that has no #include left.

        Several threads may compile at once.
        """

    @abstractmethod
    def launch(
        self, kernel: Any, grid: Dim3, block: Dim3, arguments: Sequence[np.generic], shared: int = 0
    ) -> None:
        """Queues a kernel. Each argument is a NumPy scalar with the bytes of its parameter.

        A pointer is a uint64, and a struct is a structured scalar. Each block gets `shared` bytes
        of dynamic shared memory.
        """

    @abstractmethod
    def synchronize(self) -> None:
        """Waits for all queued work."""

    @abstractmethod
    def mark(self) -> Mark:
        """The point after all the work that is queued so far."""

    @abstractmethod
    def capture(self, work: Callable[[], None], sharing: Graph | None = None) -> Graph:
        """Records the launches of `work`, and runs none. It must not copy, wait or compile.

        What it allocates is scratch. Graphs run one at a time, so it may share another's.
        """

    @abstractmethod
    def seconds(self, graph: Graph) -> float:
        """How long the device takes over one launch of the graph, by its own clock."""

    @abstractmethod
    def connect(self, cluster: Cluster) -> Callable[[int, int], None]:
        """add_up(address, count), which queues replacing float32 values by their sum over ranks."""

    # ---- For a streamed data set ----

    @abstractmethod
    def allocate_pinned(self, size: int) -> np.ndarray:
        """`size` bytes on the host that are never paged out, so the device can read them itself."""

    @abstractmethod
    def copy_in_beside(self, address: int, pinned: np.ndarray, after: Mark) -> Mark:
        """A copy that overlaps the work queued since `after`. Later work waits for it.

        `pinned` must stay as it is until the mark that is returned.
        """

    # ---- For a user's own layer ----

    def working(self) -> AbstractContextManager[object]:
        """Within it, the work of `xp` goes to this device, and joins its queue."""
        return nullcontext()

    @abstractmethod
    def lend(self, owner: Memory, address: int, shape: Shape) -> Any:
        """The float32 values at `address` as an `xp` array, which keeps `owner` alive."""

    @abstractmethod
    def borrow(self, values: Any) -> Memory:
        """The memory of a contiguous `xp` array."""


@dataclass(slots=True, eq=False)
class DeviceArray:
    """An array in the GPU's memory. It does no arithmetic: that is what kernels are for.

    It is always contiguous. Views share the `owner`, which keeps the memory allocated.
    """

    address: int
    shape: Shape
    dtype: np.dtype
    owner: Memory

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def reshape(self, *sizes: Any) -> "DeviceArray":
        """A view. As in NumPy, the sizes may come as one tuple, and one of them may be −1."""
        wanted = tuple(sizes[0]) if len(sizes) == 1 and np.iterable(sizes[0]) else sizes
        shape = tuple(map(int, wanted))
        if shape.count(-1) == 1 and 0 not in shape:
            rest = self.size // -prod(shape)
            shape = tuple(rest if size == -1 else size for size in shape)
        if prod(shape) != self.size or min(shape, default=0) < 0:
            raise ValueError(f"cannot reshape {self.shape} to {wanted}")
        return DeviceArray(self.address, shape, self.dtype, self.owner)

    def __getitem__(self, rows: slice) -> "DeviceArray":
        """A view of consecutive rows. No other part of an array is contiguous."""
        if not isinstance(rows, slice) or rows.step not in (None, 1):
            raise TypeError(f"a DeviceArray takes only [start:stop], not [{rows}]")
        start, stop, _ = rows.indices(len(self))
        row = self.shape[1:]
        address = self.address + start * prod(row) * self.dtype.itemsize
        return DeviceArray(address, (max(stop - start, 0), *row), self.dtype, self.owner)


class Arena:
    """Places a step's arrays in one block of memory, each in the smallest gap that holds it.

    A pool takes an allocation for each array that fits no gap, and can never join two of them, so
    it wastes up to a sixth. Here the places depend only on the order of the requests. A dry run
    in an endless block therefore finds the very size that the real one needs.
    """

    ALIGNMENT = 256

    def __init__(self, block: Memory, size: float = inf) -> None:
        self.block = block
        self.reached = 0  # the most bytes of it that were ever in use, gaps included
        self._size = size
        self._gaps: list[tuple[int, int]] = []  # (start, end), in order
        # Python may collect an array in the middle of `take`, so its place waits here.
        self.freed: list[tuple[int, int]] = []
        self._top = 0  # from here on all is free

    def take(self, size: int) -> Memory | None:
        """None if it does not fit."""
        while self.freed:
            self._join(*self.freed.pop())
        size += -size % self.ALIGNMENT
        fitting = [gap for gap in self._gaps if gap[1] - gap[0] >= size]
        if fitting:
            start, end = min(fitting, key=lambda gap: gap[1] - gap[0])
            index = self._gaps.index((start, end))
            self._gaps[index : index + 1] = [(start + size, end)] if start + size < end else []
        elif self._top + size <= self._size:
            start = self._top
            self._top += size
            self.reached = max(self.reached, self._top)
        else:
            return None
        return _Place(self.block.ptr + start, self, start, start + size)

    def _join(self, start: int, end: int) -> None:
        gaps = self._gaps
        index = bisect_left(gaps, (start, end))
        if index < len(gaps) and gaps[index][0] == end:
            end = gaps.pop(index)[1]
        if index and gaps[index - 1][1] == start:
            index -= 1
            start = gaps.pop(index)[0]
        if end == self._top:
            self._top = start
        else:
            gaps.insert(index, (start, end))


@dataclass(slots=True, eq=False)
class _Place:
    ptr: int
    arena: Arena
    start: int
    end: int

    def __del__(self) -> None:
        self.arena.freed.append((self.start, self.end))
