"""[convolution →] batch norm → + shortcut → ReLU as one (kernels/cuda/fused/fused_residual.cu).

It takes the launches of the batch norm alone:

forward    finish the statistics, normalise, add and activate
backward   the gradient of the sum, with the sums for ∂L/∂β and ∂L/∂γ;  that of the norm's input
"""

from typing import Any

from cnnlab.backends.block import Affine, Fused, Gradients, Norm
from cnnlab.backends.cuda.conv import Convolutions
from cnnlab.backends.cuda.fused.norm import FusedNorm, Saved
from cnnlab.backends.cuda.runtime.array import DeviceArray
from cnnlab.backends.cuda.runtime.slices import Slices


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
        dz, slices = self.gpu.empty_real(y.shape), Slices(self.gpu, dy, kept.x)
        partial = slices.partial_sums()
        arrays = dy, y, kept.x, dz, partial, kept.mean, kept.variance
        self._launch(slices, "norm_add_gradient_sums", *arrays)
        dx = self.branch.back_from_the_sums(dz, kept, partial, need_dx, plus).dx
        return Gradients(dx, dshortcut=dz)

    def _launch(self, slices: Slices, kernel: str, *arrays: Any) -> None:
        settings = (self.norm.gamma, self.norm.beta, self.norm.eps)
        slices.launch(f"fused_residual.{kernel}", *arrays, *settings, slices.rows, slices.channels)
