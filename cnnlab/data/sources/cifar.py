"""CIFAR-10 and CIFAR-100: 60,000 colour photographs of 32×32 pixels each (Krizhevsky, 2009).

A set comes as batch files, in two editions. In the binary edition a batch is a row of records: a
byte for each label, then 1,024 red, 1,024 green and 1,024 blue bytes. In the Python edition it is
a pickle of the same numbers, which is turned into the binary edition as it is read.

The set's own report is Krizhevsky, Learning Multiple Layers of Features from Tiny Images, 2009.
"""

import math
import shutil
import tarfile
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any, ClassVar

import numpy as np

from cnnlab.data import download
from cnnlab.data.dataset import Dataset, Split
from cnnlab.data.sources import archives
from cnnlab.data.sources.archives import Published, check_labels
from cnnlab.data.sources.base import Request
from cnnlab.support.log import warn

PIXEL_BYTES = 3 * 32 * 32
NAMES_FILE = "fine_label_names.txt"  # a line for each class of CIFAR-100
LARGEST_BYTES = 250_000_000  # a set takes under 190 MB; a bad archive could unpack to any size
SPARE_BYTES = 5_000_000  # beside a file's records, since a pickle also names each image

# The Python editions are the ones to download, since they alone have a fast mirror.
MIRRORS = [
    "https://storage.googleapis.com/tensorflow/tf-keras-datasets/",
    "https://www.cs.toronto.edu/~kriz/",
]

Contents = dict[str, bytes]
"""The files of the binary edition, by name."""


class Cifar(Published):
    """Its `folders` and `tars` each have the binary edition first, since it is the quickest."""

    train: ClassVar[dict[str, int]]  # the number of records in each batch
    test: ClassVar[dict[str, int]]
    labels: ClassVar[dict[bytes, int]]  # the classes of each label of a record, by pickled key
    names: ClassVar[Sequence[str]] = ()  # none where the set's own files name its classes
    tars: ClassVar[Sequence[str]]  # the second is the one to download
    sha256: ClassVar[str]

    def load(self, request: Request) -> Dataset:
        """Images are uint8 (N, 32, 32, 3) and labels int32 (N,)."""
        source = self.locate()
        read = self._read_folder if source.is_dir() else self._read_archive
        with self.checking(source):
            contents = dict(read(source))
            for pickled, binary in self._binary_names().items():
                if binary not in contents:
                    raise ValueError(f"it lacks {binary} ({pickled} in the Python edition)")
        if self.path is None and source.is_file():
            self._keep_unpacked(contents, source.parent / self.folders[0])
        train = self._split(contents, self.train)
        test = self._split(contents, self.test)
        classes = self.names or contents[NAMES_FILE].decode().split()
        return Dataset(train, test, classes=list(classes))

    def _split(self, contents: Contents, names: Iterable[str]) -> Split:
        """Records hold an image colour by colour (C, H, W); cnnlab, pixel by pixel (H, W, C)."""
        batches = [self._records(contents[f"{name}.bin"]) for name in names]
        images = np.empty((len(batches), len(batches[0]), 32, 32, 3), np.uint8)
        for records, batch_images in zip(batches, images, strict=True):
            planes = records[:, -PIXEL_BYTES:].reshape(-1, 3, 32, 32)
            for colour in range(3):  # several times quicker than copying a transpose
                batch_images[..., colour] = planes[:, colour]
        # The label just before the pixels is CIFAR-10's only one, and CIFAR-100's fine one.
        labels = np.concatenate([records[:, -PIXEL_BYTES - 1] for records in batches])
        return Split(images.reshape(-1, 32, 32, 3), labels.astype(np.int32))

    def _records(self, content: bytes) -> np.ndarray:
        """A row of bytes for each image."""
        return np.frombuffer(content, np.uint8).reshape(-1, len(self.labels) + PIXEL_BYTES)

    # ---- Finding the files ----

    def find(self, place: Path) -> Path | None:
        # From Python 3.14 on, is_file answers False for any error, such as a closed folder.
        with suppress(FileNotFoundError, NotADirectoryError):
            (place / self.folders[0]).stat()
        for name in [*self.folders, ""]:
            if self._files_in(place / name):
                return place / name
        return next(filter(Path.is_file, (place / name for name in ["", *self.tars])), None)

    def not_found(self, place: Path) -> str:
        return (
            f"There is no {self.title} at {place}.\n"
            f"It was looked for as {', '.join([*self.folders[:2], *self.tars[:2]])}.\n"
            "Set data.path to its archive, its folder or that folder's parent"
        )

    def fetch(self) -> Path:
        return download.fetch(self.tars[1], self.sha256, MIRRORS)

    def _binary_names(self) -> dict[str, str]:
        """Each file's name in the binary edition, by its name in the Python edition."""
        names = {batch: f"{batch}.bin" for batch in self.train | self.test}
        return names if self.names else names | {"meta": NAMES_FILE}

    def _file_names(self) -> list[str]:
        return [*self._binary_names().values(), *self._binary_names()]

    def _files_in(self, folder: Path) -> list[Path]:
        return [folder / name for name in self._file_names() if (folder / name).is_file()]

    # ---- Reading and checking them ----

    def _read_folder(self, folder: Path) -> Iterator[tuple[str, bytes]]:
        for file in self._files_in(folder):
            yield self._read(file, file.stat().st_size, file.read_bytes)

    def _read_archive(self, archive: Path) -> Iterator[tuple[str, bytes]]:
        """Read in memory: the folder may be read-only, and a member's name is not to be trusted."""
        with archives.unpacked(archive) as stream:
            rationed: Any = archives.Rationed(stream, archive)
            with tarfile.open(fileobj=rationed, mode="r:") as tar:
                for member in tar:
                    _check_size(tar.offset)  # where the member ends
                    name = PurePosixPath(member.name).name
                    is_wanted = member.isfile() and name in self._file_names()
                    file = is_wanted and tar.extractfile(member)
                    if file:
                        rationed.left += member.size
                        yield self._read(archive / name, member.size, file.read)
            # gzip compares its checksum only at the very end, and tarfile stops short of that.
            while stream.read(2**20):
                _check_size(stream.tell())

    def _read(self, file: Path, size: int, read: Callable[[], bytes]) -> tuple[str, bytes]:
        """One file of either edition, with the name and the content that the binary edition has."""
        name = self._binary_names().get(file.name, file.name)
        expected = (self.train | self.test).get(file.stem, 0) * (len(self.labels) + PIXEL_BYTES)
        with self.checking(file):
            _check_size(size, expected + SPARE_BYTES)
            content = read() if name == file.name else self._unpickle(read(), name)
            if name == NAMES_FILE:
                _check_names(content, self.labels[b"fine_labels"])
            elif len(content) != expected:
                raise ValueError(f"its records take {len(content):,} bytes instead of {expected:,}")
            else:
                for position, count in enumerate(self.labels.values()):
                    check_labels(self._records(content)[:, position], count)
        return name, content

    def _unpickle(self, content: bytes, name: str) -> bytes:
        try:
            entries = archives.unpickle(content)
            if name == NAMES_FILE:
                return archives.lines(entries[b"fine_label_names"], SPARE_BYTES)
            pixels = archives.byte_array(entries[b"data"])
            labels = [np.fromiter(entries[key], np.uint8) for key in self.labels]
            return np.column_stack([*labels, pixels]).tobytes()
        except Exception as error:  # a damaged pickle can raise almost anything
            raise ValueError(f"{type(error).__name__}: {error}") from error

    def _keep_unpacked(self, contents: Contents, folder: Path) -> None:
        """Save the binary edition, so that later runs need not spend seconds on decompressing."""
        # Written under another name and then renamed, so that nobody finds half of it.
        # download.make_writable_folder says why tempfile does not choose that name.
        draft = folder.with_name(f".{folder.name}.{uuid.uuid4().hex}")
        try:
            draft.mkdir()
            for name, content in contents.items():
                (draft / name).write_bytes(content)
            draft.rename(folder)
        except OSError as error:
            warn(f"Not keeping {self.title} unpacked in {folder}: {error.strerror}.")
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def _check_size(size: int, largest: float = math.inf) -> None:
    largest = min(largest, LARGEST_BYTES)
    if size > largest:
        raise ValueError(f"it holds more than {largest:,} bytes")


