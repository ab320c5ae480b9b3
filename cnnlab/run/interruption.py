"""Ctrl-C, SIGTERM, SIGUSR1 or a closed terminal: finish the step, save, and only then stop."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cnnlab.support.cluster import Cluster
from cnnlab.support.errors import Interrupted
from cnnlab.training.callbacks import Callback
from cnnlab.training.history import Row

ECHO_SECONDS = 0.02  # a wrapper such as `timeout` delivers one signal twice within this time
# A closed terminal sends SIGHUP. SIGUSR1 is for Open MPI, which passes it on to the ranks and lets
# them finish, but follows a SIGTERM with SIGKILL. Either may come twice. Windows has neither.
PATIENT = [getattr(signal, name) for name in ("SIGHUP", "SIGUSR1") if hasattr(signal, name)]


def _stopping_signals() -> list[int]:
    """Without those that nohup ignores, or that the caller's program has its own use for."""
    free = [number for number in PATIENT if signal.getsignal(number) == signal.SIG_DFL]
    return [signal.SIGINT, signal.SIGTERM, *free]


class Interruption(Callback):
    """It must come after the callback that saves."""

    def __init__(self, folder: Path, cluster: Cluster) -> None:
        self.folder = folder
        self.cluster = cluster
        self.received = 0
        self.when = 0.0
        self.training = True

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Only the main thread can have signals. The caller's own handlers come back afterwards."""
        on_main_thread = threading.current_thread() is threading.main_thread()
        numbers = _stopping_signals() if on_main_thread else []
        before = {number: signal.signal(number, self._receive) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _receive(self, number: int, frame: object) -> None:
        if not self.training:
            raise Interrupted(number, "after training, which is saved", self.folder)
        if not self.received:
            self.received = number
            self.when = time.monotonic()
        elif number not in PATIENT and time.monotonic() - self.when > ECHO_SECONDS:
            raise Interrupted(number, "again, so the work since the last save is lost", self.folder)

    def during_features(self, done: int, total: int) -> None:
        if self.received and self.cluster.size == 1:  # several ranks stop at their first step
            raise Interrupted(self.received, "before any new step", self.folder)

    def wants_pause(self) -> bool:
        return bool(self.received)

    def during_pause(self) -> None:
        number = max(self.cluster.gather(self.received))
        if number:  # one rank's signal stops them all
            raise Interrupted(number, "and saved", self.folder, together=True)

    def after_epoch(self, trainer: Any, row: Row) -> None:
        self.during_pause()

    def after_last_step(self) -> None:
        self.training = False
