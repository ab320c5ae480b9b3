"""Convolution and dense layers. implicit_gemm.py turns each direction into a matrix product."""

from cnnlab.backends.block import Affine
from cnnlab.backends.cuda.conv.cuda_cores import CudaCores
from cnnlab.backends.cuda.conv.implicit_gemm import ImplicitGemm
from cnnlab.backends.cuda.conv.problem import Direction, Epilogue
from cnnlab.backends.cuda.conv.specialized import Depthwise, Stem
from cnnlab.backends.cuda.conv.split_k import Gradients
from cnnlab.backends.cuda.conv.tensor_cores import TensorCores
from cnnlab.backends.cuda.conv.verification import Forward, Plain
from cnnlab.backends.cuda.ops.elementwise import activate
from cnnlab.backends.cuda.runtime.device import DeviceArray
from cnnlab.backends.cuda.runtime.gpu import NOWHERE, Gpu
from cnnlab.backends.cuda.runtime.precision import FP32
from cnnlab.backends.geometry import Geometry, Window
from cnnlab.backends.types import Function

ONE_CELL = Geometry((1, 1), (1, 1), (1, 1), (0, 0), (1, 1))
"""A dense layer is a 1×1 convolution of a 1×1 map."""


def tuned_kernels(gpu: Gpu) -> ImplicitGemm:
    return CudaCores(gpu) if gpu.real is FP32 else TensorCores(gpu)


class Convolutions:
    """Computes an Affine with the tuned kernels, or with the plain ones."""

    def __init__(self, kernels: ImplicitGemm | Plain) -> None:
        self.gpu = kernels.gpu
        self.kernels = kernels
        self.stem = Stem(kernels.gpu)
        self.depthwise = Depthwise(kernels.gpu)

    def is_stem(self, a: Affine) -> bool:
        """Whether the stem's own kernels take this layer."""
        is_tuned = isinstance(self.kernels, ImplicitGemm)
        return is_tuned and a.geometry is not None and self.stem.takes(_window(0, a))

    def forward(
        self,
        x: DeviceArray,
        a: Affine,
        function: Function | None = None,
        slope: float = 0.0,
        statistics: bool = False,
    ) -> Forward:
        """A ReLU costs nothing extra, and nor does a stem's other activation.

        Ask for `statistics` only without an activation.
        """
        return self.with_epilogue(x, a, Epilogue(None, a.b, None, function, slope, statistics))

    def with_epilogue(self, x: DeviceArray, a: Affine, epilogue: Epilogue) -> Forward:
        """Of the Affine's arrays it reads only w."""
        g = _window(len(x), a)
        w = self.gpu.as_real(a.w)
        function = epilogue.function
        if self.is_stem(a) and epilogue.shortcut is None and self.stem.trusts_forward(function):
            return self.stem.forward(x, w, g, epilogue)
        kernels = self._kernels_for("forward", g, x, epilogue.b, epilogue.shortcut)
        if function is None or function == "relu":
            y, sums = kernels.forward(x, w, g, epilogue)
        else:
            z, sums = kernels.forward(x, w, g, epilogue._replace(function=None))
            y = activate(self.gpu, function, z, epilogue.slope)
        return y if a.geometry else y.reshape(g.N, g.K), sums

    def kept(self, x: DeviceArray, a: Affine | None) -> DeviceArray:
        """x for `backward`. A frozen layer needs only its shape, and so lets its memory go."""
        if a is None or a.dw is not None or a.db is not None:
            return x
        return DeviceArray(NOWHERE.ptr, x.shape, x.dtype, NOWHERE)

    def backward(
        self,
        dy: DeviceArray,
        x: DeviceArray,
        a: Affine,
        need_dx: bool,
        plus: DeviceArray | None = None,
    ) -> DeviceArray | None:
        """Writes the Affine's gradients, and returns dx + `plus` if dx is needed."""
        gpu = self.gpu
        g = _window(len(x), a)
        later = Gradients()
        dx = None
        if a.dw is not None or a.db is not None:  # db comes as a by-product of dw
            is_stem = self.is_stem(a) and dy.address % 16 == 0 and self.stem.trusts_dw()
            dw = gpu.empty(g.w_shape) if a.dw is None else a.dw
            kernels = self.stem if is_stem else self._kernels_for("dw", g, dy, x)
            kernels.dw(dy, x, dw, a.db, g, later)
        if need_dx:
            w = gpu.as_real(a.w)
            dx = self._kernels_for("dx", g, dy, plus).dx(dy, w, g, later, plus).reshape(x.shape)
        later.finish(gpu)
        return dx

    def transposed(self, dy: DeviceArray, a: Affine) -> DeviceArray:
        """dx alone, which needs no x."""
        g = _window(len(dy), a)
        later = Gradients()
        dx = self._kernels_for("dx", g, dy).dx(dy, self.gpu.as_real(a.w), g, later, None)
        later.finish(self.gpu)
        return dx.reshape(g.x_shape)

    def _kernels_for(
        self, direction: Direction, g: Window, *arrays: DeviceArray | None
    ) -> ImplicitGemm | Depthwise | Plain:
        if isinstance(self.kernels, ImplicitGemm) and self.depthwise.takes(g, *arrays):
            return self.depthwise if self.depthwise.trusts(direction, g) else self.kernels.plain
        return self.kernels


def _window(samples: int, a: Affine) -> Window:
    geometry = a.geometry or ONE_CELL
    return Window.of(geometry, samples, a.w.shape[-1] * geometry.groups, len(a.w))
