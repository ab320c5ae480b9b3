"""Imports matplotlib, whatever backend the environment asks for. Our plots use none."""

import os
import sys
import threading
from contextlib import suppress
from importlib import import_module
from types import ModuleType

_IMPORTING = threading.Lock()


def import_matplotlib() -> ModuleType:
    """Jupyter sets MPLBACKEND for the commands that it starts, which may run in another Python.

    If that one lacks Jupyter's backend, a plain `import matplotlib` fails.
    """
    with _IMPORTING:
        if "matplotlib" in sys.modules or "MPLBACKEND" not in os.environ:
            return import_module("matplotlib")
        backend = os.environ.pop("MPLBACKEND")
        try:
            matplotlib = import_module("matplotlib")
        finally:
            os.environ["MPLBACKEND"] = backend
        with suppress(ValueError):  # where it does exist, the user's own plots still get it
            matplotlib.rcParams["backend"] = backend
        return matplotlib
