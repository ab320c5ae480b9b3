"""Several runs side by side: the settings that differ, the results and the curves."""

import json
import math
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from cnnlab.config.overrides import Values, differences
from cnnlab.formats.run_folder import REPORT
from cnnlab.report.markup import Html, image, join, save_page, section, tag
from cnnlab.report.runs import (
    RESULTS,
    TEST,
    TRAINING,
    VALIDATION,
    Group,
    Spread,
    Trial,
    by_experiment,
    find_trials,
    under_name,
)
from cnnlab.support.errors import InputError
from cnnlab.support.text import html_table, table, without_folders
from cnnlab.tasks.scores import ERRORS, TITLES, show_score
from cnnlab.training.history import Row

if TYPE_CHECKING:
    from matplotlib.figure import Figure

LONGEST_VALUE = 40
WIDEST_TABLE = 120  # letters. A wider one is printed as a table for each split.
NOTHING = "-"
POSING_THE_TASK = ("name", "path", "classes", "group_pattern", "group_column", "folds", "fold")

Columns = dict[str, list[str]]  # the cells under each heading


def compare(runs: Mapping[Any, Any] | Iterable[Any] | str | PathLike[str]) -> "Comparison":
    """A table of runs, with the settings that differ and the results. `.plot()` draws the curves.

        cnnlab.compare({"slow": history, "fast": "runs/cnn4"}).plot()

    Each is a history, a run's folder, what `cnnlab.fit` returned, or a list of these with one for
    each seed or fold. A sweep's folder stands for its runs. Without names, pass a list.
    """
    if not isinstance(runs, Mapping):
        return Comparison(by_experiment(find_trials(runs, "runs")))
    named = [under_name(str(name), find_trials(run, str(name))) for name, run in runs.items()]
    if not named:
        raise InputError("runs: is empty, so there is nothing to compare.")
    return Comparison([group for groups in named for group in groups])


class Comparison:
    """Prints as a table, where seeds and folds share a row. `as_dict` gives the numbers."""

    def __init__(self, groups: list[Group]) -> None:
        self.groups = groups
        known = {row: group.settings for row, group in enumerate(groups) if group.settings}
        self.differences = dict(differences(known)) if known else {}
        self.results = [group.results() for group in groups]

    def plot(self) -> "Figure":
        """The loss and the main score by epoch, in a colour for each row."""
        from cnnlab.report.charts import plot_together

        return plot_together(self.curves())

    def curves(self) -> list[tuple[str, list[list[Row]]]]:
        """Each row's name and histories."""
        names = _for_sharing([_without_swept_paths(g.name, g) for g in self.groups])
        histories = [[trial.history for trial in group.trials] for group in self.groups]
        return list(zip(names, histories, strict=True))

    def as_dict(self) -> dict[str, Any]:
        """What `cnnlab compare --json` prints."""
        groups = [
            {
                "name": group.name,
                "settings": {key: of[row] for key, of in self.differences.items() if row in of},
                "results": {
                    key: one and {"mean": one.mean, "deviation": one.deviation}
                    for key, one in self.results[row].items()
                },
                "runs": [_described(trial) for trial in group.trials],
            }
            for row, group in enumerate(self.groups)
        ]
        return {"keys": list(self.differences), "groups": groups}

    def __repr__(self) -> str:
        settings = self.setting_columns()
        whole = _as_table(settings | self.result_columns(RESULTS), len(settings))
        if max(map(len, whole.splitlines())) <= WIDEST_TABLE:
            return whole
        tables = [_as_table(settings | self.result_columns(TRAINING), len(settings))]
        for columns in filter(None, map(self.result_columns, (VALIDATION, TEST))):
            tables.append(_as_table({"run": settings["run"]} | columns, 1))
        return "\n\n".join(tables)

    def _repr_html_(self) -> str:
        columns = self.setting_columns() | self.result_columns(RESULTS)
        return html_table(list(columns), list(zip(*columns.values(), strict=True)))

    def setting_columns(self) -> Columns:
        """The names, then each key that differs."""
        names = [_name(group) for group in self.groups]
        cells = {key: _show_values(of, len(names)) for key, of in self.differences.items()}
        return {"run": names, **cells}

    def result_columns(self, keys: Iterable[str]) -> Columns:
        """Those that some row has."""
        rows = list(zip(self.groups, self.results, strict=True))
        return {
            _heading(key): [_show_result(key, row[key], len(group.trials)) for group, row in rows]
            for key in keys
            if any(row[key] for row in self.results)
        }

    def best(self) -> tuple[str, list[int]]:
        """The key that the finished rows are judged by, and those that do best by it.

        It is the validation score that they all monitor, or else the foremost that they all have.
        Only rows without any are judged by their test. None is best if their data differs, or
        the split that leaks most would win.
        """
        rows = [row for row, group in enumerate(self.groups) if group.trials[0].finished]
        data = [(self.groups[row].settings or {}).get("data") for row in rows]
        tasks = {str(list(map(one.get, POSING_THE_TASK))) for one in data if isinstance(one, dict)}
        if len(rows) < 2 or len(tasks) > 1:
            return "", []
        monitors = {self.groups[row].trials[0].setting("train", "monitor") for row in rows}
        chosen = [f"validation_{name}" for name in TITLES if monitors == {name}]
        for key in (*chosen, *VALIDATION, *TEST):
            spreads = {row: self.results[row][key] for row in rows}
            means = {row: one.mean for row, one in spreads.items() if one}
            if len(means) == len(rows):
                pick = min if key.endswith(ERRORS) else max
                top = pick(filter(math.isfinite, means.values()), default=None)
                return key, [row for row in rows if means[row] == top]
        return "", []


