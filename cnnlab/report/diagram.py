"""Figures of a model, layer by layer: the network itself, and its health.

A small dense network is drawn as neurons. Any other is a stack of plates, from the input at the
top: a plate's width follows the side of its maps, and its thickness their number.
"""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby, pairwise, product
from textwrap import fill

import numpy as np

from cnnlab import layers as L
from cnnlab.backends.types import Shape
from cnnlab.layers.base import Layer, walk
from cnnlab.layers.containers import written_out
from cnnlab.layers.network import Network
from cnnlab.layers.pool import Pool
from cnnlab.model.health import Health
from cnnlab.model.summary import describe, is_frozen
from cnnlab.report.charts import SCREEN_DPI, Plot, can_draw, drawing
from cnnlab.report.markup import BLUE, GREEN, GREY, INK, ORANGE

# isort: split
# Only now: charts.py has imported matplotlib in a way that MPLBACKEND cannot break.
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Circle, Polygon
from matplotlib.ticker import PercentFormatter

PURPLE = "#7d4fb5"
MOST_STEPS = 60  # the middle of a longer network is left out
MOST_COLUMNS = 7  # of neurons
MOST_NEURONS = 8  # in a column
NORMS = (L.BatchNorm, L.LayerNorm, L.GroupNorm, L.ChannelScale)


def draw_network(network: Network) -> Figure:
    steps = fold(network)
    is_dense = all(isinstance(step.layer, L.Dense) for step in steps[1:])
    columns = sum(step.times for step in steps)
    with drawing():
        if len(network.input_shape) == 1 and is_dense and columns <= MOST_COLUMNS:
            return _neurons([step for step in steps for _ in range(step.times)])
        return _plates(steps)


# ---- From layers to steps ----


@dataclass
class Step:
    """A layer or a block, with the norms and activations that follow it."""

    layer: Layer | None  # none for the input
    shape: Shape
    title: str
    details: list[str] = field(default_factory=list)
    names: list[str] = field(default_factory=list)  # of each of its `times` copies
    skip: "Step | None" = None  # an earlier one, whose output is joined to this one's input

    @property
    def times(self) -> int:
        return max(len(self.names), 1)

    def is_like(self, other: "Step") -> bool:
        """Each block of a DenseNet adds channels, and is otherwise the same as the last."""
        axes = slice(-1) if isinstance(self.layer, L.Concat) else slice(None)
        same = (self.title, self.details) == (other.title, other.details)
        return same and self.shape[axes] == other.shape[axes] and not (self.skip or other.skip)


def fold(network: Network) -> list[Step]:
    """Steps that are alike and follow each other become one."""
    steps = [Step(None, network.input_shape, "input")]
    _add_steps(network.layers, steps)
    sources = [step.skip for step in steps if step.skip]
    folded: list[Step] = []
    for step in steps:
        if folded and folded[-1].is_like(step) and not any(folded[-1] is one for one in sources):
            step.names[:0] = folded.pop().names
        folded.append(step)
    return folded


def _add_steps(layers: list[Layer], steps: list[Step]) -> None:
    for layer in layers:
        shape = layer.output_shape
        names = [str(layer.name)]
        if _is_skip(layer):
            source = steps[-1]
            across, down_and_up = sorted(layer.inside().values(), key=_resizes)
            _add_steps(down_and_up, steps)
            details = [f"with the skip through [{_contents([across])}]"] if across else []
            steps.append(Step(layer, shape, "concat", details, names, source))
        elif isinstance(layer, L.Repeat) and not _is_block(layer):
            _add_steps(layer.layers, steps)
        elif _only_follows(layer) and steps[-1].layer:
            steps[-1].details.append(describe(layer).removesuffix(", frozen"))
        elif layer.inside():
            kind = "block" if isinstance(layer, L.Repeat) else describe(layer).split(",")[0]
            title = f"{kind}, frozen" if is_frozen(layer) else kind
            main = [layer.layers] if isinstance(layer, L.Residual) else layer.inside().values()
            steps.append(Step(layer, shape, title, [f"[{_contents(main)}]"], names))
        else:
            steps.append(Step(layer, shape, describe(layer), [], names))


