"""The 8-bit file against the model that it was made from."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from cnnlab import Model
from cnnlab import layers as L
from cnnlab.api.model import core_of
from cnnlab.interop import int8, onnx_model
from tests.running import command

LAYERS = [L.Conv(16), L.ReLU(), L.Conv(128), L.ReLU(), L.GlobalAvgPool(), L.Dense(256), L.ReLU()]
X = np.random.default_rng(0).random((32, 6, 6, 3), np.float32)


def files(change=lambda state: None):
    model = Model([*LAYERS, L.Dense(4)], X.shape[1:], "mse", "numpy")
    change(state := model.state_dict())
    model.load_state_dict(state)
    content = onnx_model.serialize(onnx_model.translate(core_of(model)), core_of(model))
    return model, content, int8.quantize(content, core_of(model), X)


@pytest.mark.parametrize("layer", ["conv2", "dense1"])
def test_a_filter_whose_weights_have_died_keeps_its_bias(layer):
    """As many of MobileNetV3's have. The bias is stored in units of the weights' scale."""

    def kill(state):
        state[f"{layer}.weight"][::2] *= 1e-12
        state[f"{layer}.bias"][::2] = 1

    model, _, small = files(kill)
    expected = model.predict(X)
    found = np.concatenate(list(int8.outputs(small, core_of(model), X)))
    np.testing.assert_allclose(found, expected, atol=abs(expected).max() / 20)


def test_the_file_is_small_and_two_products_fit_in_16_bits():
    _, content, small = files()
    tensors = map(onnx.numpy_helper.to_array, onnx.load_from_string(small).graph.initializer)
    weights = [one for one in tensors if one.dtype == np.int8 and one.ndim > 1]
    assert len(weights) == 3 and len(small) < 0.35 * len(content)
    assert all(2 * 255 * abs(one.astype(int)).max() < 2**15 for one in weights)


def test_it_declares_only_the_opset_that_it_uses():
    opsets = onnx.load_from_string(files()[2]).opset_import
    assert [(one.domain, one.version) for one in opsets] == [("", 13)]


EXPORT = ["export", "m.safetensors", "--output", "m.onnx", "--int8"]
EXPORT += ["--set", "data.name=npz", "--set", "data.path=d.npz"]


def write_case(task, spread, has_targets=True):
    """The second feature gives the answer. Bytes cannot resolve it if the first spreads widely.

    In the masks one pixel in a hundred is an object, so losing all costs 1 point of accuracy.
    """
    shape = (10, 10) if task == "masks" else ()
    y = (np.arange(100 * np.prod(shape, dtype=int)) % (100 if shape else 2) == 0).reshape(
        -1, *shape
    )
    x = np.stack([np.random.default_rng(0).normal(0, spread, y.shape), y - 0.5], -1)
    weight = np.float32([[0, -5], [0, 5]])
    state = {"dense1.weight": weight}
    layers = [L.Dense(2, bias=False)]
    if task == "masks":  # the first convolution stays in float32
        layers = [L.Conv(2, 1, bias=False), L.Conv(2, 1, bias=False)]
        state = {"conv1.weight": np.eye(2)[:, None, None], "conv2.weight": weight[:, None, None]}
    model = Model(layers, x.shape[1:], backend="numpy", task=task)
    model.load_state_dict(state)
    core_of(model).preprocessing.learn_range(x)  # as training would, so that the file takes floats
    model.save("m.safetensors")
    y = {"tags": np.stack([~y, y], 1), "values": x @ weight.T}.get(task, y.astype(int))
    y = y if has_targets else np.arange(100) % 7
    x = x.astype(np.float32)
    np.savez("d.npz", x_train=x, y_train=y, x_test=x, y_test=y)


@pytest.mark.parametrize("has_targets", [True, False])
@pytest.mark.parametrize(
    ("task", "score"),
    [
        ("classes", "accuracy: float32 100.00%, int8 50.00%"),
        ("tags", "average precision: float32 100.00%, int8 50.00%"),
        ("masks", "mean IoU: float32 100.00%, int8 49.50%"),
        ("values", "R²: float32 100.00%, int8 0.00%"),
    ],
)
def test_a_file_that_loses_much_is_written_only_on_request(capsys, task, score, has_targets):
    write_case(task, spread=0.1, has_targets=has_targets)
    assert command(capsys, *EXPORT).status == 0
    good = Path("m.onnx").read_bytes()
    write_case(task, spread=1000, has_targets=has_targets)
    done = command(capsys, *EXPORT)
    assert done.status == 1 and score in done.err
    assert ("own answers" in done.err) != has_targets
    assert Path("m.onnx").read_bytes() == good
    assert score in command(capsys, *EXPORT, "--accept-loss").out
    assert Path("m.onnx").read_bytes() != good


@pytest.mark.parametrize(("now", "tolerable"), [(0.98, True), (0.979, False), (np.nan, False)])
def test_two_points_may_be_lost(now, tolerable):
    assert int8.Scores("accuracy", 1, now, True).loss_is_tolerable == tolerable


@pytest.mark.skipif(sys.platform != "linux", reason="a limit on files' sizes stands in for a disk")
def test_a_full_disk_is_named():
    write_case("masks", spread=1)
    program = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200))\n"
    program += "from cnnlab.cli.main import main; main()"
    done = subprocess.run([sys.executable, "-Bc", program, *EXPORT], capture_output=True, text=True)
    assert "temporary files cannot be written: File too large" in done.stderr
