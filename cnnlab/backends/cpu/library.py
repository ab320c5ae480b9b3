"""Loads the compiled kernels that suit this processor, or says why there are none."""

import ctypes
import functools
import os
import sys
from pathlib import Path
from typing import NamedTuple

from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

from cnnlab.backends.cpu import build
from cnnlab.support.errors import Error, InputError, as_command, suggest

# What each library's instructions need, by NumPy's names.
NEEDS = {
    "avx512": ["AVX2", "FMA3", "AVX512F", "AVX512BW", "AVX512DQ", "AVX512VL"],
    "avx2": ["AVX2", "FMA3"],
    "neon": ["ASIMD"],
}
NO_REMEDY = "Plain NumPy computes the same, more slowly. For speed, use another machine or a GPU."


class Library(NamedTuple):
    functions: ctypes.CDLL
    instruction_set: str


class NoKernels(Error):
    """The message fits after "no kernels because ", and `fix` says what to do about it."""

    def __init__(self, reason: str, fix: str) -> None:
        super().__init__(reason)
        self.fix = fix


def load() -> Library:
    """The fastest library that can run here, or the one that CNNLAB_KERNELS names."""
    choice = os.environ.get("CNNLAB_KERNELS", "")
    if choice == "none":
        raise NoKernels("CNNLAB_KERNELS is none", "Unset CNNLAB_KERNELS.")
    return _forced(choice) if choice else _fastest()


def runnable() -> list[str]:
    """The instruction sets that this processor has, whether built or not."""
    features = _features()
    return [name for name in build.instruction_sets() if all(map(features.get, NEEDS[name]))]


def available() -> list[str]:
    """The instruction sets that are built and can run here, the fastest first."""
    return [name for name in runnable() if _file(name).exists()]


@functools.cache
def _fastest() -> Library:
    names = runnable()
    if not names:
        raise _unsuitable_processor()
    built = available()
    if not built:
        raise _not_built(names[0])
    return _open(built[0])


@functools.cache
def _forced(name: str) -> Library:
    start = f"CNNLAB_KERNELS is {name!r}"
    if name not in NEEDS:
        raise InputError(f"{start}, which is no instruction set. {suggest(name, [*NEEDS, 'none'])}")
    if name not in runnable():
        choices = ", ".join([*available(), "none"])
        raise InputError(f"{start}, which this processor lacks. Unset it, or choose: {choices}.")
    try:
        return _open(name)
    except NoKernels as error:
        raise InputError(f"{start}, but {error}.\n{error.fix}") from error


@functools.cache
def _open(name: str) -> Library:
    file = _file(name)
    if not file.exists():
        raise _not_built(name)
    try:
        return Library(ctypes.CDLL(str(file)), name)
    except OSError as error:
        raise NoKernels(f"the kernels' library cannot be loaded: {error}", _rebuild()) from error


def _file(name: str) -> Path:
    return build.library_file(build.BUILT, name, build.SOURCE, build.suffix())


def _features() -> dict[str, bool]:
    """NumPy has asked the processor, and also whether the system saves its wide registers."""
    return __cpu_features__


def _unsuitable_processor() -> NoKernels:
    if not build.instruction_sets():
        return NoKernels(f"the kernels are not written for {build.family()}", NO_REMEDY)
    least = " and ".join(NEEDS[build.instruction_sets()[-1]])
    return NoKernels(f"this processor is too old: the kernels need {least}", NO_REMEDY)


def _not_built(name: str) -> NoKernels:
    log = build.reason_file(build.BUILT, name, build.SOURCE)
    if log.exists():
        reason = log.read_text(encoding="utf-8").partition("\n")[0]
        fix = f"See {log}. If a compiler is wanting, install g++, clang++ or the package ziglang."
        return NoKernels(f"the kernels were not built: {reason}", f"{fix} {_rebuild()}")
    if any(build.BUILT.glob(f"{name}-*{build.suffix()}")):
        return NoKernels("the kernels' source has changed since they were built", _rebuild())
    return NoKernels("the kernels have not been built", _rebuild())


def _rebuild() -> str:
    command = as_command(sys.executable, build.HERE / "build.py")
    return f"To build the kernels, install cnnlab again, or run: {command}"