def _only_follows(layer: Layer) -> bool:
    is_minor = layer.keeps_features or isinstance(layer, NORMS)
    return is_minor and layer.input_shape == layer.output_shape


def _is_skip(layer: Layer) -> bool:
    """Whether it is a U-Net's: of two branches, just one goes through other sizes and back."""
    is_concat = isinstance(layer, L.Concat)
    return is_concat and sorted(map(_resizes, layer.inside().values())) == [False, True]


def _resizes(branch: list[Layer]) -> bool:
    maps = (one for one in walk(branch) if len(one.input_shape) == len(one.output_shape) == 3)
    return any(one.input_shape[:2] != one.output_shape[:2] for one in maps)


def _is_block(repeat: Layer) -> bool:
    """One with a name of its own, as in the known architectures, unless it holds a skip."""
    is_named = not re.fullmatch(r"repeat\d+", str(repeat.name))
    return is_named and not any(map(_is_skip, walk([repeat])))


def _contents(branches: Iterable[list[Layer]]) -> str:
    """Their main layers. Strides are left out, so that a stage's blocks read alike."""
    parts = []
    for layers in map(written_out, branches):
        main = [one for one in layers if not _only_follows(one)] or layers
        words = [describe(one).split(",")[0] for one in main]
        runs = [(word, len(list(run))) for word, run in groupby(words)]
        texts = [word if count == 1 else f"{count} × {word}" for word, count in runs]
        parts.append(", ".join(texts[:6] + ["…"] * (len(texts) > 6)) or "input")
    return " | ".join(parts[:6] + ["…"] * (len(parts) > 6))


def _colour(step: Step) -> str:
    layer = step.layer
    if isinstance(layer, Pool | L.GlobalAvgPool | L.Upsample):
        return ORANGE
    if layer is None or not (layer.parameters or layer.inside()):
        return GREY
    return PURPLE if layer.inside() else GREEN if isinstance(layer, L.Dense) else BLUE


def _paler(colour: str, share: float) -> tuple[float, float, float]:
    red, green, blue = (share + (1 - share) * part for part in to_rgb(colour))
    return red, green, blue


def _canvas(width: float, height: float) -> tuple[Figure, Axes]:
    """Its coordinates are inches from the top left."""
    figure = Plot(figsize=(width, height), dpi=SCREEN_DPI)
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(height, 0))
    axes.set_axis_off()
    return figure, axes


def _legible(text: str, most: int) -> str:
    text = "".join(letter if can_draw(letter) else "?" for letter in text)
    return text if len(text) <= most else f"{text[: most - 1]}…"


# ---- Neurons ----

COLUMN = 1.5  # inches
NEURON = 0.42


