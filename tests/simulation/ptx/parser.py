"""Reads PTX. A statement is a label, a declaration, or `@guard opcode operands;`."""

import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tests.simulation.emulator import CompileError
from tests.simulation.ptx import collective, floats, integers, movement  # noqa: F401
from tests.simulation.ptx.language import TYPES, decode, literal, unsigned

_ENTRY = re.compile(r"\.entry (\w+)\((.*?)\)(.*?)\n\{\n(.*?)\n\n\}", re.DOTALL)
_INLINE = re.compile(r"// begin inline asm(.*?)// end inline asm", re.DOTALL)
_STATEMENT = re.compile(r"[\s{}]*(?:([$\w]+):|([^;\s{}][^;]*);)")
_INSTRUCTION = re.compile(r"(?:@(\S+)\s+)?(\S+)(.*)", re.DOTALL)
_OPERAND = re.compile(r"\{([^}]*)\}|\[([^]+]*)\+?([^]]*)\]|([^,\s]+)")
_VARIABLE = re.compile(
    r"(?:\.extern )?\.(?P<space>param|global|shared|local) (?:\.align (?P<alignment>\d+) )?"
    r"\.(?P<kind>\w+) (?P<name>[$\w]+)(?:\[(?P<count>\d*)\])?(?: = \{?(?P<values>[^}]*)\}?)?"
)


class Variable(NamedTuple):
    space: str
    kind: str
    alignment: int
    content: np.ndarray  # its bytes at the start. Dynamic shared memory has none.


class Address(NamedTuple):
    """[base+offset]"""

    base: str
    offset: int


class Instruction(NamedTuple):
    text: str
    guard: str | None  # only the threads where this predicate holds take part
    execute: Callable
    ready: Callable | None
    operands: list  # each is a word, an Address, or for {a, b} a list of words
    assembly: str | None  # the statement of inline assembly that it is part of


class Program:
    """One kernel."""

    def __init__(self, name, parameters, directives, body, variables):
        self.name = name
        self.parameters = dict(map(_variable, re.findall(r"\.param[^,\n]*", parameters)))
        self.variables = {one: variables[one] for one in variables if one in body}
        self.max_threads = _max_threads(directives)
        self.registers = {}  # the type of each
        self.labels = {}  # the number of the instruction after each
        self.instructions = []
        for number, piece in enumerate(_INLINE.split(body)):
            self._read(piece, assembly=piece.strip() if number % 2 else None)

    def _read(self, text, assembly):
        for label, statement in _STATEMENT.findall(re.sub("//.*", "", text)):
            if label:
                self.labels[label] = len(self.instructions)
            elif statement.startswith(".reg"):
                self._declare_registers(statement)
            elif statement == '.pragma "nounroll"':
                continue  # advice to ptxas
            elif statement.startswith("."):
                self.variables.update([_variable(statement)])
            else:
                self.instructions.append(_instruction(statement, assembly))

    def _declare_registers(self, statement):
        """`.reg .b32 a, %r<3>` declares a, %r0, %r1 and %r2. Scopes in braces are not kept."""
        _, kind, names = statement.split(maxsplit=2)
        dtype = TYPES["pred"] if kind == ".pred" else unsigned(TYPES[kind[1:]].itemsize)
        for stem, count in re.findall(r"([%\w]+)(?:<(\d+)>)?", names):
            for name in [f"{stem}{number}" for number in range(int(count))] if count else [stem]:
                if self.registers.setdefault(name, dtype) != dtype:
                    raise CompileError(f"the register {name} is declared with two sizes")


def parse(ptx):
    """The Program of each kernel, by name."""
    declarations = re.findall(r"^((?:\.extern )?\.(?:global|shared) .*);", ptx, re.MULTILINE)
    variables = dict(map(_variable, declarations))
    entries = _ENTRY.findall(ptx)
    if len(entries) != ptx.count(".entry "):
        raise CompileError("the interpreter cannot find where each kernel starts and ends")
    return {parts[0]: Program(*parts, variables) for parts in entries}


def _max_threads(directives):
    most = 1024
    for name, numbers in re.findall(r"\.(\w+)(.*)", directives):
        if name == "maxntid":
            most = int(np.prod([int(number) for number in numbers.split(",")]))
        elif name != "minnctapersm":  # advice to ptxas
            raise CompileError(f"the interpreter does not know the directive .{name}")
    return most


def _variable(text):
    """(name, Variable)"""
    found = _VARIABLE.fullmatch(" ".join(text.split()))
    if not found:
        raise CompileError(f"the interpreter does not know the declaration {text}")
    kind = found["kind"]
    values = np.zeros(1 if found["count"] is None else int(found["count"] or 0), TYPES[kind])
    for index, value in enumerate(found["values"].split(", ") if found["values"] else []):
        values[index] = literal(value, kind)[0]
    alignment = int(found["alignment"] or values.itemsize)
    return found["name"], Variable(found["space"], kind, alignment, values.view(np.uint8))


def _instruction(text, assembly):
    guard, opcode, rest = _INSTRUCTION.fullmatch(text).groups()
    execute, ready = decode(opcode)
    if guard and ready:
        raise CompileError(f"the interpreter cannot guard an instruction that waits: {text}")
    operands = [_operand(*parts) for parts in _OPERAND.findall(rest)]
    return Instruction(text, guard, execute, ready, operands, assembly)


def _operand(vector, base, offset, word):
    if vector:
        return [one.strip() for one in vector.split(",")]
    return Address(base.strip(), int(offset or 0)) if base else word
