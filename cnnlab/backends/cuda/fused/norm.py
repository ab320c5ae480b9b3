"""[convolution →] batch norm [→ activation] [→ max pool] as one (kernels/fused/fused_norm.cu).

Beside the convolution's own, training takes two launches each way, and inference one:

forward    statistics, which also moves the running averages;  normalise, activate and pool
backward   the sums for ∂L/∂β and ∂L/∂γ;  the gradient of the norm's input
"""

from math import prod
from typing import Any, NamedTuple

import numpy as np

from cnnlab.backends.block import Fused, NormBlock
from cnnlab.backends.cuda.conv.convolutions import Convolutions
from cnnlab.backends.cuda.fused.slices import Slices
from cnnlab.backends.cuda.ops.pool import pool_window
from cnnlab.backends.cuda.runtime import source
from cnnlab.backends.cuda.runtime.array import DeviceArray
from cnnlab.backends.cuda.runtime.grids import tall_columns
from cnnlab.backends.cuda.runtime.real import FP32

Moments = tuple[DeviceArray, DeviceArray]
"""Each channel's mean and variance."""


class Saved(NamedTuple):
    input: DeviceArray  # of the block
    x: DeviceArray  # the norm's input
    moments: Moments
    from_batch: bool
    winners: DeviceArray | None = None
    winning_x: DeviceArray | None = None


