"""One direction of a convolution, the matrix product that it is, and a plan to compute it.

          rows      columns   depth
forward   N·P·Q     K         R·S·C
dx        N·H·W     C         R·S·K
dw        K         R·S·C     N·P·Q

With groups, only a band of the C channels counts beside R·S, or in dx a band of the K filters.
"""

from functools import lru_cache
from typing import Literal, NamedTuple, Protocol

from cnnlab.backends.cuda.runtime.device import DeviceArray, Grid
from cnnlab.backends.cuda.runtime.gpu import Gpu, ceil_div, per_value
from cnnlab.backends.cuda.runtime.precision import Constants
from cnnlab.backends.geometry import Window
from cnnlab.backends.types import Function, Shape

Direction = Literal["forward", "dx", "dw"]
DIRECTIONS: tuple[Direction, ...] = ("forward", "dx", "dw")


class Problem(NamedTuple):
    """All that decides which plans can compute it."""

    direction: Direction
    g: Window
    sums: bool = False  # whether forward also gives statistics, or dw also gives db
    aligned: bool = True  # whether its arrays start at multiples of 16 bytes


class Epilogue(NamedTuple):
    """What forward does to its sums before it rounds them: y = φ(scale · sum + b + shortcut).

    With `statistics` it also gives float32 sums (parts, 2, K), which add up over their parts to Σy
    and Σy² of each channel of y as stored.
    """

    scale: DeviceArray | None = None  # (K,)
    b: DeviceArray | None = None  # (K,)
    shortcut: DeviceArray | None = None  # of y's shape
    function: Function | None = None
    slope: float = 0.0
    statistics: bool = False

    def shapes(self, g: Window) -> tuple[tuple[DeviceArray | None, Shape], ...]:
        """Each array with the shape that it must have."""
        return (self.scale, (g.K,)), (self.b, (g.K,)), (self.shortcut, g.y_shape)

    @property
    def arguments(self) -> tuple[DeviceArray | None, DeviceArray | None, DeviceArray | None, bool]:
        """As all kernels but the stem's take it. Their only φ is ReLU."""
        if self.function not in (None, "relu"):
            raise ValueError(f"only a stem's epilogue applies {self.function}")
        return self.scale, self.b, self.shortcut, self.function == "relu"


BARE = Epilogue()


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
    windows = g.N * g.P * g.Q
    taps = g.R * g.S * band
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
                cell = window - padding + tap
                if 0 <= cell < cells:
                    found[(window, tap, cell)[which]] += 1
        return found

    down = counts(g.P, g.R, g.H, g.top)
    across = counts(g.Q, g.S, g.W, g.left)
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


# ---- Plans ----


class Tiling(Protocol):
    """A variant of a tuned kernel: a Tile (cuda_cores.py) or an MmaTile (tensor_cores.py)."""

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
    return g.groups == 1 or (tile.rows if direction == "dw" else tile.columns) == BAND_LINES


def count_tiles(product: Product, tile: Tiling) -> int:
    """How many cover one result."""
    return ceil_div(product.rows, tile.rows) * ceil_div(product.columns, tile.columns)


# ---- Groups, as the matrix products take them (kernels/cuda/conv/band.cuh) ----

# As in band.cuh
BAND_LINES = 64
BAND_MULTIPLE = 8


class Band(NamedTuple):
    """See band.cuh."""

    width: int
    group_lines: int
    group_width: int
    last_start: int


def band_of(direction: Direction, g: Window) -> Band:
    return band_of_filters(g) if direction == "dx" else band_of_channels(g)


def band_of_channels(g: Window) -> Band:
    """What a tile of filters sees, in forward and dw."""
    return _band(g.K, g.C, g.groups)


def band_of_filters(g: Window) -> Band:
    """What a tile of channels is seen by, in dx."""
    return _band(g.C, g.K, g.groups)


@lru_cache(maxsize=1024)
def _band(lines: int, across: int, groups: int) -> Band:
    """All tiles get the width that the neediest must have."""
    group_lines = lines // groups
    group_width = across // groups

    def needed(first: int) -> int:
        start = first // group_lines * group_width // BAND_MULTIPLE * BAND_MULTIPLE
        return ceil_div(first + BAND_LINES, group_lines) * group_width - start

    widest = max(map(needed, range(0, lines, BAND_LINES)))
    width = min(ceil_div(widest, BAND_MULTIPLE) * BAND_MULTIPLE, across)
    return Band(width, group_lines, group_width, across - width)


def banded_forward_weights(gpu: Gpu, w: DeviceArray, g: Window) -> DeviceArray:
    if g.groups == 1:
        return w
    banded = gpu.empty_real((g.K, g.R, g.S, band_of_channels(g).width))
    gpu.launch("banded.band_of_channels", per_value(banded.size), w, banded, g, band_of_channels(g))
    return banded


def banded_dx_weights(gpu: Gpu, w: DeviceArray, g: Window) -> DeviceArray:
    if g.groups == 1:
        return w
    banded = gpu.empty_real((band_of_filters(g).width, g.R, g.S, g.C))
    gpu.launch("banded.band_of_filters", per_value(banded.size), w, banded, g, band_of_filters(g))
    return banded


def empty_banded_dw(gpu: Gpu, g: Window) -> DeviceArray:
    return gpu.empty((g.K, g.R, g.S, band_of_channels(g).width))


def unband_dw(gpu: Gpu, banded: DeviceArray, dw: DeviceArray, g: Window) -> None:
    """Copies the gradients of the real weights from `banded` to dw."""
    gpu.launch("banded.out_of_band", per_value(dw.size), banded, dw, g, band_of_channels(g))
