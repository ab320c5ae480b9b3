import csv
import json
import os
import stat
from pathlib import Path

import numpy as np
import pytest

import cnnlab
from cnnlab import Error
from cnnlab.training.checkpoint import Snapshot
from tests.running import TINY, assert_same_bits, scores, tinted, write_tiny


@pytest.fixture
def config(tmp_path):
    return write_tiny(tmp_path)


def test_a_runs_folder(config):
    run = cnnlab.fit(config)
    assert run.folder == Path("runs/tiny")
    names = {file.name for file in run.folder.iterdir()}
    assert names == {"config.yaml", "metrics.csv", "result.json", "last.safetensors"}
    assert json.loads((run.folder / "result.json").read_text()) == run.result
    assert run.result["test_accuracy"] > 0.9
    assert (run.result["epochs"], run.result["backend"], run.result["precision"]) == (
        3,
        "numpy",
        "fp32",
    )
    assert run.result["images_per_second"] == pytest.approx(270 / run.result["train_seconds"])
    rows = csv.DictReader((run.folder / "metrics.csv").read_text().splitlines())
    assert [{key: float(value) for key, value in row.items()} for row in rows] == run.history
    tested = cnnlab.load(run.folder, backend="numpy").evaluate(*tinted(31, seed=1))
    assert tested == {name: run.result[f"test_{name}"] for name in tested} and "auc" in tested


def test_the_saved_config_repeats_the_run_in_a_new_folder(config):
    first = cnnlab.fit(config, {"seed": 5, "optimizer.lr": 3e-3})
    second = cnnlab.fit(first.folder / "config.yaml")
    assert second.folder == Path("runs/tiny-2")
    assert_same_bits(first.model.state_dict(), second.model.state_dict())


def test_an_earlier_run_is_never_overwritten(config):
    cnnlab.fit(config, output="out")
    before = {file: file.read_bytes() for file in Path("out").iterdir()}
    with pytest.raises(Error, match="never overwritten"):
        cnnlab.fit(config, output="out")
    with pytest.raises(Error, match=r"has optimizer\.lr = 0\.01, not 0\.5"):
        cnnlab.fit(config, {"optimizer.lr": 0.5}, "out", resume=True)
    with pytest.raises(Error, match=r"model\.layers\.0\.conv\.filters = 4, not 5"):
        cnnlab.fit(config, {"model.layers.0": {"conv": 5}}, "out", resume=True)
    with pytest.raises(Error, match="3 epochs already"):
        cnnlab.fit(config, {"train.epochs": 2}, "out", resume=True)
    assert {file: file.read_bytes() for file in Path("out").iterdir()} == before


@pytest.mark.parametrize("saves_before_the_crash", [0, 1, 2])
@pytest.mark.parametrize("optimizer", ["adam", {"name": "sgd", "lr": 0.01, "momentum": 0.9}])
def test_a_resumed_run_equals_an_unbroken_one(
    config, monkeypatch, saves_before_the_crash, optimizer
):
    overrides = {"optimizer": optimizer, "data.validation": 0.2}
    unbroken, save = cnnlab.fit(config, overrides), Snapshot.checkpoint

    def crash(snapshot, settings):
        if len(snapshot.history) > saves_before_the_crash:
            raise KeyboardInterrupt
        return save(snapshot, settings)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Snapshot, "checkpoint", crash)
        cnnlab.fit(config, overrides, "out", resume=True)
    resumed = cnnlab.fit(config, overrides, "out", resume=True)
    assert_same_bits(resumed.model.state_dict(), unbroken.model.state_dict())
    assert scores(resumed.history) == scores(unbroken.history)


def test_a_run_resumes_on_data_that_has_moved_but_not_on_data_that_has_changed(config, tmp_path):
    cnnlab.fit(config, output="out")
    Path("tiny.npz").rename("moved.npz")
    cnnlab.fit(config, {"data.path": "moved.npz", "train.epochs": 4}, "out", resume=True)
    write_tiny(tmp_path, x_train=tinted(90, seed=9)[0])
    with pytest.raises(Error, match="the data has changed"):
        cnnlab.fit(config, {"train.epochs": 5}, "out", resume=True)


