"""Plots that are handed to the user as a matplotlib Figure, to show, to change or to save."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from cnnlab.report import charts
from cnnlab.report.plotting import import_matplotlib
from cnnlab.report.style import BLUE, GREEN, GREY, ORANGE
from cnnlab.support.errors import InputError
from cnnlab.training.history import Row

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

SCREEN_DPI = 100
COLOURS = (BLUE, ORANGE, GREEN, "#c0392b", "#7d4fb5", "#8c5a3c", "#d65fa8", "#17a2b8")
LONGEST_LABEL = 80
LETTERS_PER_INCH = 12  # in a legend

Histories = Sequence[list[Row]]


def plot_history(rows: Sequence[Row]) -> "Figure":
    """The loss and the accuracy by epoch, in training and in validation."""
    with charts.drawing():
        figure, panels = _panels(rows)
        for key, axes in panels.items():
            charts.draw_history(axes, list(rows), key)
        return figure


def plot_search(
    rates: Sequence[float], losses: Sequence[float], suggestion: float | None
) -> "Figure":
    """The loss at each learning rate that was tried."""
    with charts.drawing():
        figure = charts.Plot(figsize=(6, 3.6), dpi=SCREEN_DPI, layout="constrained")
        axes = figure.add_subplot(xlabel="learning rate", ylabel="loss", xscale="log")
        axes.grid()
        axes.plot(rates, losses, color=BLUE)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.tick_params(axis="x", which="minor", labelbottom=False)
        finite = [loss for loss in losses if np.isfinite(loss)]
        if finite and (fall := finite[0] - min(finite)) > 0 and max(finite) > finite[0] + 2 * fall:
            axes.set_ylim(min(finite) - fall / 10, finite[0] + 2 * fall)  # or the rise hides it
        if suggestion is not None:
            label = f"suggestion: {suggestion:.2g}"
            axes.axvline(suggestion, color=ORANGE, linestyle="--", label=label)
            charts.legend(axes)
        return figure


def plot_together(groups: Sequence[tuple[str, Histories]]) -> "Figure":
    """A colour for each name. Several histories under one name are shown as mean ± deviation."""
    rows = [row for _, histories in groups for history in histories for row in history]
    with charts.drawing():
        figure, panels = _panels(rows)
        colours = _colours(len(groups))
        for key, axes in panels.items():
            for (_, histories), colour in zip(groups, colours, strict=True):
                _draw_mean(axes, histories, key, colour, "-")
                _draw_mean(axes, histories, f"validation_{key}", colour, "--")
            charts.scale_to_curves(axes, key)
        labels = [_label(name, number) for number, (name, _) in enumerate(groups, start=1)]
        entries = [(label, colour, "-") for label, colour in zip(labels, colours, strict=True)]
        if any("validation_loss" in row for row in rows):
            entries += [("training", GREY, "-"), ("validation", GREY, "--")]
        _legend_below(figure, entries)
        return figure


def _panels(rows: Sequence[Row]) -> tuple["Figure", dict[str, "Axes"]]:
    """One for the loss, and one for the accuracy unless this is regression."""
    if not rows:
        raise InputError("there is nothing to plot, as no epoch has been trained yet.")
    keys = [key for key in ("loss", "accuracy") if charts.by_epoch(list(rows), key)]
    figure = charts.Plot(figsize=(3 + 3 * len(keys), 3.6), dpi=SCREEN_DPI, layout="constrained")
    panels = {}
    for place, key in enumerate(keys, start=1):
        panels[key] = figure.add_subplot(1, len(keys), place, xlabel="epoch", ylabel=key)
        panels[key].grid()
    return figure, panels


def _draw_mean(axes: "Axes", histories: Histories, column: str, colour: str, line: str) -> None:
    """Over the epochs that all have: where one stopped early, the mean of the rest would jump."""
    curves = [charts.by_epoch(history, column) for history in histories]
    epochs = [epoch for epoch in curves[0] if all(epoch in curve for curve in curves)]
    if not epochs:
        return
    values = np.array([[curve[epoch] for epoch in epochs] for curve in curves])
    mean = values.mean(axis=0)
    charts.draw_curve(axes, dict(zip(epochs, mean, strict=True)), color=colour, linestyle=line)
    if len(curves) > 1:
        deviation = values.std(axis=0, ddof=1)
        axes.fill_between(epochs, mean - deviation, mean + deviation, fc=colour, alpha=0.13)


def _colours(count: int) -> list[str]:
    if count <= len(COLOURS):
        return list(COLOURS[:count])
    rainbow = import_matplotlib().colormaps["turbo"](np.linspace(0.03, 0.97, count), bytes=True)
    return [f"#{bytes(colour[:3]).hex()}" for colour in rainbow]


def _label(name: str, number: int) -> str:
    """A name that cannot be drawn whole goes by its row in the table."""
    if not charts.can_draw(name):
        return f"row {number}"
    if len(name) > LONGEST_LABEL:
        name = f"{name[: LONGEST_LABEL - 12]}… (row {number})"
    return f" {name}" if name.startswith("_") else name  # matplotlib would leave that one out


def _legend_below(figure: "Figure", entries: list[tuple[str, str, Any]]) -> None:
    """The figure grows by the legend's height, so that many names do not squeeze the curves."""
    from matplotlib.lines import Line2D

    labels = [label for label, _, _ in entries]
    lines = [Line2D([], [], color=colour, linestyle=line) for _, colour, line in entries]
    letters = LETTERS_PER_INCH * figure.get_figwidth()
    columns = min(max(int(letters // (max(map(len, labels)) + 8)), 1), len(labels))
    figure.set_figheight(figure.get_figheight() + 0.22 * -(-len(labels) // columns))
    figure.legend(lines, labels, loc="outside lower center", ncols=columns, fontsize=9)
