"""A convolution or dense layer with its ReLU, its max pool or both (fused_pool.cu)."""

from typing import NamedTuple

import numpy as np

from cnnlab.backends.block import Affine, AffineBlock, Fused
from cnnlab.backends.cuda.conv.convolutions import Convolutions
from cnnlab.backends.cuda.fused.slices import Slices
from cnnlab.backends.cuda.ops.elementwise import activate_backward
from cnnlab.backends.cuda.ops.pool import pool_window
from cnnlab.backends.cuda.runtime.array import DeviceArray
from cnnlab.backends.geometry import Geometry

_RESIDENT = 4  # as in the launch bounds of fused_pool.cu


class FusedReLU(Fused):
    """The epilogue adds the bias and applies the ReLU, so the forward pass costs nothing extra."""

    def __init__(self, convolutions: Convolutions, affine: Affine) -> None:
        self.convolutions, self.affine = convolutions, affine

    def forward(
        self, x: DeviceArray, training: bool, learning: bool
    ) -> tuple[DeviceArray, tuple[DeviceArray, DeviceArray]]:
        y, _ = self.convolutions.forward(x, self.affine, relu=True)
        return y, (x, y)

    def backward(
        self, dy: DeviceArray, saved: tuple[DeviceArray, DeviceArray], need_dx: bool
    ) -> DeviceArray | None:
        x, y = saved
        dz = activate_backward(self.convolutions.gpu, "relu", dy, y)
        return self.convolutions.backward(dz, x, self.affine, need_dx)


class Saved(NamedTuple):
    x: DeviceArray
    winners: DeviceArray | None


class FusedPool(Fused):
    """Of the convolution's whole output, it keeps one byte for each window."""

    def __init__(self, convolutions: Convolutions, block: AffineBlock, pool: Geometry) -> None:
        self.convolutions, self.gpu = convolutions, convolutions.gpu
        self.affine, self.relu, self.pool = block.affine, block.function == "relu", pool

    def forward(self, x: DeviceArray, training: bool, learning: bool) -> tuple[DeviceArray, Saved]:
        z, _ = self.convolutions.forward(x, self.affine, relu=self.relu)
        g = pool_window(z, self.pool)
        y = self.gpu.empty_real(g.y_shape)
        winners = self.gpu.empty(g.y_shape, np.uint8) if training else None
        slices = Slices(self.gpu, y, resident=_RESIDENT)
        slices.launch("fused_pool.pool_forward", z, y, winners, self.relu, g)
        return y, Saved(x, winners)

    def backward(self, dy: DeviceArray, saved: Saved, need_dx: bool) -> DeviceArray | None:
        g = pool_window(dy, self.pool)
        dz = self.gpu.empty_real(g.x_shape)
        slices = Slices(self.gpu, dz, dy, resident=_RESIDENT)
        slices.launch("fused_pool.pool_backward", dy, saved.winners, dz, g)
        return self.convolutions.backward(dz, saved.x, self.affine, need_dx)