def test_resuming_spares_a_users_own_config_but_not_an_empty_one(config):
    Path("config.yaml").write_text(TINY)
    with pytest.raises(Error, match="never overwritten"):
        cnnlab.fit("config.yaml", output=".", resume=True)
    assert Path("config.yaml").read_text() == TINY
    Path("config.yaml").write_text("")
    assert cnnlab.fit(config, output=".", resume=True).result["epochs"] == 3


@pytest.mark.skipif(os.name != "posix", reason="only there can a folder be locked")
def test_a_second_run_cannot_resume_into_a_live_one(config, monkeypatch):
    save, refusals = Snapshot.checkpoint, []

    def save_and_intrude(*arguments):
        with pytest.raises(Error, match="another run is writing") as refusal:
            cnnlab.fit(config, output="out", resume=True)
        refusals.append(refusal)
        return save(*arguments)

    monkeypatch.setattr(Snapshot, "checkpoint", save_and_intrude)
    cnnlab.fit(config, output="out")
    assert len(refusals) == 3


def test_naming_the_labels_drops_no_test_sample(tmp_path):
    config = write_tiny(tmp_path, y_test=np.arange(31) % 4)
    with pytest.raises(Error, match="test labels include 3"):
        cnnlab.fit(config, {"data.classes": ["a", "b", "c"]})


def test_a_finished_run_can_be_resumed_or_extended(config):
    first = cnnlab.fit(config, output="out")
    assert cnnlab.fit(config, output="out", resume=True).result == first.result
    longer = cnnlab.fit(config, {"train.epochs": 5}, "out", resume=True)
    assert longer.history[:3] == first.history
    assert longer.result["epochs"] == 5


def test_validation_picks_the_best_model(tmp_path):
    # With random labels the model can only overfit, so its last epoch is not its best.
    config = write_tiny(tmp_path, y_train=np.random.default_rng(0).integers(3, size=90))
    overrides = {
        "data.validation": 0.5,
        "data.augment": None,
        "train.patience": 3,
        "train.epochs": 60,
    }
    run = cnnlab.fit(config, overrides)
    losses = [row["validation_loss"] for row in run.history]
    assert len(losses) == np.argmin(losses) + 1 + 3 < 60
    best, last = (cnnlab.load(run.folder / f"{name}.safetensors") for name in ("best", "last"))
    assert_same_bits(cnnlab.load(run.folder).state_dict(), best.state_dict())
    assert_same_bits(run.model.state_dict(), best.state_dict())
    assert (best.state_dict()["dense1.bias"] != last.state_dict()["dense1.bias"]).any()


@pytest.mark.parametrize("normalize", [True, False, {"mean": [0.5], "std": [0.1, 0.2, 0.3]}])
def test_the_model_carries_its_normalisation(config, normalize):
    model = cnnlab.load(cnnlab.fit(config, {"data.normalize": normalize}).folder, backend="numpy")
    pixels, mean, std = tinted(90)[0] / 255, 0, 1
    if normalize is True:
        mean, std = pixels.mean(axis=(0, 1, 2)), pixels.std(axis=(0, 1, 2))
    elif normalize:
        mean, std = np.array(normalize["mean"]), np.array(normalize["std"])
    powers = np.exp(model.forward((pixels - mean) / std))
    expected = powers / powers.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(model.predict(tinted(90)[0]), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("old", "new", "arrays", "message"),
    [
        ("dense: 3", "dense: 10", {}, r"yaml:16: .*dense1 gives 10 outputs.*3 classes"),
        ("dense: 3", "dense: 2", {}, r"yaml:16: .*dense1 gives 2 outputs.*3 classes"),
        ("[6, 6, 3]", "[8, 8, 3]", {}, r"yaml:8: .*takes 8×8×3.*is 6×6×3"),
        ("dense: 3", "dense: 3\n    - sigmoid", {}, r"yaml:17: .*goes with softmax"),
        ("epochs: 3", "patience: 3", {}, r"yaml:19: .*no validation set"),
        ("tiny.npz", "other.npz", {}, "other.npz"),
        ("", "", {"y_train": np.arange(90) % 3 + 1, "y_test": np.arange(31) % 3 + 1}, "Subtract 1"),
        (
            "",
            "",
            {"x_train": np.zeros((90, 6, 6, 3)), "x_test": np.full((31, 6, 6, 3), np.nan)},
            r"tiny\.npz: x_test has NaN",
        ),
    ],
)
def test_data_that_does_not_fit_is_refused_and_leaves_no_folder(
    tmp_path, old, new, arrays, message
):
    with pytest.raises(Error, match=message):
        cnnlab.fit(write_tiny(tmp_path, TINY.replace(old, new), **arrays))
    assert not Path("runs").exists()


