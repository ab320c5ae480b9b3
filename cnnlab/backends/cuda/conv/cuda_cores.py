"""The three products of convolution in float32, on the GPU's ordinary cores (matmul.cuh).

A rule picks a plan from the product's shape and the GPU's size. tuning.py may time others.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from cnnlab.backends.cuda.conv.implicit_gemm import CYCLES_A_SECOND, ImplicitGemm
from cnnlab.backends.cuda.conv.problem import (
    BARE,
    Direction,
    Epilogue,
    PhaseSize,
    Plan,
    Problem,
    Product,
    Tiling,
    band_of,
    count_tiles,
    product_of,
    suits,
)
from cnnlab.backends.cuda.conv.split_k import Gradients, finish_forward
from cnnlab.backends.cuda.conv.verification import Forward
from cnnlab.backends.cuda.runtime.device import DeviceArray
from cnnlab.backends.cuda.runtime.gpu import ceil_div, down_columns
from cnnlab.backends.cuda.runtime.precision import Constants
from cnnlab.backends.geometry import Window

# ---- How a product is cut up among blocks ----

STEP = 8  # as in matmul.cuh
THREAD_ROWS = 8

# Guesses at costs, in steps of the main loop. They affect only the speed.
_START_AND_FINISH = 8  # of each block
_SECOND_PASS = 8


class Tile(NamedTuple):
    """A block's part of the result. matmul.cuh explains the fields."""

    rows: int
    columns: int
    thread_columns: int
    vector: int
    resident: int

    @property
    def threads(self) -> int:
        return (self.rows // THREAD_ROWS) * (self.columns // self.thread_columns)

    @property
    def constants(self) -> Constants:
        names = ("TILE_ROWS", "TILE_COLUMNS", "THREAD_COLUMNS", "VECTOR", "RESIDENT")
        return tuple(zip(names, self, strict=True))

    @property
    def name(self) -> str:
        return f"{self.rows}x{self.columns}" + (" scalar" if self.vector == 1 else "")

    @property
    def multiple(self) -> int:
        return self.vector

    @property
    def skipping(self) -> bool:
        return False


LARGE = Tile(128, 128, thread_columns=16, vector=4, resident=2)
TALL = Tile(128, 64, thread_columns=8, vector=4, resident=3)
SMALL = Tile(64, 64, thread_columns=4, vector=4, resident=4)
SCALAR = Tile(64, 64, thread_columns=4, vector=1, resident=4)  # for any number of channels
TILES = (LARGE, TALL, SMALL, SCALAR)


@lru_cache(maxsize=1024)
def choose_plan(
    product: Product, vectors: bool, multiprocessors: int, tiles: tuple[Tile, ...] = TILES
) -> Plan:
    """`vectors` says whether the tensors can be read 16 bytes at a time."""
    tile = _choose_tile(product, tiles) if vectors else SCALAR
    return Plan(tile, choose_splits(product, tile, multiprocessors))


def _choose_tile(product: Product, tiles: tuple[Tile, ...]) -> Tile:
    """The largest, as it reuses values most, unless much more of it hangs over the edge."""

    def area(tile: Tile) -> int:
        return count_tiles(product, tile) * tile.rows * tile.columns

    return next(tile for tile in tiles if area(tile) <= 1.15 * area(SMALL))


def choose_splits(product: Product, tile: Tile, multiprocessors: int) -> int:
    """Blocks run in waves, and a wave that is half empty takes about as long as a full one.

    Splitting the depth gives more and shorter blocks, which fill the waves better. Going no
    further than four waves keeps the partial results small.
    """
    wave = multiprocessors * tile.resident
    blocks = max(count_tiles(product, tile) * product.phases, 1)
    steps = ceil_div(product.depth, STEP)

    def cost(splits: int) -> int:
        waves = ceil_div(blocks * splits, wave)
        each = ceil_div(steps, splits) + _START_AND_FINISH
        return waves * each + (_SECOND_PASS if splits > 1 else 0)

    most = min(4 * wave // blocks, steps // _START_AND_FINISH)
    return min(range(1, max(most, 1) + 1), key=cost)


# ---- The launches ----


class CudaCores(ImplicitGemm):
    @property
    def products_a_second(self) -> float:
        return 128 * self.gpu.device.multiprocessors * CYCLES_A_SECOND

    def tiles(self, direction: Direction) -> tuple[Tiling, ...]:
        return TILES

    def plans(self, problem: Problem) -> tuple[Plan, ...]:
        direction, g, _, aligned = problem
        product = product_of(direction, g)
        size = self.gpu.device.multiprocessors
        vectors = aligned and g.C % 4 == 0 and g.K % 4 == 0
        able = tuple(tile for tile in TILES if suits(tile, direction, g))
        rule = choose_plan(product, vectors, size, able)
        others = (tile for tile in able if (tile.vector == 4) == vectors and tile != rule.tile)
        return rule, *(Plan(tile, choose_splits(product, tile, size)) for tile in others)

    def _forward(
        self,
        x: DeviceArray,
        w: DeviceArray,
        g: Window,
        epilogue: Epilogue,
        plan: Plan,
    ) -> Forward:
        y = self.gpu.empty(g.y_shape, np.float32)
        if plan.splits == 1 and not epilogue.statistics:
            self._multiply("forward", plan, (x, w, *epilogue.arguments), y, g)
            return y, None
        partials = self._multiply("forward", plan, (x, w, *BARE.arguments), y, g)
        return y, finish_forward(self.gpu, partials, y, epilogue)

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
            later.dx = (partials, dx)
            later.plus = plus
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
        inputs: tuple[Any, ...],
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
