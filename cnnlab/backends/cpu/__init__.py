"""The fast CPU backend: NumPy's arrays, and the compiled kernels of kernels/cpu/.

backend.py                        lists the ops that the kernels take
blocks.py                         a block of layers as one kernel forward and one back
windows.py, plans.py              convolutions and the max pool; which kernel and bands they take
pointwise.py                      what a kernel does to values as it reads and writes them
layers.py, norm.py, training.py   the ops one by one
runtime.py, structures.py         a kernel's threads and memory; the check of its arguments
build.py, library.py              building the libraries, and loading the right one

A run repeats bit for bit with the same instruction set and number of threads. Inside a kernel,
floats below 10⁻³⁸ count as 0.
"""

from cnnlab.backends.cpu.backend import CpuBackend
from cnnlab.backends.cpu.library import NoKernels

__all__ = ["CpuBackend", "NoKernels"]
