"""Plots. They never go through pyplot, so a notebook's own figures are not disturbed."""

# ruff: noqa: E402
import io
import math
import threading
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from cnnlab.report import pictures
from cnnlab.report.markup import BLUE, GREEN, GREY, INK, ORANGE, RULE
from cnnlab.report.pictures import import_matplotlib
from cnnlab.support.errors import InputError
from cnnlab.tasks.scores import MAIN_SCORES, TITLES, is_share, main_name
from cnnlab.training.history import Row

import_matplotlib()  # before the imports below, which MPLBACKEND could otherwise break

import matplotlib.style
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter

SETTINGS = {
    "figure.dpi": 180,
    "font.size": 11,
    "text.color": INK,
    "text.parse_math": False,  # "$x$" is a fine name for a class
    "axes.edgecolor": GREY,
    "axes.labelcolor": INK,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "xtick.color": GREY,
    "ytick.color": GREY,
    "grid.color": RULE,
    "legend.frameon": False,
}
MOST_MARKERS = 30  # a longer curve is a plain line
MOST_POINTS = 3000
LONGEST_NAME = 14
CURVE_TITLES = TITLES | {"lr": "learning rate, as the epoch ends"}

# All threads share the settings. One that began to draw during another's turn would take ours for
# the user's, and put those back.
_ONE_AT_A_TIME = threading.RLock()


class Plot(Figure):
    """A notebook shows a plain Figure as a picture only after pyplot has been used."""

    def _repr_png_(self) -> bytes:
        with drawing():
            return as_png(self)


@contextmanager
def drawing() -> Iterator[None]:
    """Our settings in place of the user's own, which are back as soon as the block ends."""
    with _ONE_AT_A_TIME, matplotlib.style.context(["default", SETTINGS]):
        yield


def learning_curve(history: list[Row], key: str, test: tuple[int, float] | None) -> bytes:
    """The "loss", a score or "lr" by epoch. `test` is the final model's epoch and score."""
    with drawing():
        figure, axes = _plot("epoch", CURVE_TITLES.get(key, key))
        _draw_history(axes, history, key, test)
        return as_png(figure)


def _draw_history(
    axes: Axes, history: list[Row], key: str, test: tuple[int, float] | None = None
) -> None:
    for label, column, colour in (
        ("training", key, BLUE),
        ("validation", f"validation_{key}", ORANGE),
    ):
        points = by_epoch(history, column)
        if points:
            _draw_curve(axes, points, color=colour, label=label)
    _scale_to_curves(axes, key)
    if test is not None:
        axes.plot(*test, "D", color=GREEN, label="test")
    if key in (*TITLES, "loss") or len(axes.lines) > 1:  # a user's column may be of any split
        _legend(axes)


def curves_of(history: list[Row]) -> list[str]:
    """The loss, the accuracy unless this is regression, and the main validation score."""
    keys = [key for key in ("loss", "accuracy") if by_epoch(history, key)]
    main = main_name(history[-1], "validation_")
    return [*keys, main] if main in MAIN_SCORES and main not in keys else keys


def by_epoch(history: list[Row], column: str) -> dict[int, float]:
    """A column's values, in the epochs that have one."""
    return {row["epoch"]: row[column] for row in history if row.get(column) is not None}


def _draw_curve(axes: Axes, points: dict[int, float], **style: Any) -> None:
    marker = "o" if len(points) <= MOST_MARKERS else ""
    axes.plot(list(points), list(points.values()), marker=marker, markersize=4, **style)


def _scale_to_curves(axes: Axes, key: str) -> None:
    """Chooses the ticks and the scales for the curves of "loss" or a score that are drawn."""
    epochs, values = np.concatenate([line.get_xydata() for line in axes.lines]).T
    if epochs.min() == epochs.max():
        axes.set(xlim=(epochs[0] - 0.9, epochs[0] + 0.9))
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5], integer=True, min_n_ticks=1))
    if key in TITLES and is_share(key):
        axes.yaxis.set_major_formatter(PercentFormatter(xmax=1))
    elif key == "lr":
        axes.set_ylim(0, 1.05 * values.max() or 1)
    elif key == "loss" and 0 < 50 * values.min() < values.max():  # or only the first fall shows
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.tick_params(axis="y", which="minor", labelleft=False)


def predictions_against_targets(targets: np.ndarray, predictions: np.ndarray) -> bytes:
    with drawing():
        figure, axes = _plot("target", "prediction")
        _dots(axes, targets.ravel(), predictions.ravel())
        ends = [targets.min(), targets.max()]
        axes.plot(ends, ends, "--", color=GREY, linewidth=1, label="perfect")
        _legend(axes)
        return as_png(figure)


