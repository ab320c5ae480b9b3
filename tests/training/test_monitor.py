"""Scores in the course of training: where they are kept, what they steer, and the thresholds."""

import copy
import csv
import io
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import cnnlab
from cnnlab import Model, Trainer
from cnnlab.formats import model_file
from cnnlab.formats.run_folder import read_history
from cnnlab.model.saved_data import load_with_split
from cnnlab.tasks import TASKS
from cnnlab.tasks.scores import best_threshold
from tests.running import command, scores

GENERATOR = np.random.default_rng(0)
X = GENERATOR.integers(256, size=(150, 2, 2, 3), dtype=np.uint8)
NOISY = X.mean(axis=(1, 2)) + GENERATOR.normal(0, 25, (150, 3))
TARGETS = {
    "classes": NOISY.argmax(axis=1),
    "tags": (NOISY > 160).astype(np.float32),
    "masks": X.argmax(axis=-1),
    "values": NOISY,
}
TRAIN, VALIDATION, TEST = slice(0, 60), slice(60, 110), slice(110, 150)


def layers(task):
    return [{"conv": 3}] if task == "masks" else ["flatten", {"dense": 3}]


def config(task, epochs=8, **train):
    splits = {"train": slice(TEST.start), "test": TEST}
    arrays = {"x": X, "y": TARGETS[task]}
    np.savez("set.npz", **{f"{k}_{s}": a[r] for k, a in arrays.items() for s, r in splits.items()})
    return {
        "backend": "numpy",
        "task": task,
        "loss": TASKS[task].default_loss,
        "data": {"name": "npz", "path": "set.npz", "validation": 0.45},
        "model": {"input": [2, 2, 3], "layers": layers(task)},
        "optimizer": {"name": "adam", "lr": 0.3},
        "train": {"epochs": epochs, "batch_size": 8, **train},
    }


def trainer(task, **options):
    model = Model(layers(task), (2, 2, 3), backend="numpy", task=task)
    return Trainer(model, {"name": "adam", "lr": 0.3}, 8, **options)


def fit(one, epochs=8):
    y = TARGETS[one.model.task]
    return one.fit(X[TRAIN], y[TRAIN], epochs, (X[VALIDATION], y[VALIDATION]))


def held_out_by(run):
    return load_with_split(run, {}, "validation").origins


def chosen_for(model, rows=VALIDATION):
    return list(map(best_threshold, TARGETS["tags"][rows].T > 0.5, model.predict(X[rows]).T))


@pytest.mark.parametrize(
    "task, title",
    [
        ("classes", "accuracy"),
        ("tags", "average precision"),
        ("masks", "mean IoU"),
        ("values", "R²"),
    ],
)
def test_a_run_stores_and_shows_the_kept_models_scores(task, title, capsys):
    Path("c.json").write_text(json.dumps(config(task)))
    trained = command(capsys, "train", "--config", "c.json", "--output", "run")
    result = json.loads(Path("run/result.json").read_text())
    model = cnnlab.load("run")
    kept = min(read_history(Path("run")), key=lambda row: row["validation_loss"])
    for split, rows in {"validation": held_out_by("run"), "test": TEST}.items():
        found = model.evaluate(X[rows], TARGETS[task][rows])
        assert found.keys() == {"loss", "accuracy", *TASKS[task].score_names}
        assert {name: result[f"{split}_{name}"] for name in found} == pytest.approx(found)
    assert all(kept[f"validation_{name}"] == result[f"validation_{name}"] for name in found)
    lines = [line for line in trained.err.splitlines() if line.startswith("epoch")]
    assert len(lines) == 8 and all(title in line.split("validation")[1] for line in lines)
    assert trained.out.count(title) == 2
    printed = json.loads(command(capsys, "evaluate", "run", "--json").out)
    assert {name: printed[name] for name in found} == pytest.approx(found)


def test_a_history_that_lacks_the_scores_resumes():
    whole = cnnlab.fit(config("values"), output="whole", quiet=True)
    cnnlab.fit(config("values", 7), output="run", quiet=True)
    last = model_file.read(Path("run/last.safetensors"))
    for row in last.training["history"]:
        del row["validation_r2"], row["validation_mae"], row["validation_rmse"]
    model_file.write(Path("run/last.safetensors"), last)
    run = cnnlab.fit(config("values"), output="run", resume=True, quiet=True)
    assert np.argmin(run.history["validation_loss"]) < 7
    assert scores([run.result]) == scores([whole.result])


