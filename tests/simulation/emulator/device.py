"""A Device that runs kernels on the CPU. A launch has finished by the time it returns."""

import ctypes
import functools
import math
import re
import weakref
from ctypes import c_bool, c_char, c_char_p, c_int, c_size_t, c_uint, c_void_p
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cnnlab.backends.cuda.runtime.device import Device
from cnnlab.backends.cuda.runtime.source import LEFT_OUT, kernel_names
from tests.needs import missing
from tests.simulation.emulator import build
from tests.simulation.emulator.graphs import Allocation, Graph, Pool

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

    def line(self, code):
        """The line of its source at a return address, or "" if that is not known."""
        if not code.value:
            return ""
        # The call itself lies just before the address.
        return build.source_line(self.library, max(code.value - 1 - self.base, 0), self.source)


class Mark:
    """`launches` is how many came before it. A copy's mark also watches the copy's source."""

    def __init__(self, device, pinned=None):
        self.device, self.launches = device, len(device.launches)
        self.pinned, self.sent = pinned, None if pinned is None else pinned.tobytes()

    def synchronize(self):
        self.device.refuse_in_capture("waiting")
        self.device.waited_for = max(self.device.waited_for, self.launches)
        self.check()
        self.pinned = None

    def check(self):
        if self.pinned is not None and self.pinned.tobytes() != self.sent:
            raise KernelFault("pinned memory changed while a copy may still have been reading it")


