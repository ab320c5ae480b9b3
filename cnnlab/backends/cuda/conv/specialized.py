"""Depthwise convolution by kernels of its own (kernels/cuda/conv/depthwise.cu)."""

from typing import Any

import numpy as np

from cnnlab.backends.cuda.conv.implicit_gemm import PLAIN_FILES, expect
from cnnlab.backends.cuda.conv.plain import MAX_PARTS, Forward, Plain
from cnnlab.backends.cuda.conv.problem import Direction
from cnnlab.backends.cuda.conv.split_k import Gradients
from cnnlab.backends.cuda.conv.verification import Trial, largest_difference
from cnnlab.backends.cuda.runtime import verification
from cnnlab.backends.cuda.runtime.array import DeviceArray
from cnnlab.backends.cuda.runtime.gpu import Gpu
from cnnlab.backends.cuda.runtime.grids import SLICE, Grid, ceil_div, down_slices
from cnnlab.backends.cuda.runtime.real import Constants
from cnnlab.backends.cuda.runtime.window import Window
from cnnlab.backends.geometry import Geometry

SIZES, STRIDES = (3, 5, 7), (1, 2)
WIDTH, CELLS = 4, 8  # a thread's channels, and its strip, as in depthwise.cu
_BLOCKS = 8  # for each multiprocessor. Two run at once, so an uneven last wave costs little.


def constants(size: int, stride: int) -> Constants:
    return ("SIZE", size), ("STRIDE", stride)


class Depthwise:
    """It has the three methods of ImplicitGemm, and needs no plan.

    At most `most_parts` blocks share a slice of channels, and each leaves partial sums.
    """

    def __init__(self, gpu: Gpu, most_parts: int = MAX_PARTS) -> None:
        self.gpu, self.most_parts = gpu, most_parts

    def takes(self, g: Window, *arrays: DeviceArray | None) -> bool:
        """One filter for each channel, a listed square window, and whole packs of channels."""
        return (
            g.groups == g.C == g.K
            and g.C % WIDTH == 0
            and (g.R == g.S and g.R in SIZES)
            and (g.stride_h == g.stride_w and g.stride_h in STRIDES)
            and not g.is_dilated
            and all(array is None or array.address % 16 == 0 for array in arrays)
        )

    def forward(
        self,
        x: DeviceArray,
        w: DeviceArray,
        b: DeviceArray | None,
        g: Window,
        relu: bool,
        statistics: bool,
    ) -> Forward:
        expect((x, g.x_shape), (w, g.w_shape), (b, (g.K,)))
        across = ceil_div(g.Q * g.stride_w, CELLS)
        y, grid = self.gpu.empty_real(g.y_shape), self._grid(g, g.N * g.P * across)
        sums = self.gpu.empty((grid.blocks[1], 2, g.K), np.float32) if statistics else None
        self._launch("forward", grid, g, x, w, b, y, sums, relu, g, across)
        return y, sums

    def dx(
        self,
        dy: DeviceArray,
        w: DeviceArray,
        g: Window,
        later: Gradients,
        plus: DeviceArray | None = None,
    ) -> DeviceArray:
        expect((dy, g.y_shape), (w, g.w_shape), (plus, g.x_shape))
        across, dx = ceil_div(g.W + g.left % g.stride_w, CELLS), self.gpu.empty_real(g.x_shape)
        self._launch("dx", self._grid(g, g.N * g.H * across), g, dy, w, plus, dx, g, across)
        return dx

    def dw(
        self,
        dy: DeviceArray,
        x: DeviceArray,
        dw: DeviceArray,
        db: DeviceArray | None,
        g: Window,
        later: Gradients,
    ) -> None:
        expect((dy, g.y_shape), (x, g.x_shape), (dw, g.w_shape), (db, (g.K,)))
        across = ceil_div(g.Q * g.stride_w, CELLS)
        grid = self._grid(g, g.N * g.P * across)
        partials = later.split(self.gpu, grid.blocks[1], dw, db)
        self._launch("dw", grid, g, dy, x, *partials, g, across)

    def _grid(self, g: Window, strips: int) -> Grid:
        blocks = min(_BLOCKS * self.gpu.multiprocessors, self.most_parts * ceil_div(g.C, SLICE))
        return down_slices(strips, g.C, WIDTH, blocks)

    def _launch(self, direction: Direction, grid: Grid, g: Window, *arguments: Any) -> None:
        kernel = f"depthwise.depthwise_{direction}"
        self.gpu.launch(kernel, grid, *arguments, constants=constants(g.R, g.stride_h))

    # ---- The safety net ----

    def trusts(self, direction: Direction, g: Window) -> bool:
        variant = direction, g.R, g.stride_h
        name = f"tuned convolution kernel ({self.name(*variant)})"
        return verification.passes(self.gpu, name, lambda: self.difference(*variant), PLAIN_FILES)

    def name(self, direction: Direction, size: int, stride: int) -> str:
        return f"{self.gpu.precision} {direction} depthwise {size}x{size} stride {stride}"

    def difference(self, direction: Direction, size: int, stride: int) -> float:
        """The trial has a short last slice and strip, and several strips for each thread."""
        channels, padding = SLICE + WIDTH, (size // 2, size // 2 | 1)
        geometry = Geometry.of((9, 19), (size, size), (stride, stride), padding, groups=channels)
        trial = Trial.random(self.gpu, Window.of(geometry, 4 * stride, channels, channels))
        found = trial.run(Depthwise(self.gpu, most_parts=2), direction)
        return largest_difference([found], trial.run(Plain(self.gpu), direction))
