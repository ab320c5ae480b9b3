"""MNIST's handwritten digits and Fashion-MNIST's clothes: 70,000 grey images of 28×28 pixels each.

Fashion-MNIST was made to stand in for MNIST, so its four files have the same names and shapes.
Each set therefore gets a folder of its own, and is recognised by what its files hold.

MNIST's handwriting was collected by NIST. Fashion-MNIST's own report is Xiao, Rasul and Vollgraf,
Fashion-MNIST: a Novel Image Dataset for Benchmarking Machine Learning Algorithms, 2017.
"""

import math
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np

from cnnlab.data import download
from cnnlab.data.dataset import Dataset, Split
from cnnlab.data.sources import archives, npz
from cnnlab.data.sources.archives import Published, check_labels
from cnnlab.data.sources.base import Request
from cnnlab.support.errors import InputError

SAMPLES = {"train": 60_000, "t10k": 10_000}
FILES = [
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
]
LARGEST_BYTES = 100_000_000  # of Keras's mnist.npz, unpacked: MNIST takes 55 MB
UNSIGNED_BYTES = 8  # an idx header's code for the type of the values


class IdxFiles(Published):
    """A set of four files in MNIST's format. Downloads go into the first of its `folders`."""

    names: ClassVar[Sequence[str]]
    mirror: ClassVar[str]
    sha256: ClassVar[Sequence[str]]  # of each of FILES, gzipped
    first_labels: ClassVar[dict[str, list[int]]]
    brightness: ClassVar[float]  # the mean of all pixels, from 0 to 1
    keras_files: ClassVar[Sequence[str]] = ()  # where Keras keeps it in an npz file instead

    def load(self, request: Request) -> Dataset:
        """Images are uint8 (N, 28, 28, 1) and labels int32 (N,)."""
        source = self.locate()
        if source.is_dir():
            train = self._from_idx(source, "train")
            test = self._from_idx(source, "t10k")
        else:
            train, test = npz.read_splits(source, LARGEST_BYTES)
            train = self._from_npz(source, "train", *train)
            test = self._from_npz(source, "t10k", *test)
        return Dataset(train, test, classes=list(self.names))

    # ---- Finding the files ----

    def find(self, place: Path) -> Path | None:
        """A folder with all four files, or Keras's one. Places named after the set go first."""
        for name in [*self.folders, *self.keras_files, "raw", ""]:
            one = place / name
            if not _missing(one) or (one.suffix == ".npz" and one.is_file()):
                return one
        return None

    def not_found(self, place: Path) -> str:
        folders = [place / name for name in ["", "raw", *self.folders]]
        nearest = min(folders, key=lambda folder: len(_missing(folder)))
        return (
            f"There is no whole {self.title} at {place}: "
            f"{nearest} lacks {', '.join(_missing(nearest))}.\n"
            "Set data.path to the folder of its four files, gzipped or not"
        )

    def fetch(self) -> Path:
        folder = download.data_folder() / self.folders[0]
        for name, sha256 in zip(FILES, self.sha256, strict=True):
            if name in _missing(folder):
                download.fetch(f"{name}.gz", sha256, [self.mirror], subfolder=folder.name)
        return folder

    # ---- Reading and checking them ----

    def _from_idx(self, folder: Path, split: str) -> Split:
        file = _file(folder, f"{split}-images-idx3-ubyte")
        with self.checking(file):
            images = self._images(file, read_idx(file, (SAMPLES[split], 28, 28)))
        file = _file(folder, f"{split}-labels-idx1-ubyte")
        with self.checking(file):
            labels = self._labels(file, read_idx(file, (SAMPLES[split],)), split)
        return Split(images[..., np.newaxis].copy(), labels)

    def _from_npz(self, file: Path, split: str, x: np.ndarray, y: np.ndarray) -> Split:
        count = SAMPLES[split]
        with self.checking(file):
            if (x.shape, x.dtype, y.shape) != ((count, 28, 28, 1), np.uint8, (count,)):
                raise ValueError(f"it does not hold {count:,} labelled images of 28×28 bytes")
            return Split(self._images(file, x), self._labels(file, y, split))

    def _images(self, file: Path, images: np.ndarray) -> np.ndarray:
        brightness = images.mean() / 255
        if abs(brightness - self.brightness) > 0.03:
            problem = f"its mean brightness is {brightness:.2f} instead of {self.brightness}"
            raise self._another_set(file, problem)
        return images

    def _labels(self, file: Path, labels: np.ndarray, split: str) -> np.ndarray:
        check_labels(labels, 10)
        expected = self.first_labels[split]
        first = labels[: len(expected)].tolist()
        if first != expected:
            raise self._another_set(file, f"its labels begin {first} instead of {expected}")
        return labels.astype(np.int32)

    def _another_set(self, file: Path, reason: str) -> InputError:
        return InputError(
            f"{file} is not from {self.title}: {reason}.\n"
            "MNIST and Fashion-MNIST have the same file names. Check data.name and data.path, and "
            "keep each set in a folder of its own: mnist and fashion-mnist."
        )


