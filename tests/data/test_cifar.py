import errno
import gzip
import hashlib
import io
import pickle
import re
import struct
import tarfile
import urllib.request
from pathlib import Path

import numpy as np
import pytest

from cnnlab.data.sources import cifar
from cnnlab.support.errors import Error, InputError
from tests.data.loading import loaded
from tests.data.loopback import serving
from tests.windows_acl import forbid_writing

RECORDS = 4
NAMES = [f"data_batch_{number}" for number in (1, 2, 3, 4, 5)] + ["test_batch"]
IMAGES = np.random.default_rng(0).integers(0, 256, (6, RECORDS, 32, 32, 3), np.uint8)
LABELS = np.random.default_rng(1).integers(0, 10, (6, RECORDS))


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(cifar.Cifar10, "train", dict.fromkeys(NAMES[:5], RECORDS))
    monkeypatch.setattr(cifar.Cifar10, "test", dict.fromkeys(NAMES[5:], RECORDS))


def load(path):
    return loaded("cifar10", path)


def planes(image):
    return b"".join(image[:, :, colour].tobytes() for colour in range(3))


def binary_batch(images, labels):
    return b"".join(bytes([y]) + planes(x) for x, y in zip(images, labels, strict=True))


def python_batch(images, labels):
    """The opcodes that Python 2 wrote. Python 3 cannot write its strings, so they are spelt out."""

    def string(value):
        return pickle.BINSTRING + struct.pack("<i", len(value)) + value

    def integers(*values):
        return b"".join(pickle.BININT + struct.pack("<i", value) for value in values)

    def tuple_of(*items):
        return pickle.MARK + b"".join(items) + pickle.TUPLE

    def list_of(items):
        return pickle.EMPTY_LIST + pickle.MARK + items + pickle.APPENDS

    def construct(function, arguments, state):
        return pickle.GLOBAL + function + arguments + pickle.REDUCE + state + pickle.BUILD

    dtype = construct(
        b"numpy\ndtype\n",
        tuple_of(string(b"u1"), integers(0, 1)),
        tuple_of(integers(3), string(b"|"), pickle.NONE * 3, integers(-1, -1, 0)),
    )
    shape, pixels = tuple_of(integers(len(images), 3072)), b"".join(map(planes, images))
    array = construct(
        b"numpy.core.multiarray\n_reconstruct\n",
        tuple_of(pickle.GLOBAL + b"numpy\nndarray\n", tuple_of(integers(0)), string(b"b")),
        tuple_of(integers(1), shape, dtype, pickle.NEWFALSE, string(pixels)),
    )
    entries = {
        b"batch_label": string(b"training batch 1 of 5"),
        b"labels": list_of(integers(*labels)),
        b"data": array,
        b"filenames": list_of(string(b"a.png") * len(images)),
    }
    items = b"".join(string(key) + value for key, value in entries.items())
    start = pickle.PROTO + b"\x02" + pickle.EMPTY_DICT + pickle.MARK
    return start + items + pickle.SETITEMS + pickle.STOP


def files_of(edition):
    encode, suffix = {"bin": (binary_batch, ".bin"), "py": (python_batch, "")}[edition]
    return {name + suffix: encode(x, y) for name, x, y in zip(NAMES, IMAGES, LABELS, strict=True)}


def write_folder(folder, edition):
    folder.mkdir(parents=True)
    for name, content in files_of(edition).items():
        (folder / name).write_bytes(content)
    return folder


def write_archive(path, edition, inner="cifar-10-batches"):
    path.parent.mkdir(exist_ok=True)
    with tarfile.open(path, "w:gz") as tar:
        # The official archives are not in order either.
        for name, content in reversed({**files_of(edition), "readme.html": b"<p>"}.items()):
            member = tarfile.TarInfo(f"{inner}/{name}")
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return path


def assert_is_the_small_set(data):
    for split, batches in ((data.train, slice(0, 5)), (data.test, slice(5, 6))):
        np.testing.assert_array_equal(split.x, np.concatenate(IMAGES[batches]), strict=True)
        np.testing.assert_array_equal(split.y, LABELS[batches].ravel())
        assert split.x.flags.c_contiguous
        assert split.y.dtype == np.int32


