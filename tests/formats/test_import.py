"""Imported weights give PyTorch's logits, and what would not is refused."""

import argparse
import importlib
import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import cnnlab
from cnnlab.api.model import core_of
from cnnlab.config import load_config
from cnnlab.formats import pytorch
from tests.running import assert_same_bits, command

SMALL = [{"conv": 4}, "relu", "flatten", {"dense": 3}]
SMALL_SHAPES = {"0.weight": (4, 3, 3, 3), "0.bias": (4,), "3.weight": (3, 96), "3.bias": (3,)}


@pytest.fixture
def theirs(torch):
    return importlib.import_module("tests.formats.torch_networks")


def write_config(layers, shape=(4, 6, 3), **data):
    data = {"name": "folder", "normalize": False} | data
    config = {"data": data, "model": {"input": shape, "layers": layers}}
    Path("net.yaml").write_text(json.dumps(config))


def write_small(changes=()):
    """Weights for SMALL. A change is another shape, another array, or None to leave one out."""
    generator, tensors = np.random.default_rng(0), SMALL_SHAPES | dict(changes)
    arrays = {
        name: generator.normal(0, 0.1, value).astype("f4") if isinstance(value, tuple) else value
        for name, value in tensors.items()
        if value is not None
    }
    save_file(arrays, "theirs.safetensors")


def save(state):
    importlib.import_module("safetensors.torch").save_file(state, "theirs.safetensors")


def run(capsys, *more, config="net.yaml", weights="theirs.safetensors", output="ours.safetensors"):
    flags = ["--config", config, "--weights", weights, "--output", output]
    return command(capsys, "import", *flags, *more)


def refusal(capsys, *more, **flags):
    outcome = run(capsys, *more, **flags)
    assert outcome.status == 2, outcome.err
    assert not Path("ours.safetensors").exists()
    return outcome.err


def assert_same_logits(capsys, theirs, network, *more, **flags):
    outcome = run(capsys, *more, **flags)
    assert outcome.status == 0, outcome.err
    model = cnnlab.load("ours.safetensors", "numpy")
    x = np.random.default_rng(0).standard_normal((2, *model.input_shape))
    ours = model.activations(x)[core_of(model).body[-1].name]
    expected = theirs.logits(network, x)
    tolerance = 1e-4 * np.abs(expected).max()
    assert np.abs(expected[0] - expected[1]).max() > 20 * tolerance  # the input matters
    np.testing.assert_allclose(ours, expected, rtol=0, atol=tolerance)


# ---- The same logits ----


@pytest.mark.parametrize("library", ["torchvision", "timm"])
@pytest.mark.parametrize("batchnorm", [False, True])
def test_vgg(capsys, theirs, library, batchnorm):
    # Equal shapes, and numbers past 9, so that pairing in the file's order would go unnoticed.
    conv = [{"conv": 4}, *["batchnorm"] * batchnorm, "relu"]
    hidden = [{"dense": 7}, "relu", "dropout"]
    write_config([*[*conv * 3, "maxpool"] * 2, "flatten", *hidden * 2, {"dense": 5}], (8, 12, 3))
    network = theirs.randomized(theirs.vgg([[4] * 3] * 2, (2, 3), 7, 5, batchnorm, library))
    save(network.state_dict())
    assert_same_logits(capsys, theirs, network)


def test_the_shipped_resnet18(capsys, theirs):
    network = theirs.randomized(theirs.resnet())
    save(network.state_dict())
    smaller = ["--set", "model.input=[64, 64, 3]"]
    assert_same_logits(capsys, theirs, network, *smaller, config="resnet18_imagenet")
    assert cnnlab.load("ours.safetensors", "numpy").summary().total["parameters"] == 11_689_512


