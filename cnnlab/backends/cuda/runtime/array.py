"""An array in the GPU's memory. It does no arithmetic: that is what kernels are for."""

from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from cnnlab.backends.cuda.runtime.device import Memory
from cnnlab.backends.types import Shape


@dataclass(slots=True, eq=False)
class DeviceArray:
    """Always contiguous. Views share the `owner`, which keeps the memory allocated."""

    address: int
    shape: Shape
    dtype: np.dtype
    owner: Memory

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def reshape(self, *sizes: Any) -> "DeviceArray":
        """A view. As in NumPy, the sizes may come as one tuple, and one of them may be −1."""
        wanted = tuple(sizes[0]) if len(sizes) == 1 and np.iterable(sizes[0]) else sizes
        shape = tuple(map(int, wanted))
        if shape.count(-1) == 1 and 0 not in shape:
            rest = self.size // -prod(shape)
            shape = tuple(rest if size == -1 else size for size in shape)
        if prod(shape) != self.size or min(shape, default=0) < 0:
            raise ValueError(f"cannot reshape {self.shape} to {wanted}")
        return DeviceArray(self.address, shape, self.dtype, self.owner)

    def __getitem__(self, rows: slice) -> "DeviceArray":
        """A view of consecutive rows. No other part of an array is contiguous."""
        if not isinstance(rows, slice) or rows.step not in (None, 1):
            raise TypeError(f"a DeviceArray takes only [start:stop], not [{rows}]")
        start, stop, _ = rows.indices(len(self))
        row = self.shape[1:]
        address = self.address + start * prod(row) * self.dtype.itemsize
        return DeviceArray(address, (max(stop - start, 0), *row), self.dtype, self.owner)
