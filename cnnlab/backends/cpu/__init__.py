"""The fast CPU backend: NumPy's arrays, and the compiled kernels of kernels/cpu/."""

from cnnlab.backends.cpu.backend import CpuBackend
from cnnlab.backends.cpu.library import NoKernels

__all__ = ["CpuBackend", "NoKernels"]
