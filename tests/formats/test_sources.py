"""A hub model wherever a model is accepted, from a folder that holds its two files."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

import cnnlab
from cnnlab import zoo
from cnnlab.api.model import core_of
from cnnlab.config import load_config
from cnnlab.data.images.reading import Fitting
from cnnlab.formats import hub
from cnnlab.layers.base import walk
from cnnlab.report.record import read_record
from tests.running import assert_same_bits, command, tinted

NAME = "mobilenetv2_035"
HOW = {"input_size": [3, 32, 32], "mean": [0.5], "std": [0.25], "interpolation": "bilinear"}
CARD = {"architecture": NAME, "num_classes": 1000, "pretrained_cfg": HOW | {"crop_pct": 0.5}}
FORMAT_2 = Path(__file__).parents[1] / "formats/2"


@pytest.fixture(scope="module")
def original():
    """With running statistics that keep a signal alive through the random weights."""
    model = cnnlab.Model(zoo.architecture(NAME)["layers"], (32, 32, 3), backend="numpy")
    x = np.random.default_rng(0).standard_normal((240, 32, 32, 3))
    cnnlab.Trainer(model, {"name": "sgd", "lr": 0}, 8).fit(x, np.zeros(240, int))
    return model


@pytest.fixture(autouse=True)
def folder(original, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", "no-cache")
    ours, theirs = original.state_dict(), {}
    layers = [one for one in walk(core_of(original).network.layers) if one.parameters]
    for layer, (_, module) in zip(layers, zoo.modules(NAME), strict=True):
        for name in (parameter.name for parameter in layer.parameters):
            tensor = ours[name].transpose(0, 3, 1, 2) if ours[name].ndim == 4 else ours[name]
            theirs[module + name.removeprefix(layer.name)] = np.ascontiguousarray(tensor)
    Path("copy").mkdir()
    save_file(theirs, "copy/model.safetensors")
    Path("copy/config.json").write_text(json.dumps(CARD))
    for index, (image, label) in enumerate(zip(*tinted(12), strict=True)):
        Path(f"photos/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"photos/{label}/{index}.png")


def test_it_brings_its_size_normalisation_crop_and_interpolation(original, capsys):
    pixels = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
    Image.fromarray(pixels).save("a.png")
    centre = pixels[None, 16:48, 16:48]
    expected = original.predict((centre / 255 - 0.5) / 0.25)[0]

    assert command(capsys, "import", "--weights", "copy", "--output", "m.safetensors").status == 0
    for source in ("copy", "m.safetensors"):
        done = command(capsys, "predict", source, "a.png", "--json")
        (best,) = json.loads(done.out)[0]["predictions"]
        assert (best["class"], best["probability"]) == (
            str(expected.argmax()),
            pytest.approx(expected.max(), rel=1e-3),
        )
        assert ("classes are numbers" in done.err) == (source == "copy")
    images = core_of(cnnlab.load("m.safetensors")).preprocessing.images
    assert images == Fitting("center", None, "bilinear", 0.5, [128])
    assert command(capsys, "export", "copy", "--output", "m.onnx").status == 0
    assert command(capsys, "visualize", "copy", "a.png", "--output", "maps").status == 0


def test_imagenets_names_come_from_another_models_config(monkeypatch):
    names = {str(label): "crane" if label in (3, 7) else f"c{label}" for label in range(1000)}
    Path("names.json").write_text(json.dumps({"id2label": names}))
    monkeypatch.setattr(hub, "_download", lambda source, name: Path("names.json"))
    assert cnnlab.load("copy").classes[2:8] == ["c2", "crane", "c4", "c5", "c6", "crane 7"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"architecture": "vit_tiny"}, "does not know the architecture vit_tiny.*resnet50"),
        ({"architecture": "mobilenetv2_050"}, "the weights do not fit"),
        ({"model_args": {"act_layer": "gelu"}}, "act_layer=.?gelu"),
        ({"model_args": {"bn_eps": 0.001, "drop_rate": 0.1}}, "by bn_eps=0.001, which"),
        ({"model_args": {"global_pool": "max"}}, "global_pool='max'"),
        ({"global_pool": "catavgmax"}, "global_pool='catavgmax'"),
        ({"model_args": ["a"]}, "model_args"),
        ({"architecture": "vgg11"}, "input_size of 32×32"),
        ({"pretrained_cfg": HOW | {"crop_mode": "rrc"}}, "crop_mode"),
        ({"pretrained_cfg": {"input_size": [3, 32, 32]}}, "mean and std"),
        ({"pretrained_cfg": HOW | {"interpolation": "random"}}, "config.json.*random"),
    ],
)
def test_what_cannot_be_built_is_refused(change, message):
    Path("copy/config.json").write_text(json.dumps(CARD | change))
    with pytest.raises(cnnlab.Error, match=f"(?s){message}"):
        cnnlab.load("copy")


def finetune(output="run", resume=False, **more):
    keys = {"data.path": "photos", "model.weights": "copy", "train.epochs": 1, "backend": "numpy"}
    keys |= {key.replace("__", "."): value for key, value in more.items()}
    return cnnlab.fit("finetune", keys, output, resume=resume, quiet=True)


def test_finetune_takes_it_by_its_weights_alone(original):
    before, run = original.state_dict(), finetune(optimizer__lr=0, data__validation=0)
    assert not run.model.state_dict()["head.weight"].any()
    run = finetune("learned", train__batch_size=4)
    after = run.model.state_dict()
    assert after["head.weight"].shape == (3, 1280)
    moved = [n for n in after if "head" not in n and not np.array_equal(after[n], before[n])]
    assert moved[0] == "conv19.weight"  # the stem and the first six blocks have 18
    assert_same_bits(cnnlab.fit("learned/config.yaml", quiet=True).model.state_dict(), after)

    # A model of one's own lends its layers too, and what it had frozen can learn again.
    again = finetune("again", model__weights="learned", model__freeze=[], train__batch_size=4)
    assert not np.array_equal(again.model.state_dict()["conv1.weight"], before["conv1.weight"])


def test_groups_take_the_patterns_that_freeze_takes(original):
    groups = [{"match": pattern, "lr_factor": 0} for pattern in ("stem", "block[1-4]_*")]
    after = finetune(model__freeze=[], optimizer__groups=groups, train__batch_size=4)
    before, after = original.state_dict(), after.model.state_dict()
    weights = [name for name in after if re.fullmatch(r"conv\d+\.weight", name)]
    assert [n for n in weights if not np.array_equal(after[n], before[n])] == weights[-1:]


def test_finetune_needs_no_download_to_be_shown_or_to_start_from_nothing(capsys):
    assert "11,689,512" in command(capsys, "summary", "--config", "finetune").out
    other = {"model.weights": "hf:timm/efficientnet_b1.ft_in1k@v1.0"}
    assert load_config("finetune", other)[0].network.input_shape == (240, 240, 3)
    changed = {"model.layers.0.conv.filters": 64, "model.weights": None, "model.input": [32, 32, 3]}
    network = load_config("finetune", changed)[0].network
    assert (network.input_shape, network.layers[-2].init) == ((32, 32, 3), "auto")


def test_a_run_of_the_earlier_finetune_resumes():
    keys = {"model.weights": None, "model.input": [32, 32, 3], "data.path": "photos"}
    shutil.copy(FORMAT_2 / "finetune.yaml", "finetune.yaml")
    cnnlab.fit("finetune.yaml", keys | {"train.epochs": 1}, "run", quiet=True)
    run = cnnlab.fit("run/config.yaml", {"train.epochs": 2}, "run", resume=True, quiet=True)
    assert len(run.history) == 2


def test_int8_is_smaller_and_reports_both_accuracies(capsys):
    layers = [
        {"conv": 32},
        "batchnorm",
        "relu",
        {"conv": 64},
        "relu",
        "global_avgpool",
        {"dense": 3},
    ]
    config = {
        "data": {"name": "folder", "path": "photos", "validation": 0.25},
        "model": {"input": [6, 6, 3], "layers": layers},
        "train": {"epochs": 10, "batch_size": 3},
    }
    run = cnnlab.fit(config, quiet=True)
    out = command(capsys, "export", run.folder, "--output", "m.onnx", "--int8").out
    assert "the targets for 3 validation samples\naccuracy: float32 100.00%, int8 100.00%" in out
    assert command(capsys, "export", run.folder, "--output", "floats.onnx").status == 0
    assert Path("m.onnx").stat().st_size < 0.4 * Path("floats.onnx").stat().st_size
    assert {entry.key for entry in onnx.load("m.onnx").metadata_props} >= {"classes", "resize"}

    done = command(capsys, "export", "copy", "--output", "m.onnx", "--int8")
    assert (done.status, "no data set is recorded" in done.err) == (2, True)


# ---- As timm's save_for_hf writes them ----


def resave(outputs, channels=3, **more):
    """Keeps that many of the outputs, and of the input's channels."""
    tensors = load_file("copy/model.safetensors")
    tensors["conv_stem.weight"] = tensors["conv_stem.weight"][:, :channels].copy()
    head = {name: tensors.pop(name)[:outputs] for name in ("classifier.weight", "classifier.bias")}
    save_file(tensors | (head if outputs else {}), "copy/model.safetensors")
    arguments = {"num_classes": outputs, "in_chans": channels, "global_pool": "avg"}
    card = CARD | {"num_classes": outputs, "model_args": arguments | more.pop("model_args", {})}
    Path("copy/config.json").write_text(json.dumps(card | more))


