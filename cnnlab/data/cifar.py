"""CIFAR-10: 60,000 colour photographs of 32×32 pixels in ten classes (Krizhevsky, 2009).

It comes as six batch files, in two editions. In the binary edition a batch is a row of records:
a label byte, then 1,024 red, 1,024 green and 1,024 blue bytes. In the Python edition it is a
pickle of the same numbers. Either is first read into such records, and then turned into images.
"""

import io
import pickle
import sys
import tarfile
import tempfile
import zlib
from pathlib import Path, PurePosixPath

import numpy as np

from cnnlab.data import download
from cnnlab.data.dataset import Dataset, Split
from cnnlab.errors import InputError

CLASSES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]

RECORDS_PER_BATCH = 10_000
RECORD_BYTES = 1 + 3 * 32 * 32
TRAIN_BATCHES = [f"data_batch_{number}" for number in range(1, 6)]
TEST_BATCH = "test_batch"
BATCHES = [*TRAIN_BATCHES, TEST_BATCH]
BATCH_FILES = [f"{batch}.bin" for batch in BATCHES] + BATCHES  # binary edition, Python edition

# The Python edition is the one to download, since it alone has a fast mirror.
DOWNLOAD = "cifar-10-python.tar.gz"
SHA256 = "6d958be074577803d12ecdefd02955f39262c83c16fe9348329d7fe0b5c001ce"
MIRRORS = [
    "https://storage.googleapis.com/tensorflow/tf-keras-datasets/",
    "https://www.cs.toronto.edu/~kriz/",
]

# What to look for inside a folder, the quickest to read first.
BINARY_FOLDER = "cifar-10-batches-bin"
FOLDERS = [
    ".",
    BINARY_FOLDER,
    "cifar-10-batches-py",  # also torchvision and Keras 2
    "cifar-10-batches-py-target/cifar-10-batches-py",  # Keras 3
]
ARCHIVES = [
    "cifar-10-binary.tar.gz",
    DOWNLOAD,  # also torchvision
    "cifar-10-batches-py.tar.gz",  # Keras 2
    "cifar-10-batches-py-target_archive",  # Keras 3
]

Batches = dict[str, np.ndarray]
"""The records of each batch by its name: uint8 (RECORDS_PER_BATCH, RECORD_BYTES)."""


def load(path: Path | None) -> Dataset:
    """Read CIFAR-10 from an archive, its folder or that folder's parent.

    Without a path, read it from the data folder, downloading it first if it is not there.
    Images are uint8 (N, 32, 32, 3) and labels int32 (N,).
    """
    batches = _read_data_folder() if path is None else _read_path(path)
    return Dataset(
        train=_to_split([batches[name] for name in TRAIN_BATCHES]),
        test=_to_split([batches[TEST_BATCH]]),
        classes=list(CLASSES),
    )


def _to_split(batches: list[np.ndarray]) -> Split:
    """Records hold an image colour by colour (C, H, W); cnnlab, pixel by pixel (H, W, C)."""
    images = np.empty((len(batches), RECORDS_PER_BATCH, 32, 32, 3), np.uint8)
    for records, batch_images in zip(batches, images, strict=True):
        planes = records[:, 1:].reshape(-1, 3, 32, 32)
        for colour in range(3):  # several times quicker than copying a transpose
            batch_images[..., colour] = planes[:, colour]
    labels = np.concatenate([records[:, 0] for records in batches])
    return Split(images.reshape(-1, 32, 32, 3), labels.astype(np.int32))


# Finding the files


def _read_path(path: Path) -> Batches:
    source = _find(path)
    if source is None:
        raise InputError(
            f"There is no CIFAR-10 at {path}.\n"
            "Set data.path to its archive, its folder or that folder's parent, "
            "or leave data.path out to have it downloaded."
        )
    return _read(source)


def _read_data_folder() -> Batches:
    source = _find(download.data_folder()) or download.fetch(DOWNLOAD, SHA256, MIRRORS)
    batches = _read(source)
    if source.is_file():
        _keep_unpacked(batches, source.parent / BINARY_FOLDER)
    return batches


