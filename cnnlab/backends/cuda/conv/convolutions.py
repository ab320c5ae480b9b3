"""Convolution and dense layers. implicit_gemm.py turns each direction into a matrix product."""

from cnnlab.backends.block import Affine
from cnnlab.backends.cuda.conv.cuda_cores import CudaCores
from cnnlab.backends.cuda.conv.implicit_gemm import ImplicitGemm
from cnnlab.backends.cuda.conv.plain import Forward, Plain
from cnnlab.backends.cuda.conv.tensor_cores import TensorCores
from cnnlab.backends.cuda.runtime.array import DeviceArray
from cnnlab.backends.cuda.runtime.gpu import Gpu
from cnnlab.backends.cuda.runtime.real import FP32
from cnnlab.backends.cuda.runtime.window import Window
from cnnlab.backends.geometry import Geometry

ONE_CELL = Geometry((1, 1), (1, 1), (1, 1), (0, 0), (1, 1))
"""A dense layer is a 1×1 convolution of a 1×1 map."""


def tuned_kernels(gpu: Gpu) -> ImplicitGemm:
    return CudaCores(gpu) if gpu.real is FP32 else TensorCores(gpu, gpu.real)


class Convolutions:
    """Computes an Affine with the tuned kernels, or with the plain ones."""

    def __init__(self, kernels: ImplicitGemm | Plain) -> None:
        self.gpu, self.kernels = kernels.gpu, kernels

    def forward(
        self, x: DeviceArray, a: Affine, relu: bool = False, statistics: bool = False
    ) -> Forward:
        """The last two are what the kernel's epilogue can add at no cost."""
        g = _window(x, a)
        y, sums = self.kernels.forward(x, self.gpu.as_real(a.w), a.b, g, relu, statistics)
        return y if a.geometry else y.reshape(g.N, g.K), sums

    def backward(
        self, dy: DeviceArray, x: DeviceArray, a: Affine, need_dx: bool
    ) -> DeviceArray | None:
        g = _window(x, a)
        if a.dw is not None or a.db is not None:  # db comes as a by-product of dw
            self.kernels.dw(dy, x, self.gpu.empty(g.w_shape) if a.dw is None else a.dw, a.db, g)
        return self.kernels.dx(dy, self.gpu.as_real(a.w), g).reshape(x.shape) if need_dx else None


def _window(x: DeviceArray, a: Affine) -> Window:
    return Window.of(a.geometry or ONE_CELL, len(x), x.shape[-1], len(a.w))