def _as_table(columns: Columns, left: int) -> str:
    return table(list(columns), list(zip(*columns.values(), strict=True)), left)


def _described(trial: Trial) -> dict[str, Any]:
    return {
        "name": trial.name,
        "folder": trial.folder and str(trial.folder),
        "seed": trial.seed,
        "fold": trial.fold,
        "finished": trial.finished,
        **trial.results(),
    }


def _name(group: Group) -> str:
    """Such as "cnn4 (3 runs)" or "cnn4 (4 of 5 folds)"."""
    first = group.trials[0]
    if not first.finished and len(group.trials) == 1:
        return f"{group.name} (unfinished)"
    counts = []
    if group.folds:
        folds = first.setting("data", "folds")
        done = len(group.folds)
        counts.append(f"{folds} folds" if done == folds else f"{done} of {folds} folds")
    if len(group.trials) > max(len(group.folds), 1):
        counts.append(f"{len(group.trials)} runs")
    return f"{group.name} ({', '.join(counts)})" if counts else group.name


def _without_swept_paths(name: str, group: Group) -> str:
    """A sweep over paths spells them out in its folders' names, as data.path=home_ann_photos."""

    def last_part(setting: re.Match[str]) -> str:
        value = ((group.settings or {}).get(setting[1]) or {}).get(setting[2])
        is_path = isinstance(value, str) and Path(value).is_absolute()
        return f"{setting[1]}.{setting[2]}={Path(str(value)).name}" if is_path else setting[0]

    return re.sub(r"(data|model)\.(\w+)=[^,\s]*", last_part, name)


def _heading(key: str) -> str:
    if key in TRAINING:
        return key if key in ("epochs", "seconds") else f"training {key}"
    split, _, name = key.partition("_")
    return f"{split} {TITLES.get(name, name)}"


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


def _show_result(key: str, spread: Spread | None, runs: int) -> str:
    if spread is None:
        return NOTHING
    if key in ("epochs", "seconds"):
        return f"{spread.mean:g}" if key == "epochs" else f"{spread.mean:,.1f}"
    name = key if key in TRAINING else key.partition("_")[2]
    text = show_score(name, spread.mean)
    if spread.deviation is not None:
        rough = f"{float(f'{spread.deviation:.2g}'):g}"  # twice, or 120 would be 1.2e+02
        text += f" ± {rough if name in ERRORS else show_score(name, spread.deviation)}"
    return text if spread.runs == runs else f"{text} ({spread.runs} of {runs})"


# ---- A comparison as one page that needs no other file ----


TITLE = "cnnlab comparison"


def write_comparison(comparison: Comparison, path: Path) -> None:
    runs = sum(len(group.trials) for group in comparison.groups)
    heading = f"A comparison of {runs:,} {'runs' if runs > 1 else 'run'}"
    parts = [tag("header", tag("h1", heading)), _results(comparison, path.parent)]
    if any(trial.history for group in comparison.groups for trial in group.trials):
        parts.append(_curves(comparison))
    save_page(path, f"{heading}: ", TITLE, [*parts, _settings(comparison)])