def _find(path: Path) -> Path | None:
    """The folder of batches, or else the archive, that is at `path` or inside it."""
    try:
        for folder in (path / name for name in FOLDERS):
            if _batch_files(folder):
                return folder
        archives = [path, *(path / name for name in ARCHIVES)]
        return next((archive for archive in archives if archive.is_file()), None)
    except OSError as error:
        raise InputError(f"Cannot look for CIFAR-10 in {path}: {error.strerror}.") from error


def _batch_files(folder: Path) -> list[Path]:
    return [folder / name for name in BATCH_FILES if (folder / name).is_file()]


def _keep_unpacked(batches: Batches, folder: Path) -> None:
    """Save the binary edition, so that later runs need not spend seconds on decompressing."""
    try:
        # Written under another name and then renamed, so that nobody finds half of it.
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            draft = Path(scratch, folder.name)
            draft.mkdir()
            for name, records in batches.items():
                (draft / f"{name}.bin").write_bytes(records.tobytes())
            draft.rename(folder)
    except OSError as error:
        print(f"Not keeping CIFAR-10 unpacked in {folder}: {error.strerror}.", file=sys.stderr)


# Reading them


def _read(source: Path) -> Batches:
    try:
        batches = _read_folder(source) if source.is_dir() else _read_archive(source)
    except PermissionError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error
    except (OSError, EOFError, tarfile.TarError, zlib.error) as error:
        raise _damaged(source, str(error).partition("\n")[0].rstrip(":")) from error
    if missing := [name for name in BATCHES if name not in batches]:
        raise _damaged(source, f"it lacks {', '.join(missing)}")
    return batches


def _read_folder(folder: Path) -> Batches:
    return {file.stem: _records(np.fromfile(file, np.uint8), file) for file in _batch_files(folder)}


def _read_archive(archive: Path) -> Batches:
    """Read in memory: the folder may be read-only, and a member's name is not to be trusted."""
    batches = {}
    with tarfile.open(archive) as tar:
        for member in tar:
            name = PurePosixPath(member.name)
            if member.isfile() and name.name in BATCH_FILES and (file := tar.extractfile(member)):
                content = np.frombuffer(file.read(), np.uint8)
                batches[name.stem] = _records(content, archive / name.name)
        # gzip compares its checksum only at the very end, and tarfile stops short of that.
        while tar.fileobj.read(2**20):
            pass
    return batches


def _records(content: np.ndarray, file: Path) -> np.ndarray:
    """The checked records (RECORDS_PER_BATCH, RECORD_BYTES) in the bytes of a batch file."""
    if file.suffix != ".bin":
        content = _unpickle_records(content, file)
    expected = RECORDS_PER_BATCH * RECORD_BYTES
    if len(content) != expected:
        raise _damaged(file, f"its records take {len(content):,} bytes instead of {expected:,}")
    records = content.reshape(RECORDS_PER_BATCH, RECORD_BYTES)
    if (label := records[:, 0].max()) >= len(CLASSES):
        raise _damaged(file, f"it has the label {label}, and labels go from 0 to 9")
    return records


def _unpickle_records(content: np.ndarray, file: Path) -> np.ndarray:
    """Turn the bytes of a batch in the Python edition into its bytes in the binary edition."""
    try:
        batch = _ArrayUnpickler(io.BytesIO(content.data), encoding="bytes").load()
        _version, shape, dtype, by_column, pixels = batch[b"data"].state
        if dtype.arguments[0] not in (b"u1", "u1"):
            raise ValueError("its pixels are not bytes")
        images = np.frombuffer(pixels, np.uint8).reshape(shape, order="F" if by_column else "C")
        return np.column_stack([np.array(batch[b"labels"], np.uint8), images]).ravel()
    except Exception as error:  # a damaged pickle can raise almost anything
        raise _damaged(file, f"{type(error).__name__}: {error}") from error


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


def _damaged(path: Path, reason: str) -> InputError:
    return InputError(
        f"{path} is cut short, corrupt or not CIFAR-10: {reason}.\n"
        "Replace it with a whole copy, or delete this copy and leave data.path out "
        "to have CIFAR-10 downloaded."
    )
