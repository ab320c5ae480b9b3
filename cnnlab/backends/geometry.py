"""Where a window goes as it slides over a map. Convolution and pooling share this."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import NamedTuple

from cnnlab.backends.types import Shape

Pair = tuple[int, int]
"""(height, width)"""


@dataclass(frozen=True)
class Geometry:
    """Output cell (p, q) sees the input cells (p·stride − padding + r, q·stride − padding + s).

    r and s run over the kernel, in steps of `dilation`. A cell outside the input is padding, so
    only the padding at the top and the left is recorded: `output` implies the rest.

    With G `groups`, the channels and the filters are each cut into G equal runs, and a filter sees
    only the channels of its own run. Only a convolution has a dilation or groups.
    """

    input: Pair
    kernel: Pair
    stride: Pair
    padding: Pair
    output: Pair
    dilation: Pair = (1, 1)
    groups: int = 1

    @property
    def reach(self) -> Pair:
        """The height and width of the input that one window spans."""
        return _reach(self.kernel, self.dilation)

    @property
    def is_global(self) -> bool:
        """Whether its one window is the whole map."""
        is_whole = self.kernel == self.input and self.padding == (0, 0)
        return is_whole and self.output == (1, 1) and self.is_plain

    @cached_property
    def is_plain(self) -> bool:
        """Whether every field with a default has that value: no dilation, and one group.

        A fast path asks this first. It then declines any option that is added to this class later,
        instead of ignoring it.
        """
        return self.has_only()

    def has_only(self, *known: str) -> bool:
        """The same question for a fast path that does take the options of those names."""
        others = (option for option in fields(self)[5:] if option.name not in known)
        return all(getattr(self, option.name) == option.default for option in others)

    @classmethod
    def of(
        cls,
        input: Pair,
        kernel: Pair,
        stride: Pair,
        padding: Pair | str,
        dilation: Pair = (1, 1),
        groups: int = 1,
    ) -> "Geometry":
        """`padding` is a pair, or valid, full or same. An output below 1 means it does not fit."""
        paddings = (padding, padding) if isinstance(padding, str) else padding
        reach = _reach(kernel, dilation)
        top, height = _axis(input[0], reach[0], stride[0], paddings[0])
        left, width = _axis(input[1], reach[1], stride[1], paddings[1])
        return cls(input, kernel, stride, (top, left), (height, width), dilation, groups)


def _reach(kernel: Pair, dilation: Pair) -> Pair:
    return (kernel[0] - 1) * dilation[0] + 1, (kernel[1] - 1) * dilation[1] + 1


def _axis(size: int, kernel: int, stride: int, padding: int | str) -> Pair:
    """(padding in front, output size) along one axis."""
    if padding == "same":
        output = -(-size // stride)
        # Rounding down sends an odd extra row or column to the end.
        return max((output - 1) * stride + kernel - size, 0) // 2, output
    if isinstance(padding, str):
        padding = {"valid": 0, "full": kernel - 1}[padding]
    return padding, (size + 2 * padding - kernel) // stride + 1


class Window(NamedTuple):
    """A Geometry with the sizes of a batch, as kernels/cuda/include/window.cuh takes it.

    An R×S window slides over x (N, H, W, C) and gives y (N, P, Q, K).
    """

    N: int
    H: int
    W: int
    C: int
    R: int
    S: int
    P: int
    Q: int
    K: int
    stride_h: int
    stride_w: int
    top: int
    left: int
    dilation_h: int = 1
    dilation_w: int = 1
    groups: int = 1

    @classmethod
    def of(cls, g: Geometry, samples: int, channels: int, filters: int) -> "Window":
        if not g.has_only("dilation", "groups"):
            raise ValueError(f"the kernels do not know all the options of {g}")
        sizes = samples, *g.input, channels, *g.kernel, *g.output, filters
        return cls(*sizes, *g.stride, *g.padding, *g.dilation, g.groups)

    @property
    def is_dilated(self) -> bool:
        return (self.dilation_h, self.dilation_w) != (1, 1)

    @property
    def is_plain(self) -> bool:
        return not self.is_dilated and self.groups == 1

    @property
    def x_shape(self) -> Shape:
        return self.N, self.H, self.W, self.C

    @property
    def w_shape(self) -> Shape:
        return self.K, self.R, self.S, self.C // self.groups

    @property
    def y_shape(self) -> Shape:
        return self.N, self.P, self.Q, self.K
