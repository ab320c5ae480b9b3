"""Writes the history as TensorBoard events."""

from pathlib import Path
from typing import Any

from cnnlab.support.errors import OptionError
from cnnlab.training.history import Row
from cnnlab.training.listener import Listener


def require() -> None:
    try:
        import tensorboardX  # noqa: F401
    except ImportError as error:
        raise OptionError(
            "this needs tensorboardX: pip install tensorboardX", "tensorboard"
        ) from error


class EventLog(Listener):
    """`tensorboard --logdir runs` shows every run's curves together."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder / "tensorboard"
        self.writer: Any = None

    def epoch_ends(self, row: Row) -> None:
        if self.writer is None:
            from tensorboardX import SummaryWriter

            # A resumed run repeats the epoch that was cut short; purging hides the earlier try.
            self.writer = SummaryWriter(str(self.folder.resolve()), purge_step=row["epoch"])
        for name, value in row.items():
            if name != "epoch" and value is not None:
                self.writer.add_scalar(name, value, row["epoch"])
        self.writer.flush()

    def close(self) -> None:
        if self.writer is not None:
            self.writer.close()
