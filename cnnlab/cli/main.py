"""Runs a verb, and turns what goes wrong into a message and an exit status."""

import io
import os
import signal
import sys
import traceback
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import TextIO

from cnnlab.cli.arguments import parser
from cnnlab.support import machine
from cnnlab.support.errors import (
    Error,
    InputError,
    Interrupted,
    RunError,
    explaining_the_system,
    on_command_line,
)
from cnnlab.support.text import printable_lines

MODULES = {
    "training": ("train", "sweep"),
    "inference": ("evaluate", "predict"),
    "results": ("compare", "report", "visualize"),
    "conversion": ("import", "export"),
    "diagnostics": ("doctor", "gradcheck", "profile"),
    "configs": ("configs", "summary", "schema"),
}


def main(argv: list[str] | None = None) -> int:
    _set_up_output()
    debug = False
    try:
        with on_command_line(), explaining_the_system(), _flushing_output():
            arguments = parser().parse_args(argv)
            debug = arguments.debug
            _run(arguments)
    except (Error, Interrupted) as error:
        if error.together and machine.place.rank:  # rank 0 says it
            return error.exit_status
        label = "error: " if isinstance(error, Error) else ""
        return _fail(f"{label}{error}", error.exit_status, debug)
    except MemoryError as error:
        return _fail(f"error: out of memory. {error}", 1, debug)
    except KeyboardInterrupt:
        return _fail("interrupted", 128 + signal.SIGINT, debug)
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        _discard(sys.stdout)
        return 141
    return 0


def _run(arguments: Namespace) -> None:
    if getattr(arguments, "data_dir", None):
        os.environ["CNNLAB_DATA"] = arguments.data_dir
    for name in getattr(arguments, "imports", []):
        run_users_code(name)
    module = next(module for module, verbs in MODULES.items() if arguments.verb in verbs)
    getattr(import_module(f"cnnlab.cli.{module}"), f"run_{arguments.verb}")(arguments)


def _set_up_output() -> None:
    """A file or a pipe gets UTF-8. A terminal gets escapes for what it lacks, such as "γάτα"."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        encoding = sys.stdout.encoding if sys.stdout.isatty() else "utf-8"
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")


@contextmanager
def _flushing_output() -> Iterator[None]:
    """Printed text waits in a buffer, so a full disk may show only now, however the verb ended."""
    try:
        yield
    finally:
        try:
            print(end="", flush=True)
        except BrokenPipeError:
            raise
        except OSError as error:
            _discard(sys.stdout)
            raise RunError(f"standard output cannot be written: {error.strerror}.") from error


def _fail(message: str, status: int, debug: bool) -> int:
    try:
        if debug:
            traceback.print_exc()
        print(printable_lines(message), file=sys.stderr, flush=True)
    except OSError:  # the Ctrl-C has also ended `tee`, or the terminal is closed
        _discard(sys.stderr)
    return status


def _discard(stream: TextIO) -> None:
    """Or else Python would try to flush it on the way out, fail, and change the exit status."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


# ---- --import: the one way in which the command line runs a user's code ----


def run_users_code(name: str) -> None:
    """Imports a .py file or a module. Its layers register their kinds as they are defined."""
    is_file = name.endswith(".py")
    folder = Path(name).parent if is_file else Path()
    sys.path.append(str(folder.resolve()))  # so that it finds its neighbours
    try:
        if is_file:
            _import_file(Path(name))
        else:
            import_module(name)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [f for f in frames if f.name == "<module>" and not f.filename.startswith("<")]
        place = f"{own[0].filename}:{own[0].lineno}" if own else f"--import {name}"
        raise InputError(f"{place}: {type(error).__name__}: {error}") from error


def _import_file(path: Path) -> None:
    # Under a name of its own, so that a file called random.py does not hide Python's.
    spec = spec_from_file_location(f"_imported_{path.stem}", path)
    assert spec is not None and spec.loader is not None  # a .py file always has them
    sys.modules[spec.name] = module = module_from_spec(spec)
    spec.loader.exec_module(module)
