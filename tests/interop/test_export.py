"""ONNX Runtime gives what `predict` gives, from the same pixels."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import cnnlab
from cnnlab import Model, optim
from cnnlab import layers as L
from cnnlab.api.model import core_of
from cnnlab.config import load_config
from cnnlab.data.preprocessing import Normalization
from cnnlab.interop import onnx_model
from cnnlab.interop.onnx_layers import TRANSLATORS
from cnnlab.layers.base import walk
from cnnlab.support.files import shipped_configs
from tests.running import command, tinted, write_tiny

BUILT_IN = {member.kind for member in L.Layer.kinds.values() if member.built_in}
SMALL_CONFIGS = [
    name
    for name in shipped_configs()
    if np.prod(load_config(name)[0].network.input_shape) <= 32 * 32 * 3
]
CASES = {
    "conv": [L.Conv(4), L.ReLU(), L.Conv(2, (1, 3), (2, 1), (0, 2), bias=False)],
    "conv, valid and full": [L.Conv(4, (2, 3), 1, "valid"), L.Conv(2, (3, 2), 2, "full")],
    "conv, more padding than kernel": [L.Conv(2, 1, 2, 3)],
    "pools": [L.MaxPool(3, 2, 1), L.AvgPool((2, 3), 1, (1, 2)), L.MaxPool(2), L.AvgPool(2)],
    "global_avgpool": [L.GlobalAvgPool(), L.Flatten()],
    "dense": [L.Flatten(), L.Dense(5), L.Tanh(), L.Dense(2, bias=False)],
    "batchnorm": [L.BatchNorm(eps=0.3), L.Flatten(), L.BatchNorm(scale=False)],
    "dropout and scale": [L.Dropout(0.4), L.Scale(-1.5)],
    "leaky_relu": [L.LeakyReLU(0.3), L.LeakyReLU(-2)],
    "gelu": [L.GELU()],
    "sigmoid": [L.Sigmoid()],
    "softmax on a map": [L.Softmax()],
    "softmax inside": [L.Flatten(), L.Dense(4), L.Softmax(), L.Dense(2)],
    "product on a map": [L.Conv(6), L.Product(3)],
    "product": [L.Flatten(), L.Dense(6), L.Product(2)],
    "residuals, nested": [
        L.Residual(
            [L.Conv(4, stride=2), L.Residual([L.BatchNorm(), L.Conv(4)]), L.ReLU()],
            [L.Residual([L.MaxPool(2, 2, "same")], [L.AvgPool(3, 2, "same")]), L.Conv(4, 1)],
        ),
        L.Flatten(),
        L.Residual([]),
    ],
    "conv, grouped": [L.Conv(6, groups="depthwise"), L.Conv(4, 2, 2, groups=2)],
    "conv, dilated": [L.Conv(2, dilation=(1, 3)), L.Conv(2, 2, 2, dilation=(3, 2))],
    "smooth activations": [L.GELU(exact=True), L.Conv(3), L.SiLU()],
    "hard activations": [L.Scale(4), L.Concat([[L.ReLU6()], [L.HardSwish()], [L.HardSigmoid()]])],
    "layernorm": [L.LayerNorm(0.3), L.Flatten(), L.LayerNorm()],
    "groupnorm": [L.Conv(6), L.GroupNorm(2, 0.3), L.Flatten(), L.GroupNorm(4)],
    "channel_scale": [L.ChannelScale(), L.Flatten(), L.ChannelScale()],
    "concat": [L.Concat([[L.Conv(2)], []]), L.Flatten(), L.Concat([[], [L.Dense(2)]])],
    "gates": [L.Gate([L.Conv(3), L.Tanh()]), L.Gate([L.GlobalAvgPool(), L.Dense(3)]), L.Gate([])],
    "repeat and drop": [L.Repeat(2, [L.Residual([L.Conv(3)], drop=0.5), L.Repeat(2, [])])],
    "conv_transpose": [L.ConvTranspose(4), L.ConvTranspose(2, (3, 2), (2, 3), (1, 0), 1, False)],
    "upsample": [L.Upsample(3), L.Conv(2), L.Upsample(2, "bilinear"), L.Upsample(3, "bilinear")],
    "reshape": [L.Reshape([4, 6, 7]), L.Conv(2), L.Reshape([48]), L.Reshape([2, 8, 3])],
    "awkward names": [L.Conv(2, name="output"), L.ReLU(name="output.weight")],
}


def seasoned(model):
    """Biases, batch-norm statistics and a normalisation that a mistake could not slip past."""
    generator, state = np.random.default_rng(0), model.state_dict()
    for name, tensor in state.items():
        if name.endswith(("bias", "running_mean")):
            tensor[...] = generator.normal(0, 0.2, tensor.shape)
        elif tensor.ndim == 1:
            tensor[...] = generator.uniform(0.5, 1.5, tensor.shape)
    model.load_state_dict(state)
    mean, std = generator.uniform(0.3, 0.7, (2, model.input_shape[-1]))
    core_of(model).preprocessing.normalization = Normalization(mean, std)
    return model


def build(layers, shape=(7, 8, 3), loss="quadratic", **options):
    return seasoned(Model(layers, shape, loss, backend="numpy", **options))


def pixels(model, count=5):
    return np.random.default_rng(1).integers(0, 256, (count, *model.input_shape), np.uint8)


def export(capsys, model):
    model.save("model.safetensors")
    return command(capsys, "export", "model.safetensors", "--output", "model.onnx")


def session():
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession("model.onnx", options, ["CPUExecutionProvider"])


def assert_same_predictions(capsys, model, x=None):
    outcome = export(capsys, model)
    assert outcome.status == 0, outcome.err
    onnx.checker.check_model("model.onnx", full_check=True)
    x, runtime = pixels(model) if x is None else x, session()
    for batch in (x, x[:1]):
        (found,), expected = runtime.run(None, {"input": batch}), model.predict(batch)
        assert (found.shape, found.dtype) == (expected.shape, np.float32)
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)


def refusal(capsys, model, status=2):
    outcome = export(capsys, model)
    assert outcome.status == status
    assert not list(Path().glob("*.onnx*"))
    return outcome.err


# ---- The same predictions ----


def test_the_table_and_the_cases_cover_every_built_in_layer():
    assert set(TRANSLATORS) == BUILT_IN
    assert {layer.kind for layers in CASES.values() for layer in walk(layers)} == BUILT_IN


@pytest.mark.parametrize("case", CASES)
def test_layers(capsys, case):
    assert_same_predictions(capsys, build(CASES[case]))


@pytest.mark.parametrize("stride", [1, 2, (3, 2), 5])
@pytest.mark.parametrize("kernel", [1, 2, 3, (4, 3), (2, 9)])
@pytest.mark.parametrize("kind", [L.Conv, L.MaxPool, L.AvgPool])
def test_same_padding(capsys, kind, kernel, stride):
    filters = [2] if kind is L.Conv else []
    assert_same_predictions(capsys, build([kind(*filters, kernel, stride, "same")]))


@pytest.mark.parametrize("name", SMALL_CONFIGS)
def test_shipped_configs(capsys, name):
    model = seasoned(Model.from_config(name, {"backend": "numpy"}))
    x = pixels(model, 2) if len(model.input_shape) == 3 else pixels(model) / np.float32(255)
    # An untrained network's scores can be so large that every probability is 0 or 1.
    scores, state = (
        model.activations(model.preprocess(x))[core_of(model).body[-1].name],
        model.state_dict(),
    )
    last = [
        parameter for parameter in core_of(model).network.parameters if len(parameter.shape) > 1
    ][-1]
    state[last.name] /= max(np.abs(scores).max(), 1)
    model.load_state_dict(state)
    assert model.predict(x).max() < 0.99
    assert_same_predictions(capsys, model, x)


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize(
    ("loss", "final", "outputs"),
    [("cross_entropy", L.Softmax(), 4), ("binary_cross_entropy", L.Sigmoid(), 1)],
)
def test_the_final_function_is_applied_once(capsys, loss, final, outputs, listed):
    layers = [L.Flatten(), L.Dense(outputs), *[final] * listed]
    assert_same_predictions(capsys, build(layers, loss=loss))


def test_fp64_becomes_float32(capsys):
    assert_same_predictions(capsys, build(CASES["conv"], precision="fp64"))


def test_a_vector_model_takes_floats(capsys):
    x = np.random.default_rng(0).standard_normal((4, 6), np.float32)
    assert_same_predictions(capsys, build([L.Dense(3)], (6,), "cross_entropy"), x)


def test_a_model_trained_on_floats_to_255_takes_them(capsys):
    x, y = tinted(12)
    model = Model([L.Flatten(), L.Scale(0.002), L.Dense(3)], (6, 6, 3), backend="numpy")
    cnnlab.Trainer(model, optim.SGD(lr=0.01), batch_size=6).fit(x.astype("f4"), y, epochs=1)
    assert_same_predictions(capsys, model, x.astype("f4"))


def test_a_run_on_other_floats_takes_them(capsys, tmp_path):
    x, y = tinted(12)
    x = x.astype("f4") / 50 - 2
    config = write_tiny(tmp_path, x_train=x, y_train=y, x_test=x, y_test=y)
    assert_same_predictions(capsys, cnnlab.fit(config, {"train.epochs": 1}, quiet=True).model, x)


def test_a_run_exports_without_its_data_and_describes_itself(capsys, tmp_path):
    names = ["γάτα", "<b>", "007"]
    run = cnnlab.fit(write_tiny(tmp_path), {"data.classes": names}, quiet=True)
    (tmp_path / "tiny.npz").unlink()
    assert command(capsys, "export", run.folder, "--output", "model.onnx").status == 0
    runtime, (x, _) = session(), tinted(7)
    np.testing.assert_allclose(runtime.run(None, {"input": x})[0], run.model.predict(x), atol=1e-4)
    (taken,), metadata = runtime.get_inputs(), runtime.get_modelmeta().custom_metadata_map
    assert (taken.type, taken.shape) == ("tensor(uint8)", ["batch", 6, 6, 3])
    assert json.loads(metadata["classes"]) == names
    assert json.loads(metadata["resize"]).items() >= {"height": 6, "channels": "RGB"}.items()
    file = onnx.load("model.onnx")
    assert (file.ir_version, [opset.version for opset in file.opset_import]) == (7, [13])


# ---- The check that export makes ----


@pytest.mark.parametrize("loss", ["cross_entropy", "quadratic"])
def test_a_saturated_softmax_hides_no_mistake(capsys, monkeypatch, loss):
    model = build([L.Flatten(), L.Dense(3), L.Scale(1e4), L.Softmax()], loss=loss)
    assert set(model.predict(pixels(model)).ravel()) == {0, 1}
    assert export(capsys, model).status == 0
    before = Path("model.onnx").read_bytes()

    def slightly_wrong(layer, x):
        return x * (1.001 * layer.factor)

    monkeypatch.setitem(TRANSLATORS, "scale", slightly_wrong)
    outcome = export(capsys, model)
    assert outcome.status == 1
    assert "at scale1, so nothing was written" in outcome.err
    assert Path("model.onnx").read_bytes() == before


@pytest.mark.parametrize(
    ("operator", "words"), [("Sigmoid", "at the output"), ("No", "cannot run")]
)
def test_a_wrong_final_function_is_caught(capsys, monkeypatch, operator, words):
    monkeypatch.setitem(TRANSLATORS, "softmax", lambda layer, x: x.apply(operator))
    assert words in refusal(capsys, build([L.Flatten(), L.Dense(3)], loss="cross_entropy"), 1)


def test_overflow_is_refused(capsys):
    model = build([L.Scale(1e30), L.Scale(1e30)], precision="fp64")
    assert "scale2 overflows float32" in refusal(capsys, model, 1)


# ---- Refusals ----


def test_a_users_own_layer(capsys, monkeypatch):
    monkeypatch.setattr(L.Layer, "kinds", dict(L.Layer.kinds))

    @dataclass
    class Double(L.Layer, kind="double"):
        def forward(self, x, ctx):
            return 2 * x

    assert "double1 is a layer of your own" in refusal(capsys, build([L.Residual([Double()])]))


def test_a_model_past_protobufs_limit(capsys, monkeypatch):
    huge = {"model": {"input": [2**15], "layers": [{"dense": 2**14}]}}
    with pytest.raises(cnnlab.Error, match=r"2\.00 GiB"):
        onnx_model.check_exportable(load_config(huge)[0].network)
    monkeypatch.setattr(onnx_model, "MAX_WEIGHT_BYTES", 100)
    assert "must stay under 2 GiB" in refusal(capsys, build([L.Conv(4)]))


@pytest.mark.parametrize("package", ["onnx", "onnxruntime"])
def test_the_missing_extra_is_named(capsys, monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    assert 'pip install ".[onnx]"' in refusal(capsys, build([L.ReLU()]))


def test_the_model_is_not_overwritten(capsys):
    build([L.ReLU()]).save("model.onnx")
    assert "is an input" in command(capsys, "export", "model.onnx", "--output", "model.onnx").err
    assert "ends in .onnx" in command(capsys, "export", "model.onnx", "--output", "m.txt").err
    assert cnnlab.load("model.onnx", "numpy").input_shape == (7, 8, 3)
