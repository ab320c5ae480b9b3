"""Where progress, notes and warnings go: `logging.getLogger("cnnlab")`, and so to standard error.

A program can raise that logger's level, or give it handlers of its own.
"""

import logging
import sys


class _StandardError(logging.Handler):
    """Unlike a StreamHandler, it follows `sys.stderr` when a notebook or a test replaces that."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr, flush=True)


log = logging.getLogger("cnnlab")
log.addHandler(_StandardError())
log.setLevel(log.level or logging.INFO)  # unless the program has set one already
log.propagate = False  # a handler on the root logger would say everything a second time