class EmulatedDevice(Device):
    """`reverse` runs blocks and threads last to first; `portable_fibers` is aarch64's way.

    `count_conflicts` adds up `bank_conflicts`, slowly. The safety net is off unless asked for:
    every test has a new device, and compares with a reference of its own.
    """

    name = "emulator"
    packs_arrays = False  # so that it can watch the bounds of each
    xp = np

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
        self.peak = 0  # the most bytes at any time
        self.launches = []  # the name of each kernel that has run
        self.waited_for = 0  # how many of them the host has made sure of
        self.replays = 0  # of graphs
        self.pace = lambda kernel, grid: 1e-6  # the seconds that a launch pretends to take
        self.clock = 0.0  # the sum of those
        self.tensor_products = 0  # the multiply-adds of mma instructions
        self._recording = None  # the graph, during a capture
        self._allocations = weakref.WeakSet()
        self._pinned = weakref.WeakValueDictionary()
        self._copies = weakref.WeakSet()  # the marks of copies from pinned memory
        self._memory = memory
        self._runtime_path = build.build_runtime(portable_fibers)
        self._runtime = _load_runtime(self._runtime_path)

    def memory_limit(self):
        return self._memory

    def allocate(self, size):
        return self._recording.pool.take(size) if self._recording else self._allocate(size)

    def _allocate(self, size):
        fits = 0 <= size <= self._memory - self.allocated
        address = self._runtime.allocate_global(size) if fits else None
        if not address:
            raise MemoryError(f"cannot allocate {size} bytes beside {self.allocated} in use")
        self.allocated += size
        self.peak = max(self.peak, self.allocated)
        allocation = Allocation(address, size)
        self._allocations.add(allocation)
        weakref.finalize(allocation, self._free, address, size)
        return allocation

    def _free(self, address, size):
        self.allocated -= size
        self._runtime.free_global(address)

    def copy_in(self, address, values):
        self._check_copy(address, values)
        self.synchronize()
        ctypes.memmove(address, values.ctypes.data, values.nbytes)

    def copy_out(self, values, address):
        self._check_copy(address, values)
        self.synchronize()
        ctypes.memmove(values.ctypes.data, address, values.nbytes)

    def _check_copy(self, address, values):
        self.refuse_in_capture("a copy to or from the host")
        if not values.flags.c_contiguous:
            raise KernelFault("copy of an array that is not contiguous")
        if values.nbytes and (problem := self._runtime.check_copy(address, values.nbytes)):
            raise KernelFault(problem.decode())

    def compile(self, source, names):
        self.refuse_in_capture("compiling")
        if re.search(
            "ASYNCHRONOUS|tensor_core.cuh", source
        ):  # no other kernel differs from card to card
            major, minor = self.capability
            source = f"#define __CUDA_ARCH__ {major}{minor}0\n{source}"
        if LEFT_OUT in source:  # g++ is slow to start, so a file's kernels share one library
            source = source.replace(LEFT_OUT, 'extern "C" __global__')
            every = _load_kernels(source, tuple(kernel_names(source)), self._runtime_path)
            return {name: every[name] for name in names}
        return dict(_load_kernels(source, tuple(names), self._runtime_path))

    def launch(self, kernel, grid, block, arguments, shared=0):
        if shared > self.shared_limit:
            raise KernelFault(f"{kernel.name}: {shared} bytes of shared memory exceed the limit")
        if problem := _size_problem(kernel, grid, block) or _argument_problem(kernel, arguments):
            raise KernelFault(f"{kernel.name}: {problem}")
        if self._recording:
            launch = (kernel, grid, block, [argument.copy() for argument in arguments], shared)
            self._recording.launches.append((launch, self._named_by(arguments)))
        else:
            self.run(kernel, grid, block, arguments, shared)

    def run(self, kernel, grid, block, arguments, shared=0, rivals=()):
        """Runs a launch at once, and returns the span of emulated time that it took.

        `rivals` are the spans of earlier launches that a GPU might have run at the same time.
        """
        buffers = [np.array(argument) for argument in arguments]
        pointers = (c_void_p * len(buffers))(*(buffer.ctypes.data for buffer in buffers))
        code, spans, runtime = c_size_t(), np.array(rivals, np.uint64), self._runtime
        self.launches.append(kernel.name)
        self.clock += self.pace(kernel, grid)
        runtime.set_architecture(10 * self.capability[0] + self.capability[1])
        runtime.set_dynamic_shared(shared)
        runtime.set_rivals(spans.ctypes.data, len(spans))
        runtime.take_conflicts(self.count_conflicts)
        start = runtime.time_now()
        report = runtime.run_launch(
            ctypes.byref(kernel.entry),
            (c_uint * 3)(*grid),
            (c_uint * 3)(*block),
            pointers,
            self.reverse,
            ctypes.byref(code),
        )
        self.tensor_products += runtime.take_products()
        self.bank_conflicts += runtime.take_conflicts(False)
        if report:
            raise KernelFault(f"{kernel.name}, {report.decode()}\n{kernel.line(code)}".strip())
        return start, runtime.time_now()

    def touch(self, address, size, writing, rivals):
        """Holds one end of a copy against its rivals, as `run` does a launch."""
        copy = Kernel("a copy", Entry.in_dll(self._runtime, "kernel_touch"), "", Path(), 0)
        return self.run(copy, (1, 1, 1), (1, 1, 1), np.uint64([address, size, writing]), 0, rivals)

    def synchronize(self):
        Mark(self).synchronize()

    def mark(self):
        self.refuse_in_capture("a mark")
        return Mark(self)

    # ---- Graphs ----

    def capture(self, work, sharing=None):
        self.refuse_in_capture("a second capture")
        graph = self._recording = Graph(self, sharing.pool if sharing else Pool(self._allocate))
        try:
            work()
        finally:
            self._recording = None
        return graph

    def seconds(self, graph):
        start = self.clock
        graph.launch()
        return self.clock - start

    def refuse_in_capture(self, what):
        if self._recording:
            raise KernelFault(f"{what} is not allowed while a graph is being captured")

    def _named_by(self, arguments):
        addresses = [int(argument) for argument in arguments if type(argument) is np.uint64]
        return [
            weakref.ref(memory)
            for memory in self._allocations
            if any(0 <= address - memory.ptr < memory.size for address in addresses)
        ]

    def replay(self, launches):
        self.refuse_in_capture("a replay")
        self.replays += 1
        for launch, memories in launches:
            if any(memory() is None for memory in memories):
                raise KernelFault(f"{launch[0].name}: its memory was freed after the capture")
            self.run(*launch)

    # ---- Streaming ----

    def connect(self, cluster):
        def add_up(address, count):
            self.copy_out(values := np.empty(count, np.float32), address)
            cluster.add_up(values)
            self.copy_in(address, values)

        return add_up

    def allocate_pinned(self, size):
        pinned = np.full(size, 0xFF, np.uint8)
        self._pinned[id(pinned)] = pinned
        return pinned

    def copy_in_beside(self, address, pinned, after):
        self._check_copy(address, pinned)
        if id(pinned.base) not in self._pinned:
            raise KernelFault("a copy from memory that is not pinned would not overlap anything")
        for copy in self._copies:
            copy.check()
        ctypes.memmove(address, pinned.ctypes.data, pinned.nbytes)
        arrived = Mark(self, pinned)
        arrived.launches = after.launches  # it says nothing of the work that it overlaps
        self._copies.add(arrived)
        return arrived

    # ---- A user's own layer. NumPy works at once, so a graph cannot hold its arithmetic. ----

    def lend(self, owner, address, shape):
        floats = (ctypes.c_float * math.prod(shape)).from_address(address)
        floats.owner = owner
        return np.frombuffer(floats, np.float32).reshape(shape)

    def borrow(self, values):
        if not self._runtime.check_copy(values.ctypes.data, values.nbytes):  # it was lent
            return Allocation(values.ctypes.data, values.nbytes, values)
        memory = self.allocate(values.nbytes)
        self.copy_in(memory.ptr, values)
        return memory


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
        ("set_architecture", None, [c_int]),
        ("set_dynamic_shared", None, [c_size_t]),
        ("set_rivals", None, [c_void_p, c_size_t]),
        ("take_products", c_size_t, []),
        ("time_now", c_size_t, []),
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