class FusedNorm(Fused):
    def __init__(self, convolutions: Convolutions, block: NormBlock) -> None:
        self.convolutions, self.gpu, self.norm = convolutions, convolutions.gpu, block.norm
        self.affine, self.slope, self.pool = block.affine, block.slope, block.pool
        function = source.type_named("fused_norm", "Function").pack(block.function or "identity")
        self.constants = (("FUNCTION", function.item()),)

    def forward(self, x: DeviceArray, training: bool, learning: bool) -> tuple[DeviceArray, Saved]:
        saved = self.up_to_the_norm(x, training, learning)
        y, winners, winning_x = self._apply(saved.x, saved.moments, training)
        return y, saved._replace(winners=winners, winning_x=winning_x)

    def backward(self, dy: DeviceArray, saved: Saved, need_dx: bool) -> DeviceArray | None:
        return self.back_from_the_sums(dy, saved, self._gradient_sums(dy, saved), need_dx)

    def up_to_the_norm(self, block_input: DeviceArray, training: bool, learning: bool) -> Saved:
        """The norm's input, and the moments to normalise it with."""
        x, partial = block_input, None
        from_batch = self.norm.from_batch(training, self._pixels(x))
        if a := self.affine:
            # mean(x²) − mean(x)² loses digits as the mean outgrows the spread. 16-bit values have
            # fewer to lose, so the epilogue's sums are good enough, unless a bias moves the mean.
            summed = from_batch and a.b is None and self.gpu.real is not FP32
            x, partial = self.convolutions.forward(x, a, statistics=summed)
        if not from_batch:
            moments = self.norm.running_mean, self.norm.running_var
        elif partial is None:
            moments = self._moments(x, self._distance_sums(x), learning, origin=x)
        else:
            moments = self._moments(x, partial, learning, origin=None)
        return Saved(block_input, x, moments, from_batch)

    def back_from_the_sums(
        self, dy: DeviceArray, saved: Saved, partial: DeviceArray | None, need_dx: bool
    ) -> DeviceArray | None:
        """The backward pass, once `partial` has the sums for ∂L/∂β and ∂L/∂γ."""
        dx = self._input_gradient(dy, saved, partial)
        if self.affine:
            return self.convolutions.backward(dx, saved.input, self.affine, need_dx)
        return dx if need_dx else None

    def _pixels(self, block_input: DeviceArray) -> int:
        """How many values each channel has when it reaches the norm."""
        if self.affine and self.affine.geometry:
            return len(block_input) * prod(self.affine.geometry.output)
        return prod(block_input.shape[:-1])

    def _distance_sums(self, x: DeviceArray) -> DeviceArray:
        slices = Slices(self.gpu, x)
        partial = slices.partial_sums()
        self._launch(slices, "distance_sums", x, partial, slices.rows, slices.channels)
        return partial

    def _moments(
        self, x: DeviceArray, partial: DeviceArray, learning: bool, origin: DeviceArray | None
    ) -> Moments:
        """`partial` has the sums of distances from the origin's first pixel, or else from 0."""
        gpu, norm, slices = self.gpu, self.norm, Slices(self.gpu, x)
        size = (slices.rows, slices.channels)
        mean, variance = gpu.empty(x.shape[-1:]), gpu.empty(x.shape[-1:])
        running = (norm.running_mean, norm.running_var) if learning else (None, None)
        gpu.launch(
            "fused_norm.statistics",
            tall_columns(len(partial), slices.channels),
            *(partial, origin, mean, variance, *running, norm.momentum, len(partial), *size),
            constants=(*slices.constants, *self.constants),  # no second variant to compile
        )
        return mean, variance

    def _apply(
        self, x: DeviceArray, moments: Moments, training: bool
    ) -> tuple[DeviceArray, DeviceArray | None, DeviceArray | None]:
        """(y, winners, winning_x)"""
        gpu, settings = self.gpu, self._settings(moments)
        if self.pool is None:
            y, slices = gpu.empty_real(x.shape), Slices(gpu, x)
            self._launch(slices, "norm_forward", x, y, *settings, slices.rows, slices.channels)
            return y, None, None
        g = pool_window(x, self.pool)
        y = gpu.empty_real(g.y_shape)
        winners = gpu.empty(g.y_shape, np.uint8) if training else None
        winning_x = gpu.empty_real(g.y_shape) if training else None
        self._launch(Slices(gpu, y, x), "norm_pool_forward", x, y, winners, winning_x, *settings, g)
        return y, winners, winning_x

    def _gradient_sums(self, dy: DeviceArray, saved: Saved) -> DeviceArray | None:
        if self.norm.dbeta is None:  # frozen
            return None
        x = saved.x if self.pool is None else saved.winning_x
        slices = Slices(self.gpu, dy, saved.x)
        partial, settings = slices.partial_sums(), self._settings(saved.moments)
        size = (slices.rows, slices.channels)
        self._launch(slices, "norm_gradient_sums", dy, x, partial, *settings, *size)
        return partial

    def _input_gradient(
        self, dy: DeviceArray, saved: Saved, partial: DeviceArray | None
    ) -> DeviceArray:
        """It also writes dgamma and dbeta."""
        x = saved.x
        dx, slices = self.gpu.empty_real(x.shape), Slices(self.gpu, x, dy)
        shared = (x, dx, *self._second_pass(saved, partial))
        if self.pool is None:
            self._launch(slices, "norm_backward", dy, *shared, slices.rows, slices.channels)
        else:
            g = pool_window(x, self.pool)
            self._launch(slices, "norm_pool_backward", dy, saved.winners, *shared, g)
        return dx

    def _second_pass(self, saved: Saved, partial: DeviceArray | None) -> tuple[Any, ...]:
        """What every kernel needs to get from dy to dx, dgamma and dbeta."""
        parts, norm = 0 if partial is None else len(partial), self.norm
        sums = (partial, parts, saved.from_batch, norm.dgamma, norm.dbeta)
        return *sums, *self._settings(saved.moments)

    def _settings(self, moments: Moments) -> tuple[Any, ...]:
        """What every kernel needs to get from x to φ(z)."""
        return *moments, self.norm.gamma, self.norm.beta, self.norm.eps, self.slope

    def _launch(self, slices: Slices, kernel: str, *arguments: Any) -> None:
        slices.launch(f"fused_norm.{kernel}", *arguments, constants=self.constants)
