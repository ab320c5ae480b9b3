"""Your own arrays, saved with np.savez(path, x_train=..., y_train=..., x_test=..., y_test=...)."""

import io
import math
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from cnnlab.backends.types import IGNORED
from cnnlab.data.dataset import Dataset, Split
from cnnlab.data.sources import archives
from cnnlab.data.sources.base import DataSource, Request
from cnnlab.support import machine
from cnnlab.support.errors import InputError

KEYS = ["x_train", "y_train", "x_test", "y_test"]
HOW_TO_SAVE = "Save it with np.savez(path, x_train=..., y_train=..., x_test=..., y_test=...)."

NUMBERS = "biuf"  # the letters of NumPy's dtype.kind
TEXT = "US"
HEADER_BYTES = 10_000  # of an array; NumPy writes 128


class Npz(DataSource, kind="npz"):
    """Your own arrays, in a file from np.savez."""

    offers = ("values", "masks")

    def load(self, request: Request) -> Dataset:
        """Labels that are text become numbers, and the text becomes the names of the classes."""
        train, test = read_splits(self.location)
        if train.y.dtype.kind in TEXT:
            return _number_the_classes(train, test, self.location)
        dataset = Dataset(train, test)
        if self.targets != "values" and _is_black_and_white(train) and _is_black_and_white(test):
            return dataset.map(lambda split: Split(split.x, split.y > 0))
        return dataset


def read_splits(path: Path, largest_bytes: float = math.inf) -> tuple[Split, Split]:
    """Images (N, H, W, C) or vectors (N, F) with their targets, in the dtypes that the file has."""
    arrays = _read_arrays(path, largest_bytes)
    train = _split(arrays, "train", path)
    test = _split(arrays, "test", path)
    _check_alike(train, test, path)
    return train, test


def _is_black_and_white(split: Split) -> bool:
    """Masks of 0 and 255 are two classes, as they are in files."""
    x, y = split
    is_map = x.ndim == 4 and y.shape in (x.shape[:3], (*x.shape[:3], 1))
    return is_map and bool(np.isin(y, (0, IGNORED)).all())


def _read_arrays(path: Path, largest_bytes: float) -> dict[str, np.ndarray]:
    """An .npz file is a zip archive that holds an .npy file for each array."""
    try:
        with path.open("rb") as stream:
            rationed: Any = archives.Rationed(stream, path)
            archive = zipfile.ZipFile(rationed)
            rationed.left = math.inf  # the list of members has been read
            _check_members(archive, path, largest_bytes)
            return {key: _read_array(archive, key, path) for key in KEYS}
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.\nCheck data.path.") from error
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OverflowError) as error:
        problem = "holds a single array" if path.suffix == ".npy" else "is cut short or corrupt"
        raise InputError(
            f"{path} {problem}: it is not a whole .npz file.\n{HOW_TO_SAVE}"
        ) from error


def _check_members(archive: zipfile.ZipFile, path: Path, largest_bytes: float) -> None:
    """By the sizes that the archive declares. zipfile unpacks no more than those."""
    members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
    missing = [key for key in KEYS if key not in members]
    if missing:
        raise InputError(
            f"{path} lacks {', '.join(missing)}. "
            f"It has: {', '.join(members) or 'nothing'}.\n{HOW_TO_SAVE}"
        )
    size = sum(members[key].file_size for key in KEYS)
    memory = machine.memory_limit()
    if size > largest_bytes:
        raise InputError(
            f"{path} is another data set: it unpacks to too many bytes, over {largest_bytes:,}."
        )
    if memory is not None and size > memory:
        raise InputError(
            f"{path} unpacks to {size:,} bytes, and there are {memory:,} bytes of memory.\n"
            "Save fewer samples, or save images as uint8 or in a folder."
        )


def _read_array(archive: zipfile.ZipFile, key: str, path: Path) -> np.ndarray:
    with _explaining(key, path):
        member = archive.getinfo(f"{key}.npy")
        # zipfile unpacks a piece of bzip2 or LZMA whole, however large it turns out.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError("it is compressed in a way that NumPy does not write")
        with archive.open(member) as file:
            _check_header(file, member.file_size)
            file.seek(0)
            return np.lib.format.read_array(file, allow_pickle=False)


