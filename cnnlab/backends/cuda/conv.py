"""Convolution and dense layers, as tiled matrix products.

          rows      columns   depth
forward   N·P·Q     K         R·S·C
dx        N·H·W     C         R·S·K
dw        K         R·S·C     N·P·Q
"""

from math import prod
from typing import Any, NamedTuple

from cnnlab.backends.base import Shape
from cnnlab.backends.cuda.array import DeviceArray
from cnnlab.backends.cuda.grids import ceil_div, down_columns, whole_columns
from cnnlab.backends.cuda.memory import MemoryOps
from cnnlab.backends.cuda.tiles import Plan, Product, choose_plan
from cnnlab.backends.cuda.window import Window
from cnnlab.backends.geometry import Geometry

_ONE_CELL = Geometry((1, 1), (1, 1), (1, 1), (0, 0), (1, 1))
"""A dense layer is a 1×1 convolution of a 1×1 map."""


class PhaseSize(NamedTuple):
    """See conv_dx.cu."""

    cells_down: int
    cells_across: int
    taps_across: int


class ConvOps(MemoryOps):
    def conv(
        self, x: DeviceArray, w: DeviceArray, b: DeviceArray | None, geometry: Geometry
    ) -> DeviceArray:
        return self.tiled_forward(x, w, b, Window.of(geometry, len(x), x.shape[-1], len(w)))

    def conv_backward(
        self,
        dy: DeviceArray,
        x: DeviceArray,
        w: DeviceArray,
        geometry: Geometry,
        dw: DeviceArray | None,
        db: DeviceArray | None,
        need_dx: bool,
    ) -> DeviceArray | None:
        g = Window.of(geometry, len(x), x.shape[-1], len(w))
        if dw is not None:
            self.tiled_dw(dy, x, dw, g)
        if db is not None:
            self._bias_gradient(dy, db, g)
        return self.tiled_dx(dy, w, g) if need_dx else None

    def dense(self, x: DeviceArray, w: DeviceArray, b: DeviceArray | None) -> DeviceArray:
        return self.conv(x, w, b, _ONE_CELL).reshape(len(x), len(w))

    def dense_backward(
        self,
        dy: DeviceArray,
        x: DeviceArray,
        w: DeviceArray,
        dw: DeviceArray | None,
        db: DeviceArray | None,
        need_dx: bool,
    ) -> DeviceArray | None:
        dx = self.conv_backward(dy, x, w, _ONE_CELL, dw, db, need_dx)
        return None if dx is None else dx.reshape(x.shape)

    # ---- The three products. Only a test has a reason to dictate the plan. ----

    def tiled_forward(
        self,
        x: DeviceArray,
        w: DeviceArray,
        b: DeviceArray | None,
        g: Window,
        plan: Plan | None = None,
    ) -> DeviceArray:
        _expect((x, g.x_shape), (w, g.w_shape), (b, (g.K,)))
        y = self.empty(g.y_shape)
        product = Product(g.N * g.P * g.Q, g.K, g.R * g.S * g.C)
        self._multiply("conv_forward", product, plan, (x, w, b), y, g)
        return y

    def tiled_dx(
        self, dy: DeviceArray, w: DeviceArray, g: Window, plan: Plan | None = None
    ) -> DeviceArray:
        _expect((dy, g.y_shape), (w, g.w_shape))
        dx = self.empty(g.x_shape)
        down, across = ceil_div(g.H, g.stride_h), ceil_div(g.W, g.stride_w)
        size = PhaseSize(down, across, ceil_div(g.S, g.stride_w))
        taps = ceil_div(g.R, g.stride_h) * size.taps_across
        product = Product(g.N * down * across, g.C, taps * g.K, phases=g.stride_h * g.stride_w)
        self._multiply("conv_dx", product, plan, (dy, w), dx, g, size)
        return dx

    def tiled_dw(
        self, dy: DeviceArray, x: DeviceArray, dw: DeviceArray, g: Window, plan: Plan | None = None
    ) -> None:
        _expect((dy, g.y_shape), (x, g.x_shape), (dw, g.w_shape))
        product = Product(g.K, g.R * g.S * g.C, g.N * g.P * g.Q)
        self._multiply("conv_dw", product, plan, (dy, x), dw, g)

    def _multiply(
        self,
        kernel: str,
        product: Product,
        plan: Plan | None,
        inputs: tuple[DeviceArray | None, ...],
        result: DeviceArray,
        g: Window,
        *more: Any,
    ) -> None:
        if plan is None:
            aligned = all(array is None or array.address % 16 == 0 for array in (*inputs, result))
            vectors = aligned and g.C % 4 == 0 and g.K % 4 == 0
            plan = choose_plan(product, vectors, self.device.multiprocessors)
        shares = result if plan.splits == 1 else self.empty((plan.splits, result.size))
        self.launch(
            f"{kernel}.{kernel}",
            plan.grid(product),
            *(*inputs, shares, g, *more),
            constants=plan.tile.constants,
            alignment=4 * plan.tile.vector,
        )
        if plan.splits > 1:
            self._add_rows(shares, result)

    # ---- Sums ----

    def _bias_gradient(self, dy: DeviceArray, db: DeviceArray, g: Window) -> None:
        """db = Σ dy over all pixels. A long sum has two stages, so that many blocks share it."""
        _expect((dy, g.y_shape), (db, (g.K,)))
        pixels = g.N * g.P * g.Q
        rows = dy.reshape(pixels, g.K)
        if pixels > 1024:
            grid = down_columns(pixels, g.K)
            rows = self.empty((grid.blocks[1], g.K))
            self.launch("sums.column_sums", grid, dy, rows, pixels, g.K)
        self._add_rows(rows, db)

    def _add_rows(self, matrix: DeviceArray, total: DeviceArray) -> None:
        self.launch("sums.column_sums", whole_columns(*matrix.shape), matrix, total, *matrix.shape)


def _expect(*pairs: tuple[DeviceArray | None, Shape]) -> None:
    """A kernel trusts the Window, and would run off the end of an array that is too small."""
    for array, shape in pairs:
        if array is not None and array.size != prod(shape):
            raise ValueError(f"expected an array of shape {shape}, got {array.shape}")
