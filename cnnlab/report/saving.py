"""Writes a page to a path that a user chose, where a file of their own may lie."""

import os
from collections.abc import Iterable
from pathlib import Path

from cnnlab.report.markup import Html, document
from cnnlab.support.errors import InputError
from cnnlab.support.files import write_atomically


def save_page(path: Path, subject: str, kind: str, parts: Iterable[Html]) -> None:
    """Its title ends in `kind`, by which a page of the same kind is known and may be replaced."""
    require_room(path, kind)
    # A class named after a folder may hold bytes that are no letters at all.
    write_atomically(path, document(f"{subject}{kind}", parts).encode(errors="replace"))


def require_room(path: Path, kind: str) -> None:
    if not path.parent.is_dir():
        raise InputError(f"{path.parent}: there is no such folder. Make it first.")
    if os.path.lexists(path) and not _is_page(path, kind):
        raise InputError(
            f"{path}: is there already, and is not a {kind.strip(': ')}, so it is not replaced. "
            "Move it away, or choose another place."
        )


def _is_page(path: Path, kind: str) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return f"{kind}</title>".encode() in file.read(2000)
