"""Finding, reading and checking the files of a CIFAR set.

A set comes as batch files, in two editions. In the binary edition a batch is a row of records: a
byte for each label, then 1,024 red, 1,024 green and 1,024 blue bytes. In the Python edition it is
a pickle of the same numbers, which is turned into the binary edition as it is read.
"""

import tarfile
import zlib
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np

from cnnlab.data import download, pickles
from cnnlab.errors import InputError

PIXEL_BYTES = 3 * 32 * 32
NAMES_FILE = "fine_label_names.txt"  # a line for each class of CIFAR-100
LARGEST_BYTES = 250_000_000  # a set takes under 190 MB; a bad archive could unpack to any size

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
        except (OSError, EOFError, tarfile.TarError, zlib.error) as error:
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
            self._check_size(file, file.stat().st_size)
            contents |= self._checked(file, file.read_bytes())
        return contents

    def _read_archive(self, archive: Path) -> Contents:
        """Read in memory: the folder may be read-only, and a member's name is not to be trusted."""
        contents: Contents = {}
        with tarfile.open(archive) as tar:
            for member in tar:
                self._check_size(archive, member.offset_data + member.size)
                name = PurePosixPath(member.name).name
                wanted = member.isfile() and name in self._file_names()
                if wanted and (file := tar.extractfile(member)):
                    contents |= self._checked(archive / name, file.read())
            # gzip compares its checksum only at the very end, and tarfile stops short of that.
            while tar.fileobj.read(2**20):
                self._check_size(archive, tar.fileobj.tell())
        return contents

    def _check_size(self, path: Path, size: int) -> None:
        if size > LARGEST_BYTES:
            raise self._damaged(path, f"it holds more than {LARGEST_BYTES:,} bytes")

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
            entries = pickles.load(content)
            if file.name == "meta":
                return b"\n".join(entries[b"fine_label_names"])
            pixels = pickles.byte_array(entries[b"data"])
            labels = [np.array(entries[key], np.uint8) for key in self.labels]
            return np.column_stack([*labels, pixels]).tobytes()
        except Exception as error:  # a damaged pickle can raise almost anything
            raise self._damaged(file, f"{type(error).__name__}: {error}") from error

    def _check_names(self, file: Path, content: bytes) -> None:
        names, count = content.split(), self.labels[b"fine_labels"]
        all_there = len(names) == len(set(names)) == count and names[-1] == b"worm"
        if not (all_there and content.isascii()):
            raise self._damaged(file, f"it is not {count} different class names, ending in worm")

    def _check_records(self, file: Path, content: bytes) -> None:
        record_bytes = len(self.labels) + PIXEL_BYTES
        expected = (self.train | self.test)[file.stem] * record_bytes
        if len(content) != expected:
            problem = f"its records take {len(content):,} bytes instead of {expected:,}"
            raise self._damaged(file, problem)
        for position, count in enumerate(self.labels.values()):
            if (label := max(content[position::record_bytes])) >= count:
                problem = f"it has the label {label}, and labels go from 0 to {count - 1}"
                raise self._damaged(file, problem)

    def _damaged(self, path: Path, reason: str) -> InputError:
        return download.damaged(self.title, path, reason)
