"""Good files with random changes: each is read, or refused with a cnnlab.Error.

The changes are seeded. CNNLAB_TEST_MUTATIONS=20 tries 20 times as many.
"""

import copy
import gzip
import io
import json
import os
import random
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import yaml
from PIL import Image

import cnnlab
from cnnlab import Error
from cnnlab.api.model import core_of
from cnnlab.config import load_config, overrides
from cnnlab.data.images import decoding
from cnnlab.data.sources import cifar, mnist, npz
from cnnlab.formats import model_file, pytorch
from cnnlab.model import memory
from tests.data import test_cifar, test_cifar100, test_mnist
from tests.data.loading import load_npz, loaded, read_image
from tests.formats.test_model_file import FORMATS, parts_of, sealed
from tests.running import TINY, assert_same_bits, tinted

SCALE = float(os.environ.get("CNNLAB_TEST_MUTATIONS", "1"))
RUN = FORMATS / "1"  # it has every kind of layer

# Parsers remark on some of the damage that they are given.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:invalid escape sequence")

WORDS = [
    *(bytes([character]) for character in b"\0\t\n \"#&'*,-.019:=?[\\]{|}~\x80\xff"),
    *(b"<<: ", b"&a ", b"*a", b"!!", b"- ", b"---\n", b"1e999", b'"\\U99999999"', b"\xef\xbb\xbf"),
    *(b"\xff\xff\xff\x7f", b"\xff" * 8, bytes(8)),
]
VALUES = [
    *(None, True, False, -1, 0, 1, 2, 3, 7, 2**31 - 1, 2**31, 10**400),
    *(0.5, -0.5, 1e-320, 1e308, float("inf"), float("nan")),
    *("", " ", "x", "γάτα", "a\0b", "\ud800", "²", "~nobody", "x" * 300, "*", "relu", "full"),
    *([], [0], [1, 2], [1, 2, 3], [[1]], [None], ["x", "x"], {}, {"x": 1}, {"name": []}),
]


def changed_bytes(content, rng):
    """One to three flips, cuts, insertions or overwrites. Headers get more than their share."""
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 3])):
        near = rng.randrange(200)
        at = rng.choice([rng.randint(0, len(content))] * 3 + [near, max(len(content) - near, 0)])
        word, end = rng.choice(WORDS), at + rng.choice([1, 1, 4, 30, len(content)])
        match rng.choice(["flip", "flip", "overwrite", "insert", "cut"]):
            case "flip":
                content[at : at + 1] = [b ^ 1 << rng.randrange(8) for b in content[at : at + 1]]
            case "overwrite":
                content[at : at + len(word)] = word
            case "insert":
                content[at:at] = word
            case "cut":
                del content[at:end]
    return bytes(content)


def slots(value, key=()):
    """(container, key in it, dotted key) for everything inside a JSON value."""
    if isinstance(value, dict | list):
        for name in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, name, ".".join(map(str, (*key, name)))
            yield from slots(value[name], (*key, name))


def changed_value(value, rng):
    """With one part removed, or replaced by an odd value or by another part."""
    value = copy.deepcopy(value)
    (container, key, _), (other, other_key, _) = rng.sample(list(slots(value)), 2)
    if (choice := rng.random()) < 0.1:
        del container[key]
    else:
        container[key] = copy.deepcopy(other[other_key] if choice < 0.25 else rng.choice(VALUES))
    return value


def try_many(count, attempt):
    """Calls attempt(rng), which may raise only a cnnlab.Error. At least one must be refused."""
    refused = 0
    for seed in range(round(count * SCALE)):
        try:
            attempt(random.Random(seed))
        except Error:
            refused += 1
        except Exception as error:
            error.add_note(f"with the seed {seed}")
            raise
    assert refused


def written(name, content):
    Path(name).unlink(missing_ok=True)  # ext4 waits for the disk when a file is overwritten
    Path(name).write_bytes(content)
    return Path(name)


def is_small(network):
    """Whether to go on and compute with it. A huge network is valid, but slow."""
    return memory.parameter_values(network) + memory.sample_values(network, True) < 100_000


# ---- Configs ----


def use_config(path, changes=None):
    config = load_config(path, changes)[0]
    assert load_config(written("saved.yaml", config.as_yaml().encode()))[0] == config
    if is_small(config.network):
        cnnlab.Model.from_config(config.plain(), {"backend": "numpy"}).summary()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_the_text_of_a_config(encoding):
    content = TINY.encode(encoding)
    try_many(100, lambda rng: use_config(written("c.yaml", changed_bytes(content, rng))))


