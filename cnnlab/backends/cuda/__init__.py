"""The CUDA backend: every op is a kernel of cnnlab's own, from kernels/cuda/. See docs/gpu.md.

backend.py      gathers the ops. Each allocates its result, picks a grid and launches a kernel.
ops/            the plain ops
conv/           convolutions: which kernel takes one, its plan, and the tuner
fused/          runs of layers as one
runtime/        memory, compiling, launching, graphs and the safety net
diagnostics.py  finds a GPU that works, or says what to install

In 16 bits only activations and their gradients are `real`. Weights, their gradients, statistics,
targets and probabilities are float32. Convolutions read a 16-bit mirror of the weights, which the
update and `load_state_dict` rewrite in place. CuPy compiles with denormal floats flushed to zero.
"""

from cnnlab.backends.cuda.backend import CudaBackend
from cnnlab.backends.cuda.diagnostics import NoGpu, open_gpu

__all__ = ["CudaBackend", "NoGpu", "open_gpu"]
