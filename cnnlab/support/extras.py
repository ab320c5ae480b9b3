"""Packages that only importing and exporting need, so that cnnlab installs without them."""

from importlib import import_module
from types import ModuleType

from cnnlab.support.errors import InputError


def require(package: str, extra: str) -> ModuleType:
    try:
        return import_module(package)
    except ImportError as error:
        raise InputError(
            f"This needs the package {package}, which cannot be imported: {error}.\n"
            f'In a clone of cnnlab, run pip install ".[{extra}]"'
        ) from error
