"""A convolution or dense layer with its ReLU, its max pool or both (fused_pool.cu)."""

from typing import NamedTuple

import numpy as np

from cnnlab.backends.block import Affine, Fused
from cnnlab.backends.cuda.conv.convolutions import ConvOps
from cnnlab.backends.cuda.fused.slices import Slices
from cnnlab.backends.cuda.ops.pool import pool_window
from cnnlab.backends.cuda.runtime.array import DeviceArray
from cnnlab.backends.geometry import Geometry

_RESIDENT = 4  # as in the launch bounds of fused_pool.cu


class FusedReLU(Fused):
    """The epilogue adds the bias and applies the ReLU, so the forward pass costs nothing extra."""

    def __init__(self, gpu: ConvOps, affine: Affine) -> None:
        self.gpu, self.affine = gpu, affine

    def forward(
        self, x: DeviceArray, training: bool, learning: bool
    ) -> tuple[DeviceArray, tuple[DeviceArray, DeviceArray]]:
        a = self.affine
        y, _ = self.gpu.affine(x, a.w, a.b, a.geometry, relu=True)
        return y, (x, y)

    def backward(
        self, dy: DeviceArray, saved: tuple[DeviceArray, DeviceArray], need_dx: bool
    ) -> DeviceArray | None:
        a, (x, y) = self.affine, saved
        dz = self.gpu.activate_backward("relu", dy, y)
        return self.gpu.affine_backward(dz, x, a.w, a.geometry, a.dw, a.db, need_dx)


class Saved(NamedTuple):
    x: DeviceArray
    winners: DeviceArray | None


class FusedPool(Fused):
    """Of the convolution's whole output, it keeps one byte for each window."""

    def __init__(self, gpu: ConvOps, affine: Affine, relu: bool, pool: Geometry) -> None:
        self.gpu, self.affine, self.relu, self.pool = gpu, affine, relu, pool

    def forward(self, x: DeviceArray, training: bool, learning: bool) -> tuple[DeviceArray, Saved]:
        gpu, a = self.gpu, self.affine
        z, _ = gpu.affine(x, a.w, a.b, a.geometry, relu=self.relu)
        g = pool_window(z, self.pool)
        y = gpu.empty_real(g.y_shape)
        winners = gpu.empty(g.y_shape, np.uint8) if training else None
        slices = Slices(gpu, y, resident=_RESIDENT)
        slices.launch("fused_pool.pool_forward", z, y, winners, self.relu, g)
        return y, Saved(x, winners)

    def backward(self, dy: DeviceArray, saved: Saved, need_dx: bool) -> DeviceArray | None:
        gpu, a, g = self.gpu, self.affine, pool_window(dy, self.pool)
        dz = gpu.empty_real(g.x_shape)
        slices = Slices(gpu, dz, dy, resident=_RESIDENT)
        slices.launch("fused_pool.pool_backward", dy, saved.winners, dz, g)
        return gpu.affine_backward(dz, saved.x, a.w, a.geometry, a.dw, a.db, need_dx)
