"""embed, preprocess, layers, export and load_data."""

import tracemalloc
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image

import cnnlab
from cnnlab.api.model import core_of
from tests.devices import use_backend
from tests.running import tinted, write_tiny

X, Y = tinted(300)
BLOCK = {"residual": [{"conv": 4}, "batchnorm", "tanh"]}


@pytest.fixture
def run(tmp_path):
    changes = {"model.layers.2": BLOCK, "train.epochs": 1}
    return cnnlab.fit(write_tiny(tmp_path), changes, quiet=True)


@pytest.mark.parametrize("device", ["numpy", "emulator", "gpu"])
def test_embed_is_the_activations_of_preprocessed_inputs(run, monkeypatch, capsys, device):
    model = cnnlab.load(
        run.folder, "numpy" if device == "numpy" else use_backend(monkeypatch, device)
    )
    how = core_of(model).preprocessing.normalization
    np.testing.assert_allclose(model.preprocess(X), (X / 255 - how.mean) / how.std, atol=1e-5)
    every = run.model.activations(model.preprocess(X))
    for name in ("conv1", "residual1", "batchnorm2", "dense1", None):
        np.testing.assert_allclose(model.embed(X, name), every[name or "dropout1"], atol=1e-4)
    assert "warning" not in capsys.readouterr().err
    with pytest.raises(cnnlab.Error, match="Did you mean 'conv1'"):
        model.embed(X, "conv_1")


def test_embed_takes_no_more_memory_than_predict():
    model = cnnlab.Model.from_config("cnn4", {"backend": "numpy"})
    x, peaks = np.zeros((2000, 32, 32, 3), np.uint8), []
    for method in (model.predict, model.predict, model.embed):
        tracemalloc.start()
        size = method(x).nbytes
        peaks.append(tracemalloc.get_traced_memory()[1] - size)
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 1e6


def test_layers_can_start_another_model(run):
    layers = run.model.layers
    assert (layers[0].name, layers[0].output_shape) == ("conv1", (6, 6, 4))
    other = cnnlab.Model([*layers[:-1], cnnlab.layers.Dense(5)], run.model.input_shape)
    assert other.predict(X).shape == (300, 5) and run.model.predict(X).shape == (300, 3)


def test_export(run):
    run.model.export("m.onnx")
    (found,) = onnxruntime.InferenceSession("m.onnx").run(None, {"input": X})
    np.testing.assert_allclose(found, run.model.predict(X), atol=1e-5)
    with pytest.raises(cnnlab.Error, match=": path must name a file"):
        run.model.export("m.txt")


def test_load_data_gives_the_splits_of_a_run():
    for index in range(12):
        Path(f"photos/{'abc'[Y[index]]}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(X[index]).save(f"photos/{'abc'[Y[index]]}/{index:02}.png")
    data = cnnlab.load_data("folder", path="photos", input=(6, 6, 3), classes=["c", "a"])
    np.testing.assert_array_equal(data.train[0], [*X[0:12:3], *X[2:12:3]], strict=True)
    assert (data.train[1].tolist(), data.test, data.classes) == (
        [1] * 4 + [0] * 4,
        None,
        ["c", "a"],
    )
    data = cnnlab.load_data("folder", path="photos", input=(3, 3, 1), validation=0.25)
    assert data.validation[0].shape == (3, 3, 3, 1)


@pytest.mark.parametrize(
    "call",
    [
        lambda: cnnlab.load_data("folder", path="photos"),
        lambda: cnnlab.load_data("npz"),
        lambda: cnnlab.fit("tiny.yaml", resume=True),
        lambda: cnnlab.fit("tiny.yaml", output="runs/tiny"),
        lambda: cnnlab.fit("tiny.yaml", output="runs/tiny", resume=True),
    ],
)
def test_errors_in_python_name_no_flags(run, call):
    with pytest.raises(cnnlab.Error) as caught:
        call()
    assert "--" not in str(caught.value)
