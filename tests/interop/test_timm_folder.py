"""export --format timm, against PyTorch networks with timm's names; and what export protects."""

import json
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
import yaml
from PIL import Image
from safetensors.numpy import load_file, save_file

import cnnlab
from cnnlab import layers as L
from cnnlab import zoo
from cnnlab.api.model import core_of
from cnnlab.data.images.reading import Fitting
from cnnlab.data.preprocessing import Normalization
from cnnlab.formats import pytorch_layout
from tests.running import command

ROOT = Path(__file__).parents[2]
SMALL = "mobilenetv2_035"
X = np.random.default_rng(0).integers(256, size=(8, 32, 48, 3), dtype=np.uint8)


def small(outputs=3, end=("softmax",), name=SMALL, **options):
    layers = [*zoo.architecture(name, outputs)["layers"][:-1], *end]
    return cnnlab.Model(layers, X.shape[1:], backend="numpy", **options)


def card(folder="out"):
    return json.loads(Path(folder, "config.json").read_text())


def in_pytorch(torch, folder, x):
    """As timm would: its ResNet-18, every tensor in its place, and the card's normalisation."""
    from tests.formats import torch_networks

    settings = card(folder)
    assert settings["architecture"] == "resnet18"
    network = torch_networks.resnet(classes=settings["num_classes"]).eval()
    tensors = load_file(Path(folder, "model.safetensors"))
    assert tensors.keys() == network.state_dict().keys()
    network.load_state_dict({name: torch.from_numpy(one) for name, one in tensors.items()})
    how = settings["pretrained_cfg"]
    return torch_networks.logits(network, (x / 255 - how["mean"]) / how["std"])


