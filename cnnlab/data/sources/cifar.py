"""CIFAR-10 and CIFAR-100: 60,000 colour photographs of 32×32 pixels each (Krizhevsky, 2009)."""

import shutil
import tarfile
import uuid
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from cnnlab.data import download
from cnnlab.data.dataset import Dataset, Split
from cnnlab.data.sources import archives
from cnnlab.support.errors import InputError
from cnnlab.support.log import warn

# ---- Finding, reading and checking the files of a CIFAR set ----
#
# A set comes as batch files, in two editions. In the binary edition a batch is a row of records: a
# byte for each label, then 1,024 red, 1,024 green and 1,024 blue bytes. In the Python edition it is
# a pickle of the same numbers, which is turned into the binary edition as it is read.


PIXEL_BYTES = 3 * 32 * 32
NAMES_FILE = "fine_label_names.txt"  # a line for each class of CIFAR-100
LARGEST_BYTES = 250_000_000  # a set takes under 190 MB; a bad archive could unpack to any size
SPARE_BYTES = 5_000_000  # beside a file's records, since a pickle also names each image

# tarfile passes on what bad numbers in a header, or a long chain of headers, make go wrong.
DAMAGE = (OSError, EOFError, tarfile.TarError, zlib.error, ValueError, IndexError, RecursionError)

Contents = dict[str, bytes]
"""The files of the binary edition, by name."""


