"""Hands arrays to a user's own layer, which computes in float32 with CuPy, and takes them back.

Unless the layer is `capturable`, a step is launched op by op, with arrays from CuPy's pool.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cnnlab.backends.cuda.runtime import installation
from cnnlab.backends.cuda.runtime.device import DeviceArray
from cnnlab.backends.cuda.runtime.gpu import Gpu, per_value
from cnnlab.backends.types import Shape
from cnnlab.support.errors import Error, InputError

# CuPy loads these on first use, and cnnlab's extras leave them out, as they are large.
_LIBRARIES = {
    "cublas": "cuBLAS, for `@`, `dot` or `einsum`",
    "curand": "cuRAND, for `xp.random`",
    "cufft": "cuFFT, for `xp.fft`",
    "cusolver": "cuSOLVER, for `xp.linalg`",
    "cusparse": "cuSPARSE, for sparse matrices or `xp.linalg`",
}
_NOT_LOADED = re.compile(rf"""(?:finding "|importing |^)(?:lib)?({"|".join(_LIBRARIES)})""")
_NUMPY_ARRAY = re.compile(r"numpy\.ndarray|NumPy array|non-scalar numpy")


def placeholder(gpu: Gpu, shape: Shape) -> DeviceArray | None:
    """The layer would really run in a dry run, on values that were never computed."""
    return gpu.empty_real(shape) if gpu.launch.dry_run else None


def to_xp(gpu: Gpu, array: DeviceArray) -> Any:
    if array.dtype != gpu.dtype:
        reals = array
        array = gpu.empty(array.shape)
        gpu.launch("memory.to_floats", per_value(array.size), reals, array, array.size)
    return gpu.device.lend(array.owner, array.address, array.shape)


def as_floats(gpu: Gpu, values: Any) -> DeviceArray:
    """Any `xp` array as float32, for a kernel to read. It may share the memory."""
    memory = gpu.device.borrow(gpu.device.xp.ascontiguousarray(values, gpu.dtype))
    return DeviceArray(memory.ptr, values.shape, gpu.dtype, memory)


def from_xp(gpu: Gpu, values: Any) -> DeviceArray:
    """It copies even float32, as the layer's array may be unaligned or be used again."""
    floats = as_floats(gpu, values)
    reals = gpu.empty_real(values.shape)
    gpu.launch("memory.to_reals", per_value(reals.size), floats, reals, reals.size)
    return reals


@contextmanager
def running_layer(gpu: Gpu, name: str) -> Iterator[None]:
    """A layer that works on NumPy can still fail on a GPU. Its other errors pass unchanged."""
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as error:
        problem = _explain(gpu, error)
        if problem:
            raise InputError(f"{name}: {problem}") from error
        raise


def _explain(gpu: Gpu, error: Exception) -> str | None:
    cause = str(error).strip().partition("\n")[0].rstrip(".")
    if gpu.is_capturing:  # the same code has already run once without a graph
        return (
            f"it sets capturable, but does what a CUDA graph cannot hold ({cause}). Remove "
            "`capturable = True`; or copy no array to or from the host in forward and "
            "backward, and call no library such as cuBLAS."
        )
    found = _NOT_LOADED.search(cause)
    if isinstance(error, ImportError | RuntimeError) and found:
        advice = installation.library_advice(found[1], gpu.device.cuda_version)
        return f"on a GPU it needs {_LIBRARIES[found[1]]}, which CuPy cannot find. {advice}"
    if isinstance(error, TypeError | ValueError) and _NUMPY_ARRAY.search(cause):
        return (
            f"it mixes NumPy's arrays with the GPU's ({cause}). Use `ctx.xp` in place of "
            "NumPy, and `ctx.xp.asarray` on an array of NumPy's."
        )
    return None
