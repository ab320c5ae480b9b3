"""A batch norm and the layers around it as one (kernels/cuda/fused/).

Beside the convolution's own, it takes one launch forward and two backward.
"""

from math import prod
from typing import Any, NamedTuple

import numpy as np

from cnnlab.backends.block import Activation, Affine, Block, Fused, Gradients, Norm
from cnnlab.backends.cuda.conv import Convolutions
from cnnlab.backends.cuda.conv.problem import Epilogue
from cnnlab.backends.cuda.fused.affine import pool_constants, with_plus
from cnnlab.backends.cuda.ops.elementwise import fixed_function
from cnnlab.backends.cuda.ops.pool import pool_window
from cnnlab.backends.cuda.runtime.device import DeviceArray
from cnnlab.backends.cuda.runtime.gpu import Slices, per_value
from cnnlab.backends.cuda.runtime.precision import FP32
from cnnlab.backends.geometry import Geometry

# ---- [convolution →] batch norm [→ activation] [→ max pool] (fused_norm.cu) ----
#
# forward    finish the statistics, move the running averages, normalise, activate and pool
# backward   the sums for ∂L/∂β and ∂L/∂γ;  the gradient of the norm's input

SMALL_MAP = 2048
"""Up to this many pixels in a batch, one block for each slice makes both backward passes."""

FindMoments = tuple[Any, ...]
"""The arguments that a forward kernel hands to find_moments (normalizer.cuh)."""


class Saved(NamedTuple):
    input: DeviceArray  # of the block
    x: DeviceArray  # the norm's input
    mean: DeviceArray
    variance: DeviceArray
    from_batch: bool
    winners: DeviceArray | None = None
    winning_x: DeviceArray | None = None


