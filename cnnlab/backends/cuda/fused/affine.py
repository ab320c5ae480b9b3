"""A convolution or dense layer with its activation, its max pool or both (fused_pool.cu)."""

from typing import NamedTuple

import numpy as np

from cnnlab.backends.block import Activation, Affine, Fused, Gradients
from cnnlab.backends.cuda.conv import Convolutions
from cnnlab.backends.cuda.ops.elementwise import activate_backward, add
from cnnlab.backends.cuda.ops.pool import pool_window
from cnnlab.backends.cuda.runtime.device import DeviceArray
from cnnlab.backends.cuda.runtime.gpu import Gpu, Slices
from cnnlab.backends.cuda.runtime.precision import Constants
from cnnlab.backends.geometry import Geometry
from cnnlab.backends.types import KEEPS_OUTPUT, Function

_RESIDENT = 4  # as in the launch bounds of fused_pool.cu


def with_plus(gpu: Gpu, dx: DeviceArray | None, plus: DeviceArray | None) -> Gradients:
    """Adds `plus` to dx, if there are both, in a launch of its own."""
    return Gradients(dx if dx is None or plus is None else add(gpu, dx, plus))


class FusedActivation(Fused):
    """The convolution adds the bias and activates, so the forward pass costs nothing extra."""

    def __init__(self, convolutions: Convolutions, affine: Affine, activation: Activation) -> None:
        self.convolutions = convolutions
        self.affine = affine
        self.function = activation.function
        self.slope = activation.slope

    def forward(
        self, x: DeviceArray, training: bool, learning: bool, shortcut: DeviceArray | None = None
    ) -> tuple[DeviceArray, tuple[DeviceArray, DeviceArray | None]]:
        y, _ = self.convolutions.forward(x, self.affine, self.function, self.slope)
        if KEEPS_OUTPUT[self.function]:
            return y, (self.convolutions.kept(x, self.affine), y)
        return y, (x, None)

    def backward(
        self,
        dy: DeviceArray,
        saved: tuple[DeviceArray, DeviceArray | None],
        need_dx: bool,
        plus: DeviceArray | None = None,
    ) -> Gradients:
        x, kept = saved
        if kept is None:  # φ′ needs z. A stem costs no more to compute again than z does to store.
            kept, _ = self.convolutions.forward(x, self.affine)
        dz = activate_backward(self.convolutions.gpu, self.function, dy, kept, self.slope)
        dx = self.convolutions.backward(dz, x, self.affine, need_dx)
        return with_plus(self.convolutions.gpu, dx, plus)


class Saved(NamedTuple):
    x: DeviceArray
    winners: DeviceArray | None


class FusedPool(Fused):
    """Of the convolution's whole output, it keeps one byte for each window."""

    def __init__(
        self, convolutions: Convolutions, affine: Affine, function: Function | None, pool: Geometry
    ) -> None:
        self.convolutions = convolutions
        self.gpu = convolutions.gpu
        self.affine = affine
        self.function = function
        self.pool = pool
        self.constants = pool_constants(pool)

    def forward(
        self, x: DeviceArray, training: bool, learning: bool, shortcut: DeviceArray | None = None
    ) -> tuple[DeviceArray, Saved]:
        z, _ = self.convolutions.forward(x, self.affine, self.function)
        g = pool_window(z, self.pool)
        y = self.gpu.empty_real(g.y_shape)
        winners = self.gpu.empty(g.y_shape, np.uint8) if training else None
        slices = Slices(self.gpu, y, resident=_RESIDENT)
        arguments = z, y, winners, self.function == "relu", g
        slices.launch("fused_pool.pool_forward", *arguments, constants=self.constants)
        return y, Saved(self.convolutions.kept(x, self.affine), winners)

    def backward(
        self, dy: DeviceArray, saved: Saved, need_dx: bool, plus: DeviceArray | None = None
    ) -> Gradients:
        g = pool_window(dy, self.pool)
        dz = self.gpu.empty_real(g.x_shape)
        slices = Slices(self.gpu, dz, dy, resident=_RESIDENT)
        slices.launch(
            "fused_pool.pool_backward", dy, saved.winners, dz, g, constants=self.constants
        )
        dx = self.convolutions.backward(dz, saved.x, self.affine, need_dx)
        return with_plus(self.gpu, dx, plus)


# ---- The two kinds of max pool that all fused kernels tell apart (winners.cuh) ----


def lies_apart(pool: Geometry) -> bool:
    """Whether no two of its windows overlap, and all lie wholly inside the map."""
    axes = zip(pool.input, pool.kernel, pool.stride, pool.padding, pool.output, strict=True)
    return all(
        kernel <= stride and padding == 0 and (output - 1) * stride + kernel <= size
        for size, kernel, stride, padding, output in axes
    )


def pool_constants(pool: Geometry | None) -> Constants:
    """See slices.cuh."""
    return () if pool is None or lies_apart(pool) else (("OVERLAPPING", 1),)
