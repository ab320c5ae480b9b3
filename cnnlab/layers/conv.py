"""The convolution, and its transpose."""

import math
from dataclasses import dataclass, field
from typing import Annotated, Literal

from cnnlab.backends.geometry import Geometry
from cnnlab.backends.types import Array, Shape
from cnnlab.layers.base import Context, Learner, grad_of, value_of
from cnnlab.layers.parameters import ConvInit, WeightInit
from cnnlab.layers.window import Padding, Size, as_pair, check_padding, map_size, slide
from cnnlab.support.errors import OptionError
from cnnlab.support.options import Count, Flag, Whole, rule

Groups = Annotated[Count | Literal["depthwise"], rule("a whole number above 0, or depthwise")]


@dataclass
class Conv(Learner, kind="conv"):
    """Slides K filters over a map: H×W×C → P×Q×K.

    A filter is as deep as the input, and is not flipped: as in every framework, this is what
    mathematicians call correlation.

    With G `groups`, the channels and the filters are each cut into G runs, and a filter sees only
    the C / G channels of its own run. That divides the weights and the work by G. `depthwise` means
    G = C: each filter sees one channel. `dilation` spreads a filter's cells that far apart.
    With R×S as the kernel, the weight W is (K, R, S, C / G).

    Example: Conv(32, kernel=5, stride=2)
    """

    filters: Count
    kernel: Size = 3
    stride: Size = 1
    padding: Padding = "same"
    bias: Flag = True
    init: ConvInit = "auto"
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
        self.w = self.declare_weight((self.filters, *patch), init)
        self.w.groups = groups
        self.b = self.declare("bias", (self.filters,), 0.0) if self.bias else None
        return (*self.geometry.output, self.filters)

    def _check_whitening(self, patch: Shape) -> None:
        if not self.geometry.is_plain:
            raise self.misfit("whitening takes neither groups nor a dilation.")
        values = math.prod(patch)
        if self.filters not in (values, 2 * values):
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
        ctx.save(self, x if self.w.trainable else None)  # only ∂L/∂W reads x
        return ctx.ops.conv(x, self.w.value, value_of(self.b), self.geometry)

    def backward(self, dy: Array, ctx: Context) -> Array:
        """Each product of the forward sum hands dy[p, q, k] to both of its factors:

        ∂L/∂W[k, r, s, c] = Σ dy[p, q, k] · x[h, w, c]   over samples, p and q
        ∂L/∂x[h, w, c] = Σ dy[p, q, k] · W[k, r, s, c]   over k and the windows that hold (h, w)
        ∂L/∂b[k] = Σ dy[p, q, k]
        """
        (x,) = ctx.restore(self)
        if x is None:
            return ctx.ops.conv_transpose(dy, self.w.value, None, self.geometry)
        return ctx.ops.conv_backward(
            dy, x, self.w.value, self.geometry, self.w.grad, grad_of(self.b), ctx.need_dx
        )

    def macs(self) -> int:
        return math.prod(self.geometry.output) * self.w.size


Margin = Annotated[Whole | tuple[Whole, Whole], rule("a whole number, or [height, width]")]


@dataclass
class ConvTranspose(Learner, kind="conv_transpose"):
    """A convolution run backward: P×Q×C → H×W×K. Each cell stamps a patch onto a larger map.

    H = (P − 1) · stride − 2 · padding + kernel + output_padding

    Its weight W (C, R, S, K) is that of the convolution H×W×K → P×Q×C. Its forward pass is that
    convolution's backward pass, and the other way round. As in PyTorch, its fan-in is R · S · K.

    Example: ConvTranspose(16)  # doubles the height and the width
    """

    filters: Count
    kernel: Size = 2
    stride: Size = 2
    padding: Margin = 0
    output_padding: Margin = 0
    bias: Flag = True
    init: WeightInit = "auto"

    def build(self, shape: Shape) -> Shape:
        small = map_size(self, shape)
        options = self.kernel, self.stride, self.padding, self.output_padding
        kernel, stride, padding, extra = map(as_pair, options)
        if extra[0] >= stride[0] or extra[1] >= stride[1]:
            raise OptionError(f"{self.name}'s output_padding must be less than its stride.")
        height, width = (
            (small[i] - 1) * stride[i] - 2 * padding[i] + kernel[i] + extra[i] for i in (0, 1)
        )
        check_padding(self, padding)
        if min(height, width) < 1:
            raise self.misfit("its padding cuts away too much of the output. Use less.")
        self.geometry = Geometry((height, width), kernel, stride, padding, small)
        self.w = self.declare_weight((shape[2], *kernel, self.filters), self.init)
        self.b = self.declare("bias", (self.filters,), 0.0) if self.bias else None
        return height, width, self.filters

    def forward(self, x: Array, ctx: Context) -> Array:
        """y[h, w, k] = b[k] + Σ x[p, q, c] · W[c, r, s, k] over c and the patches that hold (h, w),

        which are those with h = p · stride − padding + r, and w likewise.
        """
        ctx.save(self, x if self.w.trainable else None)
        return ctx.ops.conv_transpose(x, self.w.value, value_of(self.b), self.geometry)

    def backward(self, dy: Array, ctx: Context) -> Array:
        """∂L/∂x is dy convolved with W. For ∂L/∂W, x and dy swap the roles they have in Conv."""
        (x,) = ctx.restore(self)
        ops = ctx.ops
        if self.w.grad is not None:
            ops.conv_backward(x, dy, self.w.value, self.geometry, self.w.grad, None, need_dx=False)
        db = grad_of(self.b)
        if db is not None:
            ops.sum_channels(dy, db)
        return ops.conv(dy, self.w.value, None, self.geometry) if ctx.need_dx else None

    def macs(self) -> int:
        return math.prod(self.geometry.output) * self.w.size