def test_a_callbacks_column_stays_though_a_score_has_its_name():
    def log(trainer, row):
        row["validation_f1"] = row["validation_auc"] = "mine"

    run = cnnlab.fit(config("classes", 1, monitor="auc"), quiet=True, callbacks=[log])
    assert run.history[0]["validation_f1"] == "mine"
    assert 0 < run.history[0]["validation_auc"] <= 1


# ---- train.monitor ----


@pytest.mark.parametrize(
    "task, monitor, pick",
    [("classes", "f1", np.argmax), ("tags", "auc", np.argmax), ("values", "mae", np.argmin)],
)
def test_the_monitor_picks_the_model(task, monitor, pick):
    one = trainer(task, monitor=monitor)
    history = fit(one, 20)
    best = pick(history[f"validation_{monitor}"])
    found = one.model.evaluate(X[VALIDATION], TARGETS[task][VALIDATION])
    assert found["loss"] == pytest.approx(history[best]["validation_loss"])
    assert task == "values" or best not in (19, np.argmin(history["validation_loss"]))


def test_the_monitor_drives_patience_and_plateau_through_resuming(capsys):
    def settings(epochs):
        plateau = {"name": "plateau", "patience": 1, "factor": 0.5}
        return config("tags", epochs, monitor="auc", patience=4) | {"schedule": plateau}

    whole = cnnlab.fit(settings(60), output="whole")
    areas = whole.history["validation_auc"]
    best = int(np.argmax(areas)) + 1
    said = capsys.readouterr().err
    assert len(areas) == best + 4
    assert f"the validation AUC has not risen since epoch {best}" in said
    assert f"epoch {best}, which had the highest validation AUC" in said
    rates = np.array(whole.history["lr"])
    assert (rates[best:] / rates[best]).tolist() == [1, 1, 0.5, 0.5]

    cnnlab.fit(settings(best + 1), output="run", quiet=True)
    for _ in range(2):  # the second time, no epoch is left
        run = cnnlab.fit(settings(60), output="run", resume=True, quiet=True)
        assert scores([*run.history, run.result]) == scores([*whole.history, whole.result])
        assert (
            run.model.thresholds
            == whole.model.thresholds
            == chosen_for(run.model, held_out_by("run"))
        )
    row = cnnlab.compare("run").as_dict()["groups"][0]["runs"][0]
    assert row["validation_loss"] == whole.history[best - 1]["validation_loss"]


def test_a_monitor_that_cannot_work_is_refused_before_training():
    with pytest.raises(cnnlab.Error, match=r"no score 'r2'\. Choose from loss, accuracy, bal"):
        cnnlab.fit(config("classes", monitor="r2"), output="run")
    assert not Path("run").exists()
    one = trainer("classes", monitor="auc")
    y = TARGETS["classes"]
    with pytest.raises(cnnlab.Error, match="auc cannot be worked out from the 50 validation"):
        one.fit(X[TRAIN], y[TRAIN], validation=(X[VALIDATION], 0 * y[VALIDATION]))
    with pytest.raises(cnnlab.Error, match="validation AUC"):
        one.fit(X[TRAIN], y[TRAIN])
    assert one.steps == 0


# ---- Thresholds ----


@pytest.mark.parametrize("options", [{}, {"keep_best": True}, {"average": 0.8}])
def test_the_thresholds_are_those_of_the_weights_that_the_model_holds(options):
    one = trainer("tags", **options)
    assert one.model.thresholds == [0.5] * 3
    fit(one)
    assert one.model.thresholds == chosen_for(one.model) != [0.5] * 3
    one.step(X[:8], TARGETS["tags"][:8])
    assert one.model.thresholds == [0.5] * 3


