"""The three products of convolution in 16 bits, on tensor cores. See docs/tensor-cores.md."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from cnnlab.backends.cuda.conv.card import CYCLES_A_SECOND, Card
from cnnlab.backends.cuda.conv.implicit_gemm import ImplicitGemm
from cnnlab.backends.cuda.conv.mma_tiles import MmaTile, narrow_matrices, ranked_plans, tiles_for
from cnnlab.backends.cuda.conv.plain import MAX_PARTS, Forward
from cnnlab.backends.cuda.conv.problem import Direction, PhaseSize, Problem, band_of, product_of
from cnnlab.backends.cuda.conv.split_k import Gradients, finish_forward, fold
from cnnlab.backends.cuda.conv.tiles import Plan
from cnnlab.backends.cuda.runtime.array import DeviceArray
from cnnlab.backends.cuda.runtime.gpu import Gpu
from cnnlab.backends.cuda.runtime.grids import ceil_div
from cnnlab.backends.cuda.runtime.window import Window


class TensorCores(ImplicitGemm):
    def __init__(self, gpu: Gpu) -> None:
        super().__init__(gpu)
        self._card = Card.of(gpu.device)

    @property
    def products_a_second(self) -> float:
        return self._card.products_a_cycle * self._card.multiprocessors * CYCLES_A_SECOND

    def tiles(self, direction: Direction) -> tuple[MmaTile, ...]:
        return tiles_for(direction, self._card)

    def plans(self, problem: Problem) -> tuple[Plan, ...]:
        return ranked_plans(problem, self._card)

    def order_of_sums(self, problem: Problem, plan: Plan) -> Hashable:
        order, tile = super().order_of_sums(problem, plan), plan.tile
        if problem.direction == "forward" and problem.sums and plan.splits == 1:
            return order, tile.rows, tile.threads // tile.columns  # how its epilogue sums the rows
        return order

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
        y = self.gpu.empty(g.y_shape, self.real.dtype)
        if plan.splits > 1:
            partials = self._floats(plan.splits, y.size)
            self._multiply("forward", plan, g, x, w, None, y, None, partials, g, False)
            return y, finish_forward(self.gpu, partials, y, b, relu, statistics)
        product = product_of("forward", g, plan.tile.skipping)
        parts = ceil_div(product.rows, plan.tile.rows) * product.phases
        sums = self._floats(parts, 2, g.K) if statistics else None
        self._multiply("forward", plan, g, x, w, b, y, sums, None, g, relu)
        if sums is not None and (parts > MAX_PARTS or self._on_trial):
            sums = fold(self.gpu, sums)
        return y, sums

    def _dx(
        self,
        dy: DeviceArray,
        w: DeviceArray,
        g: Window,
        later: Gradients,
        plus: DeviceArray | None,
        plan: Plan,
    ) -> DeviceArray:
        dx, partials = self.gpu.empty_real(g.x_shape), None
        if plan.splits > 1:
            partials = self._floats(plan.splits, dx.size)
            later.dx, later.plus = (partials, dx), plus
        self._multiply("dx", plan, g, dy, w, plus, dx, partials, g, PhaseSize.of(g))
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
        if plan.tile.skipping and db is not None:
            raise ValueError(f"the tile {plan.tile.name} cannot give db")
        if plan.splits > 1:
            dw, db = later.split(self.gpu, plan.splits, dw, db)
        self._multiply("dw", plan, g, dy, x, dw, db, g, max(g.N, 1))

    def _multiply(self, direction: Direction, plan: Plan, g: Window, *arguments: Any) -> None:
        """The first two arguments are the tensors of A and B."""
        tile = plan.tile
        if not isinstance(tile, MmaTile):
            raise ValueError(f"the plan {plan.name} does not suit {g} on tensor cores")
        narrow, needed = (tile.narrow_a, tile.narrow_b), narrow_matrices(Problem(direction, g))
        for array, gathers, must in zip(arguments[:2], narrow, needed, strict=True):
            if not gathers and (must or array.address % 16):
                raise ValueError(f"{tile.name} cannot read {array.shape} in 16-byte chunks")
        kernel, grid = f"mma_{direction}.mma_{direction}", plan.grid(direction, g)
        arguments += (band_of(direction, g),)
        self.gpu.launch(kernel, grid, *arguments, constants=tile.constants, shared=tile.shared)

    def _floats(self, *shape: int) -> DeviceArray:
        return self.gpu.empty(shape, np.float32)
