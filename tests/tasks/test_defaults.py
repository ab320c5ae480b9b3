"""What each task does unasked: the targets' scale, `auto`, and masks of black and white."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import yaml

import cnnlab
from cnnlab import layers as L
from tests.devices import use_backend
from tests.running import assert_same_bits, command, tinted

X, LABELS = tinted(48)
BRIGHTNESS = X.mean(axis=(1, 2))[:, :2] / 255
MEAN, STD = np.array([-300, 2e5]), np.array([0.01, 1e5])
VALUES = BRIGHTNESS * STD + MEAN
LAYERS = [{"conv": 4}, "relu", "global_avgpool"]


def fit(y, changes=None, output=None, **keywords):
    np.savez("d.npz", x_train=X[:36], y_train=y[:36], x_test=X[36:], y_test=y[36:])
    config = {
        "backend": "numpy",
        "precision": "fp64",
        "data": {"name": "npz", "path": "d.npz"},
        "model": {"input": [6, 6, 3], "layers": [*LAYERS, {"dense": 2}]},
        "loss": "mse",
        "optimizer": {"name": "sgd", "lr": 0.02},
        "train": {"epochs": 3, "batch_size": 12},
    }
    return cnnlab.fit(config, changes, output, quiet=True, **keywords)


# ---- The scale of a regression's targets ----


@pytest.mark.parametrize("loss", ["mse", "mae", "quadratic"])
def test_a_run_learns_what_a_trainer_does_from_targets_standardised_by_hand(loss):
    run = fit(VALUES, {"loss": loss, "data.normalize": False})
    mean, std = VALUES[:36].mean(axis=0), VALUES[:36].std(axis=0)
    model = cnnlab.Model([*LAYERS, L.Dense(2)], (6, 6, 3), loss, "numpy", "fp64")
    cnnlab.Trainer(model, {"name": "sgd", "lr": 0.02}, 12).fit(
        X[:36], (VALUES[:36] - mean) / std, 3
    )
    expected = model.predict(X[36:]) * std + mean
    for found in run.model, cnnlab.load(run.folder, "numpy"):
        np.testing.assert_allclose(found.predict(X[36:]), expected, rtol=1e-9)
    errors = expected - VALUES[36:]
    losses = {"mse": errors**2 / 2, "mae": abs(errors) / 2, "quadratic": errors**2 / 2}
    assert run.result["test_loss"] == pytest.approx(losses[loss].sum(axis=1).mean())


@pytest.mark.parametrize("loss", ["mse", "mae"])
@pytest.mark.parametrize("device", ["emulator", "gpu"])
def test_a_gpu_learns_the_same_in_16_bits_whatever_the_units(monkeypatch, device, loss):
    y = BRIGHTNESS * [1e6, 3e5]  # past what fp16 holds
    expected = fit(y, {"loss": loss})
    found = fit(
        y, {"loss": loss, "backend": use_backend(monkeypatch, device, "fp16"), "precision": "fp16"}
    )
    assert found.history["loss"] == pytest.approx(expected.history["loss"], rel=0.02)
    np.testing.assert_allclose(found.model.predict(X), expected.model.predict(X), rtol=0.01)


def test_the_scale_lasts_through_resuming_freezing_and_going_on():
    frozen = {"model.freeze": ["conv1"], "data.validation": 0.25}
    whole = fit(VALUES, frozen, "whole")
    fit(VALUES, frozen | {"train.epochs": 1}, "cut")
    assert_same_bits(
        fit(VALUES, frozen, "cut", resume=True).model.state_dict(), whole.model.state_dict()
    )
    assert whole.history[-1]["loss"] == pytest.approx(VALUES[:, 1].var() / 2, rel=0.9)
    kept = fit(2 * VALUES, {"model.weights": "whole", "optimizer.lr": 0})
    np.testing.assert_array_equal(kept.model.predict(X), whole.model.predict(X))


def test_onnx_gives_the_users_units():
    runtime = pytest.importorskip("onnxruntime")
    model = fit(VALUES).model
    model.export("m.onnx")
    (found,) = runtime.InferenceSession("m.onnx").run(None, {"input": X})
    np.testing.assert_allclose(found, model.predict(X), rtol=1e-5)


def test_targets_stay_as_they_are_under_a_final_sigmoid():
    model = fit(BRIGHTNESS, {"model.layers": [*LAYERS, {"dense": 2}, "sigmoid"]}).model
    np.testing.assert_array_equal(model.predict(X), model.forward(X))
    with pytest.raises(cnnlab.Error, match="y / 255"):
        model.evaluate(X, np.full((48, 2), 200, np.uint8))


@dataclass
class Positive(L.Layer, kind="positive_end"):
    def build(self, shape):
        return shape

    def forward(self, x, ctx):
        ctx.save(self, ctx.xp.exp(x))
        return ctx.xp.exp(x)

    def backward(self, dy, ctx):
        return dy * ctx.restore(self)[0]


@pytest.mark.parametrize(
    ("y", "layers"),
    [
        (BRIGHTNESS, [{"conv": 2}, "sigmoid", "global_avgpool"]),
        (BRIGHTNESS, [*LAYERS, {"dense": 2}, "positive_end"]),
        (np.eye(2)[LABELS // 2], [*LAYERS, {"dense": 2}]),
    ],
)
def test_targets_also_stay_for_other_bounded_ends_and_for_one_hot_rows(y, layers):
    model = fit(y, {"model.layers": layers}).model
    np.testing.assert_array_equal(model.predict(X), model.forward(X))


def test_a_classifiers_kept_head_learns_standardised_values():
    fit(LABELS // 2, {"loss": "cross_entropy"}, "classifier")
    model = fit(VALUES, {"model.weights": "classifier"}).model
    y = VALUES[:36]
    np.testing.assert_allclose(model.predict(X), model.forward(X) * y.std(0) + y.mean(0))


def test_labels_end_the_scale_of_earlier_values():
    labels = LABELS // 2
    model = fit(VALUES, output="values").model
    cnnlab.Trainer(model, "adam").fit(X, labels)
    for one in model, fit(labels, {"model.weights": "values"}).model:
        squares = (one.forward(X) - np.eye(2)[labels]) ** 2
        assert one.evaluate(X, labels)["loss"] == pytest.approx(squares.mean())


def test_targets_that_cannot_follow_a_flip(capsys):
    fit(VALUES, {"data.augment": {"flip": True}})
    assert "flips or moves the images" in capsys.readouterr().err
    model = cnnlab.Model([L.Conv(3)], (6, 6, 3), "mse", "numpy")
    with pytest.raises(cnnlab.Error, match="would not follow"):
        cnnlab.Trainer(model, "adam", augment={"flip": True}).fit(X, X / 255)


# ---- loss: auto and data.augment: auto ----

AUTO = {"loss": "auto", "data.augment": "auto", "model.new_head": True}
TAGS = np.column_stack([LABELS == 0, LABELS > 0, LABELS == 2])
SEGMENTER = {"model.layers": [{"conv": 3}], "model.new_head": False}
ONE_MAP = SEGMENTER | {"model.layers": [{"conv": 1}]}
ONE_SCORE = SEGMENTER | {"model.layers": [*LAYERS, {"dense": 1}, "sigmoid"]}


@pytest.mark.parametrize(
    ("y", "changes", "task", "loss", "flip", "crop"),
    [
        (LABELS, {}, "classes", "cross_entropy", True, 0.5),
        (np.eye(3)[LABELS], {"data.augment.flip": False}, "classes", "cross_entropy", False, 0.5),
        (TAGS, {}, "tags", "binary_cross_entropy", True, None),
        (X.argmax(axis=-1), SEGMENTER, "masks", "cross_entropy", True, None),
        (X.argmax(axis=-1)[..., None], SEGMENTER, "masks", "cross_entropy", True, None),
        (255.0 * (X[..., 0] > 120), ONE_MAP, "masks", "binary_cross_entropy", True, None),
        (X[..., :1] / 255, ONE_MAP, "values", "mse", False, None),
        (LABELS // 2, ONE_SCORE, "classes", "binary_cross_entropy", True, 0.5),
        (VALUES, {}, "values", "mse", False, None),
        (LABELS, {"task": "values"}, "values", "mse", False, None),
        (LABELS + 0.5, {"loss": "mae"}, "values", "mae", False, None),
    ],
)
def test_auto_chooses_what_suits_the_task(y, changes, task, loss, flip, crop):
    run = fit(y, AUTO | changes | {"train.epochs": 1}, "run")
    written = yaml.safe_load(Path("run/config.yaml").read_text("utf-8"))
    augment = written["data"]["augment"]
    first, *added = written["loss"] if task == "masks" else [written["loss"]]
    assert (run.model.task, first["name"]) == (task, loss)
    assert [part["name"] for part in added] == (["dice"] if task == "masks" else [])
    assert (augment["flip"], augment["crop"]) == (flip, crop)
    assert len(fit(y, AUTO | changes, "run", resume=True).history) == 3


def test_auto_suits_one_output_before_any_data():
    config = {"model": {"input": [3], "layers": [{"dense": 1}]}, "loss": "auto"}
    x = np.eye(3)
    for model in cnnlab.Model.from_config(config), cnnlab.Model([L.Dense(1)], (3,), "auto"):
        np.testing.assert_allclose(model.predict(x), 1 / (1 + np.exp(-model.forward(x))), 1e-6)


def test_a_printed_config_leaves_auto_open(capsys):
    flags = "--config", "finetune", "--set", "loss.label_smoothing=0", "--print-config"
    printed = yaml.safe_load(command(capsys, "train", *flags).out)
    assert printed["loss"] == {"name": "auto", "label_smoothing": "0"}
    assert printed["data"]["augment"] == "auto"


# ---- Masks of 0 and 255 ----

OBJECTS = (X[..., 0] > 120).astype(np.uint8)


def segmenter(y, classes=2):
    model = cnnlab.Model([L.Conv(classes, kernel=1)], (6, 6, 3), backend="numpy")
    cnnlab.Trainer(model, "adam").fit(X, y)
    model.save("m.safetensors")
    return cnnlab.load("m.safetensors", "numpy")


def test_black_and_white_arrays_are_two_classes():
    model = segmenter(255 * OBJECTS)
    assert_same_bits(model.state_dict(), segmenter(OBJECTS).state_dict())
    assert model.evaluate(X, 255 * OBJECTS) == model.evaluate(X, OBJECTS)
    with pytest.raises(cnnlab.Error, match="only 0 and 255"):
        segmenter(255 * OBJECTS, classes=3)


def test_white_stays_unlabelled_for_a_model_that_has_learned_so():
    y = OBJECTS.copy()
    y[:, 0] = 255
    model = segmenter(y)
    background = model.predict(X).argmax(axis=-1)[OBJECTS == 0] == 0
    assert model.evaluate(X, 255 * OBJECTS)["accuracy"] == pytest.approx(background.mean())