def fitted_curve(x: np.ndarray, y: np.ndarray, grid: np.ndarray, curve: np.ndarray) -> bytes:
    """The samples (x, y) and the model's `curve` over `grid`. Both have a column an output."""
    with drawing():
        figure, axes = _plot("input", "output")
        _dots(axes, x.repeat(y.shape[1]), y.ravel())
        axes.plot(grid, curve, color=ORANGE, linewidth=2)[0].set_label("model")
        _legend(axes)
        return as_png(figure)


class Curve(NamedTuple):
    label: str  # one without is drawn faintly
    points: np.ndarray  # (N, 2)
    mark: tuple[float, float] | None = None


def unit_curves(curves: Sequence[Curve], x_label: str, y_label: str, has_chance: bool) -> bytes:
    """Curves of one share against another. If it `has_chance`, guessing gives the diagonal."""
    with drawing():
        figure, axes = _plot(x_label, y_label, (5, 3.7))
        named = [curve for curve in curves if curve.label]
        for curve in (curve for curve in curves if not curve.label):
            axes.plot(*curve.points.T, color=GREY, linewidth=0.7, alpha=0.3)
            if curve.mark:
                axes.plot(*curve.mark, "o", color=GREY, ms=3, mew=0, alpha=0.7)
        if has_chance:
            axes.plot([0, 1], [0, 1], "--", color=GREY, linewidth=1)
        for curve, colour in zip(named, COLOURS, strict=False):
            axes.plot(*curve.points.T, color=colour)
            if curve.mark:
                axes.plot(*curve.mark, "o", color=colour, ms=8, mec="white", zorder=3)
        axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.03))
        for axis in axes.xaxis, axes.yaxis:
            axis.set_major_formatter(PercentFormatter(xmax=1))
        pairs = zip(named, COLOURS, strict=False)
        _legend_below(figure, [(_label(curve.label, 0), colour, "-") for curve, colour in pairs])
        return as_png(figure)


def confusion_matrix(counts: np.ndarray, shares: np.ndarray, names: Sequence[str]) -> bytes:
    """For a few classes: every count is written out, on the colour of its share."""
    with drawing():
        side = 3.6 + 0.3 * len(names)
        figure, axes = _plot("predicted class", "true class", (side, side), grid=False)
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
        size = 11 if len(names) <= 6 else 9
        for (row, column), count in np.ndenumerate(counts):
            ink = "white" if shares[row, column] > 0.55 else INK
            if count:
                axes.text(column, row, str(count), color=ink, size=size, ha="center", va="center")
        labels = [drawable(name, label) for label, name in enumerate(names)]
        axes.set_xticks(range(len(names)), labels, rotation=40, ha="right", rotation_mode="anchor")
        axes.set_yticks(range(len(names)), labels)
        axes.tick_params(length=0, labelcolor=INK)
        axes.spines[:].set_visible(False)
        return as_png(figure)


def confusion_dots(cells: np.ndarray, shares: np.ndarray, classes: int) -> bytes:
    """For many classes: a square at each (true, predicted) of `cells`, never too small to see."""
    with drawing():
        figure, axes = _plot("predicted label", "true label", (6, 5.2), grid=False)
        order = np.argsort(shares)  # where squares overlap, the darker is on top
        true, predicted = cells[order].T
        area = max(300 / classes, 1.2) ** 2
        dots = axes.scatter(
            predicted, true, area, shares[order], marker="s", cmap="viridis_r", linewidths=0
        )
        dots.set_clim(0, 1)
        axes.set(xlim=(-0.5, classes - 0.5), ylim=(classes - 0.5, -0.5), aspect="equal")
        axes.locator_params(integer=True)
        axes.spines[:].set_visible(True)
        label = "share of the true class"
        figure.colorbar(dots, label=label, format=PercentFormatter(xmax=1), shrink=0.8)
        return as_png(figure)


