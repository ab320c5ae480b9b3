"""Model files and checkpoints: those of every released format open whole."""

import errno
import json
import os
import pickle
import shutil
import stat
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save, save_file

import cnnlab
from cnnlab import Error
from cnnlab.api.model import core_of
from cnnlab.formats import model_file
from cnnlab.layers import Layer
from cnnlab.layers.base import walk
from cnnlab.support.files import write_atomically
from tests.running import assert_same_bits, tinted

FORMATS = Path(__file__).parent
VERSIONS = range(1, model_file.FORMAT_VERSION + 1)


def parts_of(path):
    with safe_open(path, "numpy") as file:
        return file.metadata(), load_file(path)


def sealed(metadata, tensors):
    """The bytes of a file of format 2, whose checksum is right whatever it holds."""
    metadata = metadata | {"cnnlab_format": "2"}
    return save(tensors, metadata | {"checksum": model_file.checksum(metadata, tensors)})


def rewritten(source, target, tensors=None, **metadata):
    with safe_open(source, "numpy") as file:
        save_file(tensors or load_file(source), target, file.metadata() | metadata)
    return target


@pytest.mark.parametrize("version", VERSIONS)
def test_a_released_model_gives_the_answers_that_it_gave(version):
    folder = FORMATS / str(version)
    model, expected = (
        cnnlab.load(folder, "numpy"),
        json.loads((folder / "expected.json").read_text()),
    )
    assert model.classes == ["red", "green", "γάτα"]
    x = np.load(folder / "tiny.npz")["x_test"][:3]
    np.testing.assert_allclose(model.predict(x), expected["predictions"], atol=1e-5)


@pytest.mark.parametrize("version", VERSIONS)
def test_a_released_run_resumes_as_it_did(version):
    shutil.copytree(FORMATS / str(version), "run")
    run = cnnlab.fit("run/config.yaml", {"train.epochs": 3}, "run", resume=True)
    expected = json.loads(Path("run/expected.json").read_text())
    assert [row["loss"] for row in run.history] == pytest.approx(expected["losses"], rel=1e-4)


@pytest.mark.parametrize("version", [2, 4])  # the second has standardised targets
def test_a_released_pickle_of_a_model_opens(version):
    saved = pickle.loads((FORMATS / f"{version}/model.pickle").read_bytes())
    found = saved["model"].predict(saved["x"])
    np.testing.assert_allclose(found, saved["predictions"], rtol=1e-6, atol=1e-6)


def test_the_first_formats_model_has_each_kind_of_its_time():
    layers = walk(core_of(cnnlab.load(FORMATS / "1", "numpy")).network.layers)
    assert len({layer.kind for layer in layers} & set(Layer.kinds)) == 17


@pytest.mark.parametrize("precision", ["fp32", "fp64"])
def test_a_saved_model_is_plain_safetensors_and_comes_back_whole(precision):
    model = cnnlab.Model.from_config("cnn4", {"backend": "numpy", "precision": precision})
    model.save("m.safetensors")
    assert_same_bits(load_file("m.safetensors"), model.state_dict())
    x = np.random.default_rng(0).random((2, 32, 32, 3))
    np.testing.assert_array_equal(
        cnnlab.load("m.safetensors", "numpy").predict(x), model.predict(x), strict=True
    )


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_model_from_a_gpu_opens_without_one(precision):
    content = model_file.read(FORMATS / "1/best.safetensors")
    content.description.precision = precision
    model_file.write(Path("m.safetensors"), content)
    assert cnnlab.load("m.safetensors", "numpy").predict(tinted(1)[0]).dtype == np.float32


def test_cut_foreign_and_newer_files_are_named():
    good = FORMATS / "1/best.safetensors"
    Path("cut").write_bytes(good.read_bytes()[:-5])
    Path("empty").touch()
    Path("pickle").write_bytes(b"\x80\x02cos\ngetcwd\n)R.")
    save_file({"w": np.zeros(2)}, "foreign")
    rewritten(good, "newer", cnnlab_format="99")
    rewritten(good, "garbled", description="{")
    rewritten(good, "emptied", description="{}")
    rewritten(good, "lacking", {"conv1.weight": np.zeros(1, np.float32)})
    messages = {
        "cut": "cut short",
        "empty": "cut short",
        "pickle": "not a model file",
        "foreign": "not written by cnnlab",
        "newer": "format 99.*Upgrade",
        "garbled": "damaged",
        "emptied": "'model' is missing",
        "lacking": "is missing",
    }
    for name, message in messages.items():
        with pytest.raises(Error, match=f"^{name}: .*{message}"):
            cnnlab.load(name, "numpy")


@pytest.fixture
def checkpoint():
    model_file.write(Path("good"), model_file.read(FORMATS / "1/last.safetensors"))
    return Path("good")


def test_the_checksum_is_the_documented_one():
    tensors = {"b": np.float32([[1, 2]]), "a": np.array(3, ">i2")}
    metadata = {"z": "γ", "checksum": "ignored", "cnnlab_format": "2"}
    counted = (
        "cnnlab_format\n2\nz\nγ\n".encode()
        + b"a int16 []\n\x03\x00"
        + b"b float32 [1, 2]\n\x00\x00\x80\x3f\x00\x00\x00\x40"
    )
    assert model_file.checksum(metadata, tensors) == f"{zlib.crc32(counted):08x}"


