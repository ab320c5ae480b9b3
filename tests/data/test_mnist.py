import gzip
import hashlib
import struct
import tracemalloc

import numpy as np
import pytest

import cnnlab
from cnnlab.data.sources import DataSource, mnist
from cnnlab.support.errors import InputError, RunError
from tests.data.loading import source
from tests.data.loopback import serving

IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"


def noise(count, brightest):
    return np.random.default_rng(count).integers(brightest + 1, size=(count, 28, 28), dtype="u1")


# Training images and labels, then test ones: as bright as the real sets', and beginning as they do.
SETS = {
    "mnist": [noise(7, 66), [5, 0, 4, 1, 9, 2, 1], noise(6, 66), [7, 2, 1, 0, 4, 1]],
    "fashion_mnist": [noise(7, 146), [9, 0, 0, 3, 0, 2, 7], noise(6, 146), [9, 2, 1, 1, 6, 1]],
}


@pytest.fixture(autouse=True)
def _small(monkeypatch):
    monkeypatch.setattr(mnist, "SAMPLES", {"train": 7, "t10k": 6})


def idx_bytes(values):
    array = np.array(values, np.uint8)
    sizes = b"".join(struct.pack(">I", size) for size in array.shape)
    return bytes([0, 0, 8, array.ndim]) + sizes + array.tobytes()


def files_of(name):
    names = [IMAGES, LABELS, "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"]
    return dict(zip(names, map(idx_bytes, SETS[name]), strict=True))


def write(folder, name, suffix=".gz", pack=gzip.compress):
    folder.mkdir(parents=True, exist_ok=True)
    for file, content in files_of(name).items():
        (folder / f"{file}{suffix}").write_bytes(pack(content))
    return folder


def write_as_keras(file, arrays):
    file.parent.mkdir(exist_ok=True)
    keys = ["x_train", "y_train", "x_test", "y_test"]
    np.savez(file, **{key: np.uint8(array) for key, array in zip(keys, arrays, strict=True)})
    return file


def read(name, path=None, **options):
    return source(name, path and str(path), **options).read((28, 28, 1))


def assert_reads(name, path=None):
    data, (x_train, y_train, x_test, y_test) = read(name, path), SETS[name]
    for split, x, y in ((data.train, x_train, y_train), (data.test, x_test, y_test)):
        np.testing.assert_array_equal(split.x, x[..., None], strict=True)
        np.testing.assert_array_equal(split.y, np.int32(y), strict=True)


@pytest.mark.parametrize(
    ("suffix", "pack"), [(".gz", gzip.compress), ("", bytes), (".gz", bytes), ("", gzip.compress)]
)
@pytest.mark.parametrize(
    ("name", "inner"),
    [
        ("mnist", "."),
        ("mnist", "mnist"),
        ("mnist", "MNIST/raw"),
        ("fashion_mnist", "."),
        ("fashion_mnist", "fashion-mnist"),
        ("fashion_mnist", "FashionMNIST/raw"),
    ],
)
def test_every_layout_gives_the_same_images(tmp_path, name, inner, suffix, pack):
    folder = write(tmp_path / "data" / inner, name, suffix, pack)
    before = sorted(tmp_path.rglob("*"))
    for path in (folder, tmp_path / "data" / inner.split("/")[0], tmp_path / "data", None):
        assert_reads(name, path)
    assert sorted(tmp_path.rglob("*")) == before, "nothing is written beside the user's own copy"


def test_names_with_a_dot_are_found(tmp_path):
    for file in list(write(tmp_path / "set", "mnist", "", bytes).iterdir()):
        file.rename(file.with_name(file.name.replace("-idx", ".idx")))
    assert_reads("mnist", tmp_path / "set")


def test_the_file_that_keras_keeps(tmp_path, monkeypatch):
    file = write_as_keras(tmp_path / "data" / "mnist.npz", SETS["mnist"])
    for path in (file, file.parent, None):
        assert_reads("mnist", path)
    with pytest.raises(InputError, match=r"mnist\.npz is not from MNIST"):
        read("mnist", write_as_keras(file, SETS["fashion_mnist"]))
    with pytest.raises(InputError, match=r"mnist\.npz .* 7 labelled images"):
        read("mnist", write_as_keras(file, [array[:5] for array in SETS["mnist"]]))
    monkeypatch.setattr(mnist, "LARGEST_BYTES", 5000)
    with pytest.raises(InputError, match=r"mnist\.npz .* too many bytes"):
        read("mnist", file)


def test_classes_are_chosen_by_name(tmp_path):
    write(tmp_path / "data" / "mnist", "mnist")
    write(tmp_path / "data" / "fashion-mnist", "fashion_mnist")
    assert read("mnist", classes=["7", "1"]).test.y.tolist() == [0, 1, 1]
    clothes = read("fashion_mnist", classes=["trouser", "shirt", "ankle_boot"])
    assert clothes.test.y.tolist() == [2, 0, 0, 1, 0]


