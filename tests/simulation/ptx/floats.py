"""The instructions on floats, and conversions.

`.rn` rounds to the nearest, `.rz` toward zero, `.rm` down and `.rp` up. `.ftz` flushes float32's
denormal numbers to zero, in operands and results. `.approx` allows an error in the last bits, and
gets none here.
"""

import numpy as np

from tests.simulation.ptx.integers import COMPARISONS
from tests.simulation.ptx.language import FLOAT, INTEGER, TYPES, bits_of, instruction

_FTZ = r"(\.ftz)?"
_TO_WHOLE = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


def _flushed(values, ftz):
    if not ftz or values.dtype != np.float32:
        return values
    return values * (np.abs(values) >= np.float32(2.0**-126))  # this keeps the sign, and NaN


def _read(machine, kind, ftz, *operands):
    return [_flushed(machine.read(operand, kind), ftz) for operand in operands]


def rounded(exact, kind, mode):
    """Floats, as the narrower type `kind`."""
    nearest = exact.astype(TYPES[kind])
    if mode == "rn":
        return nearest
    # A float's bits count up as it moves away from zero.
    toward_zero = (bits_of(nearest) - (np.abs(nearest) > np.abs(exact))).view(nearest.dtype)
    if mode == "rz":
        return toward_zero
    moves_away = toward_zero > exact if mode == "rm" else toward_zero < exact
    return (bits_of(toward_zero) + moves_away).view(nearest.dtype)


def _sum_to_odd(a, b):
    """a + b in float64. If that is inexact, it is the neighbour whose last bit is 1.

    Rounding this to float32 gives what rounding the exact sum would.
    """
    total = a + b
    b_part = total - a
    lost = (a - (total - b_part)) + (b - b_part)  # exactly, by Knuth's two-sum
    toward_zero = bits_of(total) - (lost * total < 0)
    return (toward_zero | (np.abs(lost) > 0)).view(float)


_OPERATIONS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: (a.astype(float) ** -0.5).astype(a.dtype),
    "ex2": np.exp2,
    "lg2": np.log2,
    "abs": np.abs,
    "neg": np.negative,
    "copysign": lambda sign, size: np.copysign(size, sign),
    # A NaN loses to a number, and −0 is less than +0.
    "min": lambda a, b: np.where((a == b) & np.signbit(a), a, np.where(a == b, b, np.fmin(a, b))),
    "max": lambda a, b: np.where((a == b) & np.signbit(a), b, np.where(a == b, a, np.fmax(a, b))),
}


@instruction(rf"(add|sub|mul)(?:\.rn)?{_FTZ}\.{FLOAT}")
@instruction(rf"(div|rcp|sqrt)\.rn{_FTZ}\.{FLOAT}")
@instruction(rf"(rcp|sqrt|rsqrt|ex2|lg2)\.approx{_FTZ}\.(f32)")
@instruction(rf"(abs|neg|min|max|copysign){_FTZ}\.{FLOAT}")
def operate(name, ftz, kind, machine, result, *operands):
    machine.write(result, _flushed(_OPERATIONS[name](*_read(machine, kind, ftz, *operands)), ftz))


@instruction(rf"div\.approx{_FTZ}\.f32")
def divide_roughly(ftz, machine, result, a, b):
    """It is a · (1 / b), which is 0 for a divisor above 2¹²⁶."""
    a, b = _read(machine, "f32", ftz, a, b)
    machine.write(result, _flushed(a * _flushed(1 / b, ftz=True), ftz))


@instruction(rf"fma\.(rn|rz|rm|rp){_FTZ}\.f32")
def multiply_and_add(mode, ftz, machine, result, *operands):
    """a · b + c with one rounding. The product is exact in float64."""
    a, b, c = (one.astype(float) for one in _read(machine, "f32", ftz, *operands))
    machine.write(result, _flushed(rounded(_sum_to_odd(a * b, c), "f32", mode), ftz))


@instruction(rf"add\.(rz|rm|rp){_FTZ}\.f32")
def add_and_round(mode, ftz, machine, result, a, b):
    multiply_and_add(mode, ftz, machine, result, a, "0f3F800000", b)  # a · 1 + b


