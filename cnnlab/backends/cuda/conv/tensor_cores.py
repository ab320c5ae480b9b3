"""The three products of convolution in 16 bits, on tensor cores. mma.cuh explains them.

A rule picks a plan from the shapes and the card, by a model of what each would cost. The model
knows each family's rate of multiply-adds, but its other constants are reasoned guesses. tuning.py
may time other plans.
"""

from collections.abc import Hashable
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
    band_of,
    count_tiles,
    is_worth_skipping,
    product_of,
    suits,
)
from cnnlab.backends.cuda.conv.split_k import MAX_PARTS, Gradients, finish_forward, fold
from cnnlab.backends.cuda.conv.verification import Forward
from cnnlab.backends.cuda.runtime.device import Device, DeviceArray
from cnnlab.backends.cuda.runtime.gpu import WARP, Gpu, ceil_div
from cnnlab.backends.cuda.runtime.precision import Constants
from cnnlab.backends.geometry import Window


class Card(NamedTuple):
    capability: tuple[int, int]
    multiprocessors: int
    shared_limit: int
    is_geforce: bool = False

    @classmethod
    def of(cls, device: Device) -> "Card":
        is_geforce = "GeForce" in device.name
        return cls(device.capability, device.multiprocessors, device.shared_limit, is_geforce)

    @property
    def is_large(self) -> bool:
        """An A100, an H100 or a successor: they have more shared memory, and faster memory."""
        return self.shared_limit >= 144 * 1024

    @property
    def products_a_cycle(self) -> int:
        """The multiply-adds of a multiprocessor's tensor cores, with sums in float32."""
        if not self.is_large:
            return 256 if self.is_geforce else 512  # a GeForce's run at half the rate
        # From the H100 on, the full 2,048 take instructions that our kernels do not use.
        return 1024 if self.capability < (9, 0) else 1300

    def blocks_that_fit(self, shared: int) -> int:
        """On a multiprocessor, if each takes that many bytes of shared memory."""
        reserved = 1024 if self.capability >= (8, 0) else 0  # by CUDA, for each block
        return (self.shared_limit + reserved) // (shared + reserved)


# ---- How a product is cut up among blocks (kernels/cuda/conv/mma.cuh) ----

STEP = 64  # as in slabs.cuh
CHUNK = 8


class MmaTile(NamedTuple):
    """A block's part of the result. mma.cuh explains the fields."""

    rows: int
    columns: int
    warps_down: int
    warps_across: int
    resident: int
    stages: int = 3
    narrow_a: bool = False
    narrow_b: bool = False
    skipping: bool = False

    @property
    def threads(self) -> int:
        return self.warps_down * self.warps_across * WARP

    @property
    def shared(self) -> int:
        """Bytes of shared memory."""
        return self.stages * (self.rows + self.columns) * STEP * 2

    @property
    def constants(self) -> Constants:
        names = ("TILE_ROWS", "TILE_COLUMNS", *(field.upper() for field in self._fields[2:]))
        return tuple(zip(names, map(int, self), strict=True))

    @property
    def name(self) -> str:
        size = f"{self.rows}x{self.columns}"
        narrow = ("A" if self.narrow_a else "") + ("B" if self.narrow_b else "")
        if narrow:
            return f"{size} narrow {narrow}"
        return f"{size} skipping" if self.skipping else size

    @property
    def multiple(self) -> int:
        return 1 if self.narrow_a and self.narrow_b else CHUNK


HUGE = MmaTile(256, 128, 4, 2, resident=1)
LARGE = MmaTile(128, 128, 2, 2, resident=2)
TALL = MmaTile(128, 64, 2, 2, resident=3)
FLAT = MmaTile(64, 128, 2, 2, resident=3)
SMALL = MmaTile(64, 64, 2, 2, resident=4)


