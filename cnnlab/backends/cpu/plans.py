"""Which kernel takes a convolution, and how its map is cut into bands (kernels/cpu/bands.h).

The choice depends on sizes alone, never on a timing, so that a run repeats bit for bit.

Winograd's algorithm costs some accuracy: the tests allow it 10⁻⁵ of the largest output. An infinite
input also spoils its whole tile.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from cnnlab.backends.cpu import structures
from cnnlab.backends.cpu.runtime import Cpu
from cnnlab.backends.geometry import Geometry

BAND_VALUES = 1 << 16  # of a band and its frame, which should fit in a core's second cache
OWN_WEIGHTS = 1 << 20  # beyond this many, no thread can keep all the weights near at hand
SHARED_BAND_VALUES = 1 << 20  # of a band that all threads work on, which is for the third cache
LEAST_ROWS = 192  # of a product. With fewer, each weight is fetched for too little work.
SHARED_ROWS = 384  # the same where the weights come from further away
LEAST_TILES = 48  # the same for Winograd's products, which have a row for each tile

# Rough costs, in multiply-adds of one vector.
TRANSFORM_COST = 300  # of one tile in Winograd's algorithm
FILTER_COST = 16  # of making one vector of transformed filters, and moving it to memory and back
FETCH_COST = 24  # of fetching one that was kept


class Problem(NamedTuple):
    geometry: Geometry
    images: int
    channels: int
    filters: int
    training: bool
    pools: bool  # whether the writer does, which needs bands of whole pairs of rows
    lanes: int
    threads: int

    @property
    def weights(self) -> int:
        g = self.geometry
        return self.filters * math.prod(g.kernel) * self.channels // g.groups

    @property
    def map_values(self) -> int:
        g = self.geometry
        each = math.prod(g.input) * self.channels + math.prod(g.output) * self.filters
        return self.images * each


class Choice(NamedTuple):
    kernel: str
    plan: structures.Plan
    values: int  # that the kernel passes over


class Planner:
    """Chooses for one layer. It remembers its last choice, which the next batch usually shares."""

    def __init__(
        self,
        cpu: Cpu,
        choose: Callable[[Problem], Choice],
        geometry: Geometry,
        channels: int,
        filters: int,
        pools: bool = False,
    ) -> None:
        g = geometry
        sizes = *g.input, *g.output, *g.kernel, *g.stride, *g.dilation, g.groups, channels, filters
        if min(sizes) < 1 or min(g.padding) < 0 or filters % g.groups:
            raise ValueError(f"no kernel takes {channels} channels to {filters} by {geometry}")
        self._choose = choose
        self._problem = Problem(g, 0, channels, filters, False, pools, cpu.lanes, cpu.threads)
        self._last: tuple[int, bool, Choice] | None = None

    def choice(self, images: int, training: bool) -> Choice:
        last = self._last  # another thread may replace it
        if last and last[:2] == (images, training):
            return last[2]
        if images < 1:
            raise ValueError("a kernel needs at least one image")
        choice = self._choose(self._problem._replace(images=images, training=training))
        self._last = images, training, choice
        return choice


@functools.lru_cache(maxsize=4096)
def convolution(problem: Problem) -> Choice:
    kernel = next(name for name, takes in KERNELS.items() if takes(problem))
    values = problem.map_values + problem.weights
    if kernel == "winograd":
        return Choice(kernel, _winograd_plan(problem), values)
    if kernel == "depthwise":
        return Choice(kernel, _cut(problem, _pixels_per_band(problem), is_padded=True), values)
    return Choice(kernel, _direct_plan(problem), values)


@functools.lru_cache(maxsize=4096)
def max_pool(problem: Problem) -> Choice:
    plan = _cut(problem, _pixels_per_band(problem), is_padded=False)
    return Choice("max_pool", plan, problem.map_values)


# ---- Which kernel ----


def _depthwise_takes(problem: Problem) -> bool:
    """One filter for each channel."""
    g = problem.geometry
    is_depthwise = g.groups == problem.channels == problem.filters and g.groups > 1
    return is_depthwise and g.has_only("groups", "dilation") and _padding_is_modest(g)


def _winograd_takes(problem: Problem) -> bool:
    """3×3 and 5×5 at stride 1, where the transforms cost less than they save."""
    g = problem.geometry
    fits = g.is_plain and g.kernel in ((3, 3), (5, 5)) and g.stride == (1, 1)
    return fits and _padding_is_modest(g) and _winograd_cost(problem) < _direct_cost(problem)


def _direct_takes(problem: Problem) -> bool:
    """Any stride, padding, dilation and groups."""
    return problem.geometry.has_only("groups", "dilation")


KERNELS: dict[str, Callable[[Problem], bool]] = {
    "depthwise": _depthwise_takes,
    "winograd": _winograd_takes,
    "direct": _direct_takes,
}
"""The first that takes a convolution gets it."""


def _padding_is_modest(g: Geometry) -> bool:
    """Whether a padded copy of the map would not be many times as large as the map."""
    spans = ((g.output[i] - 1) * g.stride[i] + g.reach[i] for i in (0, 1))
    return math.prod(spans) <= 4 * math.prod(g.input) + 256


def _share_inside(g: Geometry) -> float:
    """Of all the windows' cells, the share that is not padding."""
    share = 1.0
    for i in 0, 1:
        starts = range(-g.padding[i], g.output[i] * g.stride[i] - g.padding[i], g.stride[i])
        offsets = range(0, g.reach[i], g.dilation[i])
        inside = sum(0 <= start + offset < g.input[i] for start in starts for offset in offsets)
        share *= inside / (len(starts) * len(offsets))
    return share