def test_the_real_set_has_its_published_statistics(real_cifar10):
    data = load(real_cifar10)
    assert data.train.x.shape == (50_000, 32, 32, 3)
    assert data.test.x.shape == (10_000, 32, 32, 3)
    assert data.train.y[:10].tolist() == [6, 9, 9, 4, 1, 1, 2, 7, 8, 3]
    assert data.test.y[:10].tolist() == [3, 8, 8, 0, 6, 6, 1, 6, 3, 1]
    assert [data.classes[label] for label in data.test.y[:4]] == ["cat", "ship", "ship", "airplane"]

    chunks = (chunk.reshape(-1, 3).T.astype(float, "C") for chunk in np.split(data.train.x, 500))
    mean, square = np.mean([(x.mean(1), (x * x).mean(1)) for x in chunks], axis=0)
    std = np.sqrt(square - mean**2)
    np.testing.assert_allclose(mean / 255, [0.49139968, 0.48215841, 0.44653091], atol=1e-7)
    np.testing.assert_allclose(std / 255, [0.24703223, 0.24348513, 0.26158784], atol=1e-7)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("write", "name", "edition"),
    [
        (write_folder, "cifar-10-batches-bin", "bin"),
        (write_folder, "cifar-10-batches-py", "py"),
        (write_folder, "cifar-10-batches-py-target/cifar-10-batches-py", "py"),
        (write_archive, "cifar-10-binary.tar.gz", "bin"),
        (write_archive, "cifar-10-python.tar.gz", "py"),
        (write_archive, "cifar-10-batches-py.tar.gz", "py"),
        (write_archive, "cifar-10-batches-py-target_archive", "py"),
    ],
)
def test_every_form_gives_the_same_images(small, tmp_path, write, name, edition):
    source = write(tmp_path / "data" / name, edition)
    before = sorted(tmp_path.rglob("*"))
    assert_is_the_small_set(load(source))
    assert_is_the_small_set(load(source.parent))
    assert sorted(tmp_path.rglob("*")) == before, "nothing is written beside the user's own copy"
    assert_is_the_small_set(load(None))


def test_the_names_in_an_archive_never_become_files(small, tmp_path):
    write_archive(tmp_path / "data" / "cifar-10-binary.tar.gz", "bin", inner="../outside")
    assert_is_the_small_set(load(None))
    assert list(tmp_path.iterdir()) == [tmp_path / "data"]


