"""A run's folder: its config, metrics, checkpoints and result."""

import csv
import io
import itertools
import json
from pathlib import Path
from typing import Any

from cnnlab import checkpoint
from cnnlab.config import Config, load_config
from cnnlab.errors import InputError
from cnnlab.files import write_atomically
from cnnlab.model_file import BEST, LAST, reading
from cnnlab.trainer import Listener, Row, Trainer

CONFIG, METRICS, RESULT = "config.yaml", "metrics.csv", "result.json"


def claim(output: Path | None, name: str) -> Path:
    """A folder that no other run has: `output`, or else runs/NAME, runs/NAME-2 and so on."""
    if output is not None:
        if not _try_to_claim(output):
            raise InputError(
                f"{output}: holds a run or a {CONFIG} already, which is never overwritten. "
                "Choose another --output, or continue that run with --resume."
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


def reopen(folder: Path, trainer: Trainer, config: Config) -> None:
    """Continues the run in `folder` from its checkpoint, or from the start if it has none yet."""
    if (folder / LAST).exists():
        checkpoint.restore(folder / LAST, trainer, config)
    elif (folder / CONFIG).exists() and not (folder / RESULT).exists():
        saved, _ = load_config(folder / CONFIG)
        with reading(folder / CONFIG):
            checkpoint.require_same_run(saved, config)
    else:
        claim(folder, config.name)


class Recorder(Listener):
    """Keeps the folder up to date."""

    def __init__(self, folder: Path, trainer: Trainer, config: Config) -> None:
        self.folder, self.trainer, self.config = folder, trainer, config
        write_atomically(folder / CONFIG, config.as_yaml().encode())

    def epoch_ends(self, row: Row) -> None:
        # The best model goes first: after a crash between the two, the epoch is simply run again.
        if self.trainer._best_epoch() == row["epoch"]:
            self.trainer.model.save(self.folder / BEST)
        checkpoint.save(self.folder / LAST, self.trainer, self.config)
        (self.folder / RESULT).unlink(missing_ok=True)  # an extended run's is out of date now
        self._write_metrics()

    def finish(self, result: dict[str, Any]) -> None:
        self._write_metrics()
        write_atomically(self.folder / RESULT, f"{json.dumps(result, indent=2)}\n".encode())

    def _write_metrics(self) -> None:
        text = io.StringIO()
        writer = csv.DictWriter(text, list(self.trainer.history[-1]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(self.trainer.history)
        write_atomically(self.folder / METRICS, text.getvalue().encode())
