"""[convolution →] max pool → batch norm [→ activation] (kernels/cuda/fused/fused_pool_norm.cu).

forward    pool and sum;  finish the statistics, normalise and activate
backward   the sums for ∂L/∂β and ∂L/∂γ;  the gradient of the pool's input
"""

import numpy as np

from cnnlab.backends.block import Activation, Affine, Norm
from cnnlab.backends.cuda.conv import Convolutions
from cnnlab.backends.cuda.fused.norm import FindMoments, FusedNorm, Saved
from cnnlab.backends.cuda.ops.pool import pool_window
from cnnlab.backends.cuda.runtime.array import DeviceArray
from cnnlab.backends.cuda.runtime.slices import Slices
from cnnlab.backends.geometry import Geometry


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
        gpu, a = self.gpu, self.affine
        u = self.convolutions.forward(block_input, a)[0] if a else block_input
        g = pool_window(u, self.first_pool)
        x = gpu.empty_real(g.y_shape)
        winners = gpu.empty(g.y_shape, np.uint8) if training else None
        slices = Slices(gpu, x, u)
        from_batch = self.norm.from_batch(training, slices.rows)
        partial = slices.partial_sums() if from_batch else None
        slices.launch(
            "fused_pool_norm.pool_and_sum", u, x, winners, partial, g, constants=self.constants
        )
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
