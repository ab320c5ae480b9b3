"""Runs CUDA kernels on the CPU, and checks every load, store and barrier on the way.

device.py   the Device that the CUDA backend talks to
graphs.py   recorded launches, and the memory that they keep
build.py    compiles with g++, and keeps the result
shim.h      what a kernel sees of CUDA: threadIdx, __shared__, shuffles, mathematics
ptx.h       the functions of kernels/cuda/include/ptx.cuh, with halves.h for 16-bit numbers
calls.h     what compiled kernels and the runtime know of each other
threads.cc  runs a block's threads in turn, from one barrier to the next
fibers.h    lets a thread stop in mid-function and go on later
memory.cc   checks each access: bounds, alignment, races, values never written
mma.cc      tensor cores, which round toward zero
loads.cc    ldmatrix and asynchronous copies
banks.cc    counts bank conflicts in shared memory

It rounds as a GPU does: a · b + c is fused, denormal floats are flushed to zero, and tensor cores
truncate. g++ may fuse other pairs than NVRTC would, and `exp` and its like are the C library's, so
the last bits can still differ.

It is stricter than a GPU: all threads of a block must reach each barrier, and two threads may not
write even the same value to one place. It cannot see a stray access that jumps the 16 KB beside
an allocation and lands in another, nor a __shared__ array that lacks the __align__ it needs.
"""

from tests.simulation.emulator.build import CompileError
from tests.simulation.emulator.device import EmulatedDevice, KernelFault

__all__ = ["CompileError", "EmulatedDevice", "KernelFault"]
