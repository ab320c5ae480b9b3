"""Published sets: finding them, and reading their archives and pickles.

An archive's headers may claim any size, and a pickle may carry code.
"""

import gzip
import io
import pickle
import pickletools
import re
import tarfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from cnnlab.data import download
from cnnlab.data.sources.base import DataSource
from cnnlab.support.errors import InputError

# ---- Archives ----


GZIP_START = b"\x1f\x8b"
LIST_BYTES = 500_000  # about 1,000 members of a tar file, or 8,000 of a zip file

# tarfile passes on what bad numbers in a header, or a long chain of headers, make go wrong.
DAMAGE = (OSError, EOFError, tarfile.TarError, zlib.error, ValueError, IndexError, RecursionError)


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


# ---- Pickles of byte arrays ----


MAX_STEPS = 1_000_000  # CIFAR-100's training batch takes 4 or so for each of its 50,000 images


def unpickle(content: bytes) -> Any:
    """The pickled value. Text comes as bytes, and each array as a description for `byte_array`."""
    _check_steps(content)
    return _ArrayUnpickler(io.BytesIO(content), encoding="bytes").load()


def byte_array(description: Any) -> np.ndarray:
    _version, shape, dtype, by_column, values = description.state
    if dtype.arguments[0] not in (b"u1", "u1"):
        raise ValueError("its values are not bytes")
    return np.frombuffer(values, np.uint8).reshape(shape, order="F" if by_column else "C")


def lines(texts: list[bytes], largest: int) -> bytes:
    """A line for each text. A small pickle can repeat a long text any number of times."""
    if sum(map(len, texts)) > largest:
        raise ValueError(f"its text takes more than {largest:,} bytes")
    return b"\n".join(texts)


def _check_steps(content: bytes) -> None:
    """Each step may build an object, and PUT n makes the unpickler take room for n of them."""
    stream = io.BytesIO(content)
    try:
        for count, (step, argument, _) in enumerate(pickletools.genops(stream), start=1):
            if count > MAX_STEPS or (step.name.endswith("PUT") and (argument or 0) > MAX_STEPS):
                raise pickle.UnpicklingError(f"it takes more than {MAX_STEPS:,} steps or objects")
    except ValueError as error:
        if stream.tell() < len(content):
            raise
        raise EOFError("the pickle is truncated") from error


class _ArrayUnpickler(pickle.Unpickler):
    """A pickle may call any function that it names. Here it can only describe arrays."""

    def find_class(self, module: str, name: str) -> type:
        if module.startswith("numpy") and name in ("_reconstruct", "ndarray", "dtype"):
            return _Description
        raise pickle.UnpicklingError(f"it calls {module}.{name}, and only arrays are allowed")


class _Description:
    """Notes what a pickle says about an array or a dtype. NumPy itself would believe all of it."""

    def __init__(self, *arguments: object) -> None:
        self.arguments = arguments

    def __setstate__(self, state: object) -> None:
        self.state = state


# ---- The sets that come in them ----


class Published(DataSource):
    """A well-known set. Without a path it lies in the data folder, or is downloaded there."""

    title: ClassVar[str]
    folders: ClassVar[Sequence[str]]  # the names under which its copies lie

    def find(self, place: Path) -> Path | None:
        """The set's folder or file, if it is at that place or inside it."""
        raise NotImplementedError

    def not_found(self, place: Path) -> str:
        """What is missing there, and what data.path should name."""
        raise NotImplementedError

    def fetch(self) -> Path:
        """Downloads what `find` would give."""
        raise NotImplementedError

    def locate(self) -> Path:
        place = Path(self.path or download.data_folder())
        try:
            found = next(filter(None, map(self.find, self._places(place))), None)
        except OSError as error:
            problem = f"Cannot look for {self.title} in {place}: {error.strerror}."
            raise InputError(problem) from error
        if self.path and not found:
            problem = f"{self.not_found(place)}, or leave data.path out to have it downloaded."
            raise InputError(problem)
        return found or self.fetch()

    def _places(self, place: Path, levels: int = 3) -> Iterator[Path]:
        """Itself, then its folders that are named after the set, as unpacking makes them."""
        yield place
        title = "[-_ ]?".join(self.title.split("-"))
        for inner in sorted(place.glob("*/")) if levels else []:
            if re.match(rf"{title}(?!\d)", inner.name, re.IGNORECASE):
                yield from self._places(inner, levels - 1)

    @contextmanager
    def checking(self, file: Path) -> Iterator[None]:
        """Surrounds the reading of a file, in which a ValueError says how it is damaged."""
        try:
            yield
        except PermissionError as error:
            raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error
        except DAMAGE as error:
            reason = str(error).partition("\n")[0].rstrip(":")
            raise InputError(
                f"{file} is cut short, corrupt or not {self.title}: {reason}.\n"
                "Replace it with a whole copy, or delete this copy and leave data.path out "
                f"to have {self.title} downloaded."
            ) from error


def check_labels(labels: np.ndarray, count: int) -> None:
    strays = np.setdiff1d(labels, range(count))
    if len(strays):
        raise ValueError(f"it has the label {strays[0]}, and labels go from 0 to {count - 1}")
