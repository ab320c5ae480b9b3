"""What a cubin, the ELF file that NVRTC makes, says of each of its kernels.

NVIDIA does not document the `.nv.info` sections. test_nvrtc.py holds this against cuobjdump.
"""

import ctypes
import math
import struct
from typing import NamedTuple

_SIZED = 4  # the form of an attribute that has its own length
_MAX_THREADS, _PARAMETER, _REGISTERS = 0x05, 0x17, 0x2F
_RESERVED_SHARED = 1024  # from sm_90, the system's own bytes are counted with the kernel's


class Limits(NamedTuple):
    parameters: list  # the size of each, in bytes
    threads: int  # its __launch_bounds__
    registers: int  # for a thread
    shared: int  # static bytes


class Section(NamedTuple):
    name: int  # where its name starts among the names
    kind: int
    flags: int
    address: int
    offset: int
    size: int


class Cubin:
    """Read from memory, since CUDA is given only its address."""

    def __init__(self, address):
        self._address = address
        header = self._bytes(0, 64)
        if not header.startswith(b"\x7fELF"):
            raise ValueError("it is not a cubin")
        table, flags, _, _, _, stride, count, names = struct.unpack_from("<QI6H", header, 40)
        self.architecture = (flags >> 8 if header[8] >= 8 else flags) & 0xFF
        rows = (self._bytes(table + index * stride, 40) for index in range(count))
        sections = [Section(*struct.unpack("<2I4Q", row)) for row in rows]
        self._sections = {self._text(sections[names], one.name): one for one in sections}

    def kernels(self):
        """The Limits of each, by name."""
        pairs = (struct.unpack("<2I", value) for value in self._attributes(".nv.info", _REGISTERS))
        registers = {self._symbol(index): count for index, count in pairs}
        names = [name for name in registers if f".nv.info.{name}" in self._sections]
        return {name: self._limits(name, registers[name]) for name in names}

    def _limits(self, name, registers):
        info = f".nv.info.{name}"
        rows = (struct.unpack("<I2HI", value) for value in self._attributes(info, _PARAMETER))
        sizes = [packed >> 18 for _, _, _, packed in sorted(rows, key=lambda row: row[1])]
        bounds = [struct.unpack("<3I", value) for value in self._attributes(info, _MAX_THREADS)]
        section = self._sections.get(f".nv.shared.{name}")
        shared = section.size if section else 0
        if self.architecture >= 90:
            shared = max(shared - _RESERVED_SHARED, 0)
        return Limits(sizes, math.prod(bounds[0]) if bounds else 1024, registers, shared)

    def _attributes(self, name, wanted):
        section = self._sections.get(name)
        data = self._bytes(section.offset, section.size) if section else b""
        while data:
            form, kind, length = struct.unpack_from("<2BH", data)
            end = 4 + (length if form == _SIZED else 0)
            if kind == wanted:
                yield data[4:end]
            data = data[end:]

    def _symbol(self, index):
        (name,) = struct.unpack("<I", self._bytes(self._sections[".symtab"].offset + 24 * index, 4))
        return self._text(self._sections[".strtab"], name)

    def _bytes(self, offset, size):
        return ctypes.string_at(self._address + offset, size)

    def _text(self, section, start):
        return ctypes.string_at(self._address + section.offset + start).decode()