def test_a_regression_from_an_earlier_releases_config_in_pytorch(torch, capsys):
    """That config has its own wording of ResNet-18, frozen layers and a new head."""
    y = np.random.default_rng(0).normal([1000, -5], [200, 0.1], (8, 2))
    np.savez("Alice.npz", x_train=X, y_train=y, x_test=X[:2] // 2, y_test=y[:2])
    config = yaml.safe_load((ROOT / "tests/formats/2/finetune.yaml").read_text("utf-8"))
    config |= {"data": {"name": "npz", "path": "Alice.npz"}, "loss": "mse", "optimizer": "sgd"}
    config["model"] |= {"weights": None, "input": [32, 48, 3]}
    keys = {"train.epochs": 1, "optimizer.lr": 1e-4, "backend": "numpy"}
    cnnlab.fit(config, keys, "run", quiet=True)

    done = command(capsys, "export", "run", "--format", "timm", "--output", "new/out")
    assert "resnet18; its outputs are the predictions" in done.out
    expected = cnnlab.load("run").predict(X)
    assert (abs(in_pytorch(torch, "new/out", X) - expected) < 1e-4 * y.std(axis=0)).all()
    np.testing.assert_allclose(cnnlab.load("new/out").predict(X), expected, rtol=1e-5)
    assert card("new/out")["pretrained_cfg"]["input_size"] == [3, 32, 48]
    for file in Path("new/out").iterdir():
        assert b"Alice" not in file.read_bytes()

    done = command(capsys, "export", "run", "--format", "timm", "--output", "run")
    assert done.status == 2 and "is a run's folder" in done.err


def test_vggs_hidden_layers_become_convolutions(torch):
    x = np.random.default_rng(0).standard_normal((1, 7, 7, 4))
    weight = np.random.default_rng(1).standard_normal((5, 7 * 7 * 4))
    filters = pytorch_layout.for_timm(weight, "pre_logits.fc1", (7, 7, 4), "vgg11")
    theirs = torch.conv2d(torch.tensor(x).permute(0, 3, 1, 2), torch.tensor(filters))
    np.testing.assert_allclose(theirs.numpy().ravel(), weight @ x.ravel())


@pytest.mark.parametrize(
    ("architecture", "module", "ours", "theirs"),
    [
        ("vgg11", "pre_logits.fc2", (6, 5), (6, 5, 1, 1)),
        ("vgg11", "head.fc", (6, 5), (6, 5)),
        ("efficientnet_b0", "blocks.0.0.se.conv_reduce", (6, 5), (6, 5, 1, 1)),
        ("mobilenetv3_small_100", "conv_head", (6, 5), (6, 5, 1, 1)),
        ("convnext_nano", "stages.0.blocks.0.mlp.fc1", (6, 1, 1, 5), (6, 5, 1, 1)),
        ("convnext_tiny", "stages.0.blocks.0.mlp.fc1", (6, 1, 1, 5), (6, 5)),
    ],
)
def test_the_shapes_that_timm_has(architecture, module, ours, theirs):
    assert pytorch_layout.for_timm(np.zeros(ours), module, None, architecture).shape == theirs


@pytest.mark.parametrize(
    ("name", "outputs", "end", "task", "classes", "final"),
    [
        ("convnext_atto", 3, [], "classes", ["é", "b", "c"], "softmax"),
        ("mobilenetv3_small_050", 3, ["sigmoid"], "tags", ["a", "b", "c"], "sigmoid"),
        (SMALL, 1, ["sigmoid"], "classes", ["healthy", "ill"], "sigmoid"),
        (SMALL, 2, ["sigmoid"], "values", None, "sigmoid"),
        (SMALL, 1000, ["softmax"], "auto", None, "softmax"),
    ],
)
def test_it_opens_here_as_it_was(capsys, name, outputs, end, task, classes, final):
    model = small(outputs, end, name, task=task, loss="auto")
    model.classes = classes
    how = core_of(model).preprocessing
    how.normalization = Normalization([0.5], [0.1, 0.2, 0.3])
    how.images = Fitting("border", None, "bilinear", 0.9, [128, 128, 128])
    how.value_names = ["age", "size"] if task == "values" else None
    how.thresholds = [0.2, 0.5, 0.7] if task == "tags" else None
    model.export("out", format="timm")
    names = classes or how.value_names
    assert card().get("label_names") == (names and names[-outputs:])
    assert (card()["architecture"], card()["cnnlab"]["final"]) == (name, final)
    again = cnnlab.load("out", "numpy")
    np.testing.assert_allclose(again.predict(X[:2]), model.predict(X[:2]), rtol=1e-5)
    assert (again.task, again.classes, again.thresholds) == (task, classes, how.thresholds)
    now = core_of(again).preprocessing
    assert (now.images, now.value_names) == (how.images, how.value_names)
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("fitting", "mode", "note"),
    [
        (Fitting("stretch"), "squash", ""),
        (Fitting("crop", central_share=0.9), "center", "rounds its centre crop"),
        (Fitting("pad"), "border", "colour [128, 128, 128], but the model knows [0, 0, 0]"),
        (Fitting("center", 4095), "center", "255/4095"),
    ],
)
def test_what_timm_reads_otherwise_is_said(capsys, fitting, mode, note):
    model = small()
    how = core_of(model).preprocessing
    how.images, how.pixels, how.normalization = fitting, "0-255", Normalization([127.5], [51])
    model.export("out", format="timm")
    cfg = card()["pretrained_cfg"]
    assert (cfg["crop_mode"], cfg["crop_pct"]) == (mode, fitting.central_share)
    assert (cfg["mean"], cfg["std"]) == ([0.5] * 3, [0.2] * 3)
    said = capsys.readouterr().err
    assert note in said and bool(said) == bool(note)


def edited(old, new):
    text = zoo.config_text(SMALL).replace(old, new, 1)
    return cnnlab.Model.from_config(yaml.safe_load(text), {"backend": "numpy"})


def test_a_changed_architecture_is_refused():
    edited("- global_avgpool", "- global_avgpool\n  - flatten\n  - dropout").export(
        "harmless", format="timm"
    )
    refused = {
        "at its layer relu1": edited("relu6", "relu"),
        "at its layer batchnorm1": edited("- batchnorm", "- batchnorm: {eps: 0.001}"),
        "at its layer conv1": edited("padding: 1", "padding: same"),
        "at its layer tanh1": small(end=["tanh"], loss="mse"),
        "none of these": cnnlab.Model([L.Flatten(), L.Dense(2)], (4, 4, 3)),
        "no decoder": cnnlab.Model([L.Conv(2)], (4, 4, 3)),
    }
    for words, model in refused.items():
        with pytest.raises(cnnlab.Error, match=words):
            model.export("out", format="timm")
    assert not Path("out").exists()


