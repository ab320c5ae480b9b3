"""The types that a kernel's parameter can have. Each turns an argument into its exact bytes.

CUDA checks nothing here: a float64 passed for a float is silently read as another number.
"""

from abc import ABC, abstractmethod
from collections import namedtuple
from dataclasses import dataclass
from functools import lru_cache
from operator import index
from typing import Any

import numpy as np

from cnnlab.backends.cuda.runtime.array import DeviceArray
from cnnlab.support.errors import InputError

MAX_VALUES = 2**31 - 2**24
"""Kernels index with an int. The margin lets a thread step past the end without overflowing."""


class Value(ABC):
    """A type that is passed by value."""

    dtype: np.dtype

    @abstractmethod
    def pack(self, argument: Any) -> np.generic:
        """Raises TypeError for the wrong kind of argument, and OverflowError if it does not fit."""


class Integer(Value):
    def __init__(self, dtype: type) -> None:
        self.dtype = np.dtype(dtype)

    def pack(self, argument: Any) -> np.generic:
        return self.dtype.type(index(argument))


class Float(Value):
    def __init__(self, dtype: type) -> None:
        self.dtype = np.dtype(dtype)

    def pack(self, argument: Any) -> np.generic:
        if not isinstance(argument, (float, int, np.floating, np.integer)):
            raise TypeError(f"expected a number, got {argument!r}")
        return self.dtype.type(argument)


class Boolean(Value):
    dtype = np.dtype(np.bool_)

    def pack(self, argument: Any) -> np.generic:
        if not isinstance(argument, (bool, np.bool_)):
            raise TypeError(f"expected True or False, got {argument!r}")
        return np.bool_(argument)


class Enum(Value):
    """Takes a member's name in lower case."""

    dtype = np.dtype(np.int32)

    def __init__(self, names: list[str]) -> None:
        self.names = names

    def pack(self, argument: Any) -> np.generic:
        if argument not in self.names:
            raise TypeError(f"expected one of {', '.join(self.names)}, got {argument!r}")
        return np.int32(self.names.index(argument))


class Divisor(Value):
    """Takes an int d ≥ 1, and adds what common.cuh needs to divide by it.

    With s = ⌈log₂ d⌉ and m = ⌊2³²⁺ˢ / d⌋ + 1, n // d = (n · m) >> (32 + s) for every 32-bit n
    (Granlund and Montgomery's method). m has 33 bits; the kernel supplies the top one.
    """

    dtype = np.dtype([("value", np.int32), ("multiplier", np.uint32), ("shift", np.int32)])

    def pack(self, argument: Any) -> np.generic:
        d = index(argument)
        if d < 1:
            raise TypeError(f"expected a divisor of at least 1, got {d}")
        shift = (d - 1).bit_length()
        multiplier = 2 ** (32 + shift) // d + 1 - 2**32
        return np.array([(d, multiplier, shift)], self.dtype)[0]


class Struct(Value):
    """Takes a NamedTuple with the same fields, such as one that `of` makes."""

    def __init__(self, fields: dict[str, Value]) -> None:
        self.fields = fields
        self.of: Any = namedtuple("Struct", list(fields))  # type: ignore[misc]
        self.dtype = np.dtype([(name, kind.dtype) for name, kind in fields.items()], align=True)
        # The same few structs come at every step, and packing one takes longer than a launch.
        self._remembered = lru_cache(maxsize=1024)(self._pack)

    def pack(self, argument: Any) -> np.generic:
        if getattr(argument, "_fields", None) != tuple(self.fields):
            raise TypeError(f"expected the fields {', '.join(self.fields)}, got {argument!r}")
        return self._remembered(argument)

    def _pack(self, argument: tuple) -> np.generic:
        packed = np.zeros(1, self.dtype)
        for (name, kind), value in zip(self.fields.items(), argument, strict=True):
            packed[name] = kind.pack(value)
        return packed[0]


@dataclass(frozen=True)
class Pointer:
    """Takes a DeviceArray of `target` values."""

    target: np.dtype
    may_be_null: bool
    may_be_huge: bool

    dtype = np.dtype(np.uint64)

    def pack(self, argument: Any, alignment: int = 1) -> np.generic:
        if argument is None and self.may_be_null:
            return np.uint64(0)
        if not isinstance(argument, DeviceArray):
            raise TypeError(f"expected a DeviceArray, got {type(argument).__name__}")
        if argument.dtype != self.target:
            raise TypeError(f"expected an array of {self.target}, got {argument.dtype}")
        if argument.address % alignment or argument.address % self.target.alignment:
            raise TypeError(f"the array is not aligned to {max(alignment, self.target.alignment)}")
        if argument.size > MAX_VALUES and not self.may_be_huge:
            raise InputError(
                f"a tensor of shape {argument.shape} has {argument.size:,} values, and the GPU "
                f"kernels can index {MAX_VALUES:,}. Use a smaller batch or model, or backend numpy."
            )
        return np.uint64(argument.address)


SCALARS: dict[str, Value] = {
    "bool": Boolean(),
    "unsigned char": Integer(np.uint8),
    "int": Integer(np.int32),
    "unsigned": Integer(np.uint32),
    "float": Float(np.float32),
    "double": Float(np.float64),
    "Divisor": Divisor(),
}
