"""An interpreter of PTX, the assembly language that NVRTC compiles a kernel to.

The emulator runs a kernel's source, with functions of its own in place of the inline assembly.
This runs what the compiler made of both. Each instruction follows NVIDIA's "PTX ISA", and is
carried out by NumPy for many threads at once.

language.py    types, and how an instruction is declared
parser.py      from text to kernels
memory.py      address spaces, which check every access
machine.py     the threads' registers, and which threads run next
integers.py    the instructions on integers, bits and predicates
floats.py      those on floats, and conversions
movement.py    moves, loads, stores and asynchronous copies
collective.py  those that a warp or a block does together: barriers, shuffles, tensor cores
device.py      a Device that compiles with NVRTC and runs the result here

It knows the instructions that our kernels need. Any other opcode or modifier is an error.
"""

from tests.simulation.ptx.device import PtxDevice

__all__ = ["PtxDevice"]