def _neurons(steps: list[Step]) -> Figure:
    tallest = min(max(step.shape[0] for step in steps), MOST_NEURONS)
    bottom = 0.3 + NEURON * tallest
    lines = max(len(step.details) for step in steps)
    figure, axes = _canvas(COLUMN * len(steps), bottom + 0.45 + 0.17 * lines)
    columns = []
    for index, step in enumerate(steps):
        x = COLUMN * (index + 0.5)
        count = min(step.shape[0], MOST_NEURONS)
        heights = list(bottom / 2 + NEURON * (np.arange(count) - (count - 1) / 2))
        if count < step.shape[0]:
            axes.text(x, heights.pop(count // 2), "⋮", size=14, ha="center", va="center")
        colour = _colour(step)
        for y in heights:
            axes.add_patch(Circle((x, y), 0.14, fc=_paler(colour, 0.75), ec=colour, zorder=3))
        title = step.title.replace("dense", f"dense {step.shape[0]:,}")
        title = title if step.layer else f"input {step.shape[0]:,}"
        axes.text(x, bottom, title, size=10, ha="center", va="top")
        details = "\n".join(_legible(word, 20) for word in step.details)
        axes.text(x, bottom + 0.21, details, size=9, color=GREY, ha="center", va="top")
        columns.append([(x, y) for y in heights])
    for before, after in pairwise(columns):
        for ends in product(before, after):
            axes.plot(*zip(*ends, strict=True), color=GREY, linewidth=0.6)
    return figure


# ---- Plates ----

ROW = 0.52  # inches
WIDEST = 1.9
SLANT = 0.16  # a plate's depth as it is seen, as a share of its width
SKIP = 0.13  # between the lines of two skips
LETTERS = 52  # in a line of details


def _plates(steps: list[Step]) -> Figure:
    largest = max(max(step.shape[:-1], default=1) for step in steps)
    if len(steps) > MOST_STEPS:
        half = MOST_STEPS // 2
        gap = Step(None, (), f"{sum(step.times for step in steps[half:-half]):,} more steps")
        steps = [*steps[:half], gap, *steps[-half:]]
    skips = [(a, b) for b, end in enumerate(steps) for a in range(b) if end.skip is steps[a]]
    centre = 0.45 + SKIP * len(skips) + WIDEST / 2
    left = centre + WIDEST / 2 + 1.35
    details = [fill(_legible(", ".join(step.details), 3 * LETTERS), LETTERS) for step in steps]
    heights = [ROW + 0.14 * text.count("\n") for text in details]
    levels = np.cumsum([0.36, *heights])
    figure, axes = _canvas(left + 3.9, levels[-1] - 0.18)
    widths = [_width(step.shape, largest) for step in steps]
    for step, y, width, text in zip(steps, levels, widths, details, strict=False):
        if step.shape:
            _plate(axes, centre, y, width, step)
        shape = "×".join(map(str, step.shape)) or "⋮"
        axes.text(left - 0.2, y, shape, size=9, ha="right", va="center")
        _caption(axes, left, y, step, text)
    axes.plot([centre, centre], [levels[0], levels[-2]], color=GREY, linewidth=0.8, zorder=0)
    for depth, (start, end) in enumerate(skips):  # an inner skip ends before an outer one
        x = centre - WIDEST / 2 - 0.25 - SKIP * depth
        edges = [centre - widths[index] / 2 - SLANT * widths[index] / 2 for index in (start, end)]
        top = levels[start] + 0.05  # below a residual's arrow
        _arrow(axes, [edges[0], x, x, edges[1]], [top, top, levels[end], levels[end]])
    for index, step in enumerate(steps):
        if isinstance(step.layer, L.Residual):
            y = levels[index]
            x = centre - widths[index] * (1 + SLANT) / 2
            _arrow(axes, [centre, x - 0.2, x - 0.2, x], [y - 0.27, y - 0.27, y - 0.02, y - 0.02])
    return figure


def _width(shape: Shape, largest: int) -> float:
    """Roots and logarithms keep the smallest in sight."""
    if len(shape) == 3:
        return max(WIDEST / (1 + SLANT) * (max(shape[:2]) / largest) ** 0.6, 0.16)
    return min(0.15 + 0.1 * math.log2(math.prod(shape)), WIDEST / (1 + SLANT))


def _plate(axes: Axes, x: float, y: float, width: float, step: Step) -> None:
    """A box that is seen from above and from the right. A vector is a flat bar."""
    is_map = len(step.shape) == 3
    thickness = min(0.012 * step.shape[-1] ** 0.42 + 0.01, 0.3) if is_map else 0.1
    depth = SLANT * width if is_map else 0
    back = np.array([depth, -0.55 * depth])
    corner = np.array([x - width / 2, y - thickness / 2]) - back / 2
    across = np.array([width, 0])
    down = np.array([0, thickness])
    colour = _colour(step)
    faces = (
        (corner, across, back, 0.82),
        (corner + across, down, back, 0.4),
        (corner, across, down, 0.6),
    )
    for start, one, other, paleness in faces:
        points = [start, start + one, start + one + other, start + other]
        axes.add_patch(Polygon(points, fc=_paler(colour, paleness), ec=colour, linewidth=0.7))


def _caption(axes: Axes, x: float, y: float, step: Step, details: str) -> None:
    title = step.title if step.times == 1 else f"{step.times:,} × {step.title}"
    top = y - 0.08 if details else y
    axes.text(x, top, _legible(title, 34), size=10, color=INK, va="center")
    axes.text(x, y + 0.03, details, size=8.5, color=GREY, va="top")
    ends = dict.fromkeys(step.names[:1] + step.names[-1:])
    names = " – ".join(_legible(name, 24 // len(ends)) for name in ends)
    axes.text(x + 3.8, top, names, size=7.5, color=GREY, style="italic", ha="right", va="center")


def _arrow(axes: Axes, xs: list[float], ys: list[float]) -> None:
    """A line that ends pointing to the right."""
    tip = xs[-1] - 0.04
    axes.plot([*xs[:-1], tip], ys, color=PURPLE, linewidth=0.9, zorder=0)
    axes.plot(tip, ys[-1], ">", color=PURPLE, markersize=4)


# ---- Health ----

MOST_LABELS = 24


def plot_health(health: Health) -> Figure:
    """Three panels side by side, with the layers from the top down."""
    rows = [row for row in health.rows if not row.is_block] or health.rows
    with drawing():
        height = 1.3 + 0.19 * min(len(rows), MOST_LABELS)
        figure = Plot(figsize=(9, height), dpi=SCREEN_DPI, layout="constrained")
        outputs, dead, gradients = figure.subplots(1, 3, sharey=True)
        _on_log_axis(outputs, [row.deviation for row in rows], BLUE, "deviation")
        _on_log_axis(gradients, [row.delta_norm for row in rows], BLUE, "Δ")
        _on_log_axis(gradients, [row.gradient_norm for row in rows], ORANGE, "weights")
        shares = [(row.dead or 0) / row.units for row in rows]
        dead.barh(range(len(rows)), shares, color=ORANGE)
        dead.set(xlim=(0, 1), xticks=(0, 0.5, 1), xlabel="dead units")
        dead.xaxis.set_major_formatter(PercentFormatter(xmax=1))
        gradients.set_xlabel("gradient norm")
        gradients.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, borderaxespad=0.2)
        places = range(0, len(rows), math.ceil(len(rows) / MOST_LABELS))
        outputs.set_yticks(places, [_legible(rows[place].name, 24) for place in places], size=9)
        outputs.set(ylim=(len(rows) - 0.5, -0.5), xlabel="deviation of the outputs")
        for axes in outputs, dead, gradients:
            axes.grid()
            axes.tick_params(axis="y", length=0)
        return figure


def _on_log_axis(axes: Axes, values: list[float | None], colour: str, label: str) -> None:
    """It draws the logarithms, and leaves out a 0 or a NaN, which has none."""
    shown = {place: math.log10(v) for place, v in enumerate(values) if v and math.isfinite(v)}
    size = 4 if len(values) <= 2 * MOST_LABELS else 2
    axes.plot([*shown.values()], [*shown], "o-", color=colour, ms=size, lw=0.8, label=label)
    powers = np.concatenate([[], *(line.get_xdata() for line in axes.lines)])
    if powers.size:
        axes.set_xlim(math.floor(powers.min()) - 0.1, math.ceil(powers.max()) + 0.1)
    axes.locator_params(axis="x", integer=True, nbins=5, min_n_ticks=2)
    axes.xaxis.set_major_formatter(lambda power, _: f"{10.0**power:g}")
