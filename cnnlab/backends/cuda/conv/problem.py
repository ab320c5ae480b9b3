"""One direction of a convolution, and the matrix product that it is.

          rows      columns   depth
forward   N·P·Q     K         R·S·C
dx        N·H·W     C         R·S·K
dw        K         R·S·C     N·P·Q

With groups, only a band of the C channels counts beside R·S, or in dx a band of the K filters.
"""

from typing import Literal, NamedTuple

from cnnlab.backends.cuda.conv import bands
from cnnlab.backends.cuda.runtime.grids import ceil_div
from cnnlab.backends.cuda.runtime.window import Window

Direction = Literal["forward", "dx", "dw"]
DIRECTIONS: tuple[Direction, ...] = ("forward", "dx", "dw")


class Problem(NamedTuple):
    """All that decides which plans can compute it."""

    direction: Direction
    g: Window
    sums: bool = False  # whether forward also gives statistics, or dw also gives db
    aligned: bool = True  # whether its arrays start at multiples of 16 bytes


class Product(NamedTuple):
    """A (rows, depth) times B (columns, depth), once for each phase or cell."""

    rows: int
    columns: int
    depth: int  # the largest, if they differ
    phases: int = 1
    mean_share: float = 1.0  # their mean depth, as a share of that


class PhaseSize(NamedTuple):
    """See phases.cuh."""

    cells_down: int
    cells_across: int
    taps_across: int

    @classmethod
    def of(cls, g: Window) -> "PhaseSize":
        return cls(ceil_div(g.H, g.stride_h), ceil_div(g.W, g.stride_w), ceil_div(g.S, g.stride_w))


def band_of(direction: Direction, g: Window) -> bands.Band:
    return bands.of_filters(g) if direction == "dx" else bands.of_channels(g)


def is_a_product(direction: Direction, g: Window) -> bool:
    """phases.cuh has no rule for an axis with both a stride and a dilation."""
    axes = (g.stride_h, g.dilation_h), (g.stride_w, g.dilation_w)
    return direction != "dx" or all(1 in axis for axis in axes)


def product_of(direction: Direction, g: Window, skipping: bool = False) -> Product:
    if skipping:
        depths = skipping_depths(direction, g)
        rows, columns = {"forward": (g.N, g.K), "dx": (g.N, g.C), "dw": (g.K, g.C)}[direction]
        mean_share = sum(depths) / max(len(depths) * max(depths), 1)
        return Product(rows, columns, max(depths), len(depths), mean_share)
    band = band_of(direction, g).width
    windows, taps = g.N * g.P * g.Q, g.R * g.S * band
    if direction == "forward":
        return Product(windows, g.K, taps)
    if direction == "dw":
        return Product(g.K, taps, windows)
    down, across, taps_across = PhaseSize.of(g)
    depth = ceil_div(g.R, g.stride_h) * taps_across * band
    return Product(g.N * down * across, g.C, depth, phases=g.stride_h * g.stride_w)


def skipping_depths(direction: Direction, g: Window) -> list[int]:
    """The depth of each cell's product in skipping.cuh."""
    which, inner = {"forward": (0, g.C), "dw": (1, g.N), "dx": (2, g.K)}[direction]

    def counts(windows: int, taps: int, cells: int, padding: int) -> list[int]:
        """Along one axis: how often each window, tap or cell takes part in a real product."""
        found = [0] * (windows, taps, cells)[which]
        for window in range(windows):
            for tap in range(taps):
                if 0 <= (cell := window - padding + tap) < cells:
                    found[(window, tap, cell)[which]] += 1
        return found

    down, across = counts(g.P, g.R, g.H, g.top), counts(g.Q, g.S, g.W, g.left)
    return [rows * columns * inner for rows in down for columns in across]


def can_skip(g: Window) -> bool:
    """Whether skipping.cuh has a rule for such a window."""
    return g.is_plain and (g.stride_h, g.stride_w) == (1, 1)


def is_worth_skipping(problem: Problem) -> bool:
    """Whether skipping.cuh takes the problem, and at least a tenth of its products are padding."""
    direction, g, sums, _ = problem
    largest = max(g.H * g.W, g.P * g.Q, g.R * g.S)
    if not can_skip(g) or largest > 256 or not g.N or (direction == "dw" and sums):
        return False
    return sum(skipping_depths("forward", g)) <= 0.9 * g.P * g.Q * g.R * g.S * g.C
