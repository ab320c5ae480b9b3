"""A model of each task behaves alike, whatever held its data and however it was trained."""

import json
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import cnnlab
from cnnlab import layers as L
from cnnlab.api.model import core_of
from tests.running import assert_same_bits, command, tinted

X, LABELS = tinted(36)
TRAIN, TEST = slice(0, 24), slice(24, None)
X = X[np.r_[np.argsort(LABELS[TRAIN], kind="stable"), 24 + np.argsort(LABELS[TEST], kind="stable")]]
LABELS = X.mean(axis=(1, 2)).argmax(axis=1)  # in the order of a folder's files
TARGETS = {
    "classes": LABELS,
    "tags": np.column_stack([LABELS == 0, LABELS > 0, LABELS == 2]).astype(int),
    "masks": X.argmax(axis=-1),
    "values": (LABELS == 1).astype(int),  # which could be taken for labels
}
VECTOR = [L.Conv(4), L.ReLU(), L.GlobalAvgPool()]
LAYERS = {
    "classes": [*VECTOR, L.Dense(3)],
    "tags": [*VECTOR, L.Dense(3)],
    "masks": [L.Conv(4), L.ReLU(), L.Conv(3)],
    "values": [*VECTOR, L.Dense(1)],
}
LOSSES = {
    "classes": "cross_entropy",
    "tags": "binary_cross_entropy",
    "masks": "cross_entropy",
    "values": "mse",
}
RESULTS = {
    "classes": {"predictions"},
    "tags": {"predictions", "tags"},
    "masks": {"mask"},
    "values": {"values"},
}
CURVES = "ROC and precision-recall curves"
SECTIONS = {
    "classes": [
        "Confusion matrix",
        "Each class",
        CURVES,
        "The most confident mistakes",
        "Grad-CAM",
    ],
    "tags": ["Each class", CURVES, "The most confident mistakes", "Grad-CAM"],
    "masks": ["Masks", "Each class", "Confusion matrix"],
    "values": ["Predictions", "Grad-CAM"],
}
ADAM = {"name": "adam", "lr": 0.05}


def save_image(path, pixels):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.astype(np.uint8)).save(path)


def as_npz(task, y):
    np.savez("d.npz", x_train=X[TRAIN], y_train=y[TRAIN], x_test=X[TEST], y_test=y[TEST])
    return {"name": "npz", "path": "d.npz"}


def as_files(task, y):
    """A folder of classes, a folder of masks, or a table."""
    rows = ["file,split,0,1,2" if task == "tags" else "file,split,amount"]
    for index, (image, target) in enumerate(zip(X, y, strict=True)):
        split = "train" if index < TEST.start else "test"
        file = f"d/{split}/{target if task == 'classes' else 'images'}/{index:02}.png"
        save_image(file, image)
        if task == "masks":
            save_image(file.replace("images", "masks"), target)
        rows.append(",".join(map(str, [file, split, *np.ravel(target)])))
    if task in ("classes", "masks"):
        return {"name": "folder" if task == "classes" else "masks", "path": "d"}
    Path("d.csv").write_text("\n".join(rows))
    return {"name": "table", "path": "d.csv"}


def by_trainer(task, options, x, y, scale=None):
    model = cnnlab.Model(LAYERS[task], X.shape[1:], backend="numpy", **options)
    core_of(model).preprocessing.targets = scale
    cnnlab.Trainer(model, ADAM, 8).fit(x, y, epochs=3, validation=0.25)
    return model


def trained(task, options, y, holder, way):
    if holder == "arrays":
        return by_trainer(task, options, X[TRAIN], y[TRAIN])
    data = {"npz": as_npz, "files": as_files}[holder](task, y)
    if way == "trainer":
        keys = {"targets": "values"} if task == "values" else {}
        return by_trainer(task, options, *cnnlab.load_data(**data, **keys, input=X.shape[1:]).train)
    config = {
        "backend": "numpy",
        "data": data | {"normalize": False, "validation": 0.25},
        "model": {"input": X.shape[1:], "layers": LAYERS[task]},
        "optimizer": ADAM,
        "train": {"epochs": 3, "batch_size": 8},
    }
    run = cnnlab.fit(config | options, quiet=True)
    assert run.model.task == task
    return cnnlab.load(run.folder / "last.safetensors", "numpy")


def behaviour(model, y, capsys, name):
    """All that a user can ask of it."""
    model.save(f"{name}.safetensors")
    masks = {"output": "masks"} if model.task == "masks" else {}
    as_npz(model.task, y)
    data = "--set", "data.name=npz", "--set", "data.path=d.npz", "--set", "data.validation=0"
    evaluated = command(capsys, "evaluate", f"{name}.safetensors", "--backend", "numpy", *data)
    assert evaluated.status == 0
    return {
        "task": model.task,
        "scores": model.evaluate(X[TEST], y[TEST]),
        "files": json.dumps(list(cnnlab.predict_files(model, "new", **masks))),
        "command": evaluated.out,
    }


