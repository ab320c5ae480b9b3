"""Users' paths, the shipped files, and writing so that a crash leaves the old file whole."""

import errno
import glob
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cnnlab.support.errors import HeldFileError, InputError, RunError

# Windows cannot open a folder, nor can a user who may not list it, and network drives may not sync.
CANNOT_SYNC = {errno.EACCES, errno.EPERM, errno.EINVAL, errno.EBADF, errno.ENOTSUP, errno.ENOSYS}


def as_path(path: str | os.PathLike[str]) -> Path:
    """With `~` as the home folder, as in a shell."""
    if "\0" in str(path):
        raise InputError(f"{str(path)!r} is not a path: it holds a null character.")
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path's own raises for an unknown user)


def write_atomically(path: Path, content: bytes) -> None:
    """Writes beside `path`, waits for the disk, then renames: a rename happens whole or not."""
    # Each writer has a name of its own. tempfile would make the file private to its owner, and on
    # Windows it tries new names for ever in a folder that may not be written to.
    partial = path.parent / f"{_partial_prefix(path)}{uuid.uuid4().hex[:12]}.partial"
    try:
        if path.is_dir():
            raise InputError(f"{path}: is a folder. Name a file.")
        with partial.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        with _unless_held(path):
            partial.replace(path)
        sync_folder(path.parent)
    except OSError as error:
        raise RunError(f"{path}: cannot be written: {error.strerror}.") from error
    finally:
        with suppress(OSError):
            partial.unlink()


def remove(path: Path) -> None:
    """Removes the file, if there is one."""
    if path.is_file():
        with _unless_held(path):
            path.unlink()


def remove_partials(path: Path) -> None:
    """Removes what killed writers of `path` have left. No other writer may be at work."""
    for partial in path.parent.glob(f"{glob.escape(_partial_prefix(path))}*partial"):
        remove(partial)


def _partial_prefix(path: Path) -> str:
    return f".{path.name[:50]}."  # the whole name may be as long as a name can be


@contextmanager
def _unless_held(path: Path) -> Iterator[None]:
    try:
        yield
    except PermissionError as error:
        raise HeldFileError(
            f"{path}: cannot be replaced: {error.strerror}. If a program has it open, close that."
        ) from error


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


def shipped_folder(name: str) -> Path:
    """`configs` or `kernels`: inside the package once installed, beside it in a clone."""
    package = Path(__file__).parents[1]
    return package / name if (package / name).is_dir() else package.parent / name


def shipped_configs() -> dict[str, Path]:
    return {path.stem: path for path in sorted(shipped_folder("configs").glob("*.yaml"))}