class FusedNorm(Fused):
    def __init__(
        self,
        convolutions: Convolutions,
        affine: Affine | None,
        norm: Norm,
        activation: Activation | None = None,
        pool: Geometry | None = None,
    ) -> None:
        self.convolutions = convolutions
        self.gpu = convolutions.gpu
        self.affine = affine
        self.norm = norm
        self.slope = activation.slope if activation else 0.0
        self.pool = pool
        function = activation.function if activation else None
        self.constants = (*fixed_function(function), *pool_constants(pool))

    def forward(
        self, x: DeviceArray, training: bool, learning: bool, shortcut: DeviceArray | None = None
    ) -> tuple[DeviceArray, Saved]:
        saved, moments = self.up_to_the_norm(x, training, learning)
        gpu = self.gpu
        norm = self.norm
        x = saved.x
        settings = *moments, norm.gamma, norm.beta, norm.eps, self.slope
        if self.pool is None:
            y = gpu.empty_real(x.shape)
            slices = Slices(gpu, x)
            self._launch(slices, "norm_forward", x, y, *settings, slices.rows, slices.channels)
            return y, saved
        g = pool_window(x, self.pool)
        y = gpu.empty_real(g.y_shape)
        winners = gpu.empty(g.y_shape, np.uint8) if training else None
        winning_x = gpu.empty_real(g.y_shape) if training else None
        self._launch(Slices(gpu, y, x), "norm_pool_forward", x, y, winners, winning_x, *settings, g)
        return y, saved._replace(winners=winners, winning_x=winning_x)

    def backward(
        self, dy: DeviceArray, saved: Saved, need_dx: bool, plus: DeviceArray | None = None
    ) -> Gradients:
        return self.back_from_the_sums(dy, saved, self._gradient_sums(dy, saved), need_dx, plus)

    def up_to_the_norm(
        self, block_input: DeviceArray, training: bool, learning: bool
    ) -> tuple[Saved, FindMoments]:
        """Computes the norm's input, and if need be the sums for its statistics."""
        x = block_input
        partial = None
        from_batch = self.norm.from_batch(training, self._pixels(x))
        a = self.affine
        if a:
            # mean(x²) − mean(x)² loses digits as the mean outgrows the spread. 16-bit values have
            # fewer to lose, so the epilogue's sums are good enough, unless a bias moves the mean.
            summed = from_batch and a.b is None and self.gpu.real is not FP32
            x, partial = self.convolutions.forward(x, a, statistics=summed)
        if from_batch and partial is None:
            return self._moments(block_input, x, self._distance_sums(x), x, learning)
        return self._moments(block_input, x, partial, None, learning)

    def back_from_the_sums(
        self,
        dy: DeviceArray,
        saved: Saved,
        partial: DeviceArray | None,
        need_dx: bool,
        plus: DeviceArray | None,
    ) -> Gradients:
        """The backward pass, once `partial` has the sums for ∂L/∂β and ∂L/∂γ."""
        dx = self._input_gradient(dy, saved, partial)
        if self.affine:  # the convolution adds `plus` as it stores its dx
            return Gradients(
                self.convolutions.backward(dx, saved.input, self.affine, need_dx, plus)
            )
        return with_plus(self.gpu, dx if need_dx else None, plus)

    def _pixels(self, block_input: DeviceArray) -> int:
        """How many values each channel has when it reaches the norm."""
        if self.affine and self.affine.geometry:
            return len(block_input) * prod(self.affine.geometry.output)
        return prod(block_input.shape[:-1])

    def _distance_sums(self, x: DeviceArray) -> DeviceArray:
        slices = Slices(self.gpu, x)
        partial = slices.partial_sums()
        slices.launch("fused_norm.distance_sums", x, partial, slices.rows, slices.channels)
        return partial

    def _moments(
        self,
        block_input: DeviceArray,
        x: DeviceArray,
        partial: DeviceArray | None,
        origin: DeviceArray | None,
        learning: bool,
    ) -> tuple[Saved, FindMoments]:
        """With no `partial`, they are the running averages. Otherwise the kernel fills them."""
        norm = self.norm
        from_batch = partial is not None
        moments = running = norm.running_mean, norm.running_var
        if from_batch:
            moments = self.gpu.empty(x.shape[-1:]), self.gpu.empty(x.shape[-1:])
        moved = running if from_batch and learning else (None, None)
        sums = partial, 0 if partial is None else len(partial), origin
        kept = self.convolutions.kept(block_input, self.affine)
        return Saved(kept, x, *moments, from_batch), (*sums, *moments, *moved, norm.momentum)

    def _gradient_sums(self, dy: DeviceArray, saved: Saved) -> DeviceArray | None:
        if self.norm.dbeta is None or prod(saved.x.shape[:-1]) <= SMALL_MAP:  # see finish_sums
            return None
        x = saved.x if self.pool is None else saved.winning_x
        slices = Slices(self.gpu, dy, saved.x)
        partial = slices.partial_sums()
        settings = self._settings(saved)
        size = (slices.rows, slices.channels)
        self._launch(slices, "norm_gradient_sums", dy, x, partial, *settings, *size)
        return partial

    def _input_gradient(
        self, dy: DeviceArray, saved: Saved, partial: DeviceArray | None
    ) -> DeviceArray:
        """It also writes dgamma and dbeta."""
        x = saved.x
        dx = self.gpu.empty_real(x.shape)
        slices = self._second_slices(partial, x, dy)
        shared = (x, dx, *self._second_pass(saved, partial))
        if self.pool is None:
            self._launch(slices, "norm_backward", dy, *shared, slices.rows, slices.channels)
        else:
            g = pool_window(x, self.pool)
            self._launch(slices, "norm_pool_backward", dy, saved.winners, *shared, g)
        return dx

    def _second_slices(self, partial: DeviceArray | None, *arrays: DeviceArray) -> Slices:
        return Slices(self.gpu, *arrays, alone=partial is None and self.norm.dbeta is not None)

    def _second_pass(self, saved: Saved, partial: DeviceArray | None) -> tuple[Any, ...]:
        """What every kernel needs to get from dy to dx, dgamma and dbeta."""
        parts = 0 if partial is None else len(partial)
        norm = self.norm
        sums = (partial, parts, saved.from_batch, norm.dgamma, norm.dbeta)
        return *sums, *self._settings(saved)

    def _settings(self, saved: Saved) -> tuple[Any, ...]:
        """What a backward kernel needs to get from x to φ(z)."""
        return (
            saved.mean,
            saved.variance,
            self.norm.gamma,
            self.norm.beta,
            self.norm.eps,
            self.slope,
        )

    def _launch(self, slices: Slices, kernel: str, *arguments: Any) -> None:
        slices.launch(f"fused_norm.{kernel}", *arguments, constants=self.constants)


# ---- [convolution →] max pool → batch norm [→ activation] (fused_pool_norm.cu) ----
#
# forward    pool and sum, in one more launch;  finish the statistics, normalise and activate
# backward   the sums for ∂L/∂β and ∂L/∂γ;  the gradient of the pool's input


class FusedPoolNorm(FusedNorm):
    """u is the pool's input. Of it, backward needs only a byte for each window."""

    def __init__(
        self,
        convolutions: Convolutions,
        affine: Affine | None,
        pool: Geometry,
        norm: Norm,
        activation: Activation | None,
    ) -> None:
        super().__init__(convolutions, affine, norm, activation)
        self.first_pool = pool

    def up_to_the_norm(
        self, block_input: DeviceArray, training: bool, learning: bool
    ) -> tuple[Saved, FindMoments]:
        gpu = self.gpu
        a = self.affine
        u = self.convolutions.forward(block_input, a)[0] if a else block_input
        g = pool_window(u, self.first_pool)
        x = gpu.empty_real(g.y_shape)
        winners = gpu.empty(g.y_shape, np.uint8) if training else None
        slices = Slices(gpu, x, u)
        from_batch = self.norm.from_batch(training, slices.rows)
        partial = slices.partial_sums() if from_batch else None
        slices.launch("fused_pool_norm.pool_and_sum", u, x, winners, partial, g)
        saved, moments = self._moments(block_input, x, partial, x, learning)
        return saved._replace(winners=winners), moments

    def _input_gradient(
        self, dy: DeviceArray, saved: Saved, partial: DeviceArray | None
    ) -> DeviceArray:
        """∂L/∂u. It also writes dgamma and dbeta."""
        g = pool_window(dy, self.first_pool)
        du = self.gpu.empty_real(g.x_shape)
        self._second_slices(partial, dy).launch(
            "fused_pool_norm.pool_norm_backward",
            *(dy, saved.winners, saved.x, du, *self._second_pass(saved, partial), g),
            constants=self.constants,
        )
        return du