@dataclass
class Cifar:
    title: str
    train: dict[str, int]  # the number of records in each batch
    test: dict[str, int]
    labels: dict[bytes, int]  # the number of classes for each label of a record, by pickled key
    classes: list[str] | None  # None where the set's own files name them
    folders: list[str]  # what to look for, the binary edition first since it is the quickest
    archives: list[str]
    download: str
    sha256: str

    def find(self, path: Path) -> Path | None:
        """The folder of batches, or else the archive, that is at `path` or inside it."""
        try:
            # From Python 3.14 on, is_file answers False for any error, such as a closed folder.
            with suppress(FileNotFoundError, NotADirectoryError):
                (path / self.folders[0]).stat()
            for folder in [*(path / name for name in self.folders), path]:
                if self._files_in(folder):
                    return folder
            archives = [path, *(path / name for name in self.archives)]
            return next((archive for archive in archives if archive.is_file()), None)
        except OSError as error:
            problem = f"Cannot look for {self.title} in {path}: {error.strerror}."
            raise InputError(problem) from error

    def read(self, source: Path) -> Contents:
        """All the files of a folder or an archive, checked."""
        try:
            contents = self._read_folder(source) if source.is_dir() else self._read_archive(source)
        except PermissionError as error:
            raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error
        except DAMAGE as error:
            raise self._damaged(source, str(error).partition("\n")[0].rstrip(":")) from error
        for pickled, binary in self._binary_names().items():
            if binary not in contents:
                raise self._damaged(source, f"it lacks {binary} ({pickled} in the Python edition)")
        return contents

    def records(self, contents: Contents, batch: str) -> np.ndarray:
        """A row of bytes for each image."""
        values = np.frombuffer(contents[f"{batch}.bin"], np.uint8)
        return values.reshape(-1, len(self.labels) + PIXEL_BYTES)

    def class_names(self, contents: Contents) -> list[str]:
        return list(self.classes or contents[NAMES_FILE].decode().split())

    def _binary_names(self) -> dict[str, str]:
        """Each file's name in the binary edition, by its name in the Python edition."""
        names = {batch: f"{batch}.bin" for batch in self.train | self.test}
        return names if self.classes else names | {"meta": NAMES_FILE}

    def _file_names(self) -> list[str]:
        return [*self._binary_names().values(), *self._binary_names()]

    def _files_in(self, folder: Path) -> list[Path]:
        return [folder / name for name in self._file_names() if (folder / name).is_file()]

    def _read_folder(self, folder: Path) -> Contents:
        contents: Contents = {}
        for file in self._files_in(folder):
            self._check_file_size(file, file.stat().st_size)
            contents |= self._checked(file, file.read_bytes())
        return contents

    def _read_archive(self, archive: Path) -> Contents:
        """Read in memory: the folder may be read-only, and a member's name is not to be trusted."""
        contents: Contents = {}
        with archives.unpacked(archive) as stream:
            rationed: Any = archives.Rationed(stream, archive)
            with tarfile.open(fileobj=rationed, mode="r:") as tar:
                for member in tar:
                    self._check_size(archive, tar.offset, LARGEST_BYTES)  # where the member ends
                    name = PurePosixPath(member.name).name
                    wanted = member.isfile() and name in self._file_names()
                    if wanted and (file := tar.extractfile(member)):
                        self._check_file_size(archive / name, member.size)
                        rationed.left += member.size
                        contents |= self._checked(archive / name, file.read())
            # gzip compares its checksum only at the very end, and tarfile stops short of that.
            while stream.read(2**20):
                self._check_size(archive, stream.tell(), LARGEST_BYTES)
        return contents

    def _check_file_size(self, file: Path, size: int) -> None:
        self._check_size(file, size, min(self._record_bytes(file) + SPARE_BYTES, LARGEST_BYTES))

    def _check_size(self, path: Path, size: int, largest: int) -> None:
        if size > largest:
            raise self._damaged(path, f"it holds more than {largest:,} bytes")

    def _record_bytes(self, file: Path) -> int:
        """What the file's records take together. The file of names has none."""
        return (self.train | self.test).get(file.stem, 0) * (len(self.labels) + PIXEL_BYTES)

    def _checked(self, file: Path, content: bytes) -> Contents:
        """One file of either edition, as the binary edition has it."""
        name = self._binary_names().get(file.name, file.name)
        if name != file.name:
            content = self._unpickle(file, content)
        if name == NAMES_FILE:
            self._check_names(file, content)
        else:
            self._check_records(file, content)
        return {name: content}

    def _unpickle(self, file: Path, content: bytes) -> bytes:
        try:
            entries = archives.unpickle(content)
            if file.name == "meta":
                return archives.lines(entries[b"fine_label_names"], SPARE_BYTES)
            pixels = archives.byte_array(entries[b"data"])
            labels = [np.fromiter(entries[key], np.uint8) for key in self.labels]
            return np.column_stack([*labels, pixels]).tobytes()
        except Exception as error:  # a damaged pickle can raise almost anything
            raise self._damaged(file, f"{type(error).__name__}: {error}") from error

    def _check_names(self, file: Path, content: bytes) -> None:
        names = content.split()
        count = self.labels[b"fine_labels"]
        all_there = len(names) == len(set(names)) == count and names[-1] == b"worm"
        if not (all_there and content.isascii()):
            raise self._damaged(file, f"it is not {count} different class names, ending in worm")

    def _check_records(self, file: Path, content: bytes) -> None:
        record_bytes = len(self.labels) + PIXEL_BYTES
        expected = self._record_bytes(file)
        if len(content) != expected:
            problem = f"its records take {len(content):,} bytes instead of {expected:,}"
            raise self._damaged(file, problem)
        for position, count in enumerate(self.labels.values()):
            label = max(content[position::record_bytes])
            if label >= count:
                problem = f"it has the label {label}, and labels go from 0 to {count - 1}"
                raise self._damaged(file, problem)

    def _damaged(self, path: Path, reason: str) -> InputError:
        return download.damaged(self.title, path, reason)


# ---- The two sets ----


# The Python editions are the ones to download, since they alone have a fast mirror.
MIRRORS = [
    "https://storage.googleapis.com/tensorflow/tf-keras-datasets/",
    "https://www.cs.toronto.edu/~kriz/",
]

