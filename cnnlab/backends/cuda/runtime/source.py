"""Reads a file of kernels/cuda/: its text for the compiler, and its kernels' signatures."""

import re
from functools import cache
from pathlib import Path
from typing import Any, cast

from cnnlab.backends.cuda.runtime.parameters import SCALARS, Enum, Pointer, Struct, Value
from cnnlab.backends.cuda.runtime.real import FP32, Constants, Real
from cnnlab.support import resources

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
    return {path.name: path for path in sorted(resources.folder("kernels").glob("cuda/*/*.cu*"))}


def text(file: str, constants: Constants = ()) -> str:
    """`file`.cu standing alone.

    Headers are pasted in, because CuPy's cache would not notice a change to one. Comments are
    left out, because CuPy writes the text to disk in the locale's encoding, which may lack a Σ.
    """
    defines = [f"#define {name} {value}" for name, value in constants]
    return "\n".join([*defines, *_lines(f"{file}.cu", set()), ""])


def _lines(name: str, pasted: set[str]) -> list[str]:
    """`#line` keeps the compiler's messages pointing at the real files."""
    if name in pasted:
        return []
    pasted.add(name)
    original = files()[name].read_text(encoding="utf-8")
    lines = [f'#line 1 "{name}"']
    for number, line in enumerate(original.splitlines(), start=1):
        if include := _INCLUDE.match(line):
            lines += [*_lines(include[1], pasted), f'#line {number + 1} "{name}"']
        else:
            lines.append("" if line == "#pragma once" else line.partition("//")[0].rstrip())
    return lines


@cache
def uses_real(file: str) -> bool:
    """Whether `file`.cu has a variant for each format of real.py."""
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
    if enum := re.search(rf"enum {name} {{(.*?)}};", text(file), re.DOTALL):
        return Enum(enum[1].replace(",", " ").lower().split())
    if body := re.search(rf"struct {name} {{([\w\s,;]*)}};", text(file)):
        lines = [line.replace(",", " ").split() for line in body[1].split(";")[:-1]]
        return Struct({field: type_named(file, kind) for kind, *names in lines for field in names})
    raise TypeError(f"{file}.cu: the launcher cannot pass a parameter of type '{name}'")
