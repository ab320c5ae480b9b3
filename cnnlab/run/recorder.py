"""Keeps a run's folder up to date while it trains.

A checkpoint and metrics.csv both hold the whole history. Written after each of n epochs, they would
cost n² rows. So a quick epoch's checkpoint waits in memory, and a later one takes its place.
"""

import json
import time
from pathlib import Path
from typing import Any

from cnnlab.config import Config
from cnnlab.formats import model_file
from cnnlab.formats.model_file import BEST, LAST
from cnnlab.formats.run_folder import CONFIG, METRICS, REPORT, RESULT
from cnnlab.run.folder import config_text
from cnnlab.support.errors import HeldFileError, InputError, RunError, as_command
from cnnlab.support.files import remove, write_atomically
from cnnlab.support.log import warn
from cnnlab.support.text import csv_line
from cnnlab.training.callbacks import Callback
from cnnlab.training.checkpoint import Snapshot
from cnnlab.training.history import Row, columns_of
from cnnlab.training.loop import Loop

FIRST_EPOCHS = 10  # each of these is saved, however quick
SECONDS_PER_ROW = 0.01  # of training since the last save, for each row that the next one writes
SAVE_SECONDS = 180  # the most work that a crash can cost


class Recorder(Callback):
    """The checkpoint is always written first, so that no other file is ever ahead of it."""

    def __init__(self, folder: Path, loop: Loop, config: Config) -> None:
        self.folder = folder
        self.loop = loop
        self._config = config
        self._waiting: list[Snapshot] = []  # one of the best epoch, and one of the latest
        self._held: set[str] = set()  # the files that another program keeps out of date
        self._saved = time.monotonic()
        write_atomically(folder / CONFIG, config_text(config))
        self._write_metrics(loop.history)

    def wants_pause(self) -> bool:
        return time.monotonic() - self._saved > SAVE_SECONDS

    def during_pause(self) -> None:
        self._capture()
        self._save()

    def after_epoch(self, trainer: Any, row: Row) -> None:
        for key, value in row.items():
            if not (isinstance(key, str) and isinstance(value, int | float | str | None)):
                raise InputError(f"a run can save only numbers and text, not the column {key!r}.")
        self._capture()
        if self._is_due(row["epoch"]):
            self._save()

    def after_last_step(self) -> None:
        """After an error the loop may be in any state, but what waits here is a whole epoch's."""
        self._save()

    def finish(self, result: dict[str, Any]) -> None:
        resume = as_command("python", "-m", "cnnlab.train", "--resume", self.folder)
        if METRICS in self._held:
            self._write_metrics(self.loop.history)
        try:
            write_atomically(self.folder / RESULT, f"{json.dumps(result, indent=2)}\n".encode())
        except HeldFileError as error:
            raise RunError(f"{error} The model is saved. To write the rest:\n{resume}") from error
        if METRICS in self._held:
            warn(f"warning: {METRICS} is out of date. Close it, and to write it again:\n{resume}")

    def _is_due(self, epoch: int) -> bool:
        if epoch <= FIRST_EPOCHS or epoch == self._config.train.epochs:
            return True
        return time.monotonic() - self._saved > min(epoch * SECONDS_PER_ROW, SAVE_SECONDS)

    def _capture(self) -> None:
        """The best model keeps its own checkpoint, or a crash between two files could lose it."""
        latest = Snapshot(self.loop)
        self._waiting = [one for one in self._waiting if one.is_best and not latest.is_best]
        self._waiting.append(latest)

    def _save(self) -> None:
        waiting = self._waiting
        self._waiting = []
        for snapshot in waiting:
            model_file.write(self.folder / LAST, snapshot.checkpoint(self._config))
            for name in (RESULT, REPORT):  # an extended run's are out of date now
                try:
                    remove(self.folder / name)
                except HeldFileError as error:
                    self._go_on_without(name, error)
            if snapshot.is_best:
                model_file.write(self.folder / BEST, snapshot.best_model())
            self._write_metrics(snapshot.history)
            self._saved = time.monotonic()

    def _write_metrics(self, history: list[Row]) -> None:
        if not history:
            return
        columns = columns_of(history)
        lines: list[list[Any]] = [columns, *([row.get(key) for key in columns] for row in history)]
        text = "".join(f"{csv_line(line)}\n" for line in lines)
        try:
            write_atomically(self.folder / METRICS, text.encode(errors="backslashreplace"))
            self._held.discard(METRICS)
        except HeldFileError as error:
            self._go_on_without(METRICS, error)

    def _go_on_without(self, name: str, error: HeldFileError) -> None:
        """A look at a file in Excel must not end the training. Each later save tries again."""
        if name not in self._held:
            warn(f"warning: {error} Until then it is out of date, but the run goes on.")
        self._held.add(name)
