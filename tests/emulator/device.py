"""A Device that runs kernels on the CPU. A launch has finished by the time it returns."""

import ctypes
import functools
import math
import weakref
from ctypes import c_bool, c_char, c_char_p, c_int, c_size_t, c_uint, c_void_p
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cnnlab.backends.cuda.device import Device
from tests.emulator import build
from tests.needs import missing

MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_BLOCK = (1024, 1024, 64)
MAX_THREADS = 1024
MAX_ARGUMENT_BYTES = 4096

# The most shared memory for a block, from the CUDA programming guide.
_SHARED_KB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
SHARED_LIMITS = {divmod(architecture, 10): size * 1024 for architecture, size in _SHARED_KB.items()}

# For each kind of parameter in calls.h: its name, and the kinds of NumPy scalar that fit it.
KINDS = {
    "p": ("pointer", "u"),
    "f": ("float", "f"),
    "i": ("integer", "iub"),
    "s": ("struct", "V"),
}


class KernelFault(Exception):
    """A GPU would have refused this, or crashed, or given an answer that cannot be relied on."""


class Entry(ctypes.Structure):
    """emulator::Kernel in calls.h."""

    _fields_ = (
        ("run", c_void_p),
        ("max_threads", c_int),
        ("count", c_int),
        ("sizes", c_int * 64),
        ("kinds", c_char * 64),
    )


@dataclass(frozen=True)
class Kernel:
    name: str
    entry: Entry
    source: str
    library: Path
    base: int  # the address at which the library was loaded


@dataclass(frozen=True)
class Allocation:
    ptr: int


class EmulatedDevice(Device):
    """`reverse` runs blocks and threads last to first; `portable_fibers` is aarch64's way.

    `count_conflicts` adds up `bank_conflicts`, slowly. The safety net is off unless asked for:
    every test has a new device, and compares with a reference of its own.
    """

    name = "emulator"

    def __init__(
        self,
        *,
        reverse=False,
        portable_fibers=False,
        memory=4 << 30,
        multiprocessors=4,
        capability=(9, 0),
        count_conflicts=False,
        safety_net=False,
    ):
        if build.obstacle():
            missing(build.obstacle())
        self.reverse = reverse
        self.capability = capability
        self.shared_limit = SHARED_LIMITS.get(capability, 48 * 1024)
        self.safety_net = safety_net
        self.count_conflicts = count_conflicts
        self.bank_conflicts = 0
        self.multiprocessors = multiprocessors
        self.allocated = 0  # bytes
        self.launches = []  # the name of each kernel that has run
        self._memory = memory
        self._runtime_path = build.build_runtime(portable_fibers)
        self._runtime = _load_runtime(self._runtime_path)

    def memory_limit(self):
        return self._memory

    def allocate(self, size):
        fits = 0 <= size <= self._memory - self.allocated
        address = self._runtime.allocate_global(size) if fits else None
        if not address:
            raise MemoryError(f"cannot allocate {size} bytes beside {self.allocated} in use")
        self.allocated += size
        allocation = Allocation(address)
        weakref.finalize(allocation, self._free, address, size)
        return allocation

    def _free(self, address, size):
        self.allocated -= size
        self._runtime.free_global(address)

    def copy_in(self, address, values):
        self._check_copy(address, values)
        ctypes.memmove(address, values.ctypes.data, values.nbytes)

    def copy_out(self, values, address):
        self._check_copy(address, values)
        ctypes.memmove(values.ctypes.data, address, values.nbytes)

    def _check_copy(self, address, values):
        if not values.flags.c_contiguous:
            raise KernelFault("copy of an array that is not contiguous")
        if values.nbytes and (problem := self._runtime.check_copy(address, values.nbytes)):
            raise KernelFault(problem.decode())

    def compile(self, source, names):
        if "ASYNCHRONOUS" in source:  # no other kernel differs from card to card
            major, minor = self.capability
            source = f"#define __CUDA_ARCH__ {major}{minor}0\n{source}"
        return dict(_load_kernels(source, tuple(names), self._runtime_path))

    def launch(self, kernel, grid, block, arguments, shared=0):
        if shared > self.shared_limit:
            raise KernelFault(f"{kernel.name}: {shared} bytes of shared memory exceed the limit")
        if problem := _size_problem(kernel, grid, block) or _argument_problem(kernel, arguments):
            raise KernelFault(f"{kernel.name}: {problem}")
        buffers = [np.array(argument) for argument in arguments]
        pointers = (c_void_p * len(buffers))(*(buffer.ctypes.data for buffer in buffers))
        code = c_size_t()
        self.launches.append(kernel.name)
        self._runtime.set_dynamic_shared(shared)
        self._runtime.take_conflicts(self.count_conflicts)
        report = self._runtime.run_launch(
            ctypes.byref(kernel.entry),
            (c_uint * 3)(*grid),
            (c_uint * 3)(*block),
            pointers,
            self.reverse,
            ctypes.byref(code),
        )
        self.bank_conflicts += self._runtime.take_conflicts(False)
        if report:
            # `code` is a return address, so the call itself lies just before it.
            offset = max(code.value - 1 - kernel.base, 0)
            line = build.source_line(kernel.library, offset, kernel.source)
            raise KernelFault(f"{kernel.name}, {report.decode()}\n{line}".strip())

    def synchronize(self):
        pass


