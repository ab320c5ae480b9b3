"""Runs a verb, and turns what goes wrong into a message and an exit status."""

import io
import os
import signal
import sys
import traceback
from importlib import import_module

from cnnlab.cli.arguments import parser
from cnnlab.cli.imports import run_users_code
from cnnlab.errors import Error, Interrupted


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
    except Error as error:
        return _fail(f"error: {error}", error.exit_status, arguments.debug)
    except MemoryError as error:
        return _fail(f"error: out of memory. {error}", 1, arguments.debug)
    except Interrupted as stop:
        return _fail(str(stop), stop.exit_status, arguments.debug)
    except KeyboardInterrupt:
        return _fail("interrupted", 128 + signal.SIGINT, arguments.debug)
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0


def _fail(message: str, status: int, debug: bool) -> int:
    if debug:
        traceback.print_exc()
    if message:
        print(message, file=sys.stderr, flush=True)
    return status
