"""A run's folder: its config, metrics, checkpoints and result."""

import csv
import io
import itertools
import json
import os
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from cnnlab.config import HEADER, Config, Places, Source, load_config
from cnnlab.config.earlier import EARLIER
from cnnlab.config.reader import read_content
from cnnlab.model import model_file
from cnnlab.model.model_file import BEST, LAST, reading
from cnnlab.support.errors import InputError
from cnnlab.support.files import write_atomically
from cnnlab.support.log import warn
from cnnlab.training import checkpoint
from cnnlab.training.history import Row, best_epoch
from cnnlab.training.listener import Listener
from cnnlab.training.loop import Loop

CONFIG, METRICS, RESULT = "config.yaml", "metrics.csv", "result.json"
REPORT, FIGURES = "report.html", "figures"
SAVE_SECONDS = 180  # the most work that a crash in a long epoch can cost


def _saved(config: Config) -> bytes:
    return HEADER + config.as_yaml().encode()


def require_savable(config: Config) -> None:
    """Written out in full, a config is longer and deeper. It must still open, or no run resumes."""
    read_content(_saved(config), f"with every default written out, the run's {CONFIG}")


def claim(output: Path | None, name: str) -> Path:
    """A folder that no other run has: `output`, or else runs/NAME, runs/NAME-2 and so on."""
    if output is not None:
        if not _try_to_claim(output):
            raise InputError(
                f"{output}: holds a run or a {CONFIG} already, which is never overwritten. "
                "Choose another --output"
                + (", or continue that run with --resume." if (output / LAST).exists() else ".")
            )
        return output
    names = (name if number == 1 else f"{name}-{number}" for number in itertools.count(1))
    return next(
        folder for folder in (Path("runs", name) for name in names) if _try_to_claim(folder)
    )


def _try_to_claim(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any((folder / file).exists() for file in (CONFIG, METRICS, RESULT, LAST, BEST)):
            return False
    except OSError as error:
        raise InputError(f"{folder}: cannot be a run's folder: {error.strerror}.") from error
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
    """`load_config`. But a run that began with an earlier text of a shipped config keeps that."""
    is_shipped = isinstance(source, str | Path) and not Path(source).is_file()
    for earlier in EARLIER.get(str(source), []) if resumed and is_shipped else []:
        with suppress(InputError):  # the run did not begin with this text
            config, places = load_config(source, {**earlier, **(overrides or {})})
            checkpoint.require_same_run(load_config(Path(str(resumed), CONFIG))[0], config)
            return config, places
    return load_config(source, overrides)


def reopen(folder: Path, loop: Loop, config: Config) -> None:
    """Continues the run in `folder` from its checkpoint, or from the start if it has none yet."""
    if (folder / LAST).exists():
        checkpoint.restore(folder / LAST, loop, config)
        _require_best(folder, loop)
    elif (folder / METRICS).exists():
        raise InputError(
            f"{folder}: has finished epochs, but its {LAST} is missing. Put that back, or start a "
            "new run in another folder."
        )
    elif not (folder / CONFIG).exists() or (folder / RESULT).exists():
        claim(folder, config.name)
    elif (text := (folder / CONFIG).read_bytes()).startswith(HEADER):
        saved, _ = load_config(folder / CONFIG)
        with reading(folder / CONFIG):
            checkpoint.require_same_run(saved, config)
    elif text:  # the user's own; an empty one is left by a run that was killed as it began
        claim(folder, config.name)


def _require_best(folder: Path, loop: Loop) -> None:
    """The run may end with an earlier epoch's model. If that is lost, the time to say so is now."""
    best = best_epoch(loop.history)
    if best is None or _stands_at_best(loop):
        return
    if not (folder / BEST).exists():
        raise InputError(
            f"{folder}: its {BEST}, the model of epoch {best}, is missing. Put that back, or to do "
            f"without it, copy {LAST} to that name."
        )
    model_file.read(folder / BEST)


def _stands_at_best(loop: Loop) -> bool:
    return not loop.unfinished and best_epoch(loop.history) == len(loop.history)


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
    numbers = {key: float(value) if value else None for key, value in row.items()}
    return numbers | {"epoch": int(row["epoch"]), "loss": float(row["loss"])}


def read_result(folder: Path) -> dict[str, Any] | None:
    """What result.json holds, or None if the run has not finished."""
    if not (folder / RESULT).exists():
        return None
    with _parsing(folder / RESULT) as text:
        return dict(json.loads(text))


@contextmanager
def _parsing(file: Path) -> Iterator[str]:
    try:
        yield file.read_text("utf-8-sig")
    except OSError as error:
        raise InputError(f"{file}: cannot be read: {error.strerror}.") from error
    except (ValueError, KeyError, TypeError, csv.Error) as error:
        raise InputError(f"{file}: is damaged, or was not written by cnnlab ({error}).") from error


class Recorder(Listener):
    """Keeps the folder up to date."""

    def __init__(self, folder: Path, loop: Loop, config: Config) -> None:
        self.folder, self.loop, self.config = folder, loop, config
        write_atomically(folder / CONFIG, _saved(config))
        self.saved = time.monotonic()
        if loop.history:  # a crash may have come between the checkpoint and these
            self._write_best_and_metrics()

    def wants_pause(self) -> bool:
        return time.monotonic() - self.saved > SAVE_SECONDS

    def paused(self) -> None:
        self._save()

    def epoch_ends(self, row: Row) -> None:
        self._save()  # first, so that no other file is ever ahead of the checkpoint
        self._write_best_and_metrics()

    def _save(self) -> None:
        checkpoint.save(self.folder / LAST, self.loop, self.config)
        for file in (self.folder / RESULT, self.folder / REPORT):
            if file.is_file():
                file.unlink()  # an extended run's are out of date now
        self.saved = time.monotonic()

    def finish(self, result: dict[str, Any]) -> None:
        write_atomically(self.folder / RESULT, f"{json.dumps(result, indent=2)}\n".encode())

    def _write_best_and_metrics(self) -> None:
        if _stands_at_best(self.loop):
            model_file.write(self.folder / BEST, self.loop.core.state())
        text = io.StringIO()
        writer = csv.DictWriter(text, list(self.loop.history[-1]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(self.loop.history)
        write_atomically(self.folder / METRICS, text.getvalue().encode())