X = np.random.default_rng(1).integers(256, size=(2, 32, 32, 3), dtype=np.uint8)


def scores(original, layer="head", x=X):
    return original.activations((x / 255 - 0.5) / 0.25)[layer]


@pytest.mark.parametrize(
    ("more", "classes"),
    [
        ({"label_names": ["a", "b", "a"], "label_descriptions": {"a": "ant"}}, ["a", "b", "a 2"]),
        ({"label_names": {"2": "c", "0": "a", "1": "b"}}, ["a", "b", "c"]),
        ({"label_names": [10, 20, 30]}, ["10", "20", "30"]),
        ({"label_descriptions": {"0": "a", "1": "b", "2": "c"}}, ["a", "b", "c"]),
        ({"model_args": {"drop_path_rate": 0.2, "output_stride": 32, "aa_layer": None}}, None),
    ],
)
def test_labels_and_harmless_arguments(original, more, classes):
    resave(3, **more)
    model = cnnlab.load("copy")
    assert model.classes == classes
    exponentials = np.exp(scores(original)[:, :3])
    expected = exponentials / exponentials.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(model.predict(X), expected, rtol=1e-4)


def test_one_output_gets_a_sigmoid(original):
    resave(1, label_names=["cat"])
    model = cnnlab.load("copy")
    assert model.classes == ["not cat", "cat"]
    np.testing.assert_allclose(model.predict(X), 1 / (1 + np.exp(-scores(original)[:, :1])), 1e-4)


