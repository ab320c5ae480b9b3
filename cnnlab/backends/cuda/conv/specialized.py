"""The two convolutions that suit a general matrix product badly, by kernels of their own.

Both have too few channels for each filter: a depthwise one has one, and a stem has an image's.
"""

from functools import partial
from typing import Any

import numpy as np

from cnnlab.backends.cuda.conv.implicit_gemm import expect
from cnnlab.backends.cuda.conv.problem import Direction, Epilogue
from cnnlab.backends.cuda.conv.split_k import MAX_PARTS, Gradients
from cnnlab.backends.cuda.conv.verification import TRIAL_KERNELS, Forward, Plain, Trial
from cnnlab.backends.cuda.ops.elementwise import activate, fixed_function
from cnnlab.backends.cuda.runtime import verification
from cnnlab.backends.cuda.runtime.device import DeviceArray, Grid
from cnnlab.backends.cuda.runtime.gpu import SLICE, Gpu, ceil_div, down_slices
from cnnlab.backends.cuda.runtime.precision import FP32, Constants
from cnnlab.backends.cuda.runtime.verification import largest_difference
from cnnlab.backends.geometry import Geometry, Window
from cnnlab.backends.types import Function

# ---- Depthwise convolution (kernels/cuda/conv/depthwise.cu) ----

SIZES = (3, 5, 7)
STRIDES = (1, 2)
WIDTH = 4  # a thread's channels, as in depthwise.cu
CELLS = 8  # of its strip
_BLOCKS = 8  # for each multiprocessor. Two run at once, so an uneven last wave costs little.


def depthwise_constants(size: int, stride: int) -> Constants:
    return ("SIZE", size), ("STRIDE", stride)


