"""What every op is given: the card, its memory, and the means to launch a kernel."""

from collections.abc import Hashable
from dataclasses import dataclass
from math import prod
from typing import cast

import numpy as np
from numpy.typing import DTypeLike

from cnnlab.backends.cuda.runtime import source
from cnnlab.backends.cuda.runtime.array import DeviceArray
from cnnlab.backends.cuda.runtime.device import Device, Memory
from cnnlab.backends.cuda.runtime.grids import ONE_THREAD, ceil_div, per_value
from cnnlab.backends.cuda.runtime.launcher import Launcher
from cnnlab.backends.cuda.runtime.precision import choose_real
from cnnlab.backends.cuda.runtime.real import FP32
from cnnlab.backends.cuda.runtime.replay import drop_idle_graphs
from cnnlab.backends.types import Shape, Tick


@dataclass(slots=True, eq=False)
class Allocation:
    """What all views of an array share. If it holds weights, their mirror lasts as long as it."""

    memory: Memory
    size: int  # in bytes
    mirror: DeviceArray | None = None

    @property
    def ptr(self) -> int:
        return self.memory.ptr


class Gpu:
    """A Device, and the format of activations on it.

    Only `upload`, `download` and `write` wait for the card. All else is queued.
    """

    dtype = np.dtype(np.float32)

    def __init__(self, device: Device, precision: str = "fp32") -> None:
        self.device = device
        self.real = choose_real(device, precision)  # the type of activations
        self.precision = self.real.name
        self.pack = 16 // self.real.dtype.itemsize  # activations in one access, as in packs.cuh
        self.multiprocessors = device.multiprocessors  # that the fused kernels' grids should fill
        self.launch = Launcher(device, self.real)
        self._tables: dict[Hashable, DeviceArray] = {}
        self._clock = self.empty((1,), source.type_named("memory", "Tick").dtype)

    def empty(self, shape: Shape, dtype: DTypeLike | None = None) -> DeviceArray:
        """A new array that holds anything.

        It is safe to drop one that a queued kernel still needs: whichever kernel is given its
        memory next runs later.
        """
        dtype = self.dtype if dtype is None else np.dtype(dtype)
        size = prod(shape) * dtype.itemsize
        owner = Allocation(self._allocate(max(size, 1)), size)
        return DeviceArray(owner.ptr, tuple(shape), dtype, owner)

    def _allocate(self, size: int) -> Memory:
        try:
            return self.device.allocate(size)
        except MemoryError:
            # Between steps, as in validation, the graphs hold a step's memory and use none of it.
            if not drop_idle_graphs(self.device):
                raise
        return self.device.allocate(size)

    def empty_real(self, shape: Shape) -> DeviceArray:
        """A new array for activations or their gradients."""
        return self.empty(shape, self.real.dtype)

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
        return self.real.decode(values) if self._has_16_bits(array) else values

    def write(self, array: DeviceArray, values: np.ndarray) -> None:
        if values.shape != array.shape:
            raise ValueError(f"cannot write values of shape {values.shape} to {array.shape}")
        if self._has_16_bits(array) and values.dtype != array.dtype:
            values = self.real.encode(values)
        if array.size:
            self.device.copy_in(array.address, np.ascontiguousarray(values, array.dtype))
            self.refresh_mirror(array)

    def table(self, file: str, struct: str, rows: tuple[tuple, ...]) -> DeviceArray:
        """Rows of a struct that `file`.cu defines. They are uploaded once, and then never change.

        A step's first run does that, so its graph need not.
        """
        if (struct, rows) not in self._tables:
            kind = source.type_named(file, struct)
            values = np.array([kind.pack(row) for row in rows], kind.dtype)
            self._tables[struct, rows] = self.upload(values)
        return self._tables[struct, rows]

    def _has_16_bits(self, array: DeviceArray) -> bool:
        return self.real is not FP32 and array.dtype == self.real.dtype

    def clock(self, tick: Tick) -> DeviceArray:
        self.launch("memory.set_clock", ONE_THREAD, self._clock, *tick)
        return self._clock

    def advance(self, clock: DeviceArray, samples: int) -> DeviceArray:
        self.launch("memory.advance_clock", ONE_THREAD, clock, samples)
        return clock

    # ---- Mirrors ----
    #
    # An update is often too small to change a 16-bit number, so weights stay float32. Tensor cores
    # read a 16-bit copy, the mirror. Whatever changes weights also writes their mirror, in place.

    def as_real(self, weights: DeviceArray) -> DeviceArray:
        """The weights as a convolution reads them. The first use mirrors their whole allocation."""
        owner = cast(Allocation, weights.owner)
        if self.real is not FP32 and owner.mirror is None:
            if self.launch.dry_run:  # a mirror made now would stay empty
                return self.empty_real(weights.shape)
            owner.mirror = self.empty_real((owner.size // self.dtype.itemsize,))
            self.refresh_mirror(DeviceArray(owner.ptr, owner.mirror.shape, self.dtype, owner))
        mirror = self.mirror_of(weights)
        return weights if mirror is None else mirror

    def mirror_of(self, array: DeviceArray) -> DeviceArray | None:
        """The stretch of its allocation's mirror that matches a view, if there is a mirror."""
        owner = cast(Allocation, array.owner)
        if owner.mirror is None:
            return None
        start = (array.address - owner.ptr) // self.dtype.itemsize
        return owner.mirror[start : start + array.size].reshape(array.shape)

    def refresh_mirror(self, array: DeviceArray) -> None:
        if (mirror := self.mirror_of(array)) is not None:
            self.launch("memory.to_reals", per_value(array.size), array, mirror, array.size)