def _results(comparison: Comparison, folder: Path) -> Html:
    """A table for each split. The first one marks the best row and links to the reports."""
    key, best = comparison.best()
    explanation = (
        "Runs that differ only in their seed or their fold share a row, which gives their mean ± "
        "standard deviation. The scores are those of each run's best epoch, or else of its last. "
        "Choose by the validation scores, or the test scores will flatter your choice."
    )
    if best:
        explanation += f" The best row is marked by its {_heading(key)}."
    names = _shared_names(comparison)
    in_full = [
        join([name, tag("span.badge", "best") if row in best else "", _links(group, folder)])
        for row, (name, group) in enumerate(zip(names, comparison.groups, strict=True))
    ]
    parts: list[Html] = []
    for split, keys in {"validation": VALIDATION, "test": TEST, "training": TRAINING}.items():
        columns = comparison.result_columns(keys)
        columns = {heading.removeprefix(f"{split} "): cells for heading, cells in columns.items()}
        if columns:
            rows = _table("div.runs.scores", names if parts else in_full, columns, best)
            parts += [tag("h3", split.title()), rows]
    return section("Results", explanation, *parts)


def _links(group: Group, folder: Path) -> Html:
    links = []
    for trial in sorted(group.trials, key=lambda one: (one.fold or 0, one.seed or 0)):
        address = _address(trial, group, folder.resolve())
        words = [f"fold {trial.fold}"] if len(group.folds) > 1 else []
        words += [f"seed {trial.seed}"] if len(group.seeds) > 1 else []
        if address:
            links.append(tag("a", ", ".join(words) or "report", href=address))
    return tag("div.links", *links) if links else Html()


def _address(trial: Trial, group: Group, folder: Path) -> str:
    """Of a run's report, from the page's folder. Empty if it would give a private path away."""
    if trial.folder is None or not (trial.folder / REPORT).is_file():
        return ""
    report = (trial.folder / REPORT).resolve()
    common = next((above for above in report.parents if folder.is_relative_to(above)), None)
    home = Path(os.path.expanduser("~"))  # noqa: PTH111, as Path.home fails for a user without one
    if common is None or common == common.parent or common in home.parents:
        return ""
    address = Path(os.path.relpath(report, folder)).as_posix()
    return quote(os.fsencode(address)) if _without_swept_paths(address, group) == address else ""


def _curves(comparison: Comparison) -> Html:
    """A picture for each plot and a legend of text, so that a narrow screen can rearrange them."""
    from cnnlab.report import charts  # matplotlib loads slowly, and a table needs none

    curves = comparison.curves()
    legend = [
        tag("span", tag("span.swatch.chart", style=f"background:{colour}"), name)
        for (name, _), colour in zip(curves, charts.row_colours(len(curves)), strict=True)
    ]
    plots = [
        image(png, f"the {title} of all the runs in each epoch")
        for title, png in charts.curves_together([histories for _, histories in curves]).items()
    ]
    explanation = (
        "A band is one standard deviation to each side of a row's mean. The first epoch may lie "
        "off the scale, which would otherwise flatten the others."
    )
    return section(
        "Learning curves", explanation, tag("div.legend", *legend), tag("div.pair", *plots)
    )


def _settings(comparison: Comparison) -> Html:
    if not comparison.differences:
        return section("Settings", "No key differs between the rows.")
    explanation = "These are the keys that differ. Each run's config.yaml has the rest."
    columns = comparison.setting_columns()
    columns = {key: _for_sharing(columns[key]) for key in comparison.differences}
    rows = _table("div.runs", _shared_names(comparison), columns, comparison.best()[1])
    return section("Settings", explanation, rows)


def _table(element: str, names: Sequence[str], columns: Columns, best: list[int]) -> Html:
    """Each cell carries its heading, as a narrow screen shows a row as a block."""
    rows = []
    for row, name in enumerate(names):
        cells = [tag("td", of[row], **{"data-label": title}) for title, of in columns.items()]
        rows.append(tag("tr.best" if row in best else "tr", tag("td", name), *cells))
    header = tag("thead", tag("tr", *(tag("th", title) for title in ("run", *columns))))
    return tag(f"{element}.scroll", tag("table", header, tag("tbody", *rows)))


def _shared_names(comparison: Comparison) -> list[str]:
    return _for_sharing([_without_swept_paths(_name(group), group) for group in comparison.groups])


def _for_sharing(cells: list[str]) -> list[str]:
    """Without the folders of absolute paths. Those that then look alike are numbered."""
    short = {cell: without_folders(cell, [cell]) for cell in cells}
    alike = Counter(short.values())
    shown = {
        cell: text if alike[text] == 1 else f"{text} ({number})"
        for number, (cell, text) in enumerate(short.items(), start=1)
    }
    return [shown[cell] for cell in cells]
