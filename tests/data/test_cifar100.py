"""What CIFAR-100 adds to CIFAR-10: a second label in each record, and a file of class names."""

import hashlib
import io
import pickle
import tarfile

import numpy as np
import pytest

from cnnlab.data.sources import cifar
from cnnlab.support.errors import InputError
from tests.data.loading import source
from tests.data.loopback import serving

IMAGES = np.random.default_rng(0).integers(0, 256, (5, 32, 32, 3), np.uint8)
PIXELS = IMAGES.transpose(0, 3, 1, 2).reshape(5, -1)
COARSE, FINE = [11, 19, 0, 4, 7], [19, 99, 0, 42, 20]
ROWS = {"train": slice(0, 3), "test": slice(3, 5)}
NAMES = [f"thing_{label}" for label in range(99)] + ["worm"]
NAMES_TEXT = "\n".join(NAMES).encode()


@pytest.fixture(autouse=True)
def _small(monkeypatch):
    monkeypatch.setattr(cifar.Cifar100, "train", {"train": 3})
    monkeypatch.setattr(cifar.Cifar100, "test", {"test": 2})


def binary_files(coarse=COARSE, fine=FINE):
    records = np.column_stack([coarse, fine, PIXELS]).astype(np.uint8)
    batches = {f"{batch}.bin": records[rows].tobytes() for batch, rows in ROWS.items()}
    return batches | {"fine_label_names.txt": NAMES_TEXT}


def python_files():
    files = {
        batch: {b"data": PIXELS[rows], b"coarse_labels": COARSE[rows], b"fine_labels": FINE[rows]}
        for batch, rows in ROWS.items()
    }
    files["meta"] = {b"fine_label_names": NAMES_TEXT.split(), b"coarse_label_names": [b"x"] * 20}
    return {name: pickle.dumps(entries, protocol=4) for name, entries in files.items()}


def write_folder(folder, files):
    folder.mkdir(parents=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


def write_archive(path, files):
    path.parent.mkdir(exist_ok=True)
    with tarfile.open(path, "w:gz") as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(f"cifar-100/{name}")
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return path


def read(path=None):
    return source("cifar100", path and str(path)).read((32, 32, 3))


def assert_is_the_small_set(data):
    for split, rows in zip((data.train, data.test), ROWS.values(), strict=True):
        np.testing.assert_array_equal(split.x, IMAGES[rows], strict=True)
        np.testing.assert_array_equal(split.y, np.int32(FINE[rows]), strict=True)
    assert data.classes == NAMES


@pytest.mark.parametrize(
    ("write", "name", "files"),
    [
        (write_folder, "cifar-100-binary", binary_files),
        (write_folder, "cifar-100-python", python_files),
        (write_folder, "cifar-100-python-target/cifar-100-python", python_files),
        (write_archive, "cifar-100-binary.tar.gz", binary_files),
        (write_archive, "cifar-100-python.tar.gz", python_files),
        (write_archive, "cifar-100-python-target_archive", python_files),
    ],
)
def test_every_form_gives_the_same_images_and_names(tmp_path, write, name, files):
    source = write(tmp_path / "data" / name, files())
    for path in (source, source.parent, None):
        assert_is_the_small_set(read(path))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (binary_files(fine=[1, 100, 1, 1, 1]), "train.bin .*label 100.* 0 to 99"),
        (binary_files(coarse=[1, 1, 1, 1, 20]), "test.bin .*label 20.* 0 to 19"),
        (binary_files() | {"test.bin": bytes(2 * 3073)}, "test.bin .*6,146 bytes instead of 6,148"),
        (binary_files() | {"fine_label_names.txt": NAMES_TEXT[8:]}, "names.txt .*not 100"),
        (binary_files() | {"fine_label_names.txt": NAMES_TEXT[:-1]}, "names.txt .*not 100"),
        (binary_files() | {"fine_label_names.txt": b"worm\n" * 100}, "names.txt .*not 100"),
        (binary_files() | {"fine_label_names.txt": b"\xff" + NAMES_TEXT}, "names.txt .*not 100"),
        (python_files() | {"meta": pickle.dumps({})}, "meta .*fine_label_names"),
        (python_files() | {"meta": pickle.dumps(print)}, "meta .*calls builtins.print"),
        (dict(list(python_files().items())[:2]), "lacks fine_label_names.txt .meta"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        read(write_folder(tmp_path / "set", files))


def test_the_names_may_have_any_line_ends(tmp_path):
    names = {"fine_label_names.txt": NAMES_TEXT.replace(b"\n", b"\r\n") + b"\r\n\r\n"}
    assert_is_the_small_set(read(write_folder(tmp_path / "set", binary_files() | names)))


def test_it_is_downloaded_once_and_kept_as_the_binary_edition(tmp_path, monkeypatch):
    content = write_archive(tmp_path / "served.tar.gz", python_files()).read_bytes()
    with serving(content, monkeypatch) as server:
        monkeypatch.setenv("CNNLAB_MIRROR", f"{server.url}/good")
        monkeypatch.setattr(cifar.Cifar100, "sha256", hashlib.sha256(content).hexdigest())
        assert_is_the_small_set(read())
        assert_is_the_small_set(read())
    assert server.requests == ["/good/cifar-100-python.tar.gz"]
    kept = (tmp_path / "data" / "cifar-100-binary").iterdir()
    assert {file.name: file.read_bytes() for file in kept} == binary_files()
