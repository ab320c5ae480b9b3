"""Convolution as three matrix products, and the safety net under their tuned kernels.

          rows      columns   depth
forward   N·P·Q     K         R·S·C
dx        N·H·W     C         R·S·K
dw        K         R·S·C     N·P·Q

cuda_cores.py computes them in float32, and tensor_cores.py in 16 bits. Each variant must match
the plain kernel before its first use on a device (safety_net.py).
"""

from abc import ABC, abstractmethod
from math import prod
from typing import NamedTuple

import numpy as np

from cnnlab.backends.cuda.conv.plain import MAX_PARTS, Forward, Plain
from cnnlab.backends.cuda.conv.tiles import Plan, Product, Tiling
from cnnlab.backends.cuda.conv.trial import Direction, Trial, window_for
from cnnlab.backends.cuda.runtime import safety_net
from cnnlab.backends.cuda.runtime.array import DeviceArray
from cnnlab.backends.cuda.runtime.gpu import Gpu
from cnnlab.backends.cuda.runtime.grids import BLOCK, Grid, ceil_div
from cnnlab.backends.cuda.runtime.real import Real
from cnnlab.backends.cuda.runtime.window import Window
from cnnlab.backends.types import Shape


class PhaseSize(NamedTuple):
    """See phases.cuh."""

    cells_down: int
    cells_across: int
    taps_across: int

    @classmethod
    def of(cls, g: Window) -> "PhaseSize":
        return cls(ceil_div(g.H, g.stride_h), ceil_div(g.W, g.stride_w), ceil_div(g.S, g.stride_w))


def product_of(direction: Direction, g: Window) -> Product:
    windows, taps = g.N * g.P * g.Q, g.R * g.S * g.C
    if direction == "forward":
        return Product(windows, g.K, taps)
    if direction == "dw":
        return Product(g.K, taps, windows)
    down, across, taps_across = PhaseSize.of(g)
    depth = ceil_div(g.R, g.stride_h) * taps_across * g.K
    return Product(g.N * down * across, g.C, depth, phases=g.stride_h * g.stride_w)