def _file(folder: Path, name: str) -> Path:
    """The unpacked file if it is there, since that is quicker to read."""
    unpacked = [folder / name, folder / name.replace("-idx", ".idx")]  # some copies have a dot
    unpacked += [folder / name / one.name for one in unpacked]  # or a folder for each file
    return next(filter(Path.is_file, unpacked), folder / f"{name}.gz")


def _missing(folder: Path) -> list[str]:
    return [name for name in FILES if not _file(folder, name).is_file()]


def read_idx(file: Path, shape: tuple[int, ...]) -> np.ndarray:
    """An idx file, gzipped or not, gives an array's shape and then its bytes, row by row."""
    header = struct.pack(f">HBB{len(shape)}I", 0, UNSIGNED_BYTES, len(shape), *shape)
    expected = len(header) + math.prod(shape)
    with archives.unpacked(file) as stream:
        # One byte more shows a file that is too long, and makes gzip compare its checksum.
        # No more than that, since a small gzip file can unpack to any size.
        content = stream.read(expected + 1)
    if not content.startswith(header):
        raise ValueError(f"its header does not announce {'×'.join(map(str, shape))} bytes")
    if len(content) > expected:
        raise ValueError(f"it holds more than {expected:,} bytes")
    if len(content) < expected:
        raise ValueError(f"it holds {len(content):,} bytes instead of {expected:,}")
    return np.frombuffer(content, np.uint8, offset=len(header)).reshape(shape)


class Mnist(IdxFiles, kind="mnist"):
    """70,000 handwritten digits of 28×28 grey pixels."""

    title = "MNIST"
    names = tuple("0123456789")
    folders = ("mnist", "MNIST/raw", "MNIST")
    keras_files = ("mnist.npz", "")
    mirror = "https://storage.googleapis.com/cvdf-datasets/mnist/"
    sha256 = (
        "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
        "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
        "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
        "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
    )
    first_labels: ClassVar = {"train": [5, 0, 4, 1, 9], "t10k": [7, 2, 1, 0, 4]}
    brightness = 0.13


class FashionMnist(IdxFiles, kind="fashion_mnist"):
    """70,000 pictures of clothes of 28×28 grey pixels, in 10 classes."""

    title = "Fashion-MNIST"
    names = (
        *("t_shirt", "trouser", "pullover", "dress", "coat"),
        *("sandal", "shirt", "sneaker", "bag", "ankle_boot"),
    )
    folders = ("fashion-mnist", "FashionMNIST/raw", "FashionMNIST", "fashion_mnist")
    mirror = "https://storage.googleapis.com/tensorflow/tf-keras-datasets/"
    sha256 = (
        "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
        "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
        "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
        "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
    )
    first_labels: ClassVar = {"train": [9, 0, 0, 3, 0], "t10k": [9, 2, 1, 1, 6]}
    brightness = 0.29
