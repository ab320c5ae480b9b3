"""Convolution and dense layers. products.py turns each direction into a matrix product."""

from cnnlab.backends.cuda.conv.cuda_cores import CudaCores
from cnnlab.backends.cuda.conv.plain import Forward
from cnnlab.backends.cuda.conv.tensor_cores import TensorCores
from cnnlab.backends.cuda.conv.window import Window
from cnnlab.backends.cuda.runtime.array import DeviceArray
from cnnlab.backends.cuda.runtime.device import Device
from cnnlab.backends.cuda.runtime.memory import MemoryOps
from cnnlab.backends.cuda.runtime.real import FP32
from cnnlab.backends.geometry import Geometry

ONE_CELL = Geometry((1, 1), (1, 1), (1, 1), (0, 0), (1, 1))
"""A dense layer is a 1×1 convolution of a 1×1 map."""


class ConvOps(MemoryOps):
    def __init__(self, device: Device, precision: str = "fp32") -> None:
        super().__init__(device, precision)
        self.products = CudaCores(self) if self.real is FP32 else TensorCores(self, self.real)

    def affine(
        self,
        x: DeviceArray,
        w: DeviceArray,
        b: DeviceArray | None,
        geometry: Geometry | None,
        relu: bool = False,
        statistics: bool = False,
    ) -> Forward:
        """A convolution, or with no geometry a dense layer, with what its epilogue can add."""
        g = _window(x, w, geometry)
        y, partial = self.products.forward(x, self.as_real(w), b, g, relu, statistics)
        return y if geometry else y.reshape(g.N, g.K), partial

    def affine_backward(
        self,
        dy: DeviceArray,
        x: DeviceArray,
        w: DeviceArray,
        geometry: Geometry | None,
        dw: DeviceArray | None,
        db: DeviceArray | None,
        need_dx: bool,
    ) -> DeviceArray | None:
        g = _window(x, w, geometry)
        if dw is not None or db is not None:  # db comes as a by-product of dw
            self.products.dw(dy, x, self.empty(g.w_shape) if dw is None else dw, db, g)
        return self.products.dx(dy, self.as_real(w), g).reshape(x.shape) if need_dx else None

    def conv(
        self, x: DeviceArray, w: DeviceArray, b: DeviceArray | None, geometry: Geometry
    ) -> DeviceArray:
        return self.affine(x, w, b, geometry)[0]

    def conv_backward(
        self,
        dy: DeviceArray,
        x: DeviceArray,
        w: DeviceArray,
        geometry: Geometry,
        dw: DeviceArray | None,
        db: DeviceArray | None,
        need_dx: bool,
    ) -> DeviceArray | None:
        return self.affine_backward(dy, x, w, geometry, dw, db, need_dx)

    def dense(self, x: DeviceArray, w: DeviceArray, b: DeviceArray | None) -> DeviceArray:
        return self.affine(x, w, b, None)[0]

    def dense_backward(
        self,
        dy: DeviceArray,
        x: DeviceArray,
        w: DeviceArray,
        dw: DeviceArray | None,
        db: DeviceArray | None,
        need_dx: bool,
    ) -> DeviceArray | None:
        return self.affine_backward(dy, x, w, None, dw, db, need_dx)


def _window(x: DeviceArray, w: DeviceArray, geometry: Geometry | None) -> Window:
    return Window.of(geometry or ONE_CELL, len(x), x.shape[-1], len(w))
