"""--import: the one way in which the command line runs a user's code."""

import sys
import traceback
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

from cnnlab.support.errors import InputError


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
