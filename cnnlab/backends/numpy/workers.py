"""The threads that help the calling one (threads.py).

A step hands work over some hundreds of times. concurrent.futures would do, but its futures and
conditions take as long as a small convolution, and hold the GIL meanwhile.
"""

import os
import threading
from collections.abc import Callable
from functools import cache
from queue import SimpleQueue

import numpy as np

from cnnlab.backends.numpy import blas


class Offer:
    """Work that a helper does if it comes in time. Whoever gets the lock first decides."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._work: Callable[[], None] | None = work
        self._lock = threading.Lock()
        self.error: BaseException | None = None

    def take(self) -> None:
        with self._lock:
            try:
                if self._work:
                    with blas.one_openmp_thread():
                        self._work()
            except BaseException as error:
                self.error = error

    def withdraw(self) -> None:
        """Waits if a helper is at it. Afterwards the offer refers to none of the work's arrays."""
        with self._lock:
            self._work = None


def offer(work: Callable[[], None], helpers: int, of: int) -> list[Offer]:
    """Offers the same work to so many `helpers`, out `of` a pool of that size."""
    offers, queue = [Offer(work) for _ in range(helpers)], _pool(of, os.getpid())
    for one in offers:
        queue.put(one)
    return offers


@cache
def _pool(size: int, process: int) -> SimpleQueue[Offer]:
    """One pool for each `process`, because threads do not survive a fork."""
    queue = SimpleQueue[Offer]()
    for index in range(size):
        threading.Thread(target=_help, args=[queue], name=f"cnnlab_{index}", daemon=True).start()
    return queue


def _help(queue: SimpleQueue[Offer]) -> None:
    with np.errstate(all="ignore"):  # each thread has its own setting
        while True:
            queue.get().take()
