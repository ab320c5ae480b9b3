"""Launches the kernels that share out a tensor's channels as slices.cuh says."""

from math import prod
from typing import Any

from cnnlab.backends.cuda.runtime.array import DeviceArray
from cnnlab.backends.cuda.runtime.gpu import Gpu
from cnnlab.backends.cuda.runtime.grids import down_slices
from cnnlab.backends.cuda.runtime.real import Constants


class Slices:
    """A grid over the first of the `arrays`. A thread takes 16 bytes if all of them allow it.

    It has `resident` blocks for each multiprocessor, so that all of them run at once. That is
    enough to keep the memory busy, as each thread has several loads in flight, and few blocks leave
    few partial sums. Or else each slice has a block that is `alone`.

    With `by_sample` each sample is a matrix of its own, and blockIdx.z says which.
    """

    def __init__(
        self,
        gpu: Gpu,
        *arrays: DeviceArray,
        resident: int = 2,
        alone: bool = False,
        by_sample: bool = False,
    ) -> None:
        self.gpu = gpu
        *others, self.channels = arrays[0].shape
        samples = others.pop(0) if by_sample else 1
        self.rows = prod(others)
        wide = self.channels % gpu.pack == 0 and all(a.address % 16 == 0 for a in arrays)
        self.width = gpu.pack if wide else 1
        blocks = 0 if alone else gpu.multiprocessors * resident
        self.grid = down_slices(self.rows, self.channels, self.width, blocks, samples)
        self.parts = self.grid.blocks[1]  # the blocks that share a matrix's rows
        self.constants: Constants = (("WIDE", int(wide)),)

    def partial_sums(self) -> DeviceArray:
        """Room for two sums a channel from each row of blocks, sample after sample."""
        return self.gpu.empty((self.grid.blocks[2] * self.parts, 2, self.channels))

    def launch(self, kernel: str, *arguments: Any, constants: Constants = ()) -> None:
        self.gpu.launch(kernel, self.grid, *arguments, constants=(*self.constants, *constants))
