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
So is an access that is misaligned or out of bounds, and a barrier, shuffle, ldmatrix or mma that
some of its threads never reach. What was never written reads as NaN, and so does the target of a
cp.async until its thread has waited. An approximate instruction, such as ex2.approx, is as exact as
NumPy.

Its threads move in step, so a missing barrier usually goes unnoticed. Races are the emulator's job.
For both, test_layouts.py holds the layouts of mma and ldmatrix against NVIDIA's CuTe.
"""

from tests.simulation.ptx.device import PtxDevice

__all__ = ["PtxDevice"]
