"""The helper threads. While there is work they stay in kernels/cpu/threads.cpp, without the GIL."""

import ctypes
import os
import threading

from cnnlab.backends.cpu.memory import aligned_zeros


class Pool:
    """A process has one, as it has one set of cores. Each kernel says how many threads it wants."""

    def __init__(self, functions: ctypes.CDLL) -> None:
        self._functions = functions
        self._start_afresh()
        if hasattr(os, "register_at_fork"):  # a forked child has none of its parent's threads
            os.register_at_fork(after_in_child=self._start_afresh)

    def _start_afresh(self) -> None:
        self._memory = aligned_zeros((self._functions.pool_bytes(),), "uint8")
        self.address: int = self._memory.ctypes.data
        self._alarms: list[threading.Event] = []  # each helper's, which is set while it is awake
        self._hiring = threading.Lock()

    def wake(self, threads: int) -> None:
        """Calls enough helpers to make that many threads with the caller. It does not wait."""
        if len(self._alarms) < threads - 1:
            self._hire(threads - 1)
        for alarm in self._alarms[: threads - 1]:
            if not alarm.is_set():
                alarm.set()

    def _hire(self, helpers: int) -> None:
        with self._hiring:
            while len(self._alarms) < helpers:
                alarm = threading.Event()
                # Listed first, so that after a Ctrl-C here no two helpers can have one number.
                self._alarms.append(alarm)
                work = alarm, len(self._alarms)
                threading.Thread(target=self._serve, args=work, name="cnnlab", daemon=True).start()

    def _serve(self, alarm: threading.Event, number: int) -> None:
        while alarm.wait():
            self._functions.serve(self.address, number)
            alarm.clear()
