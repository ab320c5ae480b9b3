"""The convolution layer."""

import math
from dataclasses import dataclass, field
from typing import Annotated, Literal

from cnnlab.backends.types import Array, Shape
from cnnlab.layers.base import Context, Learner, grad_of, value_of
from cnnlab.layers.initialization import Init
from cnnlab.layers.window import Padding, Size, slide
from cnnlab.support.options import Count, Flag, rule

Groups = Annotated[Count | Literal["depthwise"], rule("a whole number above 0, or depthwise")]


@dataclass
class Conv(Learner, kind="conv"):
    """Slides K filters over a map: H×W×C → P×Q×K.

    A filter is as deep as the input, and is not flipped: as in every framework, this is what
    mathematicians call correlation.

    With G `groups`, the channels and the filters are each cut into G runs, and a filter sees only
    the C / G channels of its own run. That divides the weights and the work by G. `depthwise` means
    G = C: each filter sees one channel. `dilation` spreads a filter's cells that far apart.

    Example: Conv(32, kernel=5, stride=2)
    """

    filters: Count
    kernel: Size = 3
    stride: Size = 1
    padding: Padding = "same"
    bias: Flag = True
    init: Literal[Init, "whitening"] = "he"
    groups: Groups = field(default=1, kw_only=True)
    dilation: Size = field(default=1, kw_only=True)

    def build(self, shape: Shape) -> Shape:
        groups = shape[-1] if self.groups == "depthwise" else self.groups
        window = self.kernel, self.stride, self.padding, self.dilation
        self.geometry = slide(self, shape, *window, groups)
        if shape[2] % groups or self.filters % groups:
            raise self.misfit(
                f"its {shape[2]} channels and its {self.filters} filters do not both divide into "
                f"{groups} groups. Change filters or groups."
            )
        patch = (*self.geometry.kernel, shape[2] // groups)
        if self.init == "whitening":
            self._check_whitening(patch)
        # Whitening needs the training data (whitening.py). Until then random weights stand in.
        init = "uniform" if self.init == "whitening" else self.init
        self.w = self.declare("weight", (self.filters, *patch), init)
        self.w.groups = groups
        self.b = self.declare("bias", (self.filters,), 0.0) if self.bias else None
        return (*self.geometry.output, self.filters)

    def _check_whitening(self, patch: Shape) -> None:
        if not self.geometry.is_plain:
            raise self.misfit("whitening takes neither groups nor a dilation.")
        if self.filters not in (values := math.prod(patch), 2 * values):
            raise self.misfit(
                f"whitening gives a filter for each of a patch's {values} values. Set filters to "
                f"{values}, or to {2 * values} to have their negatives too."
            )
        if patch[0] > self.input_shape[0] or patch[1] > self.input_shape[1]:
            raise self.misfit("whitening needs a kernel that fits inside it.")

    def forward(self, x: Array, ctx: Context) -> Array:
        """y[p, q, k] = b[k] + Σ x[h, w, c] · W[k, r, s, c] over r, s and c,

        where h = p · stride − padding + r · dilation, and w follows from q and s alike.
        With groups, c runs over the channels of the group that filter k is in.
        """
        ctx.save(self, x)
        return ctx.ops.conv(x, self.w.value, value_of(self.b), self.geometry)

    def backward(self, dy: Array, ctx: Context) -> Array:
        """Each product of the forward sum hands dy[p, q, k] to both of its factors:

        ∂L/∂W[k, r, s, c] = Σ dy[p, q, k] · x[h, w, c]   over samples, p and q
        ∂L/∂x[h, w, c] = Σ dy[p, q, k] · W[k, r, s, c]   over k and the windows that hold (h, w)
        ∂L/∂b[k] = Σ dy[p, q, k]
        """
        (x,) = ctx.restore(self)
        return ctx.ops.conv_backward(
            dy, x, self.w.value, self.geometry, self.w.grad, grad_of(self.b), ctx.need_dx
        )

    def macs(self) -> int:
        return math.prod(self.geometry.output) * self.w.size
