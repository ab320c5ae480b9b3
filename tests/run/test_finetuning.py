"""From a folder of photos and a pretrained model to predictions on files."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

import cnnlab
from cnnlab import Error, Model, Trainer
from cnnlab import layers as L
from cnnlab.api.model import core_of
from cnnlab.config import load_config
from cnnlab.formats import hub
from cnnlab.layers.base import walk
from tests.running import assert_same_bits, command, tinted, write_tiny

COLOURS = ["red", "green", "blue"]


def write_photos(folder, classes, count=30, seed=3):
    for index, (image, label) in enumerate(zip(*tinted(count, seed), strict=True)):
        if COLOURS[label] in classes:
            Path(folder, COLOURS[label]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(Path(folder, COLOURS[label], f"{index}.png"))


@pytest.fixture
def base(tmp_path):
    """A model of three classes, and photos of two."""
    write_photos("photos", ["red", "blue"])
    return cnnlab.fit(write_tiny(tmp_path), {"data.classes": COLOURS}, "base", quiet=True).model


TUNE = {
    "data": {"name": "folder", "path": "photos", "validation": 0.2},
    "model.weights": "base",
    "model.new_head": True,
    "model.freeze": ["conv*", "batchnorm1.*"],
    "optimizer.lr": 0.1,
}


def test_a_new_head_learns_on_a_frozen_base(base, capsys):
    run = cnnlab.fit("tiny.yaml", TUNE, "tuned")
    assert "blue" in capsys.readouterr().err  # the table of classes
    before, after = base.state_dict(), run.model.state_dict()
    assert after.pop("dense1.weight").shape == (2, 36) and after.pop("dense1.bias").any()
    assert_same_bits(after, {name: before[name] for name in after})
    assert (
        core_of(run.model).preprocessing.normalization == core_of(base).preprocessing.normalization
    )
    write_photos("new", ["red", "blue"], seed=4)
    assert cnnlab.evaluate_folder(cnnlab.load("tuned"), "new")["accuracy"] == 1

    assert_same_bits(cnnlab.fit("tuned/config.yaml").model.state_dict(), run.model.state_dict())
    Path("base").rename("gone")
    longer = cnnlab.fit("tiny.yaml", TUNE | {"train.epochs": 4}, "tuned", resume=True)
    assert longer.history[:3] == run.history


def test_the_inherited_normalisation_follows_the_range_of_the_pixels(base, tmp_path):
    x, _ = tinted(31, seed=1)
    write_tiny(tmp_path, x_train=tinted(90)[0].astype(float), x_test=x.astype(float))
    unchanged = {"data.classes": COLOURS, "optimizer.lr": 0, "model.freeze": ["batchnorm1"]}
    floats = cnnlab.fit("tiny.yaml", unchanged | {"model.weights": "base"}, "floats").model
    np.testing.assert_allclose(floats.predict(x.astype(float)), base.predict(x), atol=1e-5)
    write_tiny(tmp_path)
    back = cnnlab.fit("tiny.yaml", unchanged | {"model.weights": "floats"}).model
    np.testing.assert_allclose(back.predict(x), base.predict(x), atol=1e-5)
    with pytest.raises(Error, match="same classes in another order"):
        cnnlab.fit("tiny.yaml", {"model.weights": "base", "data.classes": COLOURS[::-1]})


def test_weights_from_the_hub_bring_their_normalisation(base, monkeypatch):
    w = np.random.default_rng(0).standard_normal((4, 3, 3, 3)).astype(np.float32)
    head = {"3.weight": np.ones((9, 4), np.float32), "3.bias": np.ones(9, np.float32)}
    save_file({"0.weight": w, **head}, "hub.safetensors")
    stated = {"pretrained_cfg": {"mean": [0.1, 0.2, 0.3], "std": [0.5, 0.5, 0.5]}}
    Path("config.json").write_text(json.dumps(stated))
    monkeypatch.setattr(hub, "fetch", lambda _: (Path("hub.safetensors"), Path("config.json")))
    layers = [L.Conv(4, bias=False), L.ReLU(), L.GlobalAvgPool(), L.Dense(9)]
    changes = {"model.weights": "hf:some/net", "model.layers": layers, "model.freeze": ["conv1"]}
    model = cnnlab.fit("tiny.yaml", TUNE | changes).model
    np.testing.assert_array_equal(model.state_dict()["conv1.weight"], w.transpose(0, 2, 3, 1))
    assert core_of(model).preprocessing.normalization.mean == [0.1, 0.2, 0.3]
    assert model.predict(tinted(1)[0]).shape == (1, 2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.new_head": False, "model.layers.6": {"dense": 2}}, "set model.new_head"),
        ({"model.layers.0": {"conv": 5}}, r"conv1.weight has shape \(4, 3, 3, 3\)"),
        ({"model.weights": "nowhere"}, "model.weights: .*no model is there"),
        ({"model.freeze": ["conv2"]}, "Did you mean 'conv1'"),
        ({"model.freeze": ["conv1.weight"]}, "names no layer"),
        ({"model.freeze": ["*"]}, "no layer has trainable"),
        ({"model.layers": ["flatten"]}, "must be a dense one"),
    ],
)
def test_what_does_not_fit_is_refused(base, changes, message):
    with pytest.raises(Error, match=message):
        cnnlab.fit("tiny.yaml", TUNE | changes)
    assert not Path("runs").exists()


def test_finetune_is_resnet18_imagenet_with_its_first_half_frozen():
    config, plain = load_config("finetune")[0], load_config("resnet18_imagenet")[0]
    plain.model.layers[-2].init = "zero"
    assert config.model.layers == plain.model.layers
    convs = [layer.trainable for layer in walk(config.network.layers) if layer.kind == "conv"]
    assert convs == [False] * 10 + [True] * 10


def test_balanced_weights_give_each_class_the_same_total():
    model = Model(
        [L.Dense(4)], [1], {"name": "cross_entropy", "class_weights": "balanced"}, "numpy"
    )
    y = [0] * 6 + [1] * 2 + [3]
    Trainer(model, {"name": "sgd", "lr": 1}, "full").fit(np.zeros(9), y, epochs=300)
    assert core_of(model).loss.class_weights == [0.5, 1.5, 1, 3]
    np.testing.assert_allclose(model.predict([0])[0], [1 / 3, 1 / 3, 0, 1 / 3], atol=0.01)


def test_evaluate_lists_the_misclassified_files_of_another_folder(base, capsys):
    Path("photos/red/0.png").rename("photos/blue/0.png")
    Path("photos/blue/notes.txt").touch()
    arguments = ["evaluate", "base", "--set", "data.name=folder", "--set", "data.path=photos"]
    done = command(capsys, *arguments, "--json")
    scores = json.loads(done.out)
    (mistake,) = scores["misclassified"]
    assert Path(mistake.pop("file")).parts[-2:] == ("blue", "0.png")
    assert mistake == {
        "class": "blue",
        "predicted": "red",
        "probability": pytest.approx(1, abs=0.5),
    }
    assert scores["accuracy"] == 19 / 20 and "notes.txt" in done.err
    assert "0.png" in command(capsys, *arguments).out

    Path("photos/blue").rename("photos/bleu")
    with pytest.raises(Error, match=r"no class 'bleu'\. Did you mean 'blue'"):
        cnnlab.evaluate_folder(base, "photos")


def test_evaluate_does_not_pass_the_training_folder_off_as_a_test_set(base, capsys):
    cnnlab.fit("tiny.yaml", TUNE, "tuned")
    assert "no test split" in command(capsys, "evaluate", "tuned").err


def test_predict_files_reads_only_as_far_as_it_is_asked(base, monkeypatch):
    monkeypatch.setattr("cnnlab.model.prediction.FILES_AT_ONCE", 4)
    Path("photos/red/zzz.png").touch()
    results = cnnlab.predict_files(base, "photos", top=2)
    first = next(results)
    assert Path(first["file"]).parent.name == first["predictions"][0]["class"] == "blue"
    with pytest.raises(Error, match=r"zzz\.png"):
        list(results)
