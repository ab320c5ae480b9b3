"""Layers that make a map larger, as the second half of a U-Net or an autoencoder must."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

from cnnlab.backends.geometry import Geometry
from cnnlab.backends.types import Array, Shape
from cnnlab.layers.base import Context, Layer, Learner, grad_of, value_of
from cnnlab.layers.initialization import Init
from cnnlab.layers.window import MAX_PADDING, Size, as_pair, map_size
from cnnlab.support.errors import OptionError
from cnnlab.support.options import Count, Flag, Whole, rule

Margin = Annotated[Whole | tuple[Whole, Whole], rule("a whole number, or [height, width]")]


@dataclass
class ConvTranspose(Learner, kind="conv_transpose"):
    """A convolution run backward: P×Q×C → H×W×K. Each cell stamps a patch onto a larger map.

    H = (P − 1) · stride − 2 · padding + kernel + output_padding

    Its weight W (C, R, S, K) is that of the convolution H×W×K → P×Q×C. Its forward pass is that
    convolution's backward pass, and the other way round.

    Example: ConvTranspose(16)  # doubles the height and the width
    """

    filters: Count
    kernel: Size = 2
    stride: Size = 2
    padding: Margin = 0
    output_padding: Margin = 0
    bias: Flag = True
    init: Init = "he"

    def build(self, shape: Shape) -> Shape:
        small = map_size(self, shape)
        options = self.kernel, self.stride, self.padding, self.output_padding
        kernel, stride, padding, extra = map(as_pair, options)
        if extra[0] >= stride[0] or extra[1] >= stride[1]:
            raise OptionError(f"{self.name}'s output_padding must be less than its stride.")
        height, width = (
            (small[i] - 1) * stride[i] - 2 * padding[i] + kernel[i] + extra[i] for i in (0, 1)
        )
        if min(height, width) < 1 or max(padding) > MAX_PADDING:
            raise self.misfit("its padding cuts away too much of the output. Use less.")
        self.geometry = Geometry((height, width), kernel, stride, padding, small)
        self.w = self.declare("weight", (shape[2], *kernel, self.filters), self.init)
        self.b = self.declare("bias", (self.filters,), 0.0) if self.bias else None
        return height, width, self.filters

    def forward(self, x: Array, ctx: Context) -> Array:
        """y[h, w, k] = b[k] + Σ x[p, q, c] · W[c, r, s, k] over c and the patches that hold (h, w),

        which are those with h = p · stride − padding + r, and w likewise.
        """
        ctx.save(self, x)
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


@dataclass
class Upsample(Layer, kind="upsample"):
    """Makes a map `factor` times as high and wide, with no weights.

    The centre of new cell h lies at (h + ½) / factor − ½ among the old ones. `nearest` copies the
    old cell that is closest. `bilinear` mixes the two around it, along each axis in turn.

    Example: Upsample(2, "bilinear")
    """

    factor: Count = 2
    mode: Literal["nearest", "bilinear"] = "nearest"

    def build(self, shape: Shape) -> Shape:
        height, width = map_size(self, shape)
        return self.factor * height, self.factor * width, shape[2]

    def forward(self, x: Array, ctx: Context) -> Array:
        return ctx.ops.upsample(x, self.factor, self.mode == "bilinear")

    def backward(self, dy: Array, ctx: Context) -> Array:
        """Each old cell adds up the dy of the new ones, by the share that it has in each."""
        return ctx.ops.upsample_backward(dy, self.factor, self.mode == "bilinear")