def fitted(tile: MmaTile, card: Card) -> MmaTile:
    """The tile in a form that keeps at least 8 warps on each of the card's multiprocessors.

    With fewer, the tensor cores stand idle whenever a warp waits. Where shared memory is short, a
    tile gives up a stage so that a second block fits, or else it has 8 warps by itself.
    """
    if card.is_large and card.blocks_that_fit(tile.shared) * tile.threads >= 8 * WARP:
        return tile
    # Before sm_80 there is no asynchronous copy, and a slab on its way waits in registers instead.
    stages = [3, 2] if card.capability >= (8, 0) else [2]
    forms = [tile._replace(stages=count) for count in stages]
    for form in forms:
        if card.blocks_that_fit(form.shared) >= 2:
            return form._replace(resident=2)
    down, across = (4, 2) if tile.rows > tile.columns else (2, 4)
    return forms[0]._replace(warps_down=down, warps_across=across, resident=1)


@lru_cache(maxsize=64)
def tiles_for(direction: Direction, card: Card) -> tuple[MmaTile, ...]:
    """Each variant costs compile time at a cold start, so a direction has only those it needs."""
    oblong = FLAT if direction == "dw" else TALL
    tiles = [HUGE] if card.is_large else []
    tiles += [LARGE, oblong, SMALL]
    tiles += [tile._replace(skipping=True) for tile in (LARGE, oblong)]
    if direction == "dw":  # a narrow x may have a large dy, worth copying 16 bytes at a time
        tiles.append(SMALL._replace(narrow_b=True))
    tiles.append(SMALL._replace(narrow_a=True, narrow_b=True))
    return tuple(fitted(tile, card) for tile in tiles)


def narrow_matrices(problem: Problem) -> tuple[bool, bool]:
    """Whether the channels of A's tensor, and of B's, do not come in whole, aligned chunks."""
    direction, g, _, aligned = problem
    a = g.C if direction == "forward" else g.K
    return a % CHUNK != 0 or not aligned, g.C % CHUNK != 0 or not aligned


@lru_cache(maxsize=1024)
def ranked_plans(problem: Problem, card: Card) -> tuple[Plan, ...]:
    """For each suitable tile, its best split and a few others. The most promising is first."""
    narrow_a, narrow_b = narrow_matrices(problem)
    able = [
        tile
        for tile in tiles_for(problem.direction, card)
        if tile.narrow_a >= narrow_a and tile.narrow_b >= narrow_b
        if suits(tile, problem.direction, problem.g)
        if not tile.skipping or is_worth_skipping(problem)
    ]
    fewest = min(tile.narrow_a + tile.narrow_b for tile in able)
    costs = {}
    for tile in (tile for tile in able if tile.narrow_a + tile.narrow_b == fewest):
        product = product_of(problem.direction, problem.g, tile.skipping)
        cost = {n: cycles(product, tile, n, card) for n in _splits(product, tile, card)}
        best = min(cost, key=cost.__getitem__)
        for wanted in (best, 1, best / 2, best * 2):
            splits = min(cost, key=lambda splits: abs(splits - wanted))
            costs[Plan(tile, splits)] = cost[splits]
    return tuple(sorted(costs, key=costs.__getitem__))


