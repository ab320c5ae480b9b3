"""Where progress, notes and warnings go: `logging.getLogger("cnnlab")`, and so to standard error.

A program can raise that logger's level, or give it handlers of its own.
"""

import logging
import sys

from cnnlab.support.text import printable_lines


class _StandardError(logging.Handler):
    """Unlike a StreamHandler, it follows `sys.stderr` when a notebook or a test replaces that."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr, flush=True)


_logger = logging.getLogger("cnnlab")
_logger.addHandler(_StandardError())
_logger.setLevel(_logger.level or logging.INFO)  # unless the program has set one already
_logger.propagate = False  # a handler on the root logger would say everything a second time


def is_watched() -> bool:
    """Whether standard error is a terminal or a notebook, where a bar can redraw itself."""
    in_notebook = type(sys.stderr).__module__.startswith(("ipykernel", "google.colab"))
    return in_notebook or getattr(sys.stderr, "isatty", bool)()


def tell(text: str, level: int = logging.INFO) -> None:
    _logger.disabled = False  # logging's dictConfig turns off every logger that it does not name
    _logger.log(level, printable_lines(text))


def warn(text: str) -> None:
    tell(text, logging.WARNING)


def tell_notes(notes: list[str]) -> None:
    for note in notes:
        warn(f"note: {note}")
