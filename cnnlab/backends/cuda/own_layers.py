"""Hands arrays to a user's own layer, which computes in float32 with CuPy, and takes them back."""

from functools import cached_property
from typing import Any

from cnnlab.backends.cuda.array import DeviceArray
from cnnlab.backends.cuda.grids import per_value
from cnnlab.backends.cuda.launcher import CannotRehearse
from cnnlab.backends.cuda.memory import MemoryOps


class OwnLayerOps(MemoryOps):
    @cached_property
    def xp(self) -> Any:
        return self.device.xp

    def to_xp(self, array: DeviceArray) -> Any:
        if self.launch.rehearsing:
            raise CannotRehearse  # the layer would really run, on values that were never computed
        if array.dtype != self.dtype:
            reals, array = array, self.empty(array.shape)
            self.launch("memory.to_floats", per_value(array.size), reals, array, array.size)
        return self.device.lend(array.owner, array.address, array.shape)

    def from_xp(self, values: Any) -> DeviceArray:
        """It copies even float32, as the layer's array may be unaligned or be used again."""
        memory = self.device.borrow(self.xp.ascontiguousarray(values, self.dtype))
        floats = DeviceArray(memory.ptr, values.shape, self.dtype, memory)
        reals = self.empty_real(values.shape)
        self.launch("memory.to_reals", per_value(reals.size), floats, reals, reals.size)
        return reals