@pytest.mark.parametrize(
    "change",
    [
        lambda content: content[:-1] + bytes([content[-1] ^ 1]),
        lambda content: content.replace(b"green", b"greet", 1),
        lambda content: content.replace(b'steps\\": 1', b'steps\\": 2'),
        lambda content: content.replace(b'"conv1.bias"', b'"conv9.bias"'),
        lambda content: content.replace(b'"F32"', b'"I32"', 1),
        lambda content: content.replace(b"[4,3,2,3]", b"[4,2,3,3]", 1),
        lambda content: content.replace(b'"checksum"', b'"checksun"'),
        lambda content: content.replace(b'"cnnlab_format":"5"', b'"cnnlab_format":"1"'),
    ],
    ids=["value", "description", "training", "name", "dtype", "shape", "key", "format"],
)
def test_a_changed_file_is_named_as_damaged(checkpoint, change):
    Path("bad").write_bytes(change(checkpoint.read_bytes()))
    with pytest.raises(Error, match=r"^bad: it is damaged: it does not match its checksum"):
        cnnlab.load("bad", "numpy")


def test_a_newer_file_is_not_called_damaged(checkpoint):
    with pytest.raises(Error, match=r"format 99.*Upgrade"):
        model_file.read(Path(rewritten(checkpoint, "newer", cnnlab_format="99")))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"classes": ["a", "b"]}, "2 names for 3 classes"),
        ({"preprocessing": {"normalization": {"mean": [0, 0], "std": [1]}}}, "2 values for 3"),
        ({"data": [1]}, "data: .* is not a set of"),
        ({"model": {"input": [6, 6, 3], "layers": [{"dense": 3}]}}, "dense1 gets 6×6×3"),
        ({"model": {"input": [3], "layers": ["relu"]}}, "is not in the model"),
    ],
)
def test_a_description_must_agree_with_itself_and_the_tensors(checkpoint, changes, message):
    metadata, tensors = parts_of(checkpoint)
    description = json.dumps(json.loads(metadata["description"]) | changes)
    Path("bad").write_bytes(sealed(metadata | {"description": description}, tensors))
    with pytest.raises(Error, match=f"^bad: .*{message}"):
        cnnlab.load("bad", "numpy")


def test_a_tensor_is_saved_by_its_values_not_by_its_memory(checkpoint):
    content = model_file.read(checkpoint)
    content.tensors = {name: np.asfortranarray(t) for name, t in content.tensors.items()}
    model_file.write(Path("m"), content)
    assert_same_bits(model_file.read(Path("m")).tensors, content.tensors)


@pytest.mark.parametrize("limit", ["MAX_HEADER_BYTES", "MAX_DEPTH", "MAX_MODEL_VALUES"])
def test_a_file_that_would_not_open_is_not_written(checkpoint, monkeypatch, limit):
    content = model_file.read(checkpoint)
    monkeypatch.setattr(model_file, limit, 5)
    with pytest.raises(Error, match=r"^m: was not written.* than 5 "):
        model_file.write(Path("m"), content)
    assert not Path("m").exists()


SAVE_WITH_LITTLE_ROOM = """
import resource, cnnlab
model = cnnlab.load("good", "numpy")
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
try:
    model.save("good")
except cnnlab.Error as error:
    print(error.exit_status, error)
"""


@pytest.mark.skipif(os.name != "posix", reason="it needs RLIMIT_FSIZE")
def test_a_write_that_runs_out_of_room_leaves_only_the_old_file(checkpoint):
    before = checkpoint.read_bytes()
    said = subprocess.check_output([sys.executable, "-B", "-c", SAVE_WITH_LITTLE_ROOM], text=True)
    assert said == f"1 good: cannot be written: {os.strerror(errno.EFBIG)}.\n"
    assert list(Path().iterdir()) == [checkpoint]
    assert checkpoint.read_bytes() == before


@pytest.mark.skipif(os.name != "posix", reason="Windows cannot sync a folder")
def test_the_file_is_synced_then_renamed_then_its_folder_is_synced(monkeypatch):
    synced = []

    def fsync(descriptor):
        synced.append((stat.S_ISDIR(os.fstat(descriptor).st_mode), Path("f").exists()))

    monkeypatch.setattr(os, "fsync", fsync)
    write_atomically(Path("f"), b"new")
    assert synced == [(False, False), (True, True)]


@pytest.mark.skipif(os.name != "posix", reason="Windows cannot sync a folder")
def test_a_folder_that_cannot_be_synced_is_no_error_but_a_failing_disk_is(monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", fsync)
    code = errno.EINVAL
    write_atomically(Path("f"), b"new")
    assert Path("f").read_bytes() == b"new"
    code = errno.EIO
    with pytest.raises(Error, match=f"^f: cannot be written: {os.strerror(code)}"):
        write_atomically(Path("f"), b"newer")
