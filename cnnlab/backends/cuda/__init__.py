"""The CUDA backend: every op is a kernel of cnnlab's own, from kernels/cuda/. See docs/gpu.md."""

from cnnlab.backends.cuda.backend import CudaBackend
from cnnlab.backends.cuda.diagnostics import NoGpu, open_gpu

__all__ = ["CudaBackend", "NoGpu", "open_gpu"]
