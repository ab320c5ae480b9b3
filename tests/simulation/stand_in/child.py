"""Runs a new Python on a stand-in card. It cannot be set up in one that has loaded CuPy."""

import subprocess
import sys
from importlib.util import find_spec

from tests.needs import missing
from tests.simulation import stand_in
from tests.simulation.emulator import build


def environment(profile, **settings):
    """Or a skip, if this machine cannot have a stand-in."""
    if build.obstacle():
        missing(build.obstacle())
    if not find_spec("cupy"):
        missing('CuPy is not installed (pip install ".[cuda13]")')
    return stand_in.environment(profile, **settings)


def python(profile, *arguments, **settings):
    """The finished process. `settings` are those of `stand_in.environment`."""
    words, variables = [sys.executable, *map(str, arguments)], environment(profile, **settings)
    return subprocess.run(words, env=variables, capture_output=True, text=True, timeout=900)


def printed(profile, code, **settings):
    """What a program prints. It must succeed."""
    done = python(profile, "-c", code, **settings)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
