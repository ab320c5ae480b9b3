"""The safety net under the fused kernels."""

from collections.abc import Callable
from typing import Any

from cnnlab.backends.block import Fused, Gradients
from cnnlab.backends.cuda.fused.verification import Variant, fused_difference
from cnnlab.backends.cuda.runtime import verification
from cnnlab.backends.cuda.runtime.gpu import Gpu
from cnnlab.backends.types import Array
from cnnlab.support.errors import RunError


class Guarded(Fused):
    """`fast` if its kernels pass their trial on this card, and otherwise `plain`.

    The plain ops share some code with the fused kernels, so they may be wrong as well. Before they
    take over, `plain_difference` gives them the same trial.
    """

    def __init__(
        self,
        gpu: Gpu,
        variant: Variant,
        fast: Fused,
        plain: Fused,
        plain_difference: Callable[[Variant], float],
    ) -> None:
        self.gpu, self.variant, self.fast, self.plain = gpu, variant, fast, plain
        self._plain_difference = plain_difference
        self.name = f"fused kernel ({gpu.precision} {variant.name})"

    def forward(
        self, x: Array, training: bool, learning: bool, shortcut: Array | None = None
    ) -> tuple[Array, Any]:
        return self._chosen().forward(x, training, learning, shortcut)

    def backward(
        self, dy: Array, saved: Any, need_dx: bool, plus: Array | None = None
    ) -> Gradients:
        return self._chosen().backward(dy, saved, need_dx, plus)

    def _chosen(self) -> Fused:
        passed = verification.passes(self.gpu, self.name, self._trial, ["conv_plain"])
        return self.fast if passed else self.plain

    def _trial(self) -> float:
        found, most = fused_difference(self.gpu, self.variant), verification.TOLERANCE
        if not (found <= most or self._plain_difference(self.variant) <= most):
            raise RunError(
                f"the {self.name} gives WRONG ANSWERS on the {self.gpu.device.name}, and so do the "
                "plain ops. Use backend numpy, and please report this, with the output of "
                "`cnnlab doctor`."
            )
        return found
