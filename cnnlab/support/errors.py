"""The errors that cnnlab raises on purpose. Each message names the cause and the fix."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path

Key = tuple[str | int, ...]
"""A place in a config, such as ("model", "layers", 3, "filters")."""


class Error(Exception):
    """The base of every deliberate error."""

    exit_status = 1
    together = False  # whether every MPI rank raises it at the same point


class RunError(Error):
    """The input was fine, but the work failed: a diverged loss, a full disk, a dead mirror."""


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


class Interrupted(KeyboardInterrupt):
    """A signal stopped a run. It is no Error, so that a loop which catches those stops too."""

    def __init__(self, signal: int, how: str, folder: Path, together: bool = False) -> None:
        super().__init__(f"interrupted {how}. The run in {folder} can be resumed")
        self.exit_status, self.folder = 128 + signal, folder
        self.together = together  # all ranks stop at the same step


@contextmanager
def under(*key: str | int) -> Iterator[None]:
    """Put `key` in front of the key of any OptionError raised inside the block."""
    try:
        yield
    except OptionError as error:
        error.key = (*key, *error.key)
        raise


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choice nearest to a mistyped word, or else all of them."""
    choices = list(choices)
    nearest = get_close_matches(word.lower(), choices, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(choices)}."