def _vectors(count: int, problem: Problem) -> int:
    return -(-count // problem.lanes)


def _direct_cost(problem: Problem) -> float:
    g = problem.geometry
    uses = problem.images * math.prod(g.output) * (1 if _pads(problem) else _share_inside(g))
    weights = math.prod(g.kernel) * problem.channels * _vectors(problem.filters, problem)
    return weights * max(uses, FETCH_COST)


def _winograd_cost(problem: Problem) -> float:
    tiles = problem.images * math.prod(_tiles(problem.geometry))
    weights = 36 * problem.channels * _vectors(problem.filters, problem)
    transforms = _vectors(problem.channels, problem) + _vectors(problem.filters, problem)
    uses = tiles + FILTER_COST if problem.training else max(tiles, FETCH_COST)
    return weights * uses + TRANSFORM_COST * tiles * transforms


def _tile_side(g: Geometry) -> int:
    return 7 - g.kernel[0]


def _tiles(g: Geometry) -> tuple[int, int]:
    return -(-g.output[0] // _tile_side(g)), -(-g.output[1] // _tile_side(g))


# ---- Which bands ----


def _pads(problem: Problem) -> bool:
    """Whether a direct convolution pads its frames. If not, it makes a product for each tap."""
    g = problem.geometry
    is_deep = problem.channels // g.groups >= 64
    return _padding_is_modest(g) and not (is_deep and _share_inside(g) < 0.85)


def _pixels_per_band(problem: Problem, values: int = BAND_VALUES) -> int:
    each = problem.channels * math.prod(problem.geometry.stride) + problem.filters
    return max(values // each, 1)


def _is_for_all_threads(problem: Problem, weights: int) -> bool:
    """Whether each thread's own copy of so many weights would cost more than sharing the maps."""
    return weights > OWN_WEIGHTS or weights * problem.threads > problem.map_values


def _direct_plan(problem: Problem) -> structures.Plan:
    if not _is_for_all_threads(problem, problem.weights):
        return _cut(problem, max(_pixels_per_band(problem), LEAST_ROWS), _pads(problem))
    pixels = max(_pixels_per_band(problem, SHARED_BAND_VALUES), SHARED_ROWS)
    return _cut(problem, pixels, _pads(problem), together=True)


def _winograd_plan(problem: Problem) -> structures.Plan:
    """Its bands are counted in tiles, and a band of pixels has more of those at an uneven edge."""
    g = problem.geometry
    per_tile = math.prod(g.output) / math.prod(_tiles(g))
    together = _is_for_all_threads(problem, 36 * problem.channels * problem.filters)
    fitting = BAND_VALUES // (36 * (problem.channels + problem.filters))
    # The larger the filters, the more tiles it takes to pay for fetching them.
    tiles = max(fitting, LEAST_TILES, (problem.channels + problem.filters) // 8)
    return _cut(problem, math.ceil(tiles * per_tile), True, together, _tile_side(g))


def _cut(
    problem: Problem, pixels: int, is_padded: bool, together: bool = False, tile: int = 1
) -> structures.Plan:
    """Even bands of about that many pixels, whose rows are whole tiles."""
    g = problem.geometry
    height, width = g.output
    if together:
        pixels *= max(problem.threads // 2, 1)  # more cores bring more cache, and need more work
    images = 1
    rows = height
    if 2 * pixels > height * width:
        images = _even_part(problem.images, max(round(pixels / (height * width)), 1))
    else:
        step = math.lcm(tile, 2 if problem.pools else 1)
        # A band much lower than its windows would spend its time on reading their rows again.
        wanted = max(pixels // width, 2 * (g.reach[0] - g.stride[0]) // g.stride[0])
        rows = min(step * _even_part(-(-height // step), max(-(-wanted // step), 1)), height)
    bands = -(-problem.images // images) * -(-height // rows)
    threads = problem.threads
    if not together and bands < 4 * threads and bands % threads:  # some threads would be idle
        if problem.images >= threads:
            images = min(images, -(-problem.images // (threads * -(-bands // threads))))
        else:
            together = True
            images = problem.images
            rows = height
    sizes = problem.images, problem.channels, problem.filters, g.groups
    return structures.Plan(_slide(g, 0), _slide(g, 1), *sizes, images, rows, together, is_padded)


def _even_part(count: int, most: int) -> int:
    """The size of the fewest equal parts, none larger than `most`, that cover `count`."""
    return math.ceil(count / math.ceil(count / most))


def _slide(g: Geometry, axis: int) -> structures.Slide:
    pairs = g.input, g.kernel, g.stride, g.padding, g.output, g.dilation
    return structures.Slide(*(pair[axis] for pair in pairs))
