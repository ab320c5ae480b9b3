"""How a product on tensor cores (kernels/conv/mma.cuh) is cut up among blocks.

The plan follows from the product's shape and the GPU's size, never from a timing, so a run adds
in the same order every time.
"""

from functools import lru_cache
from typing import NamedTuple

from cnnlab.backends.cuda.conv.tiles import Plan, Product
from cnnlab.backends.cuda.conv.trial import Direction
from cnnlab.backends.cuda.runtime.grids import WARP, ceil_div
from cnnlab.backends.cuda.runtime.real import Constants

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
        narrow = "A" * self.narrow_a + "B" * self.narrow_b
        return f"{self.rows}x{self.columns}" + (f" narrow {narrow}" if narrow else "")

    @property
    def multiple(self) -> int:
        return 1 if self.narrow_a and self.narrow_b else CHUNK


HUGE = MmaTile(256, 128, 4, 2, resident=1)
LARGE = MmaTile(128, 128, 2, 2, resident=2)
TALL = MmaTile(128, 64, 2, 2, resident=3)
FLAT = MmaTile(64, 128, 2, 2, resident=3)
SMALL = MmaTile(64, 64, 2, 2, resident=4)


def _narrow(tile: MmaTile, a: bool = True) -> MmaTile:
    return tile._replace(narrow_a=a, narrow_b=True)


# Each variant costs compile time at a cold start, so a direction has only those that it needs.
# The first layer's dw has a narrow x, but a large dy that is worth copying 16 bytes at a time.
_TILES: dict[Direction, tuple[MmaTile, ...]] = {
    "forward": (HUGE, LARGE, TALL, _narrow(TALL)),
    "dx": (HUGE, LARGE, TALL, _narrow(SMALL)),
    "dw": (HUGE, LARGE, FLAT, _narrow(SMALL, a=False), _narrow(SMALL)),
}


class Card(NamedTuple):
    """What a plan needs to know of a Device."""

    capability: tuple[int, int]
    multiprocessors: int
    shared_limit: int


@lru_cache(maxsize=64)
def tiles_for(direction: Direction, card: Card) -> tuple[MmaTile, ...]:
    tiles = _TILES[direction]
    if card.capability < (8, 0):
        # With no asynchronous copy, the slabs on their way wait in registers instead of a third
        # stage. That leaves no room for the sums of the larger tiles.
        small = (tile for tile in tiles if tile not in (HUGE, LARGE))
        tiles = tuple(tile._replace(stages=2, resident=2) for tile in small)
    return tuple(tile for tile in tiles if tile.shared <= card.shared_limit)


@lru_cache(maxsize=1024)
def ranked_plans(
    direction: Direction, product: Product, narrow_a: bool, narrow_b: bool, card: Card
) -> tuple[Plan, ...]:
    """For each suitable tile, its best split and a few others. The most promising is first."""
    able = [
        tile
        for tile in tiles_for(direction, card)
        if tile.narrow_a >= narrow_a and tile.narrow_b >= narrow_b
    ]
    fewest = min(tile.narrow_a + tile.narrow_b for tile in able)
    costs = {}
    for tile in (tile for tile in able if tile.narrow_a + tile.narrow_b == fewest):
        cost = {
            splits: _cost(product, tile, splits, card) for splits in _splits(product, tile, card)
        }
        best = min(cost, key=cost.__getitem__)
        for wanted in (best, 1, best / 2, best * 2):
            splits = min(cost, key=lambda splits: abs(splits - wanted))
            costs[Plan(tile, splits)] = cost[splits]
    return tuple(sorted(costs, key=costs.__getitem__))


def _splits(product: Product, tile: MmaTile, card: Card) -> list[int]:
    """Those that leave no block idle, up to four waves of blocks, so the partials stay small."""
    steps = max(ceil_div(product.depth, STEP), 1)
    blocks = max(product.tiles(tile) * product.phases, 1)
    most = min(steps, max(4 * card.multiprocessors * tile.resident // blocks, 1))
    return sorted({ceil_div(steps, ceil_div(steps, splits)) for splits in range(1, most + 1)})


# Guesses at a multiprocessor's pace, in clock cycles. They affect only the speed.
_PRODUCTS_A_CYCLE = 1300
_SLAB_BYTES_A_CYCLE = 64
_STORED_SUMS_A_CYCLE = 12
_PARTIAL_BYTES_A_CYCLE = 20
_FIRST_SLAB = 1500  # the wait for it
_WIDE_STEP, _NARROW_STEP = 500, 2500  # the least that a step takes, waiting for memory
_SECOND_LAUNCH = 6000
_ALONE = 1.25  # how much slower four warps are, with no others to fill their pauses
_WORTH_COMPILING = 10_000  # what HUGE must save, as one more variant slows a cold start


def _cost(product: Product, tile: MmaTile, splits: int, card: Card) -> float:
    """The cycles of the busiest multiprocessor.

    A larger tile copies less for each product, and a smaller one or a split fills more of the chip.
    """
    blocks = ceil_div(product.tiles(tile) * product.phases * splits, card.multiprocessors)
    waves = ceil_div(blocks, min(tile.resident, card.shared_limit // tile.shared))
    steps = ceil_div(ceil_div(product.depth, STEP), splits)
    area, slab_bytes = tile.rows * tile.columns, tile.shared / tile.stages

    work = area * STEP / _PRODUCTS_A_CYCLE + slab_bytes / _SLAB_BYTES_A_CYCLE
    if blocks * tile.threads <= 4 * WARP * waves:
        work *= _ALONE
    wait = _NARROW_STEP if tile.narrow_b else _WIDE_STEP
    cycles = steps * max(blocks * work, waves * wait)
    cycles += waves * _FIRST_SLAB + blocks * area / _STORED_SUMS_A_CYCLE
    if splits > 1:  # the partials are written, and read again
        traffic = 2 * 4 * splits * product.rows * product.columns * product.phases
        cycles += _SECOND_LAUNCH + traffic / (_PARTIAL_BYTES_A_CYCLE * card.multiprocessors)
    return cycles + (_WORTH_COMPILING if tile == HUGE else 0)