class Depthwise:
    """It has the three methods of ImplicitGemm, and needs no plan.

    At most `most_parts` blocks share a slice of channels, and each leaves partial sums.
    """

    def __init__(self, gpu: Gpu, most_parts: int = MAX_PARTS) -> None:
        self.gpu = gpu
        self.most_parts = most_parts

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

    def forward(self, x: DeviceArray, w: DeviceArray, g: Window, epilogue: Epilogue) -> Forward:
        expect((x, g.x_shape), (w, g.w_shape), *epilogue.shapes(g))
        across = ceil_div(g.Q * g.stride_w, CELLS)
        y = self.gpu.empty_real(g.y_shape)
        grid = self._grid(g, g.N * g.P * across)
        sums = self.gpu.empty((grid.blocks[1], 2, g.K), np.float32) if epilogue.statistics else None
        self._launch("forward", grid, g, x, w, *epilogue.arguments, y, sums, g, across)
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
        across = ceil_div(g.W + g.left % g.stride_w, CELLS)
        dx = self.gpu.empty_real(g.x_shape)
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
        self.gpu.launch(kernel, grid, *arguments, constants=depthwise_constants(g.R, g.stride_h))

    # ---- The safety net ----

    def trusts(self, direction: Direction, g: Window) -> bool:
        variant = direction, g.R, g.stride_h
        name = f"tuned convolution kernel ({self.name(*variant)})"
        trial = partial(self.difference, *variant)
        return verification.passes(self.gpu, name, trial, TRIAL_KERNELS[direction])

    def name(self, direction: Direction, size: int, stride: int) -> str:
        return f"{self.gpu.precision} {direction} depthwise {size}x{size} stride {stride}"

    def difference(self, direction: Direction, size: int, stride: int) -> float:
        """The trial has a short last slice and strip, and several strips for each thread."""
        channels = SLICE + WIDTH
        padding = (size // 2, size // 2 | 1)
        geometry = Geometry.of((9, 19), (size, size), (stride, stride), padding, groups=channels)
        trial = Trial.random(self.gpu, Window.of(geometry, 4 * stride, channels, channels))
        found = trial.run(Depthwise(self.gpu, most_parts=2), direction)
        return largest_difference([found], trial.run(Plain(self.gpu), direction))


# ---- The first convolution, on tensor cores (kernels/cuda/conv/stem.cuh) ----

# Of a block, as in stem.cuh and stem_dw.cu
THREADS = 128
FILTERS = 64
TAPS = 32

SLICE_BYTES = 2176  # of shared memory for each 16 taps, as in stem_forward.cu

# Padded and strided, with more filters and taps than one block takes, and a short last turn.
_STEM_TRIAL = Window.of(Geometry.of((9, 21), (3, 4), (1, 2), "same"), 6, 3, 72)


class Stem:
    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu

    def takes(self, g: Window) -> bool:
        """A few channels in, whole runs of filters out, and a plain window that fits a bit mask."""
        is_small = g.C <= 4 and max(g.R, g.S) <= 15 and g.R * g.S * g.C <= 256
        return self.gpu.real is not FP32 and g.is_plain and is_small and g.K % 8 == 0

    def forward(self, x: DeviceArray, w: DeviceArray, g: Window, epilogue: Epilogue) -> Forward:
        """As ImplicitGemm.forward, but with any activation and no shortcut."""
        if epilogue.shortcut is not None:
            raise ValueError("a stem's epilogue adds no shortcut")
        expect((x, g.x_shape), (w, g.w_shape), *epilogue.shapes(g))
        gpu = self.gpu
        across = ceil_div(g.K, FILTERS)
        blocks = self._blocks(g, 2 * gpu.multiprocessors // across, turns=1)
        y = gpu.empty_real(g.y_shape)
        sums = gpu.empty((blocks, 2, g.K), np.float32) if epilogue.statistics else None
        gpu.launch(
            "stem_forward.stem_forward",
            Grid((blocks, across, 1), (THREADS, 1, 1)),
            *(x, w, epilogue.scale, epilogue.b, y, sums, epilogue.slope, g),
            constants=fixed_function(epilogue.function),
            shared=ceil_div(g.R * g.S * g.C, 16) * SLICE_BYTES,
        )
        return y, sums

    def dw(
        self,
        dy: DeviceArray,
        x: DeviceArray,
        dw: DeviceArray,
        db: DeviceArray | None,
        g: Window,
        later: Gradients,
    ) -> None:
        """As ImplicitGemm.dw. dy must start at a multiple of 16 bytes."""
        expect((dy, g.y_shape), (x, g.x_shape), (dw, g.w_shape), (db, (g.K,)))
        others = ceil_div(g.K, FILTERS), ceil_div(g.R * g.S * g.C + 1, TAPS)  # one tap is db's
        blocks = self._blocks(g, 2 * self.gpu.multiprocessors // (others[0] * others[1]), turns=4)
        grid = Grid((blocks, *others), (THREADS, 1, 1))
        self.gpu.launch("stem_dw.stem_dw", grid, dy, x, *later.split(self.gpu, blocks, dw, db), g)

    def _blocks(self, g: Window, fitting: int, turns: int) -> int:
        """No more than run at once, and few enough that each warp gets that many turns."""
        return max(min(ceil_div(g.N * g.P * g.Q, THREADS * turns), fitting, MAX_PARTS), 1)

    # ---- The safety net ----

    def trusts_forward(self, function: Function | None) -> bool:
        variant = f"stem kernel ({self.gpu.precision} forward, {function or 'no activation'})"
        trial = partial(self.forward_difference, function)
        return verification.passes(self.gpu, variant, trial, ["conv_plain.plain_forward"])

    def trusts_dw(self) -> bool:
        variant = f"stem kernel ({self.gpu.precision} dw)"
        return verification.passes(self.gpu, variant, self.dw_difference, TRIAL_KERNELS["dw"])

    def forward_difference(self, function: Function | None) -> float:
        gpu, g, x, w, b, _, scale, _ = Trial.random(self.gpu, _STEM_TRIAL)
        whole = Epilogue(scale, b, None, function, slope=0.25, statistics=True)
        found, sums = self.forward(x, w, g, whole)
        z, _ = Plain(gpu).forward(x, w, g, Epilogue(scale, b))
        y = gpu.download(activate(gpu, function, z, 0.25) if function else z).astype(np.float64)
        assert sums is not None
        expected = [y, y.sum(axis=(0, 1, 2)), np.square(y).sum(axis=(0, 1, 2))]
        return largest_difference([[gpu.download(found), *gpu.download(sums).sum(0)]], expected)

    def dw_difference(self) -> float:
        trial = Trial.random(self.gpu, _STEM_TRIAL)
        return largest_difference([trial.run(self, "dw")], trial.run(Plain(self.gpu), "dw"))