def _splits(product: Product, tile: MmaTile, card: Card) -> list[int]:
    """Those that leave no block idle, up to four waves of blocks, so the partials stay small."""
    steps = max(ceil_div(product.depth, STEP), 1)
    blocks = max(count_tiles(product, tile) * product.phases, 1)
    most = min(steps, max(4 * card.multiprocessors * tile.resident // blocks, 1))
    return sorted({ceil_div(steps, ceil_div(steps, splits)) for splits in range(1, most + 1)})


# Guesses at a multiprocessor's pace, in clock cycles. They affect only the speed.
_SLAB_BYTES_A_CYCLE = 64
_STORED_SUMS_A_CYCLE = 12
_PARTIAL_BYTES_A_CYCLE = {True: 20, False: 8}  # on a large card, and on another
_FIRST_SLAB = 1500  # the wait for it
_WIDE_STEP = 500  # the least that a step takes, waiting for memory
_NARROW_STEP = 2500  # the same, if B is narrow
_SECOND_LAUNCH = 6000
_ALONE = 1.25  # how much slower four warps are, with no others to fill their pauses
_WORTH_COMPILING = 10_000  # what a rare tile must save, as one more variant slows a cold start


def cycles(product: Product, tile: MmaTile, splits: int, card: Card) -> float:
    """Those of the busiest multiprocessor.

    A larger tile copies less for each product, and a smaller one or a split fills more of the chip.
    """
    blocks = ceil_div(count_tiles(product, tile) * product.phases * splits, card.multiprocessors)
    waves = ceil_div(blocks, min(tile.resident, card.blocks_that_fit(tile.shared)))
    steps = ceil_div(ceil_div(product.depth, STEP), splits)
    area = tile.rows * tile.columns
    slab_bytes = tile.shared / tile.stages

    work = area * STEP / card.products_a_cycle + slab_bytes / _SLAB_BYTES_A_CYCLE
    if blocks * tile.threads <= 4 * WARP * waves:
        work *= _ALONE
    wait = _NARROW_STEP if tile.narrow_b else _WIDE_STEP
    # One of its blocks is of the deepest kind, and the others are of average depth.
    deep_blocks, deep_waves = (1 + (count - 1) * product.mean_share for count in (blocks, waves))
    total = steps * max(deep_blocks * work, deep_waves * wait)
    total += waves * _FIRST_SLAB + blocks * area / _STORED_SUMS_A_CYCLE
    if splits > 1:  # the partials are written, and read again
        traffic = 2 * 4 * splits * product.rows * product.columns * product.phases
        rate = _PARTIAL_BYTES_A_CYCLE[card.is_large] * card.multiprocessors
        total += _SECOND_LAUNCH + traffic / rate
    return total + (_WORTH_COMPILING if tile[:2] in (HUGE[:2], SMALL[:2]) else 0)


# ---- The launches ----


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
        order = super().order_of_sums(problem, plan)
        tile = plan.tile
        if problem.direction == "forward" and problem.sums and plan.splits == 1:
            return order, tile.rows, tile.threads // tile.columns  # how its epilogue sums the rows
        return order

    def _forward(
        self,
        x: DeviceArray,
        w: DeviceArray,
        g: Window,
        epilogue: Epilogue,
        plan: Plan,
    ) -> Forward:
        y = self.gpu.empty(g.y_shape, self.real.dtype)
        if plan.splits > 1:
            partials = self._floats(plan.splits, y.size)
            self._multiply("forward", plan, g, x, w, *BARE.arguments, y, None, partials, g)
            return y, finish_forward(self.gpu, partials, y, epilogue)
        product = product_of("forward", g, plan.tile.skipping)
        parts = ceil_div(product.rows, plan.tile.rows) * product.phases
        sums = self._floats(parts, 2, g.K) if epilogue.statistics else None
        self._multiply("forward", plan, g, x, w, *epilogue.arguments, y, sums, None, g)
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
        dx = self.gpu.empty_real(g.x_shape)
        partials = None
        if plan.splits > 1:
            partials = self._floats(plan.splits, dx.size)
            later.dx = (partials, dx)
            later.plus = plus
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
        narrow = (tile.narrow_a, tile.narrow_b)
        needed = narrow_matrices(Problem(direction, g))
        for array, gathers, must in zip(arguments[:2], narrow, needed, strict=True):
            if not gathers and (must or array.address % 16):
                raise ValueError(f"{tile.name} cannot read {array.shape} in 16-byte chunks")
        kernel = f"mma_{direction}.mma_{direction}"
        grid = plan.grid(direction, g)
        arguments += (band_of(direction, g),)
        self.gpu.launch(kernel, grid, *arguments, constants=tile.constants, shared=tile.shared)

    def _floats(self, *shape: int) -> DeviceArray:
        return self.gpu.empty(shape, np.float32)
