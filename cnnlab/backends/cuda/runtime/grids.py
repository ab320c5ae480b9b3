"""The ways in which kernels share out their work among threads."""

from functools import lru_cache
from typing import NamedTuple

from cnnlab.backends.cuda.runtime.device import Dim3

BLOCK = 256  # threads, as in common.cuh
WARP = 32
SLICE = 32  # channels, as in slices.cuh
_MOST_THREADS = 1024  # in a block
_ENOUGH_BLOCKS = 1024  # to fill the largest GPUs


class Grid(NamedTuple):
    blocks: Dim3
    threads: Dim3  # of a block


ONE_THREAD = Grid((1, 1, 1), (1, 1, 1))


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def per_value(count: int) -> Grid:
    """A thread for each value."""
    return Grid((ceil_div(count, BLOCK), 1, 1), (BLOCK, 1, 1))


def per_four(count: int) -> Grid:
    """A thread for each four values (four.cuh)."""
    return per_value(ceil_div(count, 4))


def per_row(rows: int, team: int = WARP) -> Grid:
    """A team of threads for each row (rows.cuh)."""
    return Grid((ceil_div(rows, BLOCK // team), 1, 1), (team, BLOCK // team, 1))


def team_for(count: int) -> int:
    """The smallest team with that many members, or else the largest."""
    return min(_power_of_two(count), WARP)


def all_rows(rows: int, columns: int) -> Grid:
    """One block for all rows (rows.cuh), with the largest teams that leave no row waiting."""
    team = min(team_for(columns), max(_MOST_THREADS // _power_of_two(rows), 1))
    threads = min(ceil_div(max(rows, 1) * team, WARP) * WARP, _MOST_THREADS)
    return Grid((1, 1, 1), (team, threads // team, 1))


@lru_cache(maxsize=1024)
def down_columns(rows: int, columns: int) -> Grid:
    """Many blocks for each column (columns.cuh). A sum leaves `blocks[1]` partial results."""
    width = min(_power_of_two(columns), WARP)
    height = BLOCK // width
    across = ceil_div(columns, width)
    down = min(ceil_div(rows, 8 * height), _ENOUGH_BLOCKS // across)
    return Grid((across, max(down, 1), 1), (width, height, 1))


@lru_cache(maxsize=1024)
def whole_columns(rows: int, columns: int) -> Grid:
    """One block for each column (columns.cuh), to finish a sum. More rows make it narrower."""
    height = min(_power_of_two(ceil_div(rows, 8)), 32)
    width = min(BLOCK // height, _power_of_two(columns))
    return Grid((ceil_div(columns, width), 1, 1), (width, BLOCK // width, 1))


def down_slices(rows: int, channels: int, width: int, blocks: int, samples: int = 1) -> Grid:
    """About that many blocks at most, whose threads take `width` channels each (slices.cuh)."""
    across, height = ceil_div(channels, SLICE), BLOCK * width // SLICE
    down = max(min(ceil_div(rows, height), blocks // (across * max(samples, 1))), 1)
    return Grid((across, down, samples), (SLICE // width, height, 1))


def _power_of_two(count: int) -> int:
    """The smallest that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()
