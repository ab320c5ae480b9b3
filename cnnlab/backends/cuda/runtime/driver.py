"""What NVIDIA's driver says without CuPy, which may be missing or broken. It opens no card."""

import ctypes
import sys

_MAJOR, _MINOR = 75, 76  # the numbers of a card's attributes


def _library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def is_installed() -> bool:
    try:
        _library()
    except OSError:
        return False
    return True


def newest_cuda() -> tuple[int, int]:
    """The newest version of CUDA that the driver runs, as nvidia-smi shows it."""
    version = ctypes.c_int()
    _library().cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000, version.value % 1000 // 10


def capability() -> tuple[int, int] | None:
    """The first card's, such as (7, 5). None if the driver finds no card."""
    driver, (card, major, minor) = _library(), (ctypes.c_int() for _ in range(3))
    if driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(card), 0):  # 0 means success
        return None
    driver.cuDeviceGetAttribute(ctypes.byref(major), _MAJOR, card)
    driver.cuDeviceGetAttribute(ctypes.byref(minor), _MINOR, card)
    return major.value, minor.value