@instruction(r"fma\.rn\.f64")
def multiply_and_add_doubles(machine, result, *operands):
    """NumPy has no type that holds this product exactly, so the last bit may differ."""
    a, b, c = (machine.read(one, "f64").astype(np.longdouble) for one in operands)
    machine.write(result, (a * b + c).astype(float))


@instruction(rf"setp\.(eq|ne|lt|le|gt|ge)(u?){_FTZ}\.{FLOAT}")
def compare(name, unordered, ftz, kind, machine, result, a, b):
    """With a NaN, a comparison holds only if its name ends in u."""
    a, b = _read(machine, kind, ftz, a, b)
    has_nan = np.isnan(a) | np.isnan(b)
    machine.write(result, np.where(has_nan, bool(unordered), COMPARISONS[name](a, b)))


@instruction(rf"setp\.(nan|num){_FTZ}\.{FLOAT}")
def look_for_nan(name, ftz, kind, machine, result, a, b):
    a, b = _read(machine, kind, ftz, a, b)
    machine.write(result, (np.isnan(a) | np.isnan(b)) == (name == "nan"))


# ---- Conversions: cvt.rounding.to.from ----


@instruction(rf"cvt\.(rn|rz|rm|rp){_FTZ}\.(f16|f32)\.{FLOAT}")
@instruction(rf"cvt\.(rn){_FTZ}\.{FLOAT}\.{INTEGER}")
def round_to_float(mode, ftz, to, kind, machine, result, a):
    machine.write(result, _flushed(rounded(*_read(machine, kind, ftz, a), to, mode), ftz))


@instruction(rf"cvt{_FTZ}\.{FLOAT}\.(f16|f32)")
def widen(ftz, to, kind, machine, result, a):
    machine.write(result, _flushed(machine.read(a, kind), ftz).astype(TYPES[to]))


@instruction(rf"cvt{_FTZ}\.sat\.f32\.f32")
def saturate(ftz, machine, result, a):
    """To [0, 1]. NaN becomes 0."""
    values = _flushed(machine.read(a, "f32"), ftz)
    machine.write(result, np.where(values > 0, np.minimum(values, 1), 0))


@instruction(rf"cvt\.(r[nzmp]i){_FTZ}\.{FLOAT}\.\3")
def round_to_whole(mode, ftz, kind, machine, result, a):
    machine.write(result, _TO_WHOLE[mode](*_read(machine, kind, ftz, a)))


@instruction(rf"cvt\.(r[nzmp]i){_FTZ}\.{INTEGER}\.{FLOAT}")
def round_to_integer(mode, ftz, to, kind, machine, result, a):
    """What does not fit is clamped. NaN becomes 0, or the top bit if either type has 64 bits."""
    whole, limits = _TO_WHOLE[mode](*_read(machine, kind, ftz, a)), np.iinfo(TYPES[to])
    values = whole.astype(TYPES[to])
    values[whole <= limits.min] = limits.min
    values[whole >= float(limits.max)] = limits.max
    bits_of(values)[np.isnan(whole)] = 1 << limits.bits - 1 if "64" in to + kind else 0
    machine.write(result, values)


@instruction(r"cvt\.(rn|rz)\.(f16|bf16)x2\.f32")
def round_pair(mode, to, machine, result, upper, lower):
    """The first operand goes to the upper half."""
    upper, lower = (_half(machine.read(one, "f32"), to, mode) for one in (upper, lower))
    machine.write(result, upper << 16 | lower)


def _half(values, kind, mode):
    """The 16 bits, as a uint32. A bf16 is the upper half of a float32."""
    if kind == "f16":
        return bits_of(rounded(values, kind, mode)).astype(np.uint32)
    bits = bits_of(values)
    if mode == "rn":
        bits = bits + 0x7FFF + (bits >> 16 & 1)  # a tie carries only into an odd last bit
    return np.where(np.isnan(values), 0x7FFF, bits >> 16)