def captioned(pictures: Sequence[np.ndarray], captions: Sequence[str]) -> bytes:
    with drawing():
        columns = min(len(pictures), 4)
        rows = math.ceil(len(pictures) / columns)
        figure = Figure(figsize=(1.8 * columns, 1.8 * rows), dpi=120)
        for index, (picture, caption) in enumerate(zip(pictures, captions, strict=True)):
            left = index % columns / columns
            bottom = 1 - (index // columns + 0.76) / rows
            axes = figure.add_axes((left, bottom, 1 / columns, 0.72 / rows))
            axes.imshow(picture)
            axes.set_axis_off()
            axes.text(0.5, -0.04, caption, size=8, ha="center", va="top", transform=axes.transAxes)
        return as_png(figure)


def drawable(name: str, label: int) -> str:
    """A class's name, cut to fit. If the font would garble it, its label stands in for it."""
    if not can_draw(name):
        return f"class {label}"
    # Two long names may start alike, so the label goes with what is left of one.
    return name if len(name) <= LONGEST_NAME else f"{name[: LONGEST_NAME - 4]}… ({label})"


def can_draw(text: str) -> bool:
    font = font_manager.get_font(font_manager.findfont("DejaVu Sans"))
    for letter in text:
        right_to_left = unicodedata.bidirectional(letter) in ("R", "AL")
        if right_to_left or not letter.isprintable() or not font.get_char_index(ord(letter)):
            return False
    return True


def _plot(
    x_label: str, y_label: str, inches: tuple[float, float] = (5, 3.5), grid: bool = True
) -> tuple[Figure, Axes]:
    figure = Figure(figsize=inches, layout="constrained")
    axes = figure.add_subplot(xlabel=x_label, ylabel=y_label)
    axes.grid(grid)
    return figure, axes


def _dots(axes: Axes, x: np.ndarray, y: np.ndarray) -> None:
    some = np.random.default_rng(0).choice(len(x), min(len(x), MOST_POINTS), replace=False)
    axes.scatter(x[some], y[some], 12, BLUE, alpha=0.65, linewidths=0, label="samples")


def _legend(axes: Axes, handle: int = 1) -> None:
    """Above the plot, where it can hide nothing."""
    axes.legend(
        loc="lower left", bbox_to_anchor=(0, 1), ncols=3, borderaxespad=0.2, handlelength=handle
    )


def as_png(figure: Figure) -> bytes:
    file = io.BytesIO()
    images = [image for axes in figure.axes for image in axes.images]
    has_photos = any(np.asarray(image.get_array()).ndim == 3 for image in images)
    marks = {"Software": "cnnlab"} | ({} if has_photos else {"Title": pictures.CHART})
    FigureCanvasAgg(figure).print_png(file, metadata=marks)
    return file.getvalue()


def sharp_png(figure: Figure) -> bytes:
    """Of a figure that was made for a screen, as fine as a page's other plots."""
    with drawing():
        figure.set_dpi(matplotlib.rcParams["figure.dpi"])
        return as_png(figure)


# ---- Figures that the user gets, to show, to change or to save ----


SCREEN_DPI = 100
COLOURS = (BLUE, ORANGE, GREEN, "#c0392b", "#7d4fb5", "#8c5a3c", "#d65fa8", "#17a2b8")
LINES = {"training": "-", "validation": "--"}
LONGEST_LABEL = 80
LETTERS_PER_INCH = 12  # in a legend

Histories = Sequence[list[Row]]


def plot_history(rows: list[Row], keys: Sequence[str] = ()) -> Figure:
    """Those columns by epoch, or else the usual ones, in training and in validation."""
    with drawing():
        figure, panels = _panels(rows, keys)
        for key, axes in panels.items():
            _draw_history(axes, rows, key)
        return figure


def plot_search(
    rates: Sequence[float], losses: Sequence[float], suggestion: float | None
) -> Figure:
    """The loss at each learning rate that was tried."""
    with drawing():
        figure = Plot(figsize=(6, 3.6), dpi=SCREEN_DPI, layout="constrained")
        axes = figure.add_subplot(xlabel="learning rate", ylabel="loss", xscale="log")
        axes.grid()
        axes.plot(rates, losses, color=BLUE)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.tick_params(axis="x", which="minor", labelbottom=False)
        finite = [loss for loss in losses if np.isfinite(loss)]
        fall = finite[0] - min(finite) if finite else 0
        if fall > 0 and max(finite) > finite[0] + 2 * fall:
            axes.set_ylim(min(finite) - fall / 10, finite[0] + 2 * fall)  # or the rise hides it
        if suggestion is not None:
            label = f"suggestion: {suggestion:.2g}"
            axes.axvline(suggestion, color=ORANGE, linestyle="--", label=label)
            _legend(axes)
        return figure


def plot_together(groups: Sequence[tuple[str, Histories]]) -> Figure:
    """A colour for each name. Several histories under one name are shown as mean ± deviation."""
    rows = [row for _, histories in groups for history in histories for row in history]
    with drawing():
        figure, panels = _panels(rows)
        colours = row_colours(len(groups))
        for key, axes in panels.items():
            _draw_together(axes, [histories for _, histories in groups], key)
        labels = [_label(name, number) for number, (name, _) in enumerate(groups, start=1)]
        entries = [(label, colour, "-") for label, colour in zip(labels, colours, strict=True)]
        if any("validation_loss" in row for row in rows):
            entries += [(label, GREY, line) for label, line in LINES.items()]
        _legend_below(figure, entries)
        return figure


def curves_together(groups: Sequence[Histories]) -> dict[str, bytes]:
    """Each panel of `plot_together` by its title, for a page that says what the colours mean."""
    rows = [row for histories in groups for history in histories for row in history]
    pngs = {}
    with drawing():
        for key in curves_of(rows):
            title = TITLES.get(key, key)
            figure, axes = _plot("epoch", title)
            _draw_together(axes, groups, key)
            for label, line in LINES.items():
                if any(curve.get_linestyle() == line for curve in axes.lines):
                    axes.plot([], [], line, color=GREY, label=label)
            _legend(axes, handle=2)
            pngs[title] = as_png(figure)
    return pngs


def _draw_together(axes: Axes, groups: Sequence[Histories], key: str) -> None:
    """A first epoch that would take over half of the height runs off the scale."""
    for histories, colour in zip(groups, row_colours(len(groups)), strict=True):
        _draw_mean(axes, histories, key, colour, LINES["training"])
        _draw_mean(axes, histories, f"validation_{key}", colour, LINES["validation"])
    if not axes.lines:
        return
    _scale_to_curves(axes, key)
    curves = [np.asarray(line.get_ydata(), float) for line in axes.lines]
    later = np.ma.masked_invalid(np.concatenate([c[1:] if len(c) > 2 else c for c in curves]))
    span = np.ma.ptp(later) if later.count() else 0
    whole = np.ma.ptp(np.ma.masked_invalid(np.concatenate(curves))) if span else 0
    if 0 < 2 * span < whole and axes.get_yscale() == "linear":
        axes.set_ylim(later.min() - span / 8, later.max() + span / 8)


def _panels(rows: list[Row], keys: Sequence[str] = ()) -> tuple[Figure, dict[str, Axes]]:
    """One for each of those columns, or else of their usual curves."""
    if not rows:
        raise InputError("there is nothing to plot, as no epoch has been trained yet.")
    keys = list(dict.fromkeys(keys)) or curves_of(rows)
    across = min(len(keys), 3)
    down = math.ceil(len(keys) / across)
    figure = Plot(figsize=(3 + 3 * across, 3.6 * down), dpi=SCREEN_DPI, layout="constrained")
    panels = {}
    for place, key in enumerate(keys, start=1):
        title = TITLES.get(key, key) if can_draw(key) else f"column {place}"
        panels[key] = figure.add_subplot(down, across, place, xlabel="epoch", ylabel=title)
        panels[key].grid()
    return figure, panels


def _draw_mean(axes: Axes, histories: Histories, column: str, colour: str, line: str) -> None:
    """Over the epochs that all have: where one stopped early, the mean of the rest would jump."""
    curves = [by_epoch(history, column) for history in histories]
    epochs = [epoch for epoch in curves[0] if all(epoch in curve for curve in curves)]
    if not epochs:
        return
    values = np.array([[curve[epoch] for epoch in epochs] for curve in curves])
    mean = values.mean(axis=0)
    _draw_curve(axes, dict(zip(epochs, mean, strict=True)), color=colour, linestyle=line)
    if len(curves) > 1:
        deviation = values.std(axis=0, ddof=1)
        axes.fill_between(epochs, mean - deviation, mean + deviation, fc=colour, alpha=0.13)


def row_colours(count: int) -> list[str]:
    if count <= len(COLOURS):
        return list(COLOURS[:count])
    rainbow = pictures.colour(np.linspace(0.03, 0.97, count), "turbo")
    return [f"#{bytes(colour).hex()}" for colour in rainbow]


def _label(name: str, number: int) -> str:
    """A name that cannot be drawn whole goes by its row in the table."""
    if not can_draw(name):
        return f"row {number}"
    if len(name) > LONGEST_LABEL:
        name = f"{name[: LONGEST_LABEL - 12]}… (row {number})"
    return f" {name}" if name.startswith("_") else name  # matplotlib would leave that one out


def _legend_below(figure: Figure, entries: list[tuple[str, str, Any]]) -> None:
    """The figure grows by the legend's height, so that many names do not squeeze the curves."""
    labels = [label for label, _, _ in entries]
    lines = [Line2D([], [], color=colour, linestyle=line) for _, colour, line in entries]
    letters = LETTERS_PER_INCH * figure.get_figwidth()
    columns = min(max(int(letters // (max(map(len, labels)) + 8)), 1), len(labels))
    figure.set_figheight(figure.get_figheight() + 0.22 * -(-len(labels) // columns))
    figure.legend(lines, labels, loc="outside lower center", ncols=columns, fontsize=9)
