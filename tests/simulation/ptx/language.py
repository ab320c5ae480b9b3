"""PTX's types, and the table of the instructions that the interpreter knows."""

import re
from functools import cache, partial

import numpy as np

from tests.simulation.emulator import CompileError

WARP = 32

# "b" stands for bits that may mean anything.
TYPES = {
    f"{letter}{bits}": np.dtype(f"{kind}{bits // 8}")
    for letter, kind in [("b", "u"), ("u", "u"), ("s", "i"), ("f", "f")]
    for bits in (8, 16, 32, 64)
    if (letter, bits) != ("f", 8)
} | {"pred": np.dtype(bool)}

# Parts of the patterns that opcodes must match.
INTEGER = r"([su](?:16|32|64))"
BITS = r"(b16|b32|b64)"
FLOAT = r"(f32|f64)"
ANY_TYPE = f"({'|'.join(TYPES)})"

_known = []


def instruction(pattern, ready=None):
    """Declares function(*the pattern's groups, machine, *operands) for the opcodes that match.

    The whole opcode must match, so no modifier can go unnoticed. If the instruction waits for other
    threads, `ready(machine, *operands)` gives the mask of those that need wait no longer.
    """

    def declare(function):
        _known.append((re.compile(pattern), function, ready))
        return function

    return declare


@cache
def decode(opcode):
    """(execute, ready) for an opcode such as "add.ftz.f32"."""
    for pattern, function, ready in _known:
        match = pattern.fullmatch(opcode)
        if match:
            return partial(function, *match.groups()), ready
    raise CompileError(f"the interpreter does not know the instruction {opcode}")


def unsigned(size):
    """The type of `size` plain bytes."""
    return TYPES[f"u{8 * size}"]


def bits_of(values):
    return values.view(unsigned(values.itemsize))


@cache
def literal(text, kind):
    """An array of one value. 0f3F800000 is a float32 by its bits, and 0d… a float64."""
    dtype = TYPES[kind]
    is_float = text[:2] in ("0f", "0d")
    if dtype.kind == "f" and not is_float:
        raise CompileError(f"the interpreter cannot read {text} as an {kind}")
    number = int(text[2:], 16) if is_float else int(text.removesuffix("U"), 0)
    if kind == "pred":
        return np.array([number != 0])
    return np.array([number % 256**dtype.itemsize], unsigned(dtype.itemsize)).view(dtype)
