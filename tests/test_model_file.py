"""Model files and checkpoints: those of every released format open whole."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import cnnlab
from cnnlab import Error, model_file
from cnnlab.layers import Layer
from cnnlab.layers.base import walk
from tests.running import assert_same_bits, tinted

FORMATS = Path(__file__).parent / "formats"
VERSIONS = range(1, model_file.FORMAT_VERSION + 1)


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


def test_the_first_formats_model_has_each_kind_of_its_time():
    layers = walk(cnnlab.load(FORMATS / "1", "numpy")._network.layers)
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
