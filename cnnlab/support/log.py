"""Where progress, notes and warnings go: `logging.getLogger("cnnlab")`, and so to standard error.

A program can raise that logger's level, or give it handlers of its own. A notebook paints standard
error red, so there only the warnings go to it.
"""

import logging
import sys

from cnnlab.support import notebook
from cnnlab.support.text import printable_lines


class _StandardError(logging.Handler):
    """Unlike a StreamHandler, it follows `sys.stderr` when a notebook or a test replaces that."""

    def emit(self, record: logging.LogRecord) -> None:
        if getattr(record, "is_shown", False):
            return
        is_warning = record.getMessage().startswith("warning")
        stream = sys.stdout if notebook.shell() and not is_warning else sys.stderr
        print(self.format(record), file=stream, flush=True)


_logger = logging.getLogger("cnnlab")
_logger.addHandler(_StandardError())
_logger.setLevel(_logger.level or logging.INFO)  # unless the program has set one already
_logger.propagate = False  # a handler on the root logger would say everything a second time


def is_watched() -> bool:
    """Whether standard error is a terminal or a notebook, where a bar can redraw itself."""
    return bool(notebook.shell()) or getattr(sys.stderr, "isatty", bool)()


def is_silenced() -> bool:
    """Whether the program has raised the level above that of progress."""
    return _logger.level > logging.INFO


def tell(text: str, level: int = logging.INFO, is_shown: bool = False) -> None:
    """What `is_shown` already, by a notebook's display, is only for a program's own handlers."""
    _logger.disabled = False  # logging's dictConfig turns off every logger that it does not name
    _logger.log(level, printable_lines(text), extra={"is_shown": is_shown})


def warn(text: str) -> None:
    tell(text, logging.WARNING)


def tell_notes(notes: list[str]) -> None:
    for note in notes:
        warn(f"note: {note}")