def test_only_an_earlier_export_is_replaced(capsys):
    small().export("out", format="timm")
    model = small(4)
    model.export("out", format="timm")
    assert card()["num_classes"] == 4
    words = ["export", "out", "--format", "timm", "--output"]
    assert "is an input" in command(capsys, *words, "out").err
    assert "--int8 is for ONNX" in command(capsys, *words, "other", "--int8").err
    assert "is a file" in command(capsys, *words, "out/config.json").err

    others = [
        lambda: model.save("out/model.safetensors"),
        lambda: save_file({"a": np.zeros(1)}, "out/model.safetensors", {"format": "pt"}),
        lambda: Path("out/config.json").write_text('{"architecture": "resnet18"}'),
        lambda: Path("out/config.json").write_text("5"),
    ]
    for write in others:
        for file in Path("out").iterdir():
            file.unlink()
        write()
        before = {file: file.read_bytes() for file in Path("out").iterdir()}
        with pytest.raises(cnnlab.Error, match="only an earlier export"):
            model.export("out", format="timm")
        assert before == {file: file.read_bytes() for file in Path("out").iterdir()}


def test_only_an_onnx_file_of_ours_is_replaced(capsys):
    model = cnnlab.Model([L.Flatten(), L.Dense(3)], X.shape[1:])
    model.save("m.safetensors")
    np.savez("d.npz", x_train=X, y_train=np.arange(8) % 3, x_test=X[:2] // 2, y_test=[0, 1])
    words = ["export", "m.safetensors", "--output", "m.onnx"]
    data = ["--set", "data.name=npz", "--set", "data.path=d.npz"]
    Path("m.onnx").touch()
    model.export("m.onnx")
    assert command(capsys, *words, "--int8", "--accept-loss", *data).status == 0
    model.export("m.onnx")
    theirs = onnx.load("m.onnx")
    theirs.producer_name = "pytorch"
    for content in (theirs.SerializeToString(), b"no model at all"):
        Path("m.onnx").write_bytes(content)
        assert "only an earlier export" in command(capsys, *words).err
        with pytest.raises(cnnlab.Error, match="only an earlier export"):
            model.export("m.onnx")
        assert Path("m.onnx").read_bytes() == content


def test_a_state_dict_carries_the_scale_of_the_targets():
    def fresh(loss="mse"):
        return cnnlab.Model([L.Dense(2)], (1,), loss)

    model = fresh()
    model.load_state_dict({"dense1.weight": [[1], [2]], "dense1.bias": [0, 0]})
    core_of(model).preprocessing.targets = Normalization([100, 0], [10, 3])
    other, classifier = fresh(), fresh("cross_entropy")
    other.load_state_dict(model.state_dict())
    np.testing.assert_allclose(other.predict([[1.0]]), [[110, 6]])
    classifier.load_state_dict(model.state_dict())
    assert classifier.predict([[1.0]]).sum() == pytest.approx(1)
    for wrong in ([1, 0], [1, 2, 3]):
        with pytest.raises(cnnlab.Error, match="std"):
            other.load_state_dict(model.state_dict() | {"targets/std": wrong})


@pytest.mark.parametrize("shape", [(16, 16, 3), (12, 20, 1)])
@pytest.mark.parametrize("fit", ["crop", "pad", "stretch", "center", "squash", "border"])
def test_the_manuals_onnx_code_agrees_with_predict(fit, shape):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/interop.md").read_text("utf-8"), re.S)
    (code,) = [block for block in blocks if "onnxruntime" in block]
    model = cnnlab.Model([L.Flatten(), L.Dense(3, init="he")], shape, backend="numpy")
    model.classes = ["a", "b", "c"]
    core_of(model).preprocessing.images = Fitting(fit, None, "bilinear", 0.85, [200])
    model.export("shapes.onnx")
    for photo in (X[0, :, :47], X[1, :, :19]):
        Image.fromarray(photo).save("photo.png")
        names = {}
        exec(code, names)
        (result,) = cnnlab.predict_files(model, "photo.png", top=3)
        ours = {guess["class"]: guess["probability"] for guess in result["predictions"]}
        np.testing.assert_allclose(names["probabilities"][0], [ours[k] for k in "abc"], 1e-4)
