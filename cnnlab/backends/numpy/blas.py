"""The library that does NumPy's matrix products, usually OpenBLAS."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
from threadpoolctl import ThreadpoolController, threadpool_info

_blas_lock = threading.Lock()
_blas_holders = 0
_restore_blas: Callable[[], None]
_libraries = cache(ThreadpoolController)


@contextmanager
def one_thread() -> Iterator[None]:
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
    kernels = {library.get("architecture") for library in _libraries().info()}
    return bool(kernels & {"SkylakeX", "Cooperlake", "SapphireRapids"})


def warm_up() -> None:
    """One product that is wide and deep enough to write to the start of BLAS's work area.

    Until there has been one, OpenBLAS's AVX2 kernel can run narrower products at a third of its
    speed, probably because it prefetches from pages of that area which do not exist yet. A small
    network never makes such a product by itself.
    """
    np.matmul(np.ones((64, 384), np.float32), np.ones((384, 1024), np.float32))