def bottleneck_layers(classes=5):
    def conv(filters, kernel, stride=1):
        options = {"kernel": kernel, "stride": stride, "padding": kernel // 2, "bias": False}
        return [{"conv": {"filters": filters, **options}}, "batchnorm"]

    layers = [*conv(2, 7, 2), "relu", {"maxpool": {"size": 3, "stride": 2, "padding": 1}}]
    for width, stride, opens in [(2, 1, True), (2, 1, False), (3, 2, True), (3, 1, False)]:
        main = [*conv(width, 1), "relu", *conv(width, 3, stride), "relu", *conv(4 * width, 1)]
        shortcut = conv(4 * width, 1, stride) if opens else []
        layers += [{"residual": {"layers": main, "shortcut": shortcut}}, "relu"]
    return [*layers, "global_avgpool", {"dense": classes}]


def test_a_resnet_of_bottlenecks(capsys, theirs):
    write_config(bottleneck_layers(), (16, 20, 3))
    network = theirs.randomized(theirs.resnet((2, 3), 5, bottleneck=True))
    save(network.state_dict())
    assert_same_logits(capsys, theirs, network)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("dtype", "prefix"),
    [("float32", ""), ("float16", "module."), ("bfloat16", "_orig_mod.module."), ("float64", "")],
)
def test_sequential(capsys, torch, theirs, dtype, prefix):
    """With an even kernel, a `same` stride that PyTorch matches, and batch norm after flatten."""
    nn = torch.nn
    stem = nn.Sequential(nn.Conv2d(3, 4, (2, 4), padding="same"), nn.ReLU())
    flat = [nn.Flatten(), nn.BatchNorm1d(60), nn.Linear(60, 5)]
    network = theirs.randomized(nn.Sequential(stem, nn.Conv2d(4, 5, 3, 2, 1), *flat))
    network.to(getattr(torch, dtype))
    save({prefix + name: tensor for name, tensor in network.state_dict().items()})
    convs = [
        {"conv": {"filters": 4, "kernel": [2, 4]}},
        "relu",
        {"conv": {"filters": 5, "stride": 2}},
    ]
    write_config([*convs, "flatten", "batchnorm", {"dense": 5}], (5, 7, 3))
    assert_same_logits(capsys, theirs, network.float())


def test_a_head_that_is_left_out_may_have_any_number_of_outputs(theirs):
    save(theirs.resnet((2, 3), 1000, bottleneck=True).state_dict())
    write_config(bottleneck_layers(classes=4), (16, 20, 3))
    network = load_config("net.yaml")[0].network
    found = pytorch.read("theirs.safetensors", network, without=network.layers[-1])
    names = {parameter.name for parameter in network.parameters}
    assert names - set(found.tensors) == {"dense1.weight", "dense1.bias"}
    with pytest.raises(cnnlab.Error, match=r"fc.weight has shape \(1000, 12\)"):
        pytorch.read("theirs.safetensors", network)


def test_a_head_that_is_left_out_must_still_fit_its_input():
    write_config(SMALL)
    write_small({"3.weight": (9, 95)})
    network = load_config("net.yaml")[0].network
    with pytest.raises(cnnlab.Error, match=r"\(9, 95\), but dense1 needs \(9, 96\)"):
        pytorch.read("theirs.safetensors", network, without=network.layers[-1])


# ---- What the model carries ----


def test_preprocessing_and_classes_are_stored(capsys):
    write_config(SMALL, normalize={"mean": [0.1, 0.5, 0.9], "std": [2]}, classes=["a", "b", "c"])
    write_small()
    assert run(capsys).status == 0
    model = cnnlab.load("ours.safetensors", "numpy")
    x = np.random.default_rng(0).integers(0, 256, (2, 4, 6, 3), np.uint8)
    powers = np.exp(model.forward((x / 255 - [0.1, 0.5, 0.9]) / 2))
    np.testing.assert_allclose(model.predict(x), powers / powers.sum(1, keepdims=True), atol=1e-6)
    assert model.classes == ["a", "b", "c"]
    with pytest.raises(cnnlab.Error, match="pixels from 0 to 1"):
        model.predict(x.astype(float))


