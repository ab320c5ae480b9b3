"""MNIST's handwritten digits and Fashion-MNIST's clothes: 70,000 grey images of 28×28 pixels each.

Fashion-MNIST was made to stand in for MNIST, so its four files have the same names and shapes.
Each set therefore gets a folder of its own, and is recognised by what its files hold.
"""

import gzip
import math
import struct
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cnnlab.data import download
from cnnlab.data.dataset import Dataset, Split
from cnnlab.data.sources import archives, npz
from cnnlab.support.errors import InputError

SAMPLES = {"train": 60_000, "t10k": 10_000}
FILES = [
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
]
KERAS_FILE = "mnist.npz"  # Keras keeps MNIST so, and Fashion-MNIST as idx files
LARGEST_BYTES = 100_000_000  # of that file, unpacked: MNIST takes 55 MB


@dataclass
class Mnist:
    title: str
    classes: list[str]
    folders: list[str]  # what to look for; downloads go into the first
    mirror: str
    sha256: list[str]  # of each of FILES, gzipped
    first_labels: dict[str, list[int]]
    brightness: float  # the mean of all pixels, from 0 to 1


MNIST = Mnist(
    title="MNIST",
    classes=[str(digit) for digit in range(10)],
    folders=["mnist", "MNIST/raw", "MNIST"],
    mirror="https://storage.googleapis.com/cvdf-datasets/mnist/",
    sha256=[
        "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
        "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
        "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
        "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
    ],
    first_labels={"train": [5, 0, 4, 1, 9], "t10k": [7, 2, 1, 0, 4]},
    brightness=0.13,
)

FASHION_MNIST = Mnist(
    title="Fashion-MNIST",
    classes=[
        *("t_shirt", "trouser", "pullover", "dress", "coat"),
        *("sandal", "shirt", "sneaker", "bag", "ankle_boot"),
    ],
    folders=["fashion-mnist", "FashionMNIST/raw", "FashionMNIST", "fashion_mnist"],
    mirror="https://storage.googleapis.com/tensorflow/tf-keras-datasets/",
    sha256=[
        "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
        "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
        "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
        "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
    ],
    first_labels={"train": [9, 0, 0, 3, 0], "t10k": [9, 2, 1, 1, 6]},
    brightness=0.29,
)


def load(mnist: Mnist, path: Path | None) -> Dataset:
    """Read the set from the folder of its files, or from one above that.

    Without a path, read it from the data folder, downloading it first if it is not there.
    Images are uint8 (N, 28, 28, 1) and labels int32 (N,).
    """
    place = path or download.data_folder()
    try:
        source = _find(mnist, place)
    except OSError as error:
        raise InputError(f"Cannot look for {mnist.title} in {place}: {error.strerror}.") from error
    if source is None and path is not None:
        raise _not_found(mnist, path)
    source = source or _download(mnist)
    train, test = _read_idx(mnist, source) if source.is_dir() else _read_npz(mnist, source)
    return Dataset(train, test, classes=list(mnist.classes))


# ---- Finding the files ----


def _find(mnist: Mnist, path: Path) -> Path | None:
    """A folder with all four files, or Keras's one file. Places named after the set go first."""
    keras_files = [path / KERAS_FILE, path] if mnist is MNIST else []
    for place in [*(path / name for name in mnist.folders), *keras_files, path / "raw", path]:
        if not _missing(place) or (place.suffix == ".npz" and place.is_file()):
            return place
    return None


def _file(folder: Path, name: str) -> Path:
    """The unpacked file if it is there, since that is quicker to read."""
    spellings = [name, name.replace("-idx", ".idx")]  # some copies have a dot there
    unpacked = (folder / spelling for spelling in spellings if (folder / spelling).is_file())
    return next(unpacked, folder / f"{name}.gz")


def _missing(folder: Path) -> list[str]:
    return [name for name in FILES if not _file(folder, name).is_file()]


def _not_found(mnist: Mnist, path: Path) -> InputError:
    folders = [path, path / "raw", *(path / name for name in mnist.folders)]
    nearest = min(folders, key=lambda folder: len(_missing(folder)))
    return InputError(
        f"There is no whole {mnist.title} at {path}: "
        f"{nearest} lacks {', '.join(_missing(nearest))}.\n"
        "Set data.path to the folder of its four files, gzipped or not, "
        "or leave data.path out to have it downloaded."
    )


