"""What a run's folder holds, and whether its files belong together."""

import csv
import io
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from cnnlab.formats.json_file import read_json
from cnnlab.formats.model_file import LAST, ModelFile, checksum
from cnnlab.support.errors import InputError, worded
from cnnlab.tasks.scores import MAIN_SCORES, TITLES

CONFIG = "config.yaml"
METRICS = "metrics.csv"
RESULT = "result.json"
REPORT = "report.html"
EARLIER_REPORT = "report-earlier.html"  # kept when a new report has less to show
FIGURES = "figures"
REPORT_TITLE = ": cnnlab report"  # how the title of every release's report ends
FIGURE_NAMES = (  # those that a report replaces unasked
    *("loss", *MAIN_SCORES, "confusion", "mistakes", "predictions", "fit"),
    *("batch", "filters", "input", "maps_*", "masks", "reconstructions"),
)

COLUMNS = {"epoch", "loss", "accuracy", "lr", "seconds", "images_per_second"}  # of metrics.csv
OWN_COLUMNS = COLUMNS | {"validation_loss", "validation_accuracy"}  # callbacks may add others


def _figures(folder: Path) -> list[Path]:
    """The files in figures/ whose names a report uses."""
    return [
        file
        for file in sorted((folder / FIGURES).glob("*"))  # to macOS, Loss.png is loss.png
        if any(fnmatch(file.name.lower(), f"{name}.png") for name in FIGURE_NAMES)
    ]


def files_in_the_way(folder: Path) -> list[Path]:
    """Those that a report would replace. One that `cnnlab report` wrote there is no loss."""
    report = [folder / REPORT] if _has_foreign_report(folder) else []
    return report + _figures(folder)


def _has_foreign_report(folder: Path) -> bool:
    if not os.path.lexists(folder / REPORT):
        return False
    if not (folder / REPORT).is_file():
        return True
    with (folder / REPORT).open("rb") as file:
        return f"{REPORT_TITLE}</title>".encode() not in file.read(2000)


def require_room(folder: Path) -> None:
    """For a folder with no saved model, in which no run can have drawn anything yet."""
    files = files_in_the_way(folder)
    if files:
        raise InputError(
            f"{files[0]}: is there already, and the run's report would replace it. "
            f"Move it away, or give the run another folder with {worded('--output', 'output')}."
        )


def protect(path: Path, names: Sequence[str]) -> None:
    """Refuses a path that leads to one of these files of a run's, even to one not written yet."""
    for file in (path, Path(os.path.realpath(path))):
        others = (METRICS, RESULT, LAST)
        in_run = file.name.lower() in names and file.with_name(CONFIG).is_file()
        if in_run and any(file.with_name(name).exists() for name in others):
            raise InputError(f"{path}: is a run's own {file.name}. Choose another name.")


def require_run(folder: Path) -> None:
    if not (folder / CONFIG).is_file():
        raise InputError(f"{folder}: is not a run's folder, as it has no {CONFIG}.")


def read_history(folder: Path) -> list[dict[str, Any]]:
    """The rows of metrics.csv. A run that has not finished an epoch has none."""
    if not (folder / METRICS).exists():
        return []
    with _parsing(folder / METRICS):
        text = (folder / METRICS).read_text("utf-8-sig")
        return [_as_numbers(row) for row in csv.DictReader(io.StringIO(text))]


def _as_numbers(row: dict[str, str]) -> dict[str, Any]:
    numbers: dict[str, Any] = {
        key: float(value) if value else None for key, value in row.items() if key in OWN_COLUMNS
    }
    for key in (key for key in row if key not in OWN_COLUMNS):  # a callback's column may hold text
        numbers[key] = row[key] or None
        with suppress(ValueError):
            numbers[key] = float(row[key])
    return numbers | {"epoch": int(row["epoch"]), "loss": float(row["loss"])}


def read_result(folder: Path) -> dict[str, Any] | None:
    """What result.json holds, or None if the run has not finished."""
    if not (folder / RESULT).exists():
        return None
    with _parsing(folder / RESULT):
        result = dict(read_json(folder / RESULT))
        scores = result.keys() & {f"test_{name}" for name in TITLES}
        for key in ("test_loss", "test_accuracy", *scores):
            if not isinstance(result[key], float | int | None):
                raise TypeError(f"{key} is not a number")
        return result


@contextmanager
def _parsing(file: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{file}: cannot be read: {error.strerror}.") from error
    except (ValueError, KeyError, TypeError, csv.Error) as error:
        raise InputError(f"{file}: is damaged, or was not written by cnnlab ({error}).") from error


def change_of_data(last: ModelFile, fingerprints: dict[str, str]) -> str:
    """How today's data differs from that of the checkpoint, as far as it can tell, or else ""."""
    for key, now in fingerprints.items():
        was = (last.training or {}).get(key)
        if was not in (None, now):
            return f"from {was} to {now}"
    return ""


def notes_of(last: ModelFile) -> list[str]:
    """What the checkpoint's run said about its data."""
    notes = (last.training or {}).get("notes", [])
    if not (isinstance(notes, list) and all(isinstance(note, str) for note in notes)):
        raise InputError("it is damaged: its notes are not a list of sentences.")
    return notes


def is_best_of(found: ModelFile, last: ModelFile, expected: str | None) -> bool:
    """Whether it is the best model of that checkpoint's run, with that checksum if one is known."""
    if expected is None:
        return _settings(found) == _settings(last)
    same_classes = found.description.classes == last.description.classes
    return same_classes and checksum({}, found.tensors) == expected


def _settings(content: ModelFile) -> list[Any]:
    """Those that cannot change in the course of a run."""
    saved = content.description
    return [saved.model.plain(), saved.seed, saved.classes, saved.preprocessing.normalization]