def test_the_values_of_a_config():
    settings = yaml.safe_load((RUN / "config.yaml").read_bytes())
    try_many(200, lambda rng: use_config(changed_value(settings, rng)))


def test_overrides():
    keys = [key for _, _, key in slots(yaml.safe_load((RUN / "config.yaml").read_bytes()))]
    settings = yaml.safe_load(TINY)

    def attempt(rng):
        key = rng.choice(keys) + rng.choice(["", "", "", ".0", ".x", ".", ".-1"])
        use_config(settings, overrides.parse([f"{key}={json.dumps(rng.choice(VALUES))}"]))

    try_many(200, attempt)


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        (r'name="\U99999999"', "escape is out of range"),
        (r'name="\U00999999"', "escape is out of range"),
        (r'data={name: npz, path: "a\0b"}', "null character"),
        ("seed" + ".a" * 5000 + "=1", "deeper than 50"),
    ],
    ids=lambda value: value[:20],
)
def test_config_values_that_python_itself_rejects(assignment, message):
    with pytest.raises(Error, match=message):
        load_config(yaml.safe_load(TINY), overrides.parse([assignment]))


# ---- Data ----


def assert_same_data(first, second):
    for one, other in zip([*first.train, *first.test], [*second.train, *second.test], strict=True):
        np.testing.assert_array_equal(one, other, strict=True)


def zipped(members, method=zipfile.ZIP_STORED):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, member in members.items():
            archive.writestr(zipfile.ZipInfo(name), member, method)  # with no date, to repeat
    return content.getvalue()


def npy_files():
    """Larger than the piece that zipfile reads at once, so that a read can stop short."""
    (x, y), files = tinted(200), {}
    for key, array in zip(npz.KEYS, [x, y.astype("U1"), x[:3], y[:3].astype("U1")], strict=True):
        np.save(key, array)
        files[f"{key}.npy"] = Path(f"{key}.npy").read_bytes()
    return files


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_an_npz_file_is_never_silently_different(method):
    content = zipped(npy_files(), method)
    good = load_npz(written("good.npz", content))

    def attempt(rng):
        assert_same_data(load_npz(written("set.npz", changed_bytes(content, rng))), good)

    try_many(200, attempt)


def test_an_array_that_stops_short_does_not_escape_the_zips_checksum():
    content = zipped(npy_files()).replace(b"(200, 6, 6, 3)", b"(200, 2, 6, 3)")
    with pytest.raises(Error, match=r"x_train is corrupt.* announces 7,200 bytes, but it holds 21"):
        load_npz(written("set.npz", content))


def test_the_arrays_in_an_npz_file():
    files = npy_files()

    def attempt(rng):
        name = rng.choice(list(files))
        load_npz(written("set.npz", zipped(files | {name: changed_bytes(files[name], rng)})))

    try_many(300, attempt)


@pytest.fixture
def small_cifar(monkeypatch):
    monkeypatch.setattr(cifar.Cifar10, "train", dict.fromkeys(test_cifar.NAMES[:5], 4))
    monkeypatch.setattr(cifar.Cifar10, "test", {"test_batch": 4})
    monkeypatch.setattr(cifar.Cifar100, "train", {"train": 3})
    monkeypatch.setattr(cifar.Cifar100, "test", {"test": 2})


def try_changing_one(files, count, read):
    folder = test_cifar100.write_folder(Path("set"), files)
    read(folder)

    def attempt(rng):
        name = rng.choice(list(files))
        written(folder / name, changed_bytes(files[name], rng))
        try:
            read(folder)
        finally:
            written(folder / name, files[name])

    try_many(count, attempt)


@pytest.mark.parametrize(
    ("which", "files"),
    [
        (cifar.Cifar10, test_cifar.files_of("bin")),
        (cifar.Cifar10, test_cifar.files_of("py")),
        (cifar.Cifar100, test_cifar100.binary_files()),
        (cifar.Cifar100, test_cifar100.python_files()),
    ],
    ids=["10-binary", "10-python", "100-binary", "100-python"],
)
def test_cifar_batches(small_cifar, which, files):
    try_changing_one(files, 100, lambda folder: loaded(which.kind, folder))


def cifar_tar():
    archive = test_cifar100.write_archive(Path("good.tar.gz"), test_cifar100.python_files())
    return gzip.decompress(archive.read_bytes())


def test_a_gzipped_archive_is_never_silently_different(small_cifar):
    content = gzip.compress(cifar_tar(), mtime=0)
    good = loaded("cifar100", written("set", content))

    def attempt(rng):
        changed = written("set", changed_bytes(content, rng))
        assert_same_data(loaded("cifar100", changed), good)

    try_many(100, attempt)