def test_in_chans_and_an_oblong_input():
    how = {"input_size": [3, 32, 64], "mean": [0.1, 0.2, 0.6], "std": [0.5]}
    resave(3, channels=1, pretrained_cfg=how)
    model = cnnlab.load("copy")
    assert model.input_shape == (32, 64, 1)
    np.testing.assert_allclose(model.preprocess(np.zeros((1, 32, 64, 1), np.uint8)), -0.6, 1e-6)
    assert core_of(model).preprocessing.images == Fitting("center", None, "bicubic", 0.875, [76])


def test_a_backbone_gives_features_and_takes_a_head(original):
    resave(0)
    features = scores(original, "global_avgpool1")
    np.testing.assert_allclose(cnnlab.load("copy").predict(X), features, atol=1e-4)
    with pytest.raises(cnnlab.Error, match=r"no head\. Set model\.new_head"):
        finetune(model__new_head=False, data__classes=None, **{f"{HEAD}.dense.units": 3})
    resave_card(model_args={"num_classes": 0, "global_pool": ""})
    with pytest.raises(cnnlab.Error, match="global_pool=''"):
        cnnlab.load("copy")
    model = finetune("headed", optimizer__lr=0, model__freeze=["stem", "block*"]).model
    np.testing.assert_allclose(model.embed(X), features, atol=1e-4)


