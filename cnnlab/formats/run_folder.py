"""A run's folder: its config, metrics, checkpoints and result."""

import csv
import io
import itertools
import json
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from cnnlab.config import HEADER, Config, Places, Source, load_config
from cnnlab.config.reader import read_content, read_file
from cnnlab.formats.model_file import BEST, LAST, reading
from cnnlab.support.errors import Error, InputError, RunError, worded
from cnnlab.support.files import remove_partials
from cnnlab.support.log import warn
from cnnlab.training import best_model, checkpoint
from cnnlab.training.history import OWN, Row
from cnnlab.training.loop import Loop

CONFIG = "config.yaml"
METRICS = "metrics.csv"
RESULT = "result.json"
REPORT = "report.html"
FIGURES = "figures"
REPORT_TITLE = ": cnnlab report"  # how the title of every release's report ends
FIGURE_NAMES = (
    *("loss", "accuracy", "confusion", "mistakes", "predictions", "fit"),
    *("batch", "filters", "input", "maps_*", "masks", "reconstructions"),
)
SAVE_SECONDS = 180  # the most work that a crash can cost


def config_text(config: Config) -> bytes:
    return HEADER + config.as_yaml().encode()


def require_savable(config: Config) -> None:
    """Written out in full, a config is longer and deeper. It must still open, or no run resumes."""
    read_content(config_text(config), f"with every default written out, the run's {CONFIG}")
    Config.parse(config.plain())  # as a checkpoint's is, with the paths now made absolute


def claim(output: Path | None, name: str) -> Path:
    """A folder that no other run has: `output`, or else runs/NAME, runs/NAME-2 and so on."""
    if output is None:
        names = (name if number == 1 else f"{name}-{number}" for number in itertools.count(1))
        folders = (Path("runs", name) for name in names)
        return next(one for one in folders if not _files_in_the_way(one) and _try_to_claim(one))
    _make(output)
    if not _has_results(output):
        require_room(output)
        if _try_to_claim(output) or _has_empty_config(output):
            return output
    raise InputError(
        f"{output}: holds a run or a {CONFIG} already, which is never overwritten. "
        f"Choose another {worded('--output', 'output')}"
        + (
            f", or continue that run with {worded('--resume', 'resume=True')}."
            if (output / LAST).exists()
            else "."
        )
    )


def _make(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{folder}: cannot be a run's folder: {error.strerror}.") from error


def _has_results(folder: Path) -> bool:
    return any(os.path.lexists(folder / file) for file in (METRICS, RESULT, LAST, BEST))


def _has_empty_config(folder: Path) -> bool:
    """A run that was killed as it began leaves one."""
    return (folder / CONFIG).is_file() and (folder / CONFIG).stat().st_size == 0


def _try_to_claim(folder: Path) -> bool:
    _make(folder)
    if _has_results(folder):
        return False
    try:
        (folder / CONFIG).touch(exist_ok=False)  # of two runs that race, only one can create it
    except FileExistsError:
        return False
    except OSError as error:
        raise InputError(f"{folder}: cannot be written to: {error.strerror}.") from error
    return True


def load_for(
    resumed: Path | None, source: Source, overrides: Mapping[str, Any] | None
) -> tuple[Config, Places]:
    """`load_config`, for a new run or for the one in `resumed`."""
    if resumed:  # it needs its first weights no more, and their name may be enough
        with suppress(Error):
            return load_config(source, overrides, download=True)
    return load_config(source, overrides, download=not resumed)


def reopen(folder: Path, loop: Loop, config: Config) -> None:
    """Continues the run in `folder` from its checkpoint, or from the start if it has none yet."""
    if (folder / LAST).exists():
        checkpoint.restore(folder / LAST, loop, config)
        best_model.require(folder, loop)
    elif (folder / METRICS).exists():
        raise InputError(
            f"{folder}: has finished epochs, but its {LAST} is missing. Put that back, or start a "
            "new run in another folder."
        )
    elif _has_only_begun(folder):
        saved, _ = load_config(folder / CONFIG)
        with reading(folder / CONFIG):
            checkpoint.require_same_run(saved, config)
        require_room(folder)
    else:
        claim(folder, config.name)
    for name in (CONFIG, METRICS, RESULT, LAST, BEST):
        remove_partials(folder / name)


def _has_only_begun(folder: Path) -> bool:
    """Whether it holds a config that cnnlab wrote, unlike a user's own, and nothing later."""
    config = folder / CONFIG
    return not _has_results(folder) and config.is_file() and read_file(config).startswith(HEADER)


@contextmanager
def given_up_if_unwritable(folder: Path) -> Iterator[None]:
    """A new run that could save nothing, as on a full disk, must not block the next try."""
    try:
        yield
    except RunError as error:
        if isinstance(error.__cause__, OSError) and not (folder / LAST).exists():
            (folder / CONFIG).unlink(missing_ok=True)
        raise


def _figures(folder: Path) -> list[Path]:
    """The files in figures/ whose names a report uses."""
    return [
        file
        for file in sorted((folder / FIGURES).glob("*"))  # to macOS, Loss.png is loss.png
        if any(fnmatch(file.name.lower(), f"{name}.png") for name in FIGURE_NAMES)
    ]


def _files_in_the_way(folder: Path) -> list[Path]:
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
    files = _files_in_the_way(folder)
    if files:
        raise InputError(
            f"{files[0]}: is there already, and the run's report would replace it. "
            f"Move it away, or give the run another folder with {worded('--output', 'output')}."
        )


def require_run(folder: Path) -> None:
    if not (folder / CONFIG).is_file():
        raise InputError(f"{folder}: is not a run's folder, as it has no {CONFIG}.")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps a second live run out. The system lifts the lock however this process ends."""
    if sys.platform == "win32":  # which cannot lock a folder
        yield
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise InputError(f"{folder}: another run is writing to it right now.") from error
        except OSError as error:
            warn(f"warning: {folder} cannot be locked: {error.strerror}.")
        yield
    finally:
        os.close(descriptor)


def read_history(folder: Path) -> list[Row]:
    """The rows of metrics.csv. A run that has not finished an epoch has none."""
    if not (folder / METRICS).exists():
        return []
    with _parsing(folder / METRICS) as text:
        return [_as_numbers(row) for row in csv.DictReader(io.StringIO(text))]


def _as_numbers(row: dict[str, str]) -> Row:
    numbers: Row = {
        key: float(value) if value else None for key, value in row.items() if key in OWN
    }
    for key in (key for key in row if key not in OWN):  # a callback's column may hold text
        numbers[key] = row[key] or None
        with suppress(ValueError):
            numbers[key] = float(row[key])
    return numbers | {"epoch": int(row["epoch"]), "loss": float(row["loss"])}


def read_result(folder: Path) -> dict[str, Any] | None:
    """What result.json holds, or None if the run has not finished."""
    if not (folder / RESULT).exists():
        return None
    with _parsing(folder / RESULT) as text:
        result = dict(json.loads(text))
        for key in ("test_loss", "test_accuracy"):
            if not isinstance(result[key], float | int | None):
                raise TypeError(f"{key} is not a number")
        return result


@contextmanager
def _parsing(file: Path) -> Iterator[str]:
    try:
        yield file.read_text("utf-8-sig")
    except OSError as error:
        raise InputError(f"{file}: cannot be read: {error.strerror}.") from error
    except (ValueError, KeyError, TypeError, csv.Error) as error:
        raise InputError(f"{file}: is damaged, or was not written by cnnlab ({error}).") from error
