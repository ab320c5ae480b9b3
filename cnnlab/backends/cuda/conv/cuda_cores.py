"""The three products of convolution in float32, on the GPU's ordinary cores (matmul.cuh)."""

from typing import Any

import numpy as np

from cnnlab.backends.cuda.conv.implicit_gemm import ImplicitGemm, PhaseSize, product_of
from cnnlab.backends.cuda.conv.plain import Forward
from cnnlab.backends.cuda.conv.tiles import TILES, Plan, Tiling, choose_plan, choose_splits
from cnnlab.backends.cuda.conv.trial import Direction
from cnnlab.backends.cuda.runtime.array import DeviceArray
from cnnlab.backends.cuda.runtime.gpu import Gpu
from cnnlab.backends.cuda.runtime.grids import Grid, down_columns, whole_columns
from cnnlab.backends.cuda.runtime.real import FP32
from cnnlab.backends.cuda.runtime.window import Window


class CudaCores(ImplicitGemm):
    def __init__(self, gpu: Gpu) -> None:
        super().__init__(gpu, FP32)

    def tiles(self, direction: Direction) -> tuple[Tiling, ...]:
        return TILES

    def plans(self, direction: Direction, g: Window, aligned: bool = True) -> tuple[Plan, ...]:
        product, size = product_of(direction, g), self.gpu.device.multiprocessors
        tiles = (tile for tile in TILES if (tile.vector == 4) == _vectors(g, aligned))
        return tuple(Plan(tile, choose_splits(product, tile, size)) for tile in tiles)

    def plan(self, direction: Direction, g: Window, aligned: bool = True) -> Plan:
        size = self.gpu.device.multiprocessors
        return choose_plan(product_of(direction, g), _vectors(g, aligned), size)

    def _forward(
        self,
        x: DeviceArray,
        w: DeviceArray,
        b: DeviceArray | None,
        g: Window,
        relu: bool,
        statistics: bool,
        plan: Plan,
    ) -> Forward:
        y = self.gpu.empty(g.y_shape, np.float32)
        partials = self._multiply("forward", plan, (x, w, b), y, g)
        if plan.splits == 1 and not relu and not statistics:
            return y, None
        return y, self._finish(partials, y, None, relu, statistics)

    def _dx(self, dy: DeviceArray, w: DeviceArray, g: Window, plan: Plan) -> DeviceArray:
        dx = self.gpu.empty(g.x_shape, np.float32)
        partials = self._multiply("dx", plan, (dy, w), dx, g, PhaseSize.of(g))
        if plan.splits > 1:
            self._finish(partials, dx)
        return dx

    def _dw(
        self,
        dy: DeviceArray,
        x: DeviceArray,
        dw: DeviceArray,
        db: DeviceArray | None,
        g: Window,
        plan: Plan,
    ) -> None:
        partials = self._multiply("dw", plan, (dy, x), dw, g)
        if plan.splits > 1:
            self._add_rows(partials, dw, whole_columns(*partials.shape))
        if db is not None:
            self._bias_gradient(dy.reshape(g.N * g.P * g.Q, g.K), db)

    def _multiply(
        self,
        direction: Direction,
        plan: Plan,
        inputs: tuple[DeviceArray | None, ...],
        result: DeviceArray,
        g: Window,
        *more: Any,
    ) -> DeviceArray:
        """The split-K partials (splits, size). With no split, they are a view of `result`."""
        shape = (plan.splits, result.size)
        partials = result.reshape(shape) if plan.splits == 1 else self.gpu.empty(shape, np.float32)
        self.gpu.launch(
            f"conv_{direction}.conv_{direction}",
            plan.grid(product_of(direction, g)),
            *(*inputs, partials, g, *more),
            constants=(*FP32.constants, *plan.tile.constants),
            alignment=4 * plan.tile.multiple,
        )
        return partials

    def _bias_gradient(self, rows: DeviceArray, db: DeviceArray) -> None:
        """db = Σ dy over all pixels. A long sum has two stages, so that many blocks share it."""
        if len(rows) > 1024:
            grid = down_columns(*rows.shape)
            partial = self.gpu.empty((grid.blocks[1], db.size), np.float32)
            self._add_rows(rows, partial, grid)
            rows = partial
        self._add_rows(rows, db, whole_columns(*rows.shape))

    def _add_rows(self, matrix: DeviceArray, sums: DeviceArray, grid: Grid) -> None:
        self.gpu.launch("sums.column_sums", grid, matrix, sums, *matrix.shape)


def _vectors(g: Window, aligned: bool) -> bool:
    return aligned and g.C % 4 == 0 and g.K % 4 == 0
