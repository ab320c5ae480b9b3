"""Starts kernels, one at a time. replay.py records them as a CUDA graph.

Each kernel is compiled by itself on first use, and every argument is checked.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from cnnlab.backends.cuda.runtime import source
from cnnlab.backends.cuda.runtime.device import Device, Grid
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
        self._checks = True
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
        if not self._checks:
            return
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

    def run_dry(self, work: Callable[[], object], checks: bool = True) -> None:
        """`work` runs, but nothing is launched.

        Code that keeps a kernel's result for later, or reads it, must therefore look at `dry_run`.
        Without `checks`, even arrays that are too large for any kernel pass.
        """
        self.dry_run = True
        self._checks = checks
        self._wanted = set()
        try:
            work()
        finally:
            self.dry_run = False
            self._checks = True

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