def _size_problem(kernel, grid, block):
    for what, sizes, limits in [("grid", grid, MAX_GRID), ("block", block, MAX_BLOCK)]:
        if not all(1 <= size <= limit for size, limit in zip(sizes, limits, strict=True)):
            return f"the {what} {sizes} is not between (1, 1, 1) and {limits}"
    limit = min(MAX_THREADS, kernel.entry.max_threads)
    if math.prod(block) > limit:
        return f"the block {block} has more than {limit} threads"
    return None


def _argument_problem(kernel, arguments):
    entry = kernel.entry
    if len(arguments) != entry.count:
        return f"takes {entry.count} arguments, but got {len(arguments)}"
    for index, argument in enumerate(arguments):
        if not isinstance(argument, np.generic):
            return f"argument {index} is {type(argument).__name__}, not a NumPy scalar"
        kind, fitting = KINDS[chr(entry.kinds[index])]
        if argument.nbytes != entry.sizes[index] or argument.dtype.kind not in fitting:
            return (
                f"argument {index} must be {entry.sizes[index]} bytes of {kind}, "
                f"but is {argument.nbytes} bytes of {argument.dtype}"
            )
    if sum(argument.nbytes for argument in arguments) > MAX_ARGUMENT_BYTES:
        return f"the arguments exceed {MAX_ARGUMENT_BYTES} bytes"
    return None


@functools.cache
def _load_runtime(path):
    # PyDLL holds Python's lock during a call, so no other thread frees memory in mid-launch.
    runtime = ctypes.PyDLL(str(path))
    for name, result, parameters in [
        ("allocate_global", c_void_p, [c_size_t]),
        ("free_global", None, [c_void_p]),
        ("declare_variable", None, [c_void_p, c_size_t, c_bool, c_char_p]),
        ("set_dynamic_shared", None, [c_size_t]),
        ("take_conflicts", c_size_t, [c_bool]),
        ("check_copy", c_char_p, [c_void_p, c_size_t]),
        ("run_launch", c_char_p, [c_void_p, c_void_p, c_void_p, c_void_p, c_bool, c_void_p]),
    ]:
        function = getattr(runtime, name)
        function.restype, function.argtypes = result, parameters
    return runtime


@functools.cache
def _load_kernels(source, names, runtime_path):
    if not names:
        return {}
    path = build.build_kernels(source, names, runtime_path)
    library = ctypes.CDLL(str(path))
    entries = {name: Entry.in_dll(library, f"kernel_{name}") for name in names}

    # The symbol table gives offsets. One symbol whose address we know turns them into addresses.
    variables = list(build.variables(path))
    known = next(offset for offset, _, _, name in variables if name == f"kernel_{names[0]}")
    base = ctypes.addressof(entries[names[0]]) - known
    for offset, size, shared, name in variables:
        label = f"{'shared' if shared else 'constant'} '{name}'"
        _load_runtime(runtime_path).declare_variable(base + offset, size, shared, label.encode())
    return {name: Kernel(name, entry, source, path, base) for name, entry in entries.items()}