def test_the_headers_in_an_archive(small_cifar):
    content = cifar_tar()
    loaded("cifar100", written("set", content))

    def attempt(rng):
        header = bytearray(changed_bytes(content[:512], rng).ljust(512, b"\0")[:512])
        header[156] = rng.choice(b"00000125LKSxg")  # the kind of member
        header[148:156] = b" " * 8
        header[148:155] = b"%06o\0" % sum(header)  # or tarfile would look no further
        loaded("cifar100", written("set", header + content[512:]))

    try_many(200, attempt)


@pytest.mark.parametrize("pack", [bytes, lambda content: gzip.compress(content, mtime=0)])
def test_idx_files(monkeypatch, pack):
    monkeypatch.setattr(mnist, "SAMPLES", {"train": 7, "t10k": 6})
    files = {name: pack(content) for name, content in test_mnist.files_of("mnist").items()}
    try_changing_one(files, 100, lambda folder: loaded("mnist", folder))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("name", "mode"),
    [
        *(("a.jpg", "RGB"), ("a.jpg", "CMYK"), ("a.png", "RGBA"), ("a.png", "P"), ("a.gif", "P")),
        *(("a.png", "I;16"), ("a.webp", "RGBA"), ("a.bmp", "RGB"), ("a.ppm", "RGB")),
        *(("a.tif", "RGB"), ("a.tif", "LAB"), ("a.tif", "I;16")),
    ],
)
def test_images(monkeypatch, name, mode):
    monkeypatch.setattr(decoding, "MAX_PIXELS", 100_000)  # larger ones are only slower
    monkeypatch.setattr(decoding, "MAX_JPEG_PIXELS", 100_000)
    exif = Image.Exif()
    exif[0x0112] = 6  # taken sideways
    Image.frombytes(mode, (8, 6), random.Random(0).randbytes(192)).save(name, exif=exif)
    content = Path(name).read_bytes()

    def attempt(rng):
        shape = (4, 4, rng.choice([1, 3]))
        pixels = read_image(written(name, changed_bytes(content, rng)), shape)
        assert (pixels.shape, pixels.dtype) == (shape, np.uint8)

    try_many(60, attempt)


# ---- Model files ----


def in_fixed_order(content):
    """safetensors writes the metadata in a new order each time, and the changes are to repeat."""
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.dumps(json.loads(content[8:end]), sort_keys=True).encode()
    return len(header).to_bytes(8, "little") + header + content[end:]


@pytest.mark.parametrize("name", [model_file.BEST, model_file.LAST])
def test_a_model_file_is_never_silently_different(name):
    model_file.write(Path(name), model_file.read(RUN / name))
    good = model_file.read(Path(name))
    content = in_fixed_order(Path(name).read_bytes())

    def attempt(rng):
        read = model_file.read(written(name, changed_bytes(content, rng)))
        assert (read.description, read.training) == (good.description, good.training)
        assert_same_bits(read.tensors, good.tensors)
        assert_same_bits(read.training_tensors, good.training_tensors)

    try_many(500, attempt)


def use_model(path):
    model = cnnlab.load(path, "numpy")
    model.save("saved.safetensors")
    if is_small(core_of(model).network):
        with np.errstate(all="ignore"):  # odd but valid options may overflow
            model.predict(np.zeros((1, *model.input_shape), np.uint8))


def test_a_model_file_that_has_no_checksum():
    content = (RUN / model_file.BEST).read_bytes()
    try_many(200, lambda rng: use_model(written("m", changed_bytes(content, rng))))


def with_changed_json(path, key, rng):
    metadata, tensors = parts_of(path)
    changed = json.dumps(changed_value(json.loads(metadata[key]), rng))
    return sealed(metadata | {key: changed}, tensors)


def test_a_models_description():
    source = RUN / model_file.BEST
    try_many(
        200, lambda rng: use_model(written("m", with_changed_json(source, "description", rng)))
    )


def test_a_checkpoints_record_of_its_training():
    def attempt(rng):
        shutil.copytree(RUN, "run", dirs_exist_ok=True)
        written("run/last.safetensors", with_changed_json(RUN / model_file.LAST, "training", rng))
        cnnlab.fit("run/config.yaml", {"train.epochs": 3}, "run", resume=True)

    try_many(20, attempt)


def test_pytorch_weights():
    tensors = {"0.weight": np.ones((2, 3), "f4"), "0.bias": np.ones(2, "f2"), "e": np.ones((0, 9))}
    content = safetensors.numpy.save(tensors)

    def read(rng):
        with model_file.reading("w"):  # as `import` does
            pytorch.read_tensors(written("w", changed_bytes(content, rng)))

    try_many(300, read)
