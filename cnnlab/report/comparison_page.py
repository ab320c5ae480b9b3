"""A comparison as one page that needs no other file."""

from pathlib import Path

from cnnlab.report import charts
from cnnlab.report.comparison import Comparison
from cnnlab.report.markup import Html, image, section, table, tag
from cnnlab.report.saving import save_page

TITLE = "cnnlab comparison"


def write_comparison(comparison: Comparison, path: Path) -> None:
    runs = sum(len(group.trials) for group in comparison.groups)
    heading = f"A comparison of {runs:,} run{'s' * (runs > 1)}"
    parts = [tag("header", tag("h1", heading)), _results(comparison)]
    if any(trial.history for group in comparison.groups for trial in group.trials):
        parts.append(_curves(comparison))
    save_page(path, f"{heading}: ", TITLE, [*parts, _settings(comparison)])


def _results(comparison: Comparison) -> Html:
    explanation = (
        "Runs that differ only in their seed share a row, which gives their mean ± standard "
        "deviation. The scores are those of the epoch with the lowest validation loss, or else of "
        "the last. Choose by the validation scores, or the test scores will flatter your choice."
    )
    names = {"run": comparison.setting_columns()["run"]}
    return section("Results", explanation, _table(names | comparison.result_columns()))


def _curves(comparison: Comparison) -> Html:
    figure = comparison.plot()
    figure.set_dpi(180)
    with charts.drawing():
        plot = image(charts.as_png(figure), "the learning curves of all the runs")
    explanation = "A band is one standard deviation to each side of the mean over seeds."
    return section("Learning curves", explanation, tag("div.wide", plot))


def _settings(comparison: Comparison) -> Html:
    if not comparison.differences:
        return section("Settings", "No key differs between the rows.")
    explanation = "These are the keys that differ. Each run's config.yaml has the rest."
    return section("Settings", explanation, _table(comparison.setting_columns()))


def _table(columns: dict[str, list[str]]) -> Html:
    return tag("div.runs", table(list(columns), zip(*columns.values(), strict=True)))
