"""Launches the fused kernels, which share out a tensor's channels as slices.cuh says."""

from math import prod
from typing import Any

from cnnlab.backends.cuda.runtime.array import DeviceArray
from cnnlab.backends.cuda.runtime.gpu import Gpu
from cnnlab.backends.cuda.runtime.grids import down_slices
from cnnlab.backends.cuda.runtime.real import Constants
from cnnlab.backends.geometry import Geometry


def lies_apart(pool: Geometry) -> bool:
    """Whether no two of its windows overlap, and all lie wholly inside the map."""
    axes = zip(pool.input, pool.kernel, pool.stride, pool.padding, pool.output, strict=True)
    return all(
        kernel <= stride and padding == 0 and (output - 1) * stride + kernel <= size
        for size, kernel, stride, padding, output in axes
    )


def pool_constants(pool: Geometry | None) -> Constants:
    """See slices.cuh."""
    return () if pool is None or lies_apart(pool) else (("OVERLAPPING", 1),)


class Slices:
    """A grid over the first of the `arrays`. A thread takes 16 bytes if all of them allow it.

    It has `resident` blocks for each multiprocessor, so that all of them run at once. That is
    enough to keep the memory busy, as each thread has several loads in flight, and few blocks leave
    few partial sums. Or else each slice has a block that is `alone`.
    """

    def __init__(
        self, gpu: Gpu, *arrays: DeviceArray, resident: int = 2, alone: bool = False
    ) -> None:
        self.gpu = gpu
        *others, self.channels = arrays[0].shape
        self.rows = prod(others)
        wide = self.channels % gpu.pack == 0 and all(a.address % 16 == 0 for a in arrays)
        blocks = 0 if alone else gpu.multiprocessors * resident
        self.grid = down_slices(self.rows, self.channels, gpu.pack if wide else 1, blocks)
        self.constants: Constants = (("WIDE", int(wide)),)

    def partial_sums(self) -> DeviceArray:
        """Room for two sums a channel from each row of blocks."""
        return self.gpu.empty((self.grid.blocks[1], 2, self.channels))

    def launch(self, kernel: str, *arguments: Any, constants: Constants = ()) -> None:
        self.gpu.launch(kernel, self.grid, *arguments, constants=(*self.constants, *constants))