def _download(mnist: Mnist) -> Path:
    folder = download.data_folder() / mnist.folders[0]
    for name, sha256 in zip(FILES, mnist.sha256, strict=True):
        if name in _missing(folder):
            download.fetch(f"{name}.gz", sha256, [mnist.mirror], subfolder=folder.name)
    return folder


# ---- Reading them ----


def _read_idx(mnist: Mnist, folder: Path) -> list[Split]:
    splits = []
    for split, count in SAMPLES.items():
        images_file = _file(folder, f"{split}-images-idx3-ubyte")
        labels_file = _file(folder, f"{split}-labels-idx1-ubyte")
        images = _read_array(mnist, images_file, (count, 28, 28))
        labels = _read_array(mnist, labels_file, (count,))
        _check_images(mnist, images_file, images)
        _check_labels(mnist, labels_file, labels, split)
        splits.append(Split(images[..., np.newaxis].copy(), labels.astype(np.int32)))
    return splits


def _read_array(mnist: Mnist, file: Path, shape: tuple[int, ...]) -> np.ndarray:
    try:
        return _parse_idx(file, shape)
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from error
    except ValueError as error:
        raise download.damaged(mnist.title, file, str(error)) from error


def _read_npz(mnist: Mnist, file: Path) -> list[Split]:
    dataset = npz.load(file, LARGEST_BYTES)
    splits = []
    for (split, count), arrays in zip(SAMPLES.items(), (dataset.train, dataset.test), strict=True):
        assert arrays is not None  # an npz file always has a test split
        images, labels = arrays
        if (images.shape, images.dtype, labels.shape) != ((count, 28, 28, 1), np.uint8, (count,)):
            problem = f"it does not hold {count:,} labelled images of 28×28 bytes"
            raise download.damaged(mnist.title, file, problem)
        _check_images(mnist, file, images)
        _check_labels(mnist, file, labels, split)
        splits.append(Split(images, labels.astype(np.int32)))
    return splits


def _check_images(mnist: Mnist, file: Path, images: np.ndarray) -> None:
    brightness = images.mean() / 255
    if abs(brightness - mnist.brightness) > 0.03:
        problem = f"its mean brightness is {brightness:.2f} instead of {mnist.brightness}"
        raise _another_set(mnist, file, problem)


def _check_labels(mnist: Mnist, file: Path, labels: np.ndarray, split: str) -> None:
    if len(strays := np.setdiff1d(labels, range(10))):
        problem = f"it has the label {strays[0]}, and labels go from 0 to 9"
        raise download.damaged(mnist.title, file, problem)
    expected = mnist.first_labels[split]
    first = labels[: len(expected)].tolist()
    if first != expected:
        raise _another_set(mnist, file, f"its labels begin {first} instead of {expected}")


def _another_set(mnist: Mnist, file: Path, reason: str) -> InputError:
    return InputError(
        f"{file} is not from {mnist.title}: {reason}.\n"
        "MNIST and Fashion-MNIST have the same file names. Check data.name and data.path, and keep "
        f"each set in a folder of its own: {MNIST.folders[0]} and {FASHION_MNIST.folders[0]}."
    )


# ---- The idx format: a header that gives an array's shape, then its bytes ----


UNSIGNED_BYTES = 8  # the header's code for the type of the values


def _parse_idx(file: Path, shape: tuple[int, ...]) -> np.ndarray:
    """The uint8 array in a file, gzipped or not. Raises ValueError unless it has that shape."""
    header = struct.pack(f">HBB{len(shape)}I", 0, UNSIGNED_BYTES, len(shape), *shape)
    expected = len(header) + math.prod(shape)
    # One byte more shows a file that is too long, and makes gzip compare its checksum.
    content = _first_bytes(file, expected + 1)
    if not content.startswith(header):
        raise ValueError(f"its header does not announce {'×'.join(map(str, shape))} bytes")
    if len(content) > expected:
        raise ValueError(f"it holds more than {expected:,} bytes")
    if len(content) < expected:
        raise ValueError(f"it holds {len(content):,} bytes instead of {expected:,}")
    return np.frombuffer(content, np.uint8, offset=len(header)).reshape(shape)


def _first_bytes(file: Path, count: int) -> bytes:
    """No more than `count`, since a small gzip file can unpack to any size."""
    try:
        with archives.unpacked(file) as stream:
            return stream.read(count)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(str(error)) from error
