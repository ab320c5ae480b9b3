"""All that the CUDA backend asks of a GPU.

cupy_device.py implements it with CuPy, and tests/emulator/ on the CPU, so everything above this
seam and every kernel runs in the tests. Work happens in the order in which it was asked for.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

Dim3 = tuple[int, int, int]


class Memory(Protocol):
    """An allocation. It lasts as long as this object does."""

    @property
    def ptr(self) -> int: ...


class Device(ABC):
    name: str
    capability: tuple[int, int]  # (9, 0) for sm_90
    multiprocessors: int
    shared_limit: int  # the most bytes of shared memory that a block can ask for
    safety_net = True  # whether a tuned kernel is checked before its first use (products.py)

    @abstractmethod
    def memory_limit(self) -> int:
        """The bytes that this process holds or could still allocate."""

    @abstractmethod
    def allocate(self, size: int) -> Memory:
        """`size` bytes of anything, aligned to 256. Raises MemoryError if they do not fit."""

    @abstractmethod
    def copy_in(self, address: int, values: np.ndarray) -> None:
        """Copies a contiguous array to the device. The caller may reuse it at once."""

    @abstractmethod
    def copy_out(self, values: np.ndarray, address: int) -> None:
        """Fills a contiguous array from the device, after all earlier work."""

    @abstractmethod
    def compile(self, source: str, names: Sequence[str]) -> dict[str, Any]:
        """The named `extern "C" __global__` kernels of a source that has no #include left."""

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
