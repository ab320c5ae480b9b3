"""Writes the history as TensorBoard events."""

import time
from pathlib import Path
from typing import Any

from cnnlab.support.errors import OptionError, RunError
from cnnlab.training.callbacks import Callback
from cnnlab.training.history import Row


def require() -> None:
    try:
        import tensorboardX  # noqa: F401
    except ImportError as error:
        raise OptionError(
            "this needs tensorboardX: pip install tensorboardX", "tensorboard"
        ) from error


class EventLog(Callback):
    """`tensorboard --logdir runs` shows every run's curves together.

    It must come before the callback that saves: a resumed run repeats the epochs after its
    checkpoint, but never one before it.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder / "tensorboard"
        self.writer: Any = None

    def after_epoch(self, trainer: Any, row: Row) -> None:
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.proto.summary_pb2 import Summary

        scores = {name: value for name, value in row.items() if name != "epoch"}
        values = [
            Summary.Value(tag=n, simple_value=v)
            for n, v in scores.items()
            if isinstance(v, int | float)
        ]
        event = Event(wall_time=time.time(), step=row["epoch"], summary=Summary(value=values))
        try:
            if self.writer is None:
                self._open(row["epoch"])
            self.writer.write_event(event)
            self.writer.flush()
        except OSError as error:
            self.writer = None  # closing it would only fail again
            raise RunError(f"{self.folder}: cannot be written: {error.strerror}.") from error

    def _open(self, epoch: int) -> None:
        # SummaryWriter hands events to a thread, and its `flush` does not wait for that.
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import Event, SessionLog

        self.folder.mkdir(exist_ok=True)
        # A file is named for its second, which a run that is resumed at once would share.
        self.writer = EventsWriter(str(self.folder.resolve() / "events"), f".{epoch:010}")
        # This tells TensorBoard to forget any earlier try at the epochs from here on.
        start = SessionLog(status=SessionLog.START)
        self.writer.write_event(Event(wall_time=time.time(), step=epoch, session_log=start))

    def after_last_step(self) -> None:
        if self.writer is not None:
            self.writer.close()