def _check_names(content: bytes, count: int) -> None:
    names = content.split()
    all_there = len(names) == len(set(names)) == count and names[-1] == b"worm"
    if not (all_there and content.isascii()):
        raise ValueError(f"it is not {count} different class names, ending in worm")


class Cifar10(Cifar, kind="cifar10"):
    """60,000 colour photographs of 32×32 pixels, in 10 classes."""

    title = "CIFAR-10"
    train: ClassVar = {f"data_batch_{number}": 10_000 for number in range(1, 6)}
    test: ClassVar = {"test_batch": 10_000}
    labels: ClassVar = {b"labels": 10}
    names = (
        *("airplane", "automobile", "bird", "cat", "deer"),
        *("dog", "frog", "horse", "ship", "truck"),
    )
    folders = (
        "cifar-10-batches-bin",
        "cifar-10-batches-py",  # also torchvision and Keras 2
        "cifar-10-batches-py-target/cifar-10-batches-py",  # Keras 3
    )
    tars = (
        "cifar-10-binary.tar.gz",
        "cifar-10-python.tar.gz",  # also torchvision
        "cifar-10-batches-py.tar.gz",  # Keras 2
        "cifar-10-batches-py-target_archive",  # Keras 3
    )
    sha256 = "6d958be074577803d12ecdefd02955f39262c83c16fe9348329d7fe0b5c001ce"


class Cifar100(Cifar, kind="cifar100"):
    """60,000 colour photographs of 32×32 pixels, in 100 classes."""

    title = "CIFAR-100"
    train: ClassVar = {"train": 50_000}
    test: ClassVar = {"test": 10_000}
    labels: ClassVar = {b"coarse_labels": 20, b"fine_labels": 100}
    folders = (
        "cifar-100-binary",
        "cifar-100-python",  # also torchvision and Keras 2
        "cifar-100-python-target/cifar-100-python",  # Keras 3
    )
    tars = (
        "cifar-100-binary.tar.gz",
        "cifar-100-python.tar.gz",  # also torchvision and Keras 2
        "cifar-100-python-target_archive",  # Keras 3
    )
    sha256 = "85cd44d02ba6437773c5bbd22e183051d648de2e7d6b014e1ef29b855ba677a7"