# ---- [convolution →] batch norm → + shortcut → ReLU (fused_residual.cu) ----
#
# forward    finish the statistics, normalise, add and activate
# backward   the gradient of the sum, with the sums for ∂L/∂β and ∂L/∂γ;  that of the norm's input


class FusedNormAdd(Fused):
    """It keeps y for the ReLU's gradient, which is free as the next layer keeps y too."""

    def __init__(self, convolutions: Convolutions, affine: Affine | None, norm: Norm) -> None:
        self.gpu = convolutions.gpu
        self.norm = norm
        self.branch = FusedNorm(convolutions, affine, norm)  # up to the sum

    def forward(
        self, x: DeviceArray, training: bool, learning: bool, shortcut: DeviceArray | None = None
    ) -> tuple[DeviceArray, tuple[Saved, DeviceArray]]:
        assert shortcut is not None
        saved, moments = self.branch.up_to_the_norm(x, training, learning)
        y = self.gpu.empty_real(shortcut.shape)
        slices = Slices(self.gpu, saved.x, shortcut)
        self._launch(slices, "norm_add_forward", saved.x, shortcut, y, *moments)
        return y, (saved, y)

    def backward(
        self,
        dy: DeviceArray,
        saved: tuple[Saved, DeviceArray],
        need_dx: bool,
        plus: DeviceArray | None = None,
    ) -> Gradients:
        kept, y = saved
        dz = self.gpu.empty_real(y.shape)
        slices = Slices(self.gpu, dy, kept.x)
        partial = slices.partial_sums()
        arrays = dy, y, kept.x, dz, partial, kept.mean, kept.variance
        self._launch(slices, "norm_add_gradient_sums", *arrays)
        dx = self.branch.back_from_the_sums(dz, kept, partial, need_dx, plus).dx
        return Gradients(dx, dshortcut=dz)

    def _launch(self, slices: Slices, kernel: str, *arrays: Any) -> None:
        settings = (self.norm.gamma, self.norm.beta, self.norm.eps)
        slices.launch(f"fused_residual.{kernel}", *arrays, *settings, slices.rows, slices.channels)


# ---- convolution → batch norm [→ + shortcut] [→ activation], in inference (fused_fold.cu) ----
#
# forward    a scale and a shift for each channel;  the convolution, whose epilogue does the rest


class FoldedNorm(Fused):
    """The norm's input is never stored, so in training the block is left to `unfolded`."""

    def __init__(self, convolutions: Convolutions, block: Block, unfolded: Fused) -> None:
        affine = block.find(Affine)
        norm = block.find(Norm)
        assert affine and norm
        self.convolutions = convolutions
        self.affine = affine
        self.norm = norm
        self.activation = block.find(Activation)
        self.unfolded = unfolded

    def forward(
        self, x: DeviceArray, training: bool, learning: bool, shortcut: DeviceArray | None = None
    ) -> tuple[DeviceArray, Any]:
        if training:
            return self.unfolded.forward(x, training, learning, shortcut)
        epilogue = Epilogue(*self._scale_and_shift(), shortcut)
        if self.activation:
            phi = self.activation
            epilogue = epilogue._replace(function=phi.function, slope=phi.slope)
        y, _ = self.convolutions.with_epilogue(x, self.affine, epilogue)
        return y, None

    def backward(
        self, dy: DeviceArray, saved: Any, need_dx: bool, plus: DeviceArray | None = None
    ) -> Gradients:
        return self.unfolded.backward(dy, saved, need_dx, plus)

    def _scale_and_shift(self) -> tuple[DeviceArray, DeviceArray]:
        """They are worked out at every pass, so they follow any change to the parameters."""
        gpu = self.convolutions.gpu
        n = self.norm
        scale, shift = (gpu.empty(n.beta.shape) for _ in range(2))
        given = self.affine.b, n.running_mean, n.running_var, n.gamma, n.beta, n.eps
        gpu.launch("fused_fold.fold_norm", per_value(scale.size), *given, scale, shift, scale.size)
        return scale, shift