ROADS = [
    ("arrays", "trainer"),  # a config cannot hold arrays
    *((holder, way) for holder in ("npz", "files") for way in ("trainer", "config")),
]


@pytest.mark.parametrize("is_stated", [False, True], ids=["auto", "stated"])
@pytest.mark.parametrize(("holder", "way"), ROADS)
@pytest.mark.parametrize("task", TARGETS)
def test_every_road_gives_the_same_model(capsys, task, holder, way, is_stated):
    y = TARGETS[task] + 0.5 if task == "values" and not is_stated else TARGETS[task]
    options = {"task": task} if is_stated else {"loss": LOSSES[task]}
    save_image("new/1.png", X[-1])
    model = trained(task, options, y, holder, way)
    scale = core_of(model).preprocessing.targets  # the one thing that only a config's run does
    assert (scale is not None) == ((task, way) == ("values", "config"))
    reference = by_trainer(task, {"task": task, "loss": LOSSES[task]}, X[TRAIN], y[TRAIN], scale)
    expected = behaviour(reference, y, capsys, "reference")
    assert expected["task"] == task
    assert json.loads(expected["files"])[0].keys() == {"file"} | RESULTS[task]
    assert (expected["scores"]["accuracy"] is None) == (task == "values")

    assert_same_bits(model.state_dict(), reference.state_dict())
    assert behaviour(model, y, capsys, "model") == expected
    assert behaviour(pickle.loads(pickle.dumps(model)), y, capsys, "copy") == expected


@pytest.mark.parametrize("task", TARGETS)
def test_the_report_has_the_tasks_sections(task):
    model = by_trainer(task, {"task": task}, X, TARGETS[task])
    model.report(X, TARGETS[task], "page.html")
    titles = re.findall("<h2>(.*?)</h2>", Path("page.html").read_text("utf-8"))
    assert titles[: titles.index("Network")] == SECTIONS[task]


def test_auto_stays_open_until_training_and_follows_other_targets():
    model = cnnlab.Model(LAYERS["tags"], X.shape[1:], "binary_cross_entropy", "numpy")
    model.evaluate(X, TARGETS["tags"])
    model.save("m.safetensors")
    assert model.task == cnnlab.load("m.safetensors", "numpy").task == "auto"
    for task in "classes", "tags":
        cnnlab.Trainer(model, ADAM).step(X, TARGETS[task])
        assert model.task == task


def test_a_stated_task_converts_targets_that_can_only_mean_one_thing():
    rows = np.eye(3)[LABELS]
    for task, loss in ("classes", "quadratic"), ("tags", "binary_cross_entropy"):
        model = cnnlab.Model(LAYERS[task], X.shape[1:], loss, "numpy", task=task)
        p = model.predict(X)
        right = p.argmax(axis=1) == LABELS if task == "classes" else (p > 0.5) == rows
        for y in LABELS, rows:
            assert model.evaluate(X, y)["accuracy"] == pytest.approx(right.mean())


@pytest.mark.parametrize(
    ("task", "layers", "loss", "targets", "message"),
    [
        ("tags", "tags", "cross_entropy", "tags", "task: tags need the loss binary_cross_entropy"),
        ("masks", "classes", "cross_entropy", "classes", "task: masks need a model that ends in"),
        ("classes", "masks", "cross_entropy", "masks", "task: classes need a vector"),
        ("classes", "tags", "binary_cross_entropy", "tags", "each sample one class"),
        ("values", "classes", "mse", "classes", "a value for each output"),
        ("value", "values", "mse", "values", "Did you mean 'values'"),
    ],
)
def test_what_does_not_suit_the_stated_task_is_refused(task, layers, loss, targets, message):
    with pytest.raises(cnnlab.Error, match=message):
        model = cnnlab.Model(LAYERS[layers], X.shape[1:], loss, "numpy", task=task)
        cnnlab.Trainer(model, ADAM).fit(X, TARGETS[targets])


def test_a_runs_callback_gets_a_whole_trainer():
    seen = []

    def look(trainer, row):
        seen.append((type(trainer), trainer.find_lr(X, LABELS).suggestion > 0))

    model = {"input": X.shape[1:], "layers": LAYERS["classes"]}
    config = {"backend": "numpy", "data": as_npz("classes", LABELS), "model": model}
    cnnlab.fit(config, {"train.epochs": 1}, quiet=True, callbacks=[look])
    assert seen == [(cnnlab.Trainer, True)]
