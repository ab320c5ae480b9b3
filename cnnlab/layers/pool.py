"""Pooling, in which each channel of a window becomes one number, and upsampling."""

from dataclasses import dataclass
from typing import Literal

from cnnlab.backends.types import Array, Shape
from cnnlab.layers.base import Context, Layer
from cnnlab.layers.window import Padding, Size, map_size, slide
from cnnlab.support.errors import OptionError
from cnnlab.support.options import Count


@dataclass
class Pool(Layer):
    """H×W×C → P×Q×C. The stride is the window's size unless it is given."""

    size: Size = 2
    stride: Size | None = None
    padding: Padding = 0

    def build(self, shape: Shape) -> Shape:
        self.geometry = slide(self, shape, self.size, self.stride or self.size, self.padding)
        padding = self.geometry.padding
        kernel = self.geometry.kernel
        if padding[0] >= kernel[0] or padding[1] >= kernel[1]:
            raise OptionError(
                f"{self.name} would have windows of nothing but padding. "
                "Make its padding smaller than its size."
            )
        return (*self.geometry.output, shape[2])


@dataclass
class MaxPool(Pool, kind="maxpool"):
    """Keeps each window's largest value, in each channel.

    Example: MaxPool(3, stride=2, padding=1)
    """

    def forward(self, x: Array, ctx: Context) -> Array:
        """y = the window's largest value. Padding never wins."""
        y, winners = ctx.ops.max_pool(x, self.geometry)
        ctx.save(self, winners)
        return y

    def backward(self, dy: Array, ctx: Context) -> Array:
        """The winner takes all of dy. On a tie it is the first cell in row order."""
        (winners,) = ctx.restore(self)
        return ctx.ops.max_pool_backward(dy, winners, self.geometry)


@dataclass
class AvgPool(Pool, kind="avgpool"):
    """Keeps each window's mean, in each channel.

    Example: AvgPool(2)  # halves the height and the width
    """

    def forward(self, x: Array, ctx: Context) -> Array:
        """y = the mean of the window's cells. Padding is not counted."""
        return ctx.ops.avg_pool(x, self.geometry)

    def backward(self, dy: Array, ctx: Context) -> Array:
        """The cells share dy equally."""
        return ctx.ops.avg_pool_backward(dy, self.geometry)


@dataclass
class GlobalAvgPool(Layer, kind="global_avgpool"):
    """Average pooling with the whole map as its one window: H×W×C → C.

    Example: [GlobalAvgPool(), Dense(10)]
    """

    def build(self, shape: Shape) -> Shape:
        self.geometry = slide(self, shape, map_size(self, shape), 1, 0)
        return (shape[2],)

    def forward(self, x: Array, ctx: Context) -> Array:
        return ctx.ops.avg_pool(x, self.geometry).reshape(x.shape[0], -1)

    def backward(self, dy: Array, ctx: Context) -> Array:
        return ctx.ops.avg_pool_backward(dy.reshape(dy.shape[0], 1, 1, -1), self.geometry)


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
