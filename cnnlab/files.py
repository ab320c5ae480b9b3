"""Users' paths, and writing a file so that a crash or a full disk leaves the old one whole."""

import os
from contextlib import suppress
from pathlib import Path

from cnnlab.errors import InputError, RunError


def as_path(path: str | os.PathLike[str]) -> Path:
    """With `~` as the home folder, as in a shell."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path's own raises for an unknown user)


def write_atomically(path: Path, content: bytes) -> None:
    """Writes beside `path`, waits for the disk, then renames: a rename happens whole or not."""
    partial = path.parent / f".{path.name}.partial"
    try:
        if path.is_dir():
            raise InputError(f"{path}: is a folder. Name a file.")
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise RunError(f"{path}: cannot be written: {error.strerror}.") from error
    finally:
        with suppress(OSError):
            partial.unlink()
