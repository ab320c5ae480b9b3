"""Runs an op on all cores, a cache-sized chunk at a time.

NumPy threads only its matrix products, which leaves copies and elementwise work on one core. So
BLAS is held to one thread, and each of our threads does all the work for its own chunks; NumPy
lets go of the GIL meanwhile. The chunks are dealt out the same way every time, so sums repeat
bit for bit.
"""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController, threadpool_info

from cnnlab.backends.numpy import scratch

CHUNK_VALUES = 1 << 18
"""A few arrays of this many values fit in the cache together. With smaller chunks, NumPy's calls
are so short that the threads spend their time handing the GIL to each other."""

T = TypeVar("T")


class _ThisThread(threading.local):
    threads = 1  # how many it may spread its work over


_this_thread = _ThisThread()


@contextmanager
def working(threads: int) -> Iterator[None]:
    """Lets the ops inside use `threads` threads, and afterwards puts everything back."""
    before, _this_thread.threads = _this_thread.threads, threads
    try:
        # Overflow is reported once, as a loss that is not finite, not by a warning from each op.
        with _one_blas_thread(), scratch.recycling(), np.errstate(all="ignore"):
            yield
    finally:
        _this_thread.threads = before


def each_share(work: Callable[[slice], T], count: int, least: int = 1) -> list[T]:
    """Calls `work` once a thread, on equal parts of range(count) no shorter than `least`.

    Inside `work`, this function and the next two stay on the thread that calls them.
    """
    threads = _this_thread.threads
    parts = min(threads, count // max(least, 1))
    if parts <= 1:
        return [work(slice(0, count))]
    first, *others = (slice(count * i // parts, count * (i + 1) // parts) for i in range(parts))
    pool = _pool(threads - 1, os.getpid())
    futures = [pool.submit(_help, work, share) for share in others]
    _this_thread.threads = 1
    try:
        result = work(first)
    finally:
        _this_thread.threads = threads
        wait(futures)
    return [result, *(future.result() for future in futures)]


def each_chunk(work: Callable[[slice], object], count: int, size: int) -> None:
    """Calls `work` on slices of about `size` that together cover range(count)."""

    def work_through(share: slice) -> None:
        for chunk in _chunks(share, size):
            work(chunk)

    each_share(work_through, count, least=size // 2)


def sum_chunks(work: Callable[[slice], np.ndarray], count: int, size: int) -> np.ndarray:
    """The sum of work(chunk) over those slices. It adds into the arrays that `work` returns."""

    def add_up(share: slice) -> np.ndarray:
        return _total(map(work, _chunks(share, size)))

    return _total(iter(each_share(add_up, count, least=size // 2)))


def per_chunk(values_each: int) -> int:
    """How many things of this many values make a chunk."""
    return max(1, CHUNK_VALUES // values_each)


def describe_blas() -> str:
    """A kernel for an older processor, as OPENBLAS_CORETYPE can force, slows everything."""
    found = [
        f"{blas['internal_api']} {blas['version']}, {blas.get('architecture', 'default')} kernel"
        for blas in threadpool_info()
        if blas["user_api"] == "blas"
    ]
    return "; ".join(found) or np.show_config("dicts")["Build Dependencies"]["blas"]["name"]


def _chunks(share: slice, size: int) -> Iterator[slice]:
    for start in range(share.start, share.stop, size):
        yield slice(start, min(start + size, share.stop))


def _total(terms: Iterator[np.ndarray]) -> np.ndarray:
    total = next(terms)
    for term in terms:
        total += term
    return total


def _help(work: Callable[[slice], T], share: slice) -> T:
    with np.errstate(all="ignore"):
        return work(share)


@cache
def _pool(size: int, process: int) -> ThreadPoolExecutor:
    """One pool for each `process`, because threads do not survive a fork."""
    return ThreadPoolExecutor(size, thread_name_prefix="cnnlab")


_blas_lock = threading.Lock()
_blas_holders = 0
_restore_blas: Callable[[], None]
_libraries = cache(ThreadpoolController)


@contextmanager
def _one_blas_thread() -> Iterator[None]:
    """BLAS has one setting for the whole process, so the last caller to leave restores it."""
    global _blas_holders, _restore_blas
    with _blas_lock:
        if _blas_holders == 0:
            _restore_blas = _libraries().limit(limits=1, user_api="blas").restore_original_limits
        _blas_holders += 1
    try:
        yield
    finally:
        with _blas_lock:
            _blas_holders -= 1
            if _blas_holders == 0:
                _restore_blas()
