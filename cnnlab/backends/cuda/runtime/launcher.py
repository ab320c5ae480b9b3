"""Starts kernels: one at a time, or a whole training step's as a CUDA graph.

Each kernel is compiled by itself on first use, and every argument is checked.
"""

import gc
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import numpy as np

from cnnlab.backends.cuda.runtime import source
from cnnlab.backends.cuda.runtime.device import Device, Graph, Grid, Mark
from cnnlab.backends.cuda.runtime.precision import FP32, Constants, Real, selected_by
from cnnlab.backends.cuda.runtime.source import Pointer
from cnnlab.support import machine
from cnnlab.support.errors import InputError

_MAX_BLOCKS = 65535  # along y and z

_compiled: WeakKeyDictionary[Device, dict[tuple[str, Constants], Any]]
_compiled = WeakKeyDictionary()


class Launcher:
    """All launchers on a device share its compiled kernels.

    `real` is what that word means in a kernel, unless a launch's own constants say otherwise.
    """

    def __init__(self, device: Device, real: Real = FP32) -> None:
        self.device = device
        self.real = real
        self._kernels = _compiled.setdefault(device, {})
        self.dry_run = False  # see run_dry
        self._wanted: set[tuple[str, Constants]] = set()

    def __call__(
        self,
        kernel: str,
        grid: Grid,
        *arguments: Any,
        constants: Constants = (),
        alignment: int = 1,
        shared: int = 0,
    ) -> None:
        """Queues `kernel`, such as "pool.max_pool" for max_pool in pool.cu.

        `alignment` is for kernels that need every array to start at a multiple of some bytes.
        `shared` is the bytes of dynamic shared memory for each block.
        """
        file, name = kernel.split(".")
        constants = self._with_real(kernel, constants)
        signature = source.signatures(file, selected_by(constants))[name]
        packed = _pack(kernel, signature, arguments, alignment)
        if max(grid.blocks[1:]) > _MAX_BLOCKS:
            raise InputError(
                f"{kernel} needs a grid of {grid.blocks} blocks, which is more than a GPU can "
                "start. Use backend numpy."
            )
        if self.dry_run:
            self.want(kernel, constants)
        elif 0 not in grid.blocks:  # CuPy would round an empty grid up to one block
            function = self.compile(kernel, constants)
            self.device.launch(function, grid.blocks, grid.threads, packed, shared=shared)

    def compile(self, kernel: str, constants: Constants = ()) -> Any:
        """That kernel alone, as a network launches few of a file's kernels."""
        constants = self._with_real(kernel, constants)
        if (kernel, constants) not in self._kernels:
            file, name = kernel.split(".")
            text = source.only(name, source.text(file, constants))
            self._kernels[kernel, constants] = self.device.compile(text, [name])[name]
        return self._kernels[kernel, constants]

    def run_dry(self, work: Callable[[], object]) -> None:
        """`work` runs, but nothing is launched.

        Code that keeps a kernel's result for later, or reads it, must therefore look at `dry_run`.
        """
        self.dry_run = True
        self._wanted = set()
        try:
            work()
        finally:
            self.dry_run = False

    def compile_for(self, work: Callable[[], object]) -> None:
        """Compiles the kernels that `work` needs side by side, instead of one after another.

        A dry run finds them.
        """
        self.run_dry(work)
        # Threads are enough, as CuPy lets go of Python's lock while NVRTC runs.
        with ThreadPoolExecutor(machine.thread_count()) as threads:
            list(threads.map(lambda job: self.compile(*job), self._wanted - self._kernels.keys()))

    def want(self, kernel: str, constants: Constants = ()) -> None:
        """In a dry run, notes a kernel to compile."""
        self._wanted.add((kernel, self._with_real(kernel, constants)))

    def _with_real(self, kernel: str, constants: Constants) -> Constants:
        file, _ = kernel.split(".")
        if source.uses_real(file) and "REAL" not in dict(constants):
            return (*self.real.constants, *constants)
        return constants


def _pack(
    kernel: str, signature: source.Signature, arguments: tuple, alignment: int
) -> list[np.generic]:
    if len(arguments) != len(signature):
        raise TypeError(
            f"{kernel} takes {len(signature)} arguments ({', '.join(signature)}), "
            f"not {len(arguments)}"
        )
    packed = []
    for (name, kind), argument in zip(signature.items(), arguments, strict=True):
        try:
            if isinstance(kind, Pointer):
                packed.append(kind.pack(argument, alignment))
            else:
                packed.append(kind.pack(argument))
        except (TypeError, OverflowError) as error:
            raise TypeError(f"{kernel}, argument {name}: {error}") from error
    return packed


# ---- CUDA graphs ----
#
# A step's launches are recorded, and from then on only replayed. Python takes longer to launch a
# small kernel than the GPU takes to run it, and a graph is a single launch. Its arguments are
# frozen, so all that changes between steps is in the GPU's memory.

STEPS_AHEAD = 4
"""Enough queued steps to keep the GPU busy, and few enough that Ctrl-C does not wait for long."""

_replayers: "WeakSet[Replayer]" = WeakSet()


class Replayer:
    """For each key, the first call runs the work, the second records it, and all others replay.

    The first does what a graph cannot hold: it compiles, checks the tuned kernels, and allocates
    what lasts, such as the weights' mirror.
    """

    def __init__(self, launch: Launcher) -> None:
        self.launch = launch
        self.device = launch.device
        self._has_run: set[Hashable] = set()
        self._queued: deque[Mark] = deque()
        self.graphs: dict[Hashable, Graph] = {}
        self.is_capturing = False
        _replayers.add(self)

    def __call__(self, key: Hashable, work: Callable[[], None]) -> None:
        if key not in self._has_run:
            self._run_first(key, work)
            return
        if key not in self.graphs:
            self.graphs[key] = self._capture(work)
        self.graphs[key].launch()
        self._queued.append(self.device.mark())
        if len(self._queued) > STEPS_AHEAD:
            self._queued.popleft().synchronize()

    def _run_first(self, key: Hashable, work: Callable[[], None]) -> None:
        # The graphs' memory would lie idle beside this run's. They are soon recorded again.
        self.graphs.clear()
        self.launch.compile_for(work)
        work()
        self._has_run.add(key)

    def _capture(self, work: Callable[[], None]) -> Graph:
        other = next(iter(self.graphs.values()), None)
        try:
            self.is_capturing = True
            with no_garbage_collection():
                return self.device.capture(work, sharing=other)
        finally:
            self.is_capturing = False


def is_capturing(device: Device) -> bool:
    return any(one.is_capturing for one in _replayers if one.device is device)


def drop_idle_graphs(device: Device) -> bool:
    """Frees the memory of a device's graphs, and says whether there were any.

    They are recorded again when needed. None is idle during a capture, which shares their memory.
    """
    replayers = [one for one in _replayers if one.device is device]
    if is_capturing(device) or not any(one.graphs for one in replayers):
        return False
    for one in replayers:
        one.graphs.clear()
    return True


@contextmanager
def no_garbage_collection() -> Iterator[None]:
    """Collecting an old graph frees its memory. That waits for the GPU, which spoils a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