@pytest.mark.parametrize(("name", "other"), [list(SETS), list(SETS)[::-1]])
def test_one_set_is_never_taken_for_the_other(tmp_path, name, other):
    data = write(tmp_path / "data", other)
    for path in (data, None):
        with pytest.raises(InputError, match=r"is not from .*\n.*folder of its own"):
            read(name, path)

    folder = write(data / name.replace("_", "-"), name)
    assert_reads(name)
    assert_reads(other)

    for file, content in files_of(other).items():  # one stray file is enough
        (folder / file).write_bytes(content)
        with pytest.raises(InputError, match=f"{file} is not from"):
            read(name)
        (folder / file).unlink()


WHOLE = files_of("mnist")[IMAGES]
STORED = gzip.compress(WHOLE, compresslevel=0)


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        (IMAGES, b"", "header"),
        (IMAGES, b"<html>Not found</html>", "header"),
        (IMAGES, idx_bytes(noise(6, 66)), "announce 7×28×28"),
        (IMAGES, WHOLE[:-1], "5,503 bytes instead of 5,504"),
        (IMAGES, WHOLE + b"\0", "more than 5,504"),
        (IMAGES, STORED[:3000], "ended before"),
        (IMAGES, STORED[:-4], "ended before"),
        (IMAGES, STORED[:3000] + b"\xff" + STORED[3001:], "CRC"),
        (IMAGES, STORED[:10] + b"\xff" * 50, "invalid block"),
        (LABELS, idx_bytes([5, 0, 4, 1, 9, 2, 10]), "label 10"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_is_named(tmp_path, file, content, cause):
    (write(tmp_path / "set", "mnist") / f"{file}.gz").write_bytes(content)
    with pytest.raises(InputError, match=f"{file}.gz is cut short, corrupt.*{cause}"):
        read("mnist", tmp_path / "set")


def test_decompression_stops_at_the_expected_size(tmp_path):
    content = STORED + gzip.compress(bytes(10**6)) * 100
    (write(tmp_path / "set", "mnist") / f"{IMAGES}.gz").write_bytes(content)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="more than 5,504"):
            read("mnist", tmp_path / "set")
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


def test_a_missing_file_is_named_even_if_the_data_folder_has_it(tmp_path):
    write(tmp_path / "data" / "mnist", "mnist")
    (write(tmp_path / "own" / "MNIST" / "raw", "mnist") / f"{LABELS}.gz").unlink()
    with pytest.raises(InputError, match=f"raw lacks {LABELS}\\."):
        read("mnist", tmp_path / "own")


@pytest.mark.parametrize("name", SETS)
def test_offline_it_says_what_to_fetch_by_hand(name):
    folder = name.replace("_", "-")
    with pytest.raises(InputError, match=rf"https://\S+/{IMAGES}.gz by hand .*{folder}.{IMAGES}"):
        read(name)


@pytest.mark.parametrize("name", SETS)
def test_a_broken_off_download_goes_on_with_the_missing_file(tmp_path, monkeypatch, name):
    folder = write(tmp_path / "data" / name.replace("_", "-"), name)
    file = folder / f"{LABELS}.gz"
    content = file.read_bytes()
    file.unlink()
    with serving(content, monkeypatch) as server:
        monkeypatch.setenv("CNNLAB_MIRROR", f"{server.url}/good")
        with pytest.raises(RunError, match="wrong SHA-256"):
            read(name)
        assert len(list(folder.iterdir())) == 3
        hashes = ["", hashlib.sha256(content).hexdigest(), "", ""]
        monkeypatch.setattr(DataSource.lookup(name), "sha256", hashes)
        assert_reads(name)
        assert_reads(name)
    assert server.requests == [f"/good/{folder.name}/{file.name}"] * 2


@pytest.mark.parametrize(("config", "name"), [("mlp", "mnist"), ("fashion_mnist", "fashion_mnist")])
def test_the_shipped_configs_learn_their_set(tmp_path, config, name):
    write(tmp_path / "data", name)
    model = cnnlab.Model.from_config(config)
    data = read(cnnlab.config.load_config(config)[0].data.name)
    before = model.gradients(data.train.x / 255, data.train.y)[0]
    cnnlab.Trainer(model, cnnlab.optim.Adam()).fit(*data.train, epochs=10)
    assert model.gradients(data.train.x / 255, data.train.y)[0] < 0.8 * before


def test_each_set_is_found_where_unpacking_nested_it(tmp_path):
    write(tmp_path / "MNIST/MNIST/raw", "mnist")
    for file in write(tmp_path / "fashion_mnist/fashion-mnist", "fashion_mnist", "", bytes).glob(
        "*"
    ):
        content = file.read_bytes()
        file.unlink()
        file.mkdir()
        (file / file.name).write_bytes(content)
    assert_reads("mnist", tmp_path)
    assert_reads("fashion_mnist", tmp_path)
