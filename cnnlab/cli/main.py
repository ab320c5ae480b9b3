"""Runs a verb, and turns what goes wrong into a message and an exit status."""

import io
import os
import signal
import sys
import traceback
from importlib import import_module
from typing import TextIO

from cnnlab.cli.arguments import parser
from cnnlab.cli.imports import run_users_code
from cnnlab.support import machine
from cnnlab.support.errors import Error, Interrupted


def main(argv: list[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a locale that lacks "×" or "γάτα"
    arguments = parser().parse_args(argv)
    if getattr(arguments, "data_dir", None):
        os.environ["CNNLAB_DATA"] = arguments.data_dir
    try:
        for name in getattr(arguments, "imports", []):
            run_users_code(name)
        import_module(f"cnnlab.cli.{arguments.verb}").run(arguments)
        sys.stdout.flush()
    except (Error, Interrupted) as error:
        if error.together and machine.place.rank:  # rank 0 says it
            return error.exit_status
        label = "error: " if isinstance(error, Error) else ""
        return _fail(f"{label}{error}", error.exit_status, arguments.debug)
    except MemoryError as error:
        return _fail(f"error: out of memory. {error}", 1, arguments.debug)
    except KeyboardInterrupt:
        return _fail("interrupted", 128 + signal.SIGINT, arguments.debug)
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        _discard(sys.stdout)
        return 141
    return 0


def _fail(message: str, status: int, debug: bool) -> int:
    try:
        if debug:
            traceback.print_exc()
        print(message, file=sys.stderr, flush=True)
    except OSError:  # the Ctrl-C has also ended `tee`, or the terminal is closed
        _discard(sys.stderr)
    return status


def _discard(stream: TextIO) -> None:
    """Or else Python would try to flush it on the way out, fail, and change the exit status."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
