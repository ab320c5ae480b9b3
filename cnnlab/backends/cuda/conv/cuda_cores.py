"""The three products of convolution in float32, on the GPU's ordinary cores (matmul.cuh)."""

from typing import Any

import numpy as np

from cnnlab.backends.cuda.conv.card import CYCLES_A_SECOND
from cnnlab.backends.cuda.conv.implicit_gemm import ImplicitGemm
from cnnlab.backends.cuda.conv.plain import Forward
from cnnlab.backends.cuda.conv.problem import Direction, PhaseSize, Problem, band_of, product_of
from cnnlab.backends.cuda.conv.split_k import Gradients, finish_forward
from cnnlab.backends.cuda.conv.tiles import TILES, Plan, Tiling, choose_plan, choose_splits, suits
from cnnlab.backends.cuda.runtime.array import DeviceArray
from cnnlab.backends.cuda.runtime.grids import down_columns
from cnnlab.backends.cuda.runtime.window import Window


class CudaCores(ImplicitGemm):
    @property
    def products_a_second(self) -> float:
        return 128 * self.gpu.device.multiprocessors * CYCLES_A_SECOND

    def tiles(self, direction: Direction) -> tuple[Tiling, ...]:
        return TILES

    def plans(self, problem: Problem) -> tuple[Plan, ...]:
        direction, g, _, aligned = problem
        product, size = product_of(direction, g), self.gpu.device.multiprocessors
        vectors = aligned and g.C % 4 == 0 and g.K % 4 == 0
        able = tuple(tile for tile in TILES if suits(tile, direction, g))
        rule = choose_plan(product, vectors, size, able)
        others = (tile for tile in able if (tile.vector == 4) == vectors and tile != rule.tile)
        return rule, *(Plan(tile, choose_splits(product, tile, size)) for tile in others)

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
        return y, finish_forward(self.gpu, partials, y, None, relu, statistics)

    def _dx(
        self,
        dy: DeviceArray,
        w: DeviceArray,
        g: Window,
        later: Gradients,
        plus: DeviceArray | None,
        plan: Plan,
    ) -> DeviceArray:
        dx = self.gpu.empty(g.x_shape, np.float32)
        partials = self._multiply("dx", plan, (dy, w), dx, g, PhaseSize.of(g))
        if plan.splits > 1 or plus is not None:
            later.dx, later.plus = (partials, dx), plus
        return dx

    def _dw(
        self,
        dy: DeviceArray,
        x: DeviceArray,
        dw: DeviceArray,
        db: DeviceArray | None,
        g: Window,
        later: Gradients,
        plan: Plan,
    ) -> None:
        partials = self._multiply("dw", plan, (dy, x), dw, g)
        if plan.splits > 1:
            later.dw = partials, dw
        if db is not None:
            later.db = self._bias_partials(dy.reshape(g.N * g.P * g.Q, g.K)), db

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
            plan.grid(direction, g),
            *(*inputs, partials, g, *more, band_of(direction, g)),
            constants=plan.tile.constants,
            alignment=4 * plan.tile.multiple,
        )
        return partials

    def _bias_partials(self, rows: DeviceArray) -> DeviceArray:
        """db = Σ dy over all pixels, so dy's rows are its partials. Many are first made few."""
        if len(rows) <= 1024:
            return rows
        grid = down_columns(*rows.shape)
        fewer = self.gpu.empty((grid.blocks[1], rows.shape[1]), np.float32)
        self.gpu.launch("sums.column_sums", grid, rows, fewer, *rows.shape)
        return fewer
