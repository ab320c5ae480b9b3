"""A Geometry with the sizes of a batch, as kernels/include/window.cuh takes it."""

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

    @classmethod
    def of(cls, g: Geometry, samples: int, channels: int, filters: int) -> "Window":
        if not g.is_plain:
            raise ValueError(f"the kernels know only plain windows, not {g}")
        return cls(
            samples, *g.input, channels, *g.kernel, *g.output, filters, *g.stride, *g.padding
        )

    @property
    def x_shape(self) -> Shape:
        return self.N, self.H, self.W, self.C

    @property
    def w_shape(self) -> Shape:
        return self.K, self.R, self.S, self.C

    @property
    def y_shape(self) -> Shape:
        return self.N, self.P, self.Q, self.K
