"""Keeps a run's folder up to date while it trains.

A checkpoint and metrics.csv both hold the whole history. Written after each of n epochs, they would
cost n² rows. So a quick epoch's checkpoint waits in memory, and a later one takes its place.
"""

import json
import math
import time
from pathlib import Path
from typing import Any, NamedTuple

from cnnlab.config import Config
from cnnlab.formats import model_file, run_folder
from cnnlab.formats.model_file import BEST, LAST, ModelFile
from cnnlab.formats.run_folder import CONFIG, METRICS, REPORT, RESULT
from cnnlab.support.errors import HeldFileError, InputError, RunError, as_command
from cnnlab.support.files import remove, write_atomically
from cnnlab.support.log import warn
from cnnlab.support.text import csv_line
from cnnlab.training import best_model, checkpoint
from cnnlab.training.history import Row, columns_of
from cnnlab.training.listener import Listener
from cnnlab.training.loop import Loop

FIRST_EPOCHS = 10  # each of these is saved, however quick
SECONDS_PER_ROW = 0.01  # of training since the last save, for each row that the next one writes


class Waiting(NamedTuple):
    """A checkpoint that is not on the disk yet."""

    epoch: int
    content: ModelFile


class Recorder(Listener):
    """The checkpoint is always written first, so that no other file is ever ahead of it."""

    def __init__(self, folder: Path, loop: Loop, config: Config) -> None:
        self.folder = folder
        self.loop = loop
        self.config = config
        self.latest: Waiting | None = None
        self.best: Waiting | None = None
        self.lowest_loss = min(map(_validation_loss, loop.history), default=math.inf)
        self.held: set[str] = set()  # the files that another program keeps out of date
        write_atomically(folder / CONFIG, run_folder.config_text(config))
        self.saved = time.monotonic()
        # A crash may have come between the checkpoint and the other files.
        if best_model.stands_at_best(loop) and not best_model.holds_latest(folder / BEST, loop):
            loop.best_checksum = best_model.checksum(loop.core.weights())
            model_file.write(folder / BEST, loop.core.state())
        self._write_metrics(loop.history)

    def wants_pause(self) -> bool:
        return time.monotonic() - self.saved > run_folder.SAVE_SECONDS

    def paused(self) -> None:
        self._save(is_best=False)

    def epoch_ends(self, row: Row) -> None:
        for key, value in row.items():
            if not (isinstance(key, str) and isinstance(value, int | float | str | None)):
                raise InputError(f"a run can save only numbers and text, not the column {key!r}.")
        is_best = _validation_loss(row) < self.lowest_loss
        if is_best:
            self.lowest_loss = _validation_loss(row)
            self.best = None
            self.loop.best_checksum = best_model.checksum(self.loop.core.weights())
        if self._is_due(row["epoch"]):
            self._save(is_best)
        else:
            self.latest = Waiting(row["epoch"], checkpoint.capture(self.loop))
            self.best = self.latest if is_best else self.best

    def close(self) -> None:
        """After an error the loop may be in any state, but what waits here is a whole epoch's."""
        best, latest = self._take_waiting()
        if best:
            self._write_waiting(best, is_best=True)
        if latest and latest is not best:
            self._write_waiting(latest, is_best=False)

    def finish(self, result: dict[str, Any]) -> None:
        resume = as_command("python", "-m", "cnnlab.train", "--resume", self.folder)
        if METRICS in self.held:
            self._write_metrics(self.loop.history)
        try:
            write_atomically(self.folder / RESULT, f"{json.dumps(result, indent=2)}\n".encode())
        except HeldFileError as error:
            raise RunError(f"{error} The model is saved. To write the rest:\n{resume}") from error
        if METRICS in self.held:
            warn(f"warning: {METRICS} is out of date. Close it, and to write it again:\n{resume}")

    def _is_due(self, epoch: int) -> bool:
        if epoch <= FIRST_EPOCHS or epoch == self.config.train.epochs:
            return True
        return time.monotonic() - self.saved > min(epoch * SECONDS_PER_ROW, run_folder.SAVE_SECONDS)

    def _take_waiting(self) -> tuple[Waiting | None, Waiting | None]:
        waiting = self.best, self.latest
        self.best = self.latest = None
        return waiting

    def _save(self, is_best: bool) -> None:
        """Saves the loop as it stands."""
        best, _ = self._take_waiting()
        if best:  # with its own checkpoint, or a crash between two files could lose that model
            self._write_waiting(best, is_best=True)
        checkpoint.save(self.folder / LAST, self.loop, self.config)
        self._write_the_rest(self.loop.history, self.loop.core.state() if is_best else None)

    def _write_waiting(self, waiting: Waiting, is_best: bool) -> None:
        content = waiting.content
        history = self.loop.history[: waiting.epoch]
        checkpoint.write(self.folder / LAST, content, self.config, waiting.epoch)
        model = ModelFile(content.description, content.tensors)
        self._write_the_rest(history, model if is_best else None)

    def _write_the_rest(self, history: list[Row], best: ModelFile | None) -> None:
        for name in (RESULT, REPORT):  # an extended run's are out of date now
            try:
                remove(self.folder / name)
            except HeldFileError as error:
                self._go_on_without(name, error)
        if best:
            model_file.write(self.folder / BEST, best)
        self._write_metrics(history)
        self.saved = time.monotonic()

    def _write_metrics(self, history: list[Row]) -> None:
        if not history:
            return
        columns = columns_of(history)
        lines: list[list[Any]] = [columns, *([row.get(key) for key in columns] for row in history)]
        text = "".join(f"{csv_line(line)}\n" for line in lines)
        try:
            write_atomically(self.folder / METRICS, text.encode())
            self.held.discard(METRICS)
        except HeldFileError as error:
            self._go_on_without(METRICS, error)

    def _go_on_without(self, name: str, error: HeldFileError) -> None:
        """A look at a file in Excel must not end the training. Each later save tries again."""
        if name not in self.held:
            warn(f"warning: {error} Until then it is out of date, but the run goes on.")
        self.held.add(name)


def _validation_loss(row: Row) -> float:
    return row.get("validation_loss", math.inf)