class ImplicitGemm(ABC):
    """x, w, y and their like are `real`; b, dw and db are float32.

    Only tests and benchmarks have a reason to dictate a plan.
    """

    def __init__(self, gpu: Gpu, real: Real) -> None:
        self.gpu, self.real = gpu, real
        self.plain = Plain(gpu, real)
        self._on_trial = False

    def forward(
        self,
        x: DeviceArray,
        w: DeviceArray,
        b: DeviceArray | None,
        g: Window,
        relu: bool = False,
        statistics: bool = False,
        plan: Plan | None = None,
    ) -> Forward:
        """(y, sums). With `statistics`, the sums are float32 (parts, 2, K), and add up over their
        parts to Σy and Σy² of each channel of y as stored. Otherwise they are None."""
        _expect((x, g.x_shape), (w, g.w_shape), (b, (g.K,)))
        plan = plan or self.plan("forward", g, self._aligned(x, w))
        if self._trusts("forward", plan.tile):
            return self._forward(x, w, b, g, relu, statistics, plan)
        return self.plain.forward(x, w, b, g, relu, statistics)

    def dx(
        self, dy: DeviceArray, w: DeviceArray, g: Window, plan: Plan | None = None
    ) -> DeviceArray:
        _expect((dy, g.y_shape), (w, g.w_shape))
        plan = plan or self.plan("dx", g, self._aligned(dy, w))
        if self._trusts("dx", plan.tile):
            return self._dx(dy, w, g, plan)
        return self.plain.dx(dy, w, g)

    def dw(
        self,
        dy: DeviceArray,
        x: DeviceArray,
        dw: DeviceArray,
        db: DeviceArray | None,
        g: Window,
        plan: Plan | None = None,
    ) -> None:
        """Overwrites dw, and db if it is given."""
        _expect((dy, g.y_shape), (x, g.x_shape), (dw, g.w_shape), (db, (g.K,)))
        plan = plan or self.plan("dw", g, self._aligned(dy, x, dw))
        if self._trusts("dw", plan.tile):
            self._dw(dy, x, dw, db, g, plan)
        else:
            self.plain.dw(dy, x, dw, db, g)

    def _aligned(self, *arrays: DeviceArray) -> bool:
        return all(array.address % 16 == 0 for array in arrays if array.dtype == self.real.dtype)

    # ---- The safety net ----

    def difference(self, direction: Direction, tile: Tiling) -> float:
        """The largest relative difference between a variant, split or not, and the plain kernel.

        If the variant gives NaN, so does this.
        """
        trial = Trial.random(self.gpu, self.real, window_for(direction, tile))
        expected = trial.run(self.plain, direction)
        self._on_trial = True
        try:
            runs = [trial.run(self, direction, Plan(tile, splits)) for splits in (1, 2)]
        finally:
            self._on_trial = False
        pairs = (pair for found in runs for pair in zip(found, expected, strict=True))
        return float(np.max([np.abs(a - b).max() / np.abs(b).max() for a, b in pairs]))

    def _trusts(self, direction: Direction, tile: Tiling) -> bool:
        if self._on_trial or not self.gpu.device.safety_net:
            return True
        if self.gpu.launch.dry_run:  # the check comes in the real run, and needs these files
            self.gpu.launch.want("conv_plain", self.real.constants)
            self.gpu.launch.want("conv_finish", self.real.constants)
            return True
        variant = f"tuned convolution kernel ({self.real.name} {direction} {tile.name})"
        return safety_net.passes(self.gpu.device, variant, lambda: self.difference(direction, tile))

    # ---- What each kind of core supplies ----

    @abstractmethod
    def tiles(self, direction: Direction) -> tuple[Tiling, ...]:
        """Every variant of that direction's kernel on this device."""

    @abstractmethod
    def plans(self, direction: Direction, g: Window, aligned: bool = True) -> tuple[Plan, ...]:
        """Plans worth timing for a problem. `aligned`: its arrays start at multiples of 16."""

    @abstractmethod
    def plan(self, direction: Direction, g: Window, aligned: bool = True) -> Plan:
        """The one of them that is used."""

    @abstractmethod
    def _forward(
        self,
        x: DeviceArray,
        w: DeviceArray,
        b: DeviceArray | None,
        g: Window,
        relu: bool,
        statistics: bool,
        plan: Plan,
    ) -> Forward: ...

    @abstractmethod
    def _dx(self, dy: DeviceArray, w: DeviceArray, g: Window, plan: Plan) -> DeviceArray: ...

    @abstractmethod
    def _dw(
        self,
        dy: DeviceArray,
        x: DeviceArray,
        dw: DeviceArray,
        db: DeviceArray | None,
        g: Window,
        plan: Plan,
    ) -> None: ...

    # ---- The second pass (conv_finish.cu) ----

    def _finish(
        self,
        partials: DeviceArray,
        y: DeviceArray,
        b: DeviceArray | None = None,
        relu: bool = False,
        statistics: bool = False,
    ) -> DeviceArray | None:
        """Adds up partials (splits, …) into y through the epilogue, and returns the statistics."""
        rows, columns = prod(y.shape[:-1]), y.shape[-1]
        parts = min(ceil_div(rows, 32), MAX_PARTS)
        sums = self.gpu.empty((parts, 2, columns), np.float32) if statistics else None
        self.gpu.launch(
            "conv_finish.finish",
            Grid((ceil_div(columns, 64), parts, 1), (BLOCK, 1, 1)),
            *(partials, b, y, sums, len(partials), rows, columns, relu),
            constants=self.real.constants,
        )
        return sums


def _expect(*pairs: tuple[DeviceArray | None, Shape]) -> None:
    """A kernel trusts the Window, and would run off the end of an array that is too small."""
    for array, shape in pairs:
        if array is not None and array.size != prod(shape):
            raise ValueError(f"expected an array of shape {shape}, got {array.shape}")
