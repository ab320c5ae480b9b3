"""The library that does NumPy's matrix products, usually OpenBLAS."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache

import numpy as np
from threadpoolctl import ThreadpoolController, threadpool_info

_blas_lock = threading.Lock()
_blas_holders = 0
_restore_blas: Callable[[], None]
_blas = cache(lambda: ThreadpoolController().select(user_api="blas"))
_openmp = cache(lambda: ThreadpoolController().select(user_api="openmp"))


@contextmanager
def one_thread() -> Iterator[None]:
    """BLAS has one setting for the whole process, so the last caller to leave restores it."""
    global _blas_holders, _restore_blas
    with _blas_lock:
        if _blas_holders == 0:
            _restore_blas = _blas().limit(limits=1).restore_original_limits
        _blas_holders += 1
    try:
        with one_openmp_thread():
            yield
    finally:
        with _blas_lock:
            _blas_holders -= 1
            if _blas_holders == 0:
                _restore_blas()


def one_openmp_thread() -> AbstractContextManager[object]:
    """A BLAS that is built on OpenMP follows OpenMP's setting, and each thread has its own."""
    return _openmp().limit(limits=1) if _is_on_openmp() else nullcontext()


@cache
def can_be_held() -> bool:
    """Whether `one_thread` has any effect. Apple's Accelerate, for one, has no such setting."""
    return bool(_blas().info()) and (not _is_on_openmp() or bool(_openmp().info()))


@cache
def _is_on_openmp() -> bool:
    return any(library.get("threading_layer") == "openmp" for library in _blas().info())


def describe_blas() -> str:
    """A kernel for an older processor, as OPENBLAS_CORETYPE can force, slows everything."""
    found = [
        f"{blas['internal_api']} {blas['version']}, {blas.get('architecture', 'default')} kernel"
        for blas in threadpool_info()
        if blas["user_api"] == "blas"
    ]
    return "; ".join(found) or np.show_config("dicts")["Build Dependencies"]["blas"]["name"]


@cache
def has_small_kernel() -> bool:
    """Whether BLAS does small products in place. Any other would rearrange each one's operands."""
    kernels = {library.get("architecture") for library in _blas().info()}
    return bool(kernels & {"SkylakeX", "Cooperlake", "SapphireRapids"})


def warm_up() -> None:
    """One product that is wide and deep enough to write to the start of BLAS's work area.

    Until there has been one, OpenBLAS's AVX2 kernel can run narrower products at a third of its
    speed, probably because it prefetches from pages of that area which do not exist yet. A small
    network never makes such a product by itself.
    """
    np.matmul(np.ones((64, 384), np.float32), np.ones((384, 1024), np.float32))
