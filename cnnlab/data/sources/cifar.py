"""CIFAR-10 and CIFAR-100: 60,000 colour photographs of 32×32 pixels each (Krizhevsky, 2009)."""

import shutil
import uuid
from pathlib import Path

import numpy as np

from cnnlab.data.dataset import Dataset, Split
from cnnlab.data.sources import download
from cnnlab.data.sources.cifar_files import PIXEL_BYTES, Cifar, Contents
from cnnlab.support.errors import InputError
from cnnlab.support.log import warn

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
