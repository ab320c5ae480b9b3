"""Writing a file so that a crash or a full disk leaves the old one whole."""

import os
from pathlib import Path

from cnnlab.errors import RunError


def write_atomically(path: Path, content: bytes) -> None:
    """Writes beside `path`, waits for the disk, then renames: a rename happens whole or not."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise RunError(f"{path}: cannot be written: {error.strerror}.") from error
    finally:
        if partial.exists():
            partial.unlink()
