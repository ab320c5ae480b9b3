"""Several runs side by side: the settings that differ, the results and the curves."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cnnlab.config.overrides import Values, differences
from cnnlab.report import markup
from cnnlab.report.markup import Html, image, save_page, section, tag
from cnnlab.report.runs import RESULTS, Group, Spread, Trial, by_seed, find_trials, under_name
from cnnlab.support.errors import InputError
from cnnlab.support.text import html_table, table, without_folders

if TYPE_CHECKING:
    from matplotlib.figure import Figure

LONGEST_VALUE = 40
NOTHING = "-"


def compare(runs: Mapping[Any, Any] | Iterable[Any] | str | PathLike[str]) -> "Comparison":
    """A table of runs, with the settings that differ and the results. `.plot()` draws the curves.

        cnnlab.compare({"slow": history, "fast": "runs/cnn4"}).plot()

    Each is a history, a run's folder, what `cnnlab.fit` returned, or a list of these with one for
    each seed. A sweep's folder stands for its runs. Without names, pass a list.
    """
    if not isinstance(runs, Mapping):
        return Comparison(by_seed(find_trials(runs, "runs")))
    named = [under_name(str(name), find_trials(run, str(name))) for name, run in runs.items()]
    if not named:
        raise InputError("runs: is empty, so there is nothing to compare.")
    return Comparison([group for groups in named for group in groups])


class Comparison:
    """Prints as a table, with a row for each run or set of seeds. `as_dict` gives the numbers."""

    def __init__(self, groups: list[Group]) -> None:
        self.groups = groups
        known = {row: group.settings for row, group in enumerate(groups) if group.settings}
        self.differences = dict(differences(known)) if known else {}

    def plot(self) -> "Figure":
        """The loss and the accuracy by epoch, in a colour for each row."""
        from cnnlab.report.charts import plot_together

        names = _for_sharing([_without_swept_paths(g.name, g) for g in self.groups])
        histories = [[trial.history for trial in group.trials] for group in self.groups]
        return plot_together(list(zip(names, histories, strict=True)))

    def as_dict(self) -> dict[str, Any]:
        """What `cnnlab compare --json` prints."""
        groups = [
            {
                "name": group.name,
                "settings": {key: of[row] for key, of in self.differences.items() if row in of},
                "results": {key: one and one._asdict() for key, one in group.results().items()},
                "runs": [_described(trial) for trial in group.trials],
            }
            for row, group in enumerate(self.groups)
        ]
        return {"keys": list(self.differences), "groups": groups}

    def __repr__(self) -> str:
        columns = self.setting_columns() | self.result_columns()
        rows = list(zip(*columns.values(), strict=True))
        return table(list(columns), rows, left=1 + len(self.differences))

    def _repr_html_(self) -> str:
        columns = self.setting_columns() | self.result_columns()
        return html_table(list(columns), list(zip(*columns.values(), strict=True)))

    def setting_columns(self) -> dict[str, list[str]]:
        """The cells under each heading: the names, then each key that differs."""
        names = [_name(group) for group in self.groups]
        cells = {key: _show_values(of, len(names)) for key, of in self.differences.items()}
        return {"run": names, **cells}

    def result_columns(self) -> dict[str, list[str]]:
        """Those that some row has."""
        results = [group.results() for group in self.groups]
        return {
            _heading(key): [_show_result(key, row[key]) for row in results]
            for key in RESULTS
            if any(row[key] for row in results)
        }


def _described(trial: Trial) -> dict[str, Any]:
    return {
        "name": trial.name,
        "folder": trial.folder and str(trial.folder),
        "seed": (trial.settings or {}).get("seed"),
        "finished": trial.finished,
        **trial.results(),
    }


def _name(group: Group) -> str:
    if len(group.trials) > 1:
        return f"{group.name} ({len(group.trials)} runs)"
    return group.name if group.trials[0].finished else f"{group.name} (unfinished)"


def _without_swept_paths(name: str, group: Group) -> str:
    """A sweep over paths spells them out in its folders' names, as data.path=home_ann_photos."""

    def last_part(setting: re.Match[str]) -> str:
        value = ((group.settings or {}).get(setting[1]) or {}).get(setting[2])
        is_path = isinstance(value, str) and Path(value).is_absolute()
        return f"{setting[1]}.{setting[2]}={Path(str(value)).name}" if is_path else setting[0]

    return re.sub(r"(data|model)\.(\w+)=[^,\s]*", last_part, name)


def _heading(key: str) -> str:
    return (
        f"training {key}"
        if key in ("loss", "accuracy")
        else key.replace("_", " ").replace("iou", "IoU")
    )


def _show_values(values: Values, rows: int) -> list[str]:
    """Values that no cell can hold, such as whole networks, are only numbered."""
    texts = {row: _as_text(value) for row, value in values.items()}
    lists = [texts[row] for row, value in values.items() if not isinstance(value, str)]
    if any(len(text) > LONGEST_VALUE for text in lists):
        variants = list(dict.fromkeys(texts.values()))
        texts = {row: f"variant {variants.index(text) + 1}" for row, text in texts.items()}
    return [texts.get(row, NOTHING) for row in range(rows)]


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _show_result(key: str, spread: Spread | None) -> str:
    if spread is None:
        return NOTHING
    mean, deviation = spread
    if key in ("epochs", "seconds"):
        return f"{mean:g}" if key == "epochs" else f"{mean:,.1f}"
    form, rougher = (".2%", ".2%") if key.endswith(("accuracy", "iou")) else ("#.4g", ".2g")
    return format(mean, form) + ("" if deviation is None else f" ± {deviation:{rougher}}")


# ---- A comparison as one page that needs no other file ----


TITLE = "cnnlab comparison"


def write_comparison(comparison: Comparison, path: Path) -> None:
    runs = sum(len(group.trials) for group in comparison.groups)
    heading = f"A comparison of {runs:,} {'runs' if runs > 1 else 'run'}"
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
    return section("Results", explanation, _table(comparison, comparison.result_columns()))


def _curves(comparison: Comparison) -> Html:
    from cnnlab.report import charts  # matplotlib loads slowly, and a table needs none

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
    return section("Settings", explanation, _table(comparison, comparison.setting_columns()))


def _table(comparison: Comparison, columns: dict[str, list[str]]) -> Html:
    names = [_without_swept_paths(_name(group), group) for group in comparison.groups]
    columns = {"run": names} | {key: cells for key, cells in columns.items() if key != "run"}
    rows = zip(*map(_for_sharing, columns.values()), strict=True)
    return tag("div.runs", markup.table(list(columns), rows))


def _for_sharing(cells: list[str]) -> list[str]:
    """Without the folders of absolute paths. Those that then look alike are numbered."""
    short = {cell: without_folders(cell, [cell]) for cell in cells}
    alike = Counter(short.values())
    shown = {
        cell: text if alike[text] == 1 else f"{text} ({number})"
        for number, (cell, text) in enumerate(short.items(), start=1)
    }
    return [shown[cell] for cell in cells]