@pytest.mark.parametrize("data", [{"data": "folder"}, {}])
def test_normalisation_is_never_guessed_and_the_advice_works(capsys, data):
    config = {"model": {"input": [4, 6, 3], "layers": SMALL}, **data}
    Path("net.yaml").write_text(json.dumps(config))
    write_small()
    advice = next(line for line in refusal(capsys).splitlines() if "--set" in line)
    assert "'" not in advice  # cmd.exe would pass it on as a letter
    assert "std [0.229, 0.224, 0.225]" in run(capsys, *shlex.split(advice)).out


def test_class_names_must_match_the_outputs(capsys):
    write_config(SMALL, classes=["a", "b"])
    write_small()
    assert "2 names for 3 classes" in refusal(capsys)


# ---- Refusals ----


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"0.bias": None}, "0.bias is missing, for conv1.bias"),
        ({"0.running_mean": (4,)}, "0.running_mean is left over"),
        ({"0.weight": (4, 3, 3, 1)}, "has shape (4, 3, 3, 1), but conv1 needs (4, 3, 3, 3)"),
        ({"3.weight": (96, 3)}, "3.weight has shape (96, 3), but dense1 needs (3, 96)"),
        ({"4.weight": (3, 3)}, "In the file: 0, 3, 4\n  In the config: conv1, dense1"),
        ({"stem.weight": (3, 3)}, "the name 'stem' does not say where"),
        ({"0.bias": np.zeros(4, np.int8)}, "0.bias holds I8 values"),
        ({"0.bias": np.full(4, np.nan)}, "0.bias holds NaN"),
        (dict.fromkeys(SMALL_SHAPES), "holds no weights"),
        (
            {"3.weight": None, "3.bias": None, "1.weight": (3, 96), "1.bias": (3,)},
            "the config has relu1 between conv1 and dense1",
        ),
    ],
)
def test_weights_that_do_not_fit(capsys, changes, words):
    write_config(SMALL)
    write_small(changes)
    error = refusal(capsys)
    assert error.startswith("error: theirs.safetensors: ")
    assert words in error


def test_a_deeper_resnet_is_not_cut_to_fit(capsys, theirs):
    write_config(bottleneck_layers(), (16, 20, 3))
    state = theirs.resnet((2, 3), 5, bottleneck=True).state_dict()
    save(state | {"layer1.2.conv1.weight": state["layer1.1.conv1.weight"].clone()})
    assert "layer1.2.conv1.weight is left over" in refusal(capsys)


def test_a_layer_that_no_resnet_has_is_not_left_empty(capsys, theirs):
    write_config([*bottleneck_layers(12), {"dense": 5}], (16, 20, 3))
    save(theirs.resnet((2, 3), 5, bottleneck=True).state_dict())
    assert "dense1 has no counterpart" in refusal(capsys)


@pytest.mark.parametrize(
    ("layers", "words"),
    [
        ([{"conv": {"filters": 4, "stride": 2}}, *SMALL[1:]], "most likely `padding: 1`"),
        ([{"maxpool": {"size": 3, "stride": 2, "padding": "same"}}, *SMALL], "maxpool1 has `same`"),
        ([{"maxpool": {"size": 2, "stride": 1, "padding": "same"}}, *SMALL], "maxpool1 has `same`"),
        ([{"avgpool": {"size": 3, "stride": 1, "padding": 1}}, *SMALL], "counts in an average"),
        ([*SMALL[:3], {"product": 2}, SMALL[3]], "product1 works on a flattened map"),
        (SMALL[:3], "flatten1 works on a flattened map"),
    ],
)
def test_layers_that_pytorch_computes_differently(capsys, layers, words):
    write_config(layers)
    write_small()
    assert words in refusal(capsys)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_is_refused_and_the_advice_works(capsys, torch, zipped):
    write_config(SMALL)
    state = {name: torch.ones(shape) for name, shape in SMALL_SHAPES.items()}
    torch.save(state, "theirs.pth", _use_new_zipfile_serialization=zipped)
    error = refusal(capsys, weights="theirs.pth")
    exec(code_in(error), {})
    assert run(capsys, weights="weights.safetensors").status == 0


