"""The machine and its memory: what each family of ops builds on."""

from math import prod

import numpy as np
from numpy.typing import DTypeLike

from cnnlab.backends.base import Backend, Shape, Tick
from cnnlab.backends.cuda import source
from cnnlab.backends.cuda.array import DeviceArray
from cnnlab.backends.cuda.device import Device
from cnnlab.backends.cuda.grids import ONE_THREAD, ceil_div, per_value
from cnnlab.backends.cuda.launcher import Launcher


class MemoryOps(Backend):
    """Only `upload`, `download` and `write` wait for the GPU. All else is queued."""

    dtype = np.dtype(np.float32)

    def __init__(self, device: Device) -> None:
        self.device = device
        self.launch = Launcher(device)
        self._clock = self.empty((1,), source.type_named("memory", "Tick").dtype)

    def describe(self) -> str:
        return self.device.name

    def memory_limit(self) -> int:
        return self.device.memory_limit()

    def empty(self, shape: Shape, dtype: DTypeLike | None = None) -> DeviceArray:
        """A new array that holds anything.

        It is safe to drop one that a queued kernel still needs: whichever kernel is given its
        memory next runs later.
        """
        dtype = self.dtype if dtype is None else np.dtype(dtype)
        memory = self.device.allocate(max(prod(shape) * dtype.itemsize, 1))
        return DeviceArray(memory.ptr, tuple(shape), dtype, memory)

    def zeros(self, shape: Shape, dtype: DTypeLike | None = None) -> DeviceArray:
        dtype = self.dtype if dtype is None else np.dtype(dtype)
        words = self.empty((ceil_div(prod(shape) * dtype.itemsize, 4),), np.uint32)
        self.launch("memory.fill_with_zeros", per_value(words.size), words, words.size)
        return DeviceArray(words.address, tuple(shape), dtype, words.owner)

    def upload(self, values: np.ndarray) -> DeviceArray:
        array = self.empty(values.shape, values.dtype)
        self.write(array, values)
        return array

    def download(self, array: DeviceArray) -> np.ndarray:
        values = np.empty(array.shape, array.dtype)
        if array.size:
            self.device.copy_out(values, array.address)
        return values

    def write(self, array: DeviceArray, values: np.ndarray) -> None:
        if values.shape != array.shape:
            raise ValueError(f"cannot write values of shape {values.shape} to {array.shape}")
        if array.size:
            self.device.copy_in(array.address, np.ascontiguousarray(values, array.dtype))

    def clock(self, tick: Tick) -> DeviceArray:
        self.launch("memory.set_clock", ONE_THREAD, self._clock, *tick)
        return self._clock
