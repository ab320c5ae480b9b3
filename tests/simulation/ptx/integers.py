"""The instructions on integers, bits and predicates. Like NumPy's, their results wrap around."""

import numpy as np

from tests.simulation.ptx.language import BITS, INTEGER, TYPES, instruction, unsigned

COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}

_OPERATIONS = COMPARISONS | {
    "add": np.add,
    "sub": np.subtract,
    "mul.lo": np.multiply,
    "mad.lo": lambda a, b, c: a * b + c,
    "div": lambda a, b: (a - np.fmod(a, b)) // b,  # toward zero, as in C
    "rem": np.fmod,
    "min": np.minimum,
    "max": np.maximum,
    "abs": np.abs,
    "neg": np.negative,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
}


@instruction(rf"(add|sub|mul\.lo|mad\.lo|div|rem|min|max|abs|neg)\.{INTEGER}")
@instruction(r"(and|or|xor|not)\.(pred|b16|b32|b64)")
@instruction(rf"setp\.(eq|ne|lt|le|gt|ge)\.{INTEGER}")
@instruction(rf"setp\.(eq|ne)\.{BITS}")
def operate(name, kind, machine, result, *operands):
    machine.write(result, _OPERATIONS[name](*(machine.read(one, kind) for one in operands)))


@instruction(r"mul\.(wide|hi)\.([su])(16|32)")
def multiply_in_full(part, sign, bits, machine, result, a, b):
    """The product has twice the bits. `wide` keeps them all, and `hi` the upper half."""
    wide = TYPES[f"{sign}{2 * int(bits)}"]
    product = machine.read(a, sign + bits).astype(wide) * machine.read(b, sign + bits)
    machine.write(result, product if part == "wide" else product >> int(bits))


@instruction(rf"sh(l)\.{BITS}")
@instruction(r"sh(r)\.([bsu](?:16|32|64))")
def shift(direction, kind, machine, result, a, distance):
    """A shift by the width or more leaves zeros or the sign, in NumPy too."""
    distance = np.minimum(machine.read(distance, "u32"), 64).astype(TYPES[kind])
    values = machine.read(a, kind)
    machine.write(result, values << distance if direction == "l" else values >> distance)


@instruction(r"shf\.(l|r)\.wrap\.b32")
def funnel_shift(direction, machine, result, low, high, distance):
    both, distance = _joined(machine, low, high), machine.read(distance, "u32") % 32
    machine.write(result, (both << distance) >> 32 if direction == "l" else both >> distance)


def _joined(machine, low, high):
    return machine.read(high, "u32").astype(np.uint64) << 32 | machine.read(low, "u32")


def _field(machine, kind, start, length):
    """(the mask of `length` bits from `start`, start)"""
    dtype = unsigned(TYPES[kind].itemsize)
    start, length = ((machine.read(one, "u32") & 0xFF).astype(dtype) for one in (start, length))
    return ((1 << length) - 1) << start, start


@instruction(r"bfe\.(u32|u64)")
def extract_field(kind, machine, result, a, start, length):
    mask, start = _field(machine, kind, start, length)
    machine.write(result, (machine.read(a, kind) & mask) >> start)


@instruction(r"bfi\.(b32|b64)")
def insert_field(kind, machine, result, field, rest, start, length):
    mask, start = _field(machine, kind, start, length)
    inserted = (machine.read(field, kind) << start) & mask
    machine.write(result, inserted | machine.read(rest, kind) & ~mask)


@instruction(r"popc\.(b32|b64)")
def count_ones(kind, machine, result, a):
    eights = machine.read_vector([a], kind).view(np.uint8)
    machine.write(result, np.unpackbits(eights, axis=1).sum(axis=1))


@instruction(r"prmt\.b32")
def permute_bytes(machine, result, low, high, selectors):
    """Digit i in hexadecimal picks byte i from eight. Its top bit asks for that byte's sign."""
    eight, chosen = _joined(machine, low, high), 0
    for i in range(4):
        digit = machine.read(selectors, "u32") >> 4 * i
        byte = eight >> 8 * (digit & 7) & 0xFF
        chosen = chosen | np.where(digit & 8, (byte >> 7) * 0xFF, byte) << 8 * i
    machine.write(result, chosen)


@instruction(r"cvt\.([su](?:8|16|32|64))\.([su](?:8|16|32|64))")
def convert(to, kind, machine, result, a):
    machine.write(result, machine.read(a, kind).astype(TYPES[to]))
