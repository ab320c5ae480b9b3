"""Reading compressed files and archives, whose headers may claim any size."""

import gzip
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cnnlab.support.errors import InputError

GZIP_START = b"\x1f\x8b"
LIST_BYTES = 500_000  # about 1,000 members of a tar file, or 8,000 of a zip file


@contextmanager
def unpacked(file: Path) -> Iterator[Any]:
    """A stream of the file's bytes, decompressed if it is gzipped."""
    with file.open("rb") as stream:
        # Not by its name: some browsers unpack a download and leave the ".gz".
        yield gzip.GzipFile(fileobj=stream) if stream.peek().startswith(GZIP_START) else stream


class Rationed:
    """A stream that gives out `left` more bytes: at first, enough for an archive's list of members.

    tarfile and zipfile would hold a list of any length, with names of any length, in memory.
    """

    def __init__(self, stream: Any, archive: Path) -> None:
        self.stream = stream
        self.archive = archive
        self.left: float = LIST_BYTES

    def read(self, size: int = -1) -> bytes:
        if size > self.left:
            raise InputError(
                f"{self.archive} is damaged or has too many members: "
                f"their list takes more than {LIST_BYTES:,} bytes."
            )
        content = self.stream.read(size)
        self.left -= len(content)
        return content

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)
