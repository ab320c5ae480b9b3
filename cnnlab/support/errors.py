"""The errors that cnnlab raises on purpose. Each message names the cause and the fix."""

import shlex
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from difflib import get_close_matches
from importlib import import_module
from pathlib import Path
from types import ModuleType

from cnnlab.support.notebook import ShownBriefly

Key = tuple[str | int, ...]
"""A place in a config, such as ("model", "layers", 3, "filters")."""


_uses_flags = ContextVar("uses_flags", default=False)


class Error(ShownBriefly, Exception):
    """The base of every deliberate error.

    try:
        model = cnnlab.load(path)
    except cnnlab.Error as error:
        print(error)
    """

    exit_status = 1
    together = False  # whether every MPI rank raises it at the same point


class RunError(Error):
    """The input was fine, but the work failed: a diverged loss, a full disk, a dead mirror."""


class HeldFileError(RunError):
    """Windows does not replace or remove a file that a program such as Excel has open."""


class InputError(Error):
    """A config, file, array or argument is wrong."""

    exit_status = 2


class OptionError(InputError):
    """One option is wrong. `key` says which, so that a config can add its file and line."""

    def __init__(self, problem: str, *key: str | int) -> None:
        super().__init__(problem)
        self.problem = problem
        self.key: Key = key

    def __str__(self) -> str:
        return f"{'.'.join(map(str, self.key))}: {self.problem}" if self.key else self.problem


class Interrupted(ShownBriefly, KeyboardInterrupt):
    """A signal stopped a run. It is no Error, so that a loop which catches those stops too."""

    def __init__(self, signal: int, how: str, folder: Path, together: bool = False) -> None:
        again = worded("", f": call fit again with output={str(folder)!r} and resume=True.")
        super().__init__(f"interrupted {how}. The run in {folder} can be resumed{again}")
        self.exit_status = 128 + signal
        self.folder = folder
        self.together = together  # all ranks stop at the same step


@contextmanager
def under(*key: str | int) -> Iterator[None]:
    """Put `key` in front of the key of any OptionError raised inside the block."""
    try:
        yield
    except OptionError as error:
        error.key = (*key, *error.key)
        raise


@contextmanager
def explaining_the_system() -> Iterator[None]:
    """Turns a refusal of the operating system's that nothing else has explained into an Error."""
    try:
        yield
    except BrokenPipeError:  # no failure: a reader such as `head` has seen enough
        raise
    except OSError as error:
        reason = error.strerror or str(error)
        if error.filename is None:
            raise RunError(f"the operating system refused: {reason}.") from error
        wrong_path = PermissionError | FileNotFoundError | NotADirectoryError | IsADirectoryError
        kind = InputError if isinstance(error, wrong_path) else RunError
        raise kind(f"{error.filename}: cannot be used: {reason}.") from error


@contextmanager
def on_command_line() -> Iterator[None]:
    """Inside this block, messages speak of flags. Elsewhere they speak of Python's arguments."""
    token = _uses_flags.set(True)
    try:
        yield
    finally:
        _uses_flags.reset(token)


def worded(with_flags: str, in_python: str) -> str:
    return with_flags if _uses_flags.get() else in_python


def setting(key: str, value: object) -> str:
    """How the user would set that key of a config."""
    text = str(value).lower() if isinstance(value, bool) else value
    # A shell would take these signs for its own.
    quote = '"' if any(sign in str(text) for sign in " ;,|{*") else ""
    return worded(f"--set {quote}{key}={text}{quote}", f"{key} set to {value!r}")


def data_folder_setting() -> str:
    return worded("--data-dir or CNNLAB_DATA", "the environment variable CNNLAB_DATA")


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choice nearest to a mistyped word, or else all of them."""
    choices = list(choices)
    nearest = get_close_matches(word.lower(), choices, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(choices)}."


def as_command(*words: str | Path) -> str:
    """A command for a message, quoted so that it can be pasted into this system's shell."""
    join = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
    return join(
        f"./{word}" if isinstance(word, Path) and str(word).startswith("-") else str(word)
        for word in words
    )


def require(package: str, extra: str) -> ModuleType:
    """A package that only importing or exporting needs, so that cnnlab installs without it."""
    try:
        return import_module(package)
    except ImportError as error:
        raise InputError(
            f"This needs the package {package}, which cannot be imported: {error}.\n"
            f'In a clone of cnnlab, run pip install ".[{extra}]"'
        ) from error