def code_in(error):
    return "\n".join(line.strip() for line in error.splitlines() if line.startswith("    "))


def saved_by_pytorch(torch, form):
    """What a training script might save, and the weights in it."""
    nn = torch.nn
    model = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(96, 3))
    optimizer = {"state": {0: {"momentum_buffer": torch.ones(4)}}, "param_groups": [{"lr": 0.1}]}
    state = model.to(memory_format=torch.channels_last).state_dict()
    averaged = {name: tensor + 1 for name, tensor in state.items()}
    shared = state | {"3.bias": state["0.bias"][:3]}
    return {
        "state_dict": ({"epoch": 3, "model": "small", "state_dict": state}, state),
        "any key": ({"optimizer": optimizer, "loss": torch.ones(1), "net": state}, state),
        "flat": ({"epoch": 3, **state}, state),
        "shared memory": (shared, shared),
        "first of two": ({"model": state, "ema": averaged}, state),
        "second of two": ({"model": state, "ema": averaged}, averaged),
        "objects": ({"args": argparse.Namespace(lr=0.1), "model_state_dict": state}, state),
        "whole model": (model, state),
    }[form]


@pytest.mark.parametrize(
    "form",
    [
        *("state_dict", "any key", "flat", "shared memory"),
        *("first of two", "second of two", "objects", "whole model"),
    ],
)
def test_the_advice_converts_a_checkpoint(capsys, torch, form):
    write_config(SMALL)
    saved, expected = saved_by_pytorch(torch, form)
    torch.save(saved, "it's.pth")
    error = refusal(capsys, weights="it's.pth")
    start, load, parts, choice, *rest = code_in(error).splitlines()
    if form == "second of two":
        choice = re.search(r"weights = \S+\[KEY\]", error)[0].replace("KEY", "'ema'")
    if form in ("objects", "whole model"):
        load = load.replace("weights_only=True", re.search(r"write (\S+)\.", error)[1])
    if form == "whole model":
        load += re.search(r"put (\S+) at the end", error)[1]
    exec("\n".join([start, load, parts, choice, *rest]), {})
    assert_same_bits(load_file("weights.safetensors"), {n: t.numpy() for n, t in expected.items()})
    assert run(capsys, weights="weights.safetensors").status == 0


def test_files_that_hold_no_pytorch_weights(capsys):
    write_config(SMALL)
    assert "cannot be read" in refusal(capsys)
    write_small()
    Path("cut.safetensors").write_bytes(Path("theirs.safetensors").read_bytes()[:-10])
    assert "cut short" in refusal(capsys, weights="cut.safetensors")
    cnnlab.Model.from_config("net.yaml", {"backend": "numpy"}).save("own.safetensors")
    assert "a cnnlab model already" in refusal(capsys, weights="own.safetensors")


def test_no_input_is_overwritten(capsys):
    write_config(SMALL)
    write_small()
    before = Path("theirs.safetensors").read_bytes()
    assert "is an input" in refusal(capsys, output=Path("theirs.safetensors").resolve())
    assert "ends in .safetensors" in refusal(capsys, output="net.yaml")
    assert "no folder" in refusal(capsys, output="nowhere/ours.safetensors")
    assert Path("theirs.safetensors").read_bytes() == before


def test_missing_flags_are_named(capsys):
    write_config(SMALL)
    flags = ["import", "--config", "net.yaml"]
    assert "--weights is missing" in command(capsys, *flags).err
    assert "--output is missing" in command(capsys, *flags, "--weights", "w").err


def test_the_configs_test_time_augmentation_is_kept(capsys):
    write_config(SMALL)
    write_small()
    assert run(capsys, "--set", "test_augment.flip=true").status == 0
    model = cnnlab.load("ours.safetensors", "numpy")
    x = np.random.default_rng(0).random((2, *model.input_shape))
    np.testing.assert_allclose(model.predict(x), model.predict(x[:, :, ::-1]), atol=1e-6)