CIFAR10 = Cifar(
    title="CIFAR-10",
    train={f"data_batch_{number}": 10_000 for number in range(1, 6)},
    test={"test_batch": 10_000},
    labels={b"labels": 10},
    classes=[
        *("airplane", "automobile", "bird", "cat", "deer"),
        *("dog", "frog", "horse", "ship", "truck"),
    ],
    folders=[
        "cifar-10-batches-bin",
        "cifar-10-batches-py",  # also torchvision and Keras 2
        "cifar-10-batches-py-target/cifar-10-batches-py",  # Keras 3
    ],
    archives=[
        "cifar-10-binary.tar.gz",
        "cifar-10-python.tar.gz",  # also torchvision
        "cifar-10-batches-py.tar.gz",  # Keras 2
        "cifar-10-batches-py-target_archive",  # Keras 3
    ],
    download="cifar-10-python.tar.gz",
    sha256="6d958be074577803d12ecdefd02955f39262c83c16fe9348329d7fe0b5c001ce",
)

CIFAR100 = Cifar(
    title="CIFAR-100",
    train={"train": 50_000},
    test={"test": 10_000},
    labels={b"coarse_labels": 20, b"fine_labels": 100},
    classes=None,
    folders=[
        "cifar-100-binary",
        "cifar-100-python",  # also torchvision and Keras 2
        "cifar-100-python-target/cifar-100-python",  # Keras 3
    ],
    archives=[
        "cifar-100-binary.tar.gz",
        "cifar-100-python.tar.gz",  # also torchvision and Keras 2
        "cifar-100-python-target_archive",  # Keras 3
    ],
    download="cifar-100-python.tar.gz",
    sha256="85cd44d02ba6437773c5bbd22e183051d648de2e7d6b014e1ef29b855ba677a7",
)


def load(cifar: Cifar, path: Path | None) -> Dataset:
    """Read the set from an archive, its folder or that folder's parent.

    Without a path, read it from the data folder, downloading it first if it is not there.
    Images are uint8 (N, 32, 32, 3) and labels int32 (N,).
    """
    contents = _read_data_folder(cifar) if path is None else _read_path(cifar, path)
    return Dataset(
        train=_to_split([cifar.records(contents, batch) for batch in cifar.train]),
        test=_to_split([cifar.records(contents, batch) for batch in cifar.test]),
        classes=cifar.class_names(contents),
    )


def _to_split(batches: list[np.ndarray]) -> Split:
    """Records hold an image colour by colour (C, H, W); cnnlab, pixel by pixel (H, W, C)."""
    images = np.empty((len(batches), len(batches[0]), 32, 32, 3), np.uint8)
    for records, batch_images in zip(batches, images, strict=True):
        planes = records[:, -PIXEL_BYTES:].reshape(-1, 3, 32, 32)
        for colour in range(3):  # several times quicker than copying a transpose
            batch_images[..., colour] = planes[:, colour]
    # The label just before the pixels is CIFAR-10's only one, and CIFAR-100's fine one.
    labels = np.concatenate([records[:, -PIXEL_BYTES - 1] for records in batches])
    return Split(images.reshape(-1, 32, 32, 3), labels.astype(np.int32))


def _read_path(cifar: Cifar, path: Path) -> Contents:
    source = cifar.find(path)
    if source is None:
        raise InputError(
            f"There is no {cifar.title} at {path}.\n"
            "Set data.path to its archive, its folder or that folder's parent, "
            "or leave data.path out to have it downloaded."
        )
    return cifar.read(source)


def _read_data_folder(cifar: Cifar) -> Contents:
    source = cifar.find(download.data_folder())
    source = source or download.fetch(cifar.download, cifar.sha256, MIRRORS)
    contents = cifar.read(source)
    if source.is_file():
        _keep_unpacked(cifar, contents, source.parent / cifar.folders[0])
    return contents


def _keep_unpacked(cifar: Cifar, contents: Contents, folder: Path) -> None:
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
        warn(f"Not keeping {cifar.title} unpacked in {folder}: {error.strerror}.")
    finally:
        shutil.rmtree(draft, ignore_errors=True)
