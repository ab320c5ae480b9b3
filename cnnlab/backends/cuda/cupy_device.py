"""The Device on a real GPU. This is the only module that imports CuPy.

CuPy supplies a memory pool, a compiler with a disk cache, and launches. All work goes to CuPy's
current stream, which keeps it in order.
"""

from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np

from cnnlab.backends.cuda.device import Device, Dim3, Memory
from cnnlab.backends.cuda.source import OPTIONS

_SHARED_WITHOUT_ASKING = 48 * 1024


class CupyDevice(Device):
    """CuPy's current GPU: the first that CUDA_VISIBLE_DEVICES allows.

    If there is none, CuPy raises an error whose `status` is the CUDA runtime's error code.
    """

    def __init__(self) -> None:
        properties = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.runtime.getDevice())
        self.name = properties["name"].decode()
        self.capability = (properties["major"], properties["minor"])
        self.multiprocessors = properties["multiProcessorCount"]
        self.shared_limit = properties["sharedMemPerBlockOptin"]

    def memory_limit(self) -> int:
        free, _ = cupy.cuda.runtime.memGetInfo()
        return free + cupy.get_default_memory_pool().total_bytes()

    def allocate(self, size: int) -> Memory:
        return cupy.cuda.alloc(size)

    def copy_in(self, address: int, values: np.ndarray) -> None:
        self._copy(address, values.ctypes.data, values.nbytes, cupy.cuda.runtime.memcpyHostToDevice)

    def copy_out(self, values: np.ndarray, address: int) -> None:
        self._copy(values.ctypes.data, address, values.nbytes, cupy.cuda.runtime.memcpyDeviceToHost)

    def _copy(self, target: int, source: int, size: int, direction: int) -> None:
        stream = cupy.cuda.get_current_stream()
        cupy.cuda.runtime.memcpyAsync(target, source, size, direction, stream.ptr)
        stream.synchronize()

    def compile(self, source: str, names: Sequence[str]) -> dict[str, Any]:
        module = cupy.RawModule(code=source, options=OPTIONS)
        return {name: module.get_function(name) for name in names}

    def launch(
        self, kernel: Any, grid: Dim3, block: Dim3, arguments: Sequence[np.generic], shared: int = 0
    ) -> None:
        if shared > _SHARED_WITHOUT_ASKING and shared > kernel.max_dynamic_shared_size_bytes:
            kernel.max_dynamic_shared_size_bytes = shared
        # CuPy passes a struct by value if it comes as a NumPy array of one element.
        values = [np.asarray(value) if type(value) is np.void else value for value in arguments]
        kernel(grid, block, tuple(values), shared_mem=shared)

    def synchronize(self) -> None:
        cupy.cuda.get_current_stream().synchronize()