@pytest.mark.parametrize(
    ("edition", "content", "cause"),
    [
        ("bin", b"", "0 bytes"),
        ("bin", binary_batch(IMAGES[0], LABELS[0])[:-1], "12,291 bytes instead of 12,292"),
        ("bin", binary_batch(IMAGES[0, :3], [0, 1, 2]), "9,219 bytes"),
        ("bin", binary_batch(IMAGES[0], [0, 1, 10, 2]), "label 10"),
        ("py", b"", "EOFError"),
        ("py", python_batch(IMAGES[0], LABELS[0])[:5000], "truncated"),
        ("py", python_batch(IMAGES[0, :3], [0, 1, 2]), "9,219 bytes"),
        ("py", python_batch(IMAGES[0], [0, 1, 2]), "ValueError"),
        ("py", python_batch(IMAGES[0], [0, 1, 10, 2]), "label 10"),
        ("py", python_batch(IMAGES[0], [0, 1, 256, 2]), "256"),
        ("py", pickle.dumps({b"data": np.zeros(3, object)}, protocol=4), "not bytes"),
        ("py", pickle.dumps([1, 2]), "TypeError"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_batch_is_named(small, tmp_path, edition, content, cause):
    [batch] = write_folder(tmp_path / "set", edition).glob("data_batch_3*")
    batch.write_bytes(content)
    with pytest.raises(InputError, match=f"data_batch_3.*{cause}"):
        load(batch.parent)


def test_a_missing_batch_is_named(small, tmp_path):
    (write_folder(tmp_path / "set", "bin") / "data_batch_1.bin").unlink()
    with pytest.raises(InputError, match="lacks data_batch_1"):
        load(tmp_path / "set")


def flip_a_pixel(content):
    """Noise is stored uncompressed, so only gzip's checksum can notice this."""
    middle = len(content) // 2
    return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]


@pytest.mark.parametrize(
    "damage", [lambda c: b"", lambda c: c[:30_000], lambda c: c[:-4], flip_a_pixel]
)
def test_a_damaged_archive_is_named_and_not_unpacked(small, tmp_path, damage):
    archive = write_archive(tmp_path / "data" / "cifar-10-binary.tar.gz", "bin")
    archive.write_bytes(damage(archive.read_bytes()))
    with pytest.raises(InputError, match=r"cifar-10-binary\.tar\.gz.* is cut short, corrupt"):
        load(None)
    assert list(archive.parent.iterdir()) == [archive]


def test_nothing_much_larger_than_the_set_is_read(small, tmp_path, monkeypatch):
    folder, archive = write_folder(tmp_path / "set", "bin"), tmp_path / "set.tar.gz"
    monkeypatch.setattr(cifar, "LARGEST_BYTES", 100_000)
    assert_is_the_small_set(load(write_archive(archive, "bin")))
    archive.write_bytes(archive.read_bytes() + gzip.compress(bytes(100_000)))
    (folder / "test_batch.bin").write_bytes(bytes(100_001))
    with tarfile.open(tmp_path / "large.tar.gz", "w:gz") as tar:
        tar.add(folder / "test_batch.bin")
    for source in (archive, folder, tmp_path / "large.tar.gz"):
        with pytest.raises(InputError, match="more than 100,000 bytes"):
            load(source)


def test_a_pickle_cannot_call_a_function(small, tmp_path, capsys):
    class Greeting:
        def __reduce__(self):
            return print, ("the pickle ran",)

    (write_folder(tmp_path / "set", "py") / "test_batch").write_bytes(pickle.dumps(Greeting()))
    with pytest.raises(InputError, match=r"test_batch.*calls builtins\.print"):
        load(tmp_path / "set")
    assert capsys.readouterr().out == ""


def test_pixels_pickled_column_by_column_are_the_same(small, tmp_path):
    pixels = np.asfortranarray(IMAGES[5].transpose(0, 3, 1, 2).reshape(RECORDS, -1))
    content = pickle.dumps({b"data": pixels, b"labels": LABELS[5].tolist()}, protocol=4)
    (write_folder(tmp_path / "set", "py") / "test_batch").write_bytes(content)
    assert_is_the_small_set(load(tmp_path / "set"))


def test_a_path_without_cifar_is_an_error_even_if_the_data_folder_has_it(small, tmp_path):
    write_folder(tmp_path / "data" / "cifar-10-batches-bin", "bin")
    with pytest.raises(InputError, match=r"no CIFAR-10 at .*elsewhere"):
        load(tmp_path / "elsewhere")


def test_offline_it_says_what_to_fetch_by_hand():
    with pytest.raises(InputError, match=r"https://\S+/cifar-10-python\.tar\.gz by hand"):
        load(None)


def test_it_is_downloaded_once_and_decompressed_once(small, tmp_path, monkeypatch):
    content = write_archive(tmp_path / "served.tar.gz", "py").read_bytes()
    with serving(content, monkeypatch) as server:
        monkeypatch.setattr(cifar, "MIRRORS", [f"{server.url}/good"])
        monkeypatch.setattr(cifar.Cifar10, "sha256", hashlib.sha256(content).hexdigest())
        assert_is_the_small_set(load(None))
        (tmp_path / "data" / "cifar-10-python.tar.gz").write_bytes(b"not to be read again")
        assert_is_the_small_set(load(None))
    assert server.requests == ["/good/cifar-10-python.tar.gz"]
    kept = (tmp_path / "data" / "cifar-10-batches-bin").iterdir()
    assert {file.name: file.read_bytes() for file in kept} == files_of("bin")


@pytest.mark.parametrize("code", [errno.EROFS, errno.ENOSPC])
def test_a_data_folder_that_cannot_be_written_is_still_read(
    small, tmp_path, monkeypatch, capsys, code
):
    archive = write_archive(tmp_path / "data" / "cifar-10-python.tar.gz", "py")

    def refuse(path, content):
        raise OSError(code, "the disk refuses")

    monkeypatch.setattr(Path, "write_bytes", refuse)  # permissions would not stop root
    assert_is_the_small_set(load(None))
    assert list(archive.parent.iterdir()) == [archive]
    assert "the disk refuses" in capsys.readouterr().err


def test_a_folder_that_windows_forbids_is_tried_only_once(small, tmp_path, monkeypatch, capsys):
    write_archive(tmp_path / "data" / "cifar-10-python.tar.gz", "py")
    refused = forbid_writing(tmp_path / "data", monkeypatch)
    assert_is_the_small_set(load(None))
    assert len(refused) == 1
    assert "Access is denied" in capsys.readouterr().err


@pytest.mark.parametrize("offline", [True, False])
def test_a_download_by_hand_as_the_error_describes_it(small, tmp_path, monkeypatch, offline):
    content = write_archive(tmp_path / "served.tar.gz", "py").read_bytes()
    monkeypatch.setattr(cifar.Cifar10, "sha256", hashlib.sha256(content).hexdigest())
    with serving(content, monkeypatch) as server:
        monkeypatch.setenv("CNNLAB_OFFLINE", str(int(offline)))
        monkeypatch.setenv("CNNLAB_MIRROR", f"{server.url}/{'good' if offline else 'cut-good'}")
        with pytest.raises(Error) as caught:
            load(None)
        advice = r"Download (\S+) by hand and save it as (.+)\nIts SHA-256 is (\w+)"
        url, target, sha256 = re.search(advice, str(caught.value)).groups()
        Path(target).parent.mkdir(exist_ok=True)
        urllib.request.urlretrieve(url, target)
    assert hashlib.sha256(Path(target).read_bytes()).hexdigest() == sha256
    assert_is_the_small_set(load(None))


def test_a_path_that_the_system_refuses_is_not_called_empty(tmp_path):
    with pytest.raises(InputError, match="Cannot look for CIFAR-10"):
        load(tmp_path / ("x" * 300))


@pytest.mark.parametrize("outer", ["cifar-10-batches-bin", "cifar-10-binary", "CIFAR10/cifar-10"])
def test_it_is_found_where_unpacking_nested_it(small, tmp_path, outer):
    write_folder(tmp_path / outer / "cifar-10-batches-bin", "bin")
    assert_is_the_small_set(load(tmp_path))