def test_a_full_disk_leaves_the_last_checkpoint_whole(config, monkeypatch):
    run = cnnlab.fit(config, output="out")

    def full(descriptor):
        status = os.fstat(descriptor)
        if stat.S_ISREG(status.st_mode) and status.st_size > 3000:  # the config still fits
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(Error, match=r"last\.safetensors: cannot be written: No space"):
        cnnlab.fit(config, {"train.epochs": 4}, "out", resume=True)
    assert_same_bits(cnnlab.load("out").state_dict(), run.model.state_dict())
    assert not list(Path("out").glob(".*"))


def test_regression_from_a_dict(tmp_path):
    x = np.linspace(-1, 1, 50)
    np.savez("line.npz", x_train=x, y_train=3 * x + 1, x_test=x, y_test=3 * x + 1)
    run = cnnlab.fit(
        {
            "data": {"name": "npz", "path": "line.npz"},
            "model": {"input": [1], "layers": [{"dense": 1}]},
            "loss": "quadratic",
            "optimizer": {"name": "sgd", "lr": 0.5},
            "train": {"epochs": 40, "batch_size": "full"},
        }
    )
    assert run.result["test_accuracy"] is None
    assert run.model.predict([2.0]).item() == pytest.approx(7, abs=1e-4)


def test_cnn4_learns_the_real_cifar10(real_cifar10, monkeypatch):
    monkeypatch.setenv("CNNLAB_DATA", str(real_cifar10))
    run = cnnlab.fit("cnn4", {"data.limit": 1500, "train.epochs": 3, "train.batch_size": 32})
    assert run.model.classes == ["bird", "cat", "dog", "ship"]
    assert run.result["test_accuracy"] > 0.5


def test_tensorboard_gets_each_epochs_figures(config):
    from tensorboardX.proto.event_pb2 import Event

    run = cnnlab.fit(config, {"tensorboard": True})
    (log,) = (run.folder / "tensorboard").iterdir()
    content, losses = log.read_bytes(), {}
    while content:  # a record is its length, a checksum, an event and another checksum
        end = 12 + int.from_bytes(content[:8], "little")
        event, content = Event.FromString(content[12:end]), content[end + 4 :]
        for value in event.summary.value:
            if value.tag == "loss":
                losses[event.step] = value.simple_value
    assert losses == pytest.approx({row["epoch"]: row["loss"] for row in run.history})


def nested_residuals(depth):
    return ["relu"] if depth == 0 else [{"residual": nested_residuals(depth - 1)}]


@pytest.mark.parametrize(
    ("layers", "problem"),
    [
        (nested_residuals(16), "nests deeper than 50"),
        ([{"relu": {"name": "x" * 300_000}}], "256 KiB"),
    ],
)
def test_a_run_whose_saved_config_would_not_open_does_not_start(layers, problem):
    overrides = {"model.layers": [*layers, "flatten", {"dense": 4}], "data.limit": 8}
    with pytest.raises(cnnlab.Error, match=f"the run's config.yaml.*{problem}"):
        cnnlab.fit("shapes", overrides, "run")
    assert not Path("run").exists()


def test_a_dict_that_holds_itself_is_refused():
    layers = []
    layers.append({"residual": layers})
    with pytest.raises(cnnlab.Error, match="holds itself"):
        cnnlab.fit({"model": {"input": [8, 8, 3], "layers": layers}})