def _check_header(file: IO[bytes], size: int) -> None:
    """NumPy takes the memory that a header asks for, and reads only as far as that says.

    An array that stopped short of the member's end would escape the zip's checksum.
    """
    start = io.BytesIO(file.read(HEADER_BYTES))
    npy = np.lib.format
    is_first_version = npy.read_magic(start) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, _, dtype = read_header(start)
    # Values of no bytes would let a header claim any number of them.
    claimed = math.prod(shape) * max(dtype.itemsize, 1)
    held = size - start.tell()
    if claimed != held and not dtype.hasobject:
        raise ValueError(f"its header announces {claimed:,} bytes, but it holds {held:,}")


@contextmanager
def _explaining(key: str, path: Path) -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise InputError(f"{path}: {key} does not fit in memory.\nSave fewer samples.") from error
    except Exception as error:  # zipfile, zlib and NumPy's header parser each have their own
        if "allow_pickle" in str(error):
            raise InputError(
                f"{path}: {key} holds Python objects, and loading those could run code.\n"
                "Convert it before saving, with .astype('float32') or, for names, .astype(str)."
            ) from error
        raise InputError(f"{path}: {key} is corrupt ({error}).\n{HOW_TO_SAVE}") from error


def _split(arrays: dict[str, np.ndarray], name: str, path: Path) -> Split:
    x = arrays[f"x_{name}"]
    y = arrays[f"y_{name}"]
    if x.dtype.kind not in NUMBERS:
        raise InputError(f"{path}: x_{name} must hold real numbers, not {x.dtype}.")
    if y.dtype.kind not in NUMBERS + TEXT:
        raise InputError(f"{path}: y_{name} must hold real numbers or names, not {y.dtype}.")
    if not 1 <= x.ndim <= 4:
        raise InputError(
            f"{path}: x_{name} has the shape {x.shape}.\n"
            "Save images as (N, H, W, C) or (N, H, W), and vectors as (N, F) or (N,)."
        )
    if x.size == 0:
        raise InputError(f"{path}: x_{name} is empty, with the shape {x.shape}.\nAdd samples.")
    if y.shape[:1] != x.shape[:1]:
        raise InputError(
            f"{path}: x_{name} has {len(x):,} samples, but y_{name} has the shape {y.shape}.\n"
            "Give each sample one label or one row of values."
        )
    # Single numbers become vectors of one feature, and greyscale images get their one channel.
    return Split(x[..., None] if x.ndim in (1, 3) else x, y)


def _check_alike(train: Split, test: Split, path: Path) -> None:
    for letter, in_train, in_test in zip("xy", train, test, strict=True):
        if in_train.shape[1:] != in_test.shape[1:]:
            raise InputError(
                f"{path}: {letter}_train has the shape {in_train.shape}, "
                f"and {letter}_test {in_test.shape}.\nThey may differ only in the first number."
            )
    # uint8 is divided by 255 and nothing else is, so a mixture would be tested on another scale.
    if (train.x.dtype == np.uint8) != (test.x.dtype == np.uint8):
        raise InputError(
            f"{path}: x_train is {train.x.dtype} and x_test is {test.x.dtype}.\n"
            "Save both with the same dtype and on the same scale."
        )
    if (train.y.dtype.kind in TEXT) != (test.y.dtype.kind in TEXT):
        raise InputError(
            f"{path}: y_train is {train.y.dtype} and y_test is {test.y.dtype}.\n"
            "Save both as names, or both as numbers."
        )


def _number_the_classes(train: Split, test: Split, path: Path) -> Dataset:
    """A class's label is the place of its name in sorted order."""
    train_names = _as_text(train.y, path)
    test_names = _as_text(test.y, path)
    classes = np.unique(train_names)
    unknown = np.setdiff1d(test_names, classes).tolist()
    if unknown:
        raise InputError(
            f"{path}: y_test has labels that y_train lacks: {', '.join(map(repr, unknown))}.\n"
            "Correct their spelling, or add training samples for them."
        )
    return Dataset(
        train=Split(train.x, np.searchsorted(classes, train_names).astype(np.int32)),
        test=Split(test.x, np.searchsorted(classes, test_names).astype(np.int32)),
        classes=classes.tolist(),
    )


def _as_text(names: np.ndarray, path: Path) -> np.ndarray:
    if (np.strings.str_len(names) == 0).any():
        raise InputError(f"{path}: some labels are empty.\nName them, or remove those samples.")
    if names.dtype.kind == "S":
        return np.strings.decode(names, "utf-8", "backslashreplace")
    try:  # NumPy takes any four bytes for a character
        names.astype(names.dtype.newbyteorder("<")).tobytes().decode("utf-32-le")
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: some labels are not valid text.\n{HOW_TO_SAVE}") from error
    return names
