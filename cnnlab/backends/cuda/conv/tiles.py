"""How a matrix product (kernels/cuda/conv/matmul.cuh) is cut up among blocks.

The rule here picks a plan from the product's shape and the GPU's size. tuning.py may time others.
"""

from functools import lru_cache
from typing import NamedTuple, Protocol

from cnnlab.backends.cuda.conv import bands
from cnnlab.backends.cuda.conv.problem import Direction, Product, can_skip, product_of
from cnnlab.backends.cuda.runtime.grids import Grid, ceil_div
from cnnlab.backends.cuda.runtime.real import Constants
from cnnlab.backends.cuda.runtime.window import Window

STEP = 8  # as in matmul.cuh
THREAD_ROWS = 8

# Guesses at costs, in steps of the main loop. They affect only the speed.
_START_AND_FINISH = 8  # of each block
_SECOND_PASS = 8


class Tiling(Protocol):
    """A variant of a tuned kernel: a Tile from here, or an MmaTile from mma_tiles.py."""

    @property
    def rows(self) -> int: ...
    @property
    def columns(self) -> int: ...
    @property
    def threads(self) -> int: ...
    @property
    def constants(self) -> Constants: ...
    @property
    def name(self) -> str: ...
    @property
    def multiple(self) -> int:
        """The tile takes any problem whose channel counts are multiples of this."""

    @property
    def skipping(self) -> bool:
        """Whether it leaves out the products with padding (skipping.cuh)."""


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


class Plan(NamedTuple):
    tile: Tiling
    splits: int  # the depth is shared among this many blocks (split-K)

    @property
    def name(self) -> str:
        return f"{self.tile.name} /{self.splits}"

    def grid(self, direction: Direction, g: Window) -> Grid:
        product = product_of(direction, g, self.tile.skipping)
        blocks = (count_tiles(product, self.tile), product.phases, self.splits)
        return Grid(blocks, (self.tile.threads, 1, 1))


def suits(tile: Tiling, direction: Direction, g: Window) -> bool:
    """Whether the tile takes such a window. With groups, its lines must all share one band."""
    if tile.skipping:
        return can_skip(g)
    return g.groups == 1 or (tile.rows if direction == "dw" else tile.columns) == bands.LINES


def count_tiles(product: Product, tile: Tiling) -> int:
    """How many cover one result."""
    return ceil_div(product.rows, tile.rows) * ceil_div(product.columns, tile.columns)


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
