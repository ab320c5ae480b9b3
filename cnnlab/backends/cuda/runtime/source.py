"""Reads a file of kernels/cuda/: its text for the compiler, and its kernels' signatures."""

import re
from abc import ABC, abstractmethod
from collections import namedtuple
from dataclasses import dataclass
from functools import cache, lru_cache
from operator import index
from pathlib import Path
from typing import Any, cast

import numpy as np

from cnnlab.backends.cuda.runtime.device import DeviceArray
from cnnlab.backends.cuda.runtime.precision import FP32, Constants, Real
from cnnlab.support.errors import InputError
from cnnlab.support.files import shipped_folder

# ---- The types that a kernel's parameter can have ----
#
# Each turns an argument into its exact bytes. CUDA checks nothing here: a float64 passed for a
# float is silently read as another number.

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


# ---- Reading a file ----

Signature = dict[str, Value | Pointer]
"""A kernel's parameters by name, in order."""

OPTIONS = ("--std=c++17",)
"""For NVRTC."""

_INCLUDE = re.compile(r'#include "(.+)"')
_KERNEL = re.compile(
    r'extern "C" __global__ void\s+(?:__launch_bounds__\([^)]*\)\s+)?(\w+)\(([^)]*)\)'
)


@cache
def files() -> dict[str, Path]:
    """No two files in kernels/cuda/ have the same name, so code names one without its folder."""
    return {path.name: path for path in sorted(shipped_folder("kernels").glob("cuda/*/*.cu*"))}


def text(file: str, constants: Constants = ()) -> str:
    """`file`.cu standing alone.

    Headers are pasted in, because CuPy's cache would not notice a change to one. Comments are
    left out, because CuPy writes the text to disk in the locale's encoding, which may lack a Σ.
    """
    defines = [f"#define {name} {value}" for name, value in constants]
    return "\n".join([*defines, *_lines(f"{file}.cu", set()), ""])


LEFT_OUT = "template <int> __global__"
"""A kernel that begins so is a template that nothing uses, for which no code is made."""


def kernel_names(whole: str) -> list[str]:
    return [name for name, _ in _KERNEL.findall(whole)]


def only(kernel: str, whole: str) -> str:
    """A file's text with all its other kernels left out."""

    def head(found: re.Match[str]) -> str:
        return (
            found[0] if found[1] == kernel else found[0].replace('extern "C" __global__', LEFT_OUT)
        )

    return _KERNEL.sub(head, whole)


def _lines(name: str, pasted: set[str]) -> list[str]:
    """`#line` keeps the compiler's messages pointing at the real files."""
    if name in pasted:
        return []
    pasted.add(name)
    original = files()[name].read_text(encoding="utf-8")
    lines = [f'#line 1 "{name}"']
    for number, line in enumerate(original.splitlines(), start=1):
        include = _INCLUDE.match(line)
        if include:
            lines += [*_lines(include[1], pasted), f'#line {number + 1} "{name}"']
        else:
            lines.append("" if line == "#pragma once" else line.partition("//")[0].rstrip())
    return lines


@cache
def uses_real(file: str) -> bool:
    """Whether `file`.cu has a variant for each format of precision.py."""
    return '"real.cuh"' in text(file)


@cache
def signatures(file: str, real: Real = FP32) -> dict[str, Signature]:
    """Each kernel of `file`.cu, by name."""
    return {
        name: dict(_parameter(file, declaration, real) for declaration in parameters.split(","))
        for name, parameters in _KERNEL.findall(text(file))
    }


def _parameter(file: str, declaration: str, real: Real) -> tuple[str, Value | Pointer]:
    """The name and type in a declaration such as `MAY_BE_NULL const float* __restrict__ b`."""
    *words, name = declaration.replace("*", " * ").split()
    qualifiers = ("MAY_BE_NULL", "MAY_BE_HUGE", "const", "*", "__restrict__")
    kind = " ".join(word for word in words if word not in qualifiers)
    if "*" not in words:
        return name, type_named(file, kind)
    target = real.dtype if kind == "real" else type_named(file, kind).dtype
    return name, Pointer(target, "MAY_BE_NULL" in words, "MAY_BE_HUGE" in words)


def struct(file: str, name: str, **fields: Any) -> tuple:
    """An argument for a parameter of that struct, which `file`.cu defines."""
    return cast(Struct, type_named(file, name)).of(**fields)


@cache
def type_named(file: str, name: str) -> Value:
    """A scalar type, or an enum or a struct of plain fields that `file`.cu defines."""
    if name in SCALARS:
        return SCALARS[name]
    if name == "real":
        raise TypeError(f"{file}.cu: pass a single number as a float, not as a real")
    enum = re.search(rf"enum {name} {{(.*?)}};", text(file), re.DOTALL)
    if enum:
        return Enum(enum[1].replace(",", " ").lower().split())
    body = re.search(rf"struct {name} {{([\w\s,;]*)}};", text(file))
    if body:
        lines = [line.replace(",", " ").split() for line in body[1].split(";")[:-1]]
        return Struct({field: type_named(file, kind) for kind, *names in lines for field in names})
    raise TypeError(f"{file}.cu: the launcher cannot pass a parameter of type '{name}'")
