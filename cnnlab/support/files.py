"""Users' paths, and writing a file so that a crash or a full disk leaves the old one whole."""

import errno
import os
from contextlib import suppress
from pathlib import Path

from cnnlab.support.errors import InputError, RunError

# Windows cannot open a folder, nor can a user who may not list it, and network drives may not sync.
CANNOT_SYNC = {errno.EACCES, errno.EPERM, errno.EINVAL, errno.EBADF, errno.ENOTSUP, errno.ENOSYS}


def as_path(path: str | os.PathLike[str]) -> Path:
    """With `~` as the home folder, as in a shell."""
    if "\0" in str(path):
        raise InputError(f"{str(path)!r} is not a path: it holds a null character.")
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
        sync_folder(path.parent)
    except OSError as error:
        raise RunError(f"{path}: cannot be written: {error.strerror}.") from error
    finally:
        with suppress(OSError):
            partial.unlink()


def sync_folder(folder: Path) -> None:
    """A rename is a change to the folder, which a power cut can undo until that is on the disk."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in CANNOT_SYNC:
            raise