def test_unknown_tags_count_for_no_score_and_no_threshold():
    y = TARGETS["tags"].copy()
    y[::2] = y[:, 2] = np.nan
    one = trainer("tags", monitor="f1")
    history = one.fit(X[TRAIN], y[TRAIN], 3, (X[VALIDATION], y[VALIDATION]))
    known = np.arange(150)[VALIDATION][1::2]
    assert one.model.thresholds == [*chosen_for(one.model, known)[:2], 0.5]
    assert max(history["validation_f1"]) == one.model.evaluate(X[known], y[known])["f1"]
    one.model.report(X, y, history=history)


def test_each_of_a_runs_files_has_its_own_thresholds(monkeypatch):
    monkeypatch.setattr("cnnlab.run.recorder.FIRST_EPOCHS", 0)  # so the best waits in memory
    monkeypatch.setattr("cnnlab.run.recorder.SECONDS_PER_ROW", 100)
    cnnlab.fit(config("tags"), output="run", quiet=True)
    best, last = (cnnlab.load(f"run/{name}.safetensors") for name in ("best", "last"))
    rows = held_out_by("run")
    assert chosen_for(best, rows) == best.thresholds != last.thresholds == chosen_for(last, rows)


def test_thresholds_travel_with_the_model_and_decide_its_answers(capsys):
    onnx = pytest.importorskip("onnx")
    model = trainer("tags").model
    model.classes = ["a", "b", "c"]
    zeros = 0 * model.state_dict()["dense1.weight"]
    model.load_state_dict({"dense1.weight": zeros, "dense1.bias": np.array([1, 0, -1.0])})
    model.thresholds = [0.75, 0.5, 0.25]  # against 0.73, 0.5 and 0.27
    model.save("m.safetensors")
    model.export("m.onnx")
    for other in cnnlab.load("m.safetensors"), pickle.loads(pickle.dumps(model)), copy.copy(model):
        assert other.thresholds == [0.75, 0.5, 0.25]
    metadata = {one.key: one.value for one in onnx.load("m.onnx").metadata_props}
    assert json.loads(metadata["thresholds"]) == [0.75, 0.5, 0.25]
    found = model.evaluate(X[:2], [[0, 0, 1], [0, 0, 1]])
    assert found["f1"] == found["accuracy"] == 1

    Image.fromarray(X[0]).save("photo.png")
    predict = capsys, "predict", "m.safetensors", "photo.png"
    assert json.loads(command(*predict, "--json").out)[0]["tags"] == ["c"]
    assert json.loads(command(*predict, "--json", "--threshold", 0.4).out)[0]["tags"] == ["a", "b"]
    assert command(*predict).out.split()[-3:] == ["c", "26.89%", "25.00%"]
    for wrong in "40", "high", "[0.1, 0.2]", ".nan":
        refused = command(*predict, "--threshold", wrong)
        assert refused.status == 2 and "--threshold" in refused.err
    with pytest.raises(cnnlab.Error, match="is for tags, but the model gives classes"):
        trainer("classes").model.thresholds = 0.3


@pytest.mark.parametrize(
    "task, column", [("tags", "probability_2"), ("values", "prediction_value 3")]
)
def test_evaluate_lists_each_output_of_each_sample(task, column, capsys):
    model = cnnlab.fit(config(task, 2), output="run", quiet=True).model
    rows = list(csv.DictReader(io.StringIO(command(capsys, "evaluate", "run", "--csv").out)))
    expected = model.predict(X[TEST])[[int(row["file"]) for row in rows], 2]
    np.testing.assert_allclose([float(row[column]) for row in rows], expected, rtol=1e-6)
    held_out = command(capsys, "evaluate", "run", "--split", "validation")
    assert ("flatters its F1" in held_out.err) == (task == "tags")
    assert ("value 3" in held_out.out) == (task == "values")
    Image.fromarray(X[0]).save("photo.png")
    assert ("value 3" in command(capsys, "predict", "run", "photo.png", "--json").out) == (
        task == "values"
    )


def test_other_weights_do_not_inherit_the_thresholds():
    model, other = (cnnlab.Model([{"dense": 2}], [2], task="tags", seed=seed) for seed in (0, 1))
    model.thresholds = [0.1, 0.2]
    model.load_state_dict(model.state_dict())
    assert model.thresholds == [0.1, 0.2]
    model.load_state_dict(other.state_dict())
    assert model.thresholds == [0.5, 0.5]
