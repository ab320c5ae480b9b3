"""Runs an op on all cores, a cache-sized chunk at a time.

NumPy threads only its matrix products, which leaves copies and elementwise work on one core. So
BLAS is held to one thread, and each of our threads does all the work for its own chunks; NumPy
lets go of the GIL meanwhile. Whichever thread takes a chunk, the chunks' results are added in the
same order, so a run repeats bit for bit.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np

from cnnlab.backends.numpy import blas, scratch, workers
from cnnlab.support import machine

CHUNK_VALUES = 1 << 19
"""A few arrays of this many values fit in the cache together. With smaller chunks, NumPy's calls
are so short that the threads spend their time handing the GIL to each other."""

FINEST = 10  # to keep many threads busy, a chunk is cut into at most this many pieces
UNSPLIT = 1 << 62  # a size of chunk for work that must stay whole


class _ThisThread(threading.local):
    threads = 1  # how many it may spread its work over


_this_thread = _ThisThread()


@contextmanager
def working(threads: int) -> Iterator[None]:
    """Lets the ops inside use `threads` threads, and afterwards puts everything back."""
    before, _this_thread.threads = _this_thread.threads, threads
    try:
        # Overflow is reported once, as a loss that is not finite, not by a warning from each op.
        with blas.one_thread(), scratch.recycling(), np.errstate(all="ignore"):
            _warm_up(threads, os.getpid())
            yield
    finally:
        _this_thread.threads = before


def own_threads() -> int:
    """On top of a BLAS that cannot be held, our threads would only fight its own for the cores."""
    threads = machine.thread_count()
    return threads if blas.can_be_held() or os.environ.get("CNNLAB_THREADS", "").strip() else 1


def describe_mode() -> str:
    if blas.can_be_held():
        return f"{own_threads()}, with BLAS held to one in each"
    return f"{own_threads()}, and BLAS's own, which cannot be limited"


def each_chunk(work: Callable[[slice], object], count: int, size: int) -> None:
    """Calls `work` on slices no longer than `size` that together cover range(count).

    Inside `work`, this function and the next two stay on the thread that calls them.
    """
    if count and _is_small(count, size):  # the usual case inside another chunk
        work(slice(0, count))
    else:
        _run(lambda _, chunk: work(chunk), _chunks(count, size))


def each_share(work: Callable[[slice], object], count: int, least: int, each: int = 1) -> None:
    """The same for work that needs no chunks: `each` parts a thread, no shorter than `least`."""
    threads = _this_thread.threads
    if threads == 1 or count < 2 * least:
        work(slice(0, count))
    else:
        _run(lambda _, share: work(share), _cut(count, min(threads * each, count // max(least, 1))))


def sum_chunks(work: Callable[[slice], np.ndarray], count: int, size: int) -> np.ndarray:
    """The sum of work(chunk), first chunk to last. It adds into the first one's array."""
    if _is_small(count, size):
        return work(slice(0, count))
    waiting: dict[int, np.ndarray] = {}
    lock, added = threading.Lock(), 0
    total: np.ndarray

    def add(index: int, chunk: slice) -> None:
        nonlocal total, added
        term = work(chunk)
        with lock:
            waiting[index] = term
            while added in waiting:
                term = waiting.pop(added)
                total = np.add(total, term, out=total) if added else term
                added += 1

    _run(add, _chunks(count, size))
    return total


def thread_count() -> int:
    """How many threads the next piece of work may use."""
    return _this_thread.threads


def per_chunk(values_each: int) -> int:
    """How many things of this many values make a chunk."""
    return max(1, CHUNK_VALUES // values_each)


def _is_small(count: int, size: int) -> bool:
    """Less than a quarter of a chunk is not worth waking a thread for."""
    return count < size if _this_thread.threads == 1 else 4 * count < size


def _chunks(count: int, size: int) -> list[slice]:
    """Even slices, and if that costs little, as many as will keep every thread busy to the end."""
    needed, threads = -(-count // size), _this_thread.threads
    most = max(2 * needed, count * min(threads, FINEST) // size)
    return _cut(count, min(needed + -needed % threads, most, count))


def _cut(count: int, parts: int) -> list[slice]:
    return [slice(count * i // parts, count * (i + 1) // parts) for i in range(parts)]


def _run(work: Callable[[int, slice], object], chunks: list[slice]) -> None:
    """Each thread takes the next chunk when it is free, so a slow core holds nobody up."""
    threads, queue = _this_thread.threads, deque(enumerate(chunks))

    def work_through() -> None:
        try:
            while True:
                try:
                    job = queue.popleft()
                except IndexError:
                    return
                work(*job)
        finally:
            queue.clear()  # after an error or Ctrl-C, the others stop too

    if threads == 1 or len(chunks) <= 1:
        return work_through()
    offers = workers.offer(work_through, min(threads, len(chunks)) - 1, of=threads - 1)
    _this_thread.threads = 1
    try:
        work_through()
    finally:
        _this_thread.threads = threads
        for offer in offers:
            offer.withdraw()
    for offer in offers:
        if offer.error:
            raise offer.error
    return None


@cache
def _warm_up(threads: int, process: int) -> None:
    """Threads that are in BLAS at once have a work area each, so they warm up side by side."""
    each_share(lambda _: blas.warm_up(), 4 * threads, 1, each=4)