def test_an_imported_backbone_takes_a_head_too(original, capsys):
    resave(0)
    assert command(capsys, "import", "--weights", "copy", "--output", "b.safetensors").status == 0
    keys = {"optimizer__lr": 0, "model__freeze": ["stem", "block*"]}
    model = finetune(model__weights="b.safetensors", **keys).model
    assert model.predict(X).shape == (2, 3)
    np.testing.assert_allclose(model.embed(X), scores(original, "global_avgpool1"), atol=1e-4)


@pytest.mark.parametrize("name", ["resnet18", "mobilenetv3_small_050", "convnext_atto"])
def test_the_head_comes_after_all_of_a_saved_backbone(name):
    layers = zoo.architecture(name)["layers"]
    cnnlab.Model(layers[:-2], (32, 32, 3), loss="mse").save("b.safetensors")
    config, _ = load_config("finetune", {"model.weights": "b.safetensors"})
    assert (len(config.model.layers), config.model.layers[-2].name) == (len(layers), "head")


HEAD = f"model.layers.{len(zoo.architecture(NAME)['layers']) - 2}"


def resave_card(**more):
    card = json.loads(Path("copy/config.json").read_text())
    Path("copy/config.json").write_text(json.dumps(card | more))


def test_a_config_must_follow_the_arguments_that_change_the_architecture(capsys):
    resave_card(model_args={"act_layer": "relu"})
    layers = zoo.config_text(NAME)
    words = ["import", "--config", "net.yaml", "--weights", "copy", "--output", "m.safetensors"]
    Path("net.yaml").write_text(layers)
    assert "act_layer='relu'" in command(capsys, *words).err
    Path("net.yaml").write_text(layers.replace("relu6", "relu"))
    assert command(capsys, *words).status == 0


def test_a_pickle_beside_the_config_is_explained():
    Path("copy/model.safetensors").rename("copy/pytorch_model.bin")
    with pytest.raises(cnnlab.Error, match=r"(?s)a pickle.*safe_serialization=True"):
        cnnlab.load("copy")


def test_fine_tuning_reads_images_as_the_weights_did():
    def fitting(run):
        return core_of(cnnlab.load(run)).preprocessing.images

    resave(3, pretrained_cfg=HOW | {"crop_pct": 0.5, "crop_mode": "border"})
    theirs = Fitting("border", None, "bilinear", 0.5, [128])
    first = finetune().model.state_dict()
    assert fitting("run") == theirs
    assert_same_bits(
        cnnlab.fit("run/config.yaml", {}, "same", quiet=True).model.state_dict(), first
    )
    finetune("plain", data__fit="crop")
    assert fitting("plain") == Fitting()
    finetune("next", model__weights="run")
    assert fitting("next") == theirs
    Path("copy/config.json").write_text(json.dumps(CARD))  # a run keeps what it began with
    cnnlab.fit("run/config.yaml", {"train.epochs": 2}, "run", resume=True, quiet=True)
    assert fitting("run/last.safetensors") == theirs


def test_a_run_is_scored_again_with_the_crop_that_it_took_over(capsys):
    loss = finetune(train__batch_size=4, data__validation=0.3).result["validation_loss"]
    assert not read_record(Path("run")).notices
    out = command(capsys, "evaluate", "run", "--split", "validation", "--json").out
    assert json.loads(out)["loss"] == pytest.approx(loss, rel=1e-4)


def test_a_centre_crop_that_would_lose_most_of_each_image_is_not_taken_over():
    for file in Path("photos").glob("*/*"):
        Image.open(file).resize((30, 6)).save(file)
    assert core_of(finetune().model).preprocessing.images.fit == "pad"
    assert core_of(finetune(resume=True, train__epochs=2).model).preprocessing.images.fit == "pad"
