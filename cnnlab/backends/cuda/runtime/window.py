"""A Geometry with the sizes of a batch, as kernels/cuda/include/window.cuh takes it."""

from typing import NamedTuple

from cnnlab.backends.geometry import Geometry
from cnnlab.backends.types import Shape


class Window(NamedTuple):
    """An R×S window slides over x (N, H, W, C) and gives y (N, P, Q, K)."""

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
