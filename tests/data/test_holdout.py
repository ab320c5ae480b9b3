"""A model is never scored on what it was trained on."""

import csv
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

import cnnlab
from cnnlab.data.dataset import Dataset, Split
from cnnlab.data.holdout import digests, hold_out
from cnnlab.support.randomness import random_bits, stream_key
from tests.data.loading import source
from tests.running import command, tinted, write_tiny

X, Y = tinted(300)
MODEL = {"input": [6, 6, 3], "layers": ["flatten", {"dense": 3}]}


def contents(x):
    return {np.asarray(sample).tobytes() for sample in x}


def held(x, y, share=0.2, seed=0):
    return contents(hold_out(Split(x, y), share, seed, True)[1].x)


def save(folder, rows):
    for row in rows:
        Path(folder, str(Y[row])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(X[row]).save(f"{folder}/{Y[row]}/{row}.png")


def train(output="run", overrides=None, **data):
    data = {"name": "folder", "path": "photos"} | data
    config = {"backend": "numpy", "data": data, "model": MODEL, "train": {"epochs": 1}}
    return cnnlab.fit(config, overrides, output, quiet=True)


def scored(capsys, *words):
    """The rows of X that `evaluate` scores."""
    outcome = command(capsys, "evaluate", *words, "--csv")
    assert outcome.status == 0, outcome.err
    return sorted(int(Path(row["file"]).stem) for row in csv.DictReader(io.StringIO(outcome.out)))


# ---- The rule ----


def test_a_digest_is_its_formula_and_sees_every_byte():
    halves = random_bits(stream_key(0, "digest"), np.arange(4)).tolist()
    keys = [halves[0] + (halves[1] << 32), halves[2] + (halves[3] << 32)]
    x = np.uint8([[1, 2, 3, 4, 5]])
    assert digests(x).tolist() == [(keys[0] * 0x04030201 + keys[1] * 5) % 2**64]
    assert len(set(digests(np.vstack([np.eye(999), 128 * np.eye(999)]).astype(np.uint8)))) == 1998


def test_pixels_have_one_digest_in_any_type_and_other_values_keep_theirs_apart():
    for same in X / 255, X / np.float32(255), X.astype(float), X.astype(int), np.asfortranarray(X):
        np.testing.assert_array_equal(digests(same), digests(X))
    for values in X * 1e-9, X + 0.25, X - 300.0, X * 256.0:
        assert len({*digests(values), *digests(X)}) == 2 * len(X)


def test_the_order_does_not_matter_and_the_seed_does():
    order = np.random.default_rng(0).permutation(len(X))
    assert held(X[order], Y[order]) == held(X, Y) == held(X, np.eye(3)[Y])
    assert len(held(X, Y) & held(X, Y, seed=1)) < 25  # 12 of the 60 by chance


def test_new_samples_move_few_old_ones():
    before = held(X[:291], Y[:291])
    assert len(before ^ (held(X, Y) & contents(X[:291]))) <= 9


def test_copies_stay_together_even_across_classes():
    rows = np.repeat(np.arange(60), 1 + np.arange(60) % 4)
    y = np.where(np.arange(len(rows)) % 10, Y[rows], 0)
    for seed in range(5):
        train, validation = hold_out(Split(X[rows], y), 0.2, seed, True)
        assert not contents(train.x) & contents(validation.x)
        assert len(contents(validation.x)) == 12


def test_a_class_of_one_image_keeps_it_and_a_blank_does_not_swamp_the_split():
    rows = np.r_[np.arange(40), [40] * 2, [41] * 40]
    y = np.r_[np.arange(40) % 2, [2] * 2, [0] * 40]
    for seed in range(10):
        assert not held(X[rows], y, 0.5, seed) & contents(X[40:42])
    with pytest.raises(cnnlab.Error, match="only 2 different"):
        held(X[[0, 1] * 10], Y[[0, 1] * 10])


def test_short_vectors_are_not_copies():
    x = np.tile([[0, 0], [0, 1], [1, 0], [1, 1]], (25, 1))
    y = x[:, 0] ^ x[:, 1]
    train, validation = hold_out(Split(x, y), 0.2, 0, True)
    assert np.bincount(validation.y).tolist() == [10, 10] and len(contents(train.x)) == 4
    np.savez("xor.npz", x_train=x, y_train=y, x_test=x[:4], y_test=y[:4])
    assert len(cnnlab.load_data("npz", path="xor.npz").test.x) == 4
    long = np.repeat(x, 32, axis=1)
    np.savez("long.npz", x_train=long, y_train=y, x_test=long[:4], y_test=y[:4])
    assert cnnlab.load_data("npz", path="long.npz").test is None


def test_every_road_holds_out_the_same_pixels(capsys):
    save("photos", range(60))
    train(validation=0.2)
    rows = scored(capsys, "run", "--split", "validation")
    assert contents(X[rows]) == held(X[:60], Y[:60])
    np.savez("d.npz", x_train=X[:60] / 255, y_train=Y[:60], x_test=X[60:] / 255, y_test=Y[60:])
    data = cnnlab.load_data("npz", path="d.npz", validation=0.2)
    np.testing.assert_array_equal(data.validation.x, X[rows] / 255)


# ---- Copies in the splits that are given ----


def test_copies_are_left_out_of_each_score_and_counted(capsys, reports):
    save("photos/train", range(12))
    save("photos/val", range(10, 18))
    save("photos/test", [0, 1, 2, *range(17, 24)])
    run = train()
    assert (run.result["validation_copies"], run.result["test_copies"]) == (2, 4)
    assert run.result["test_loss"] == pytest.approx(run.model.evaluate(X[18:24], Y[18:24])["loss"])
    loss = run.model.evaluate(X[12:18], Y[12:18])["loss"]
    assert run.history[0]["validation_loss"] == pytest.approx(loss)
    page = Path("run/report.html").read_text("utf-8")
    assert "test score: 4 samples" in page and "validation score: 2 samples" in page
    assert scored(capsys, "run") == list(range(18, 24))
    assert scored(capsys, "run", "--split", "validation") == list(range(12, 18))
    assert scored(capsys, "run", "--split", "train") == list(range(12))
    run.model.save("shared.safetensors")
    assert scored(capsys, "shared.safetensors", "--set", "data.path=photos") == list(range(18, 24))


def test_a_split_of_nothing_but_copies_has_no_score(capsys):
    save("photos/train", range(12))
    save("photos/val", range(12, 18))
    shutil.copytree("photos/val", "photos/test")
    assert train().result["test_loss"] is None
    assert "all 6 test samples are copies of validation" in capsys.readouterr().err
    assert "--split train" in command(capsys, "evaluate", "run").err
    shutil.rmtree("photos/val")
    save("photos/val", range(6))
    assert "validation_loss" not in train("second").history[0]
    assert "validation_loss" in train("third", validation=0.25).history[0]


def test_only_the_samples_within_the_limit_were_trained_on():
    np.savez("d.npz", x_train=X[:30], y_train=Y[:30], x_test=X[:12][::-1], y_test=Y[:12][::-1])
    data = cnnlab.load_data("npz", path="d.npz", limit=12)
    assert contents(data.test.x) == contents(X[:12]) - contents(data.train.x)


def test_a_trainer_leaves_copies_out_of_its_pair():
    model = cnnlab.Model(MODEL["layers"], MODEL["input"], backend="numpy")
    history = cnnlab.Trainer(model, "adam").fit(X[:30], Y[:30], validation=(X[20:40], Y[20:40]))
    loss = model.evaluate(X[30:40], Y[30:40])["loss"]
    assert history[0]["validation_loss"] == pytest.approx(loss)


# ---- What a run remembers ----


def test_other_data_is_scored_without_what_the_model_learned_from(capsys):
    save("photos", range(12))
    save("more", range(9, 18))
    run = train()
    assert "--split train" in command(capsys, "evaluate", "run", "--set", "data.path=photos").err
    shutil.rmtree("photos")
    assert scored(capsys, "run", "--set", "data.path=more") == list(range(12, 18))
    for model in run.model, cnnlab.load("run"):
        scores = cnnlab.evaluate_folder(model, "more")
        assert (scores["samples"], scores["copies"]) == (6, 3)
    save("photos", range(30, 42))
    train("later", {"model.weights": "run"}, validation=0.25)
    assert scored(capsys, "later", "--set", "data.path=more") == list(range(12, 18))
    cnnlab.load("later").save("shared.safetensors")
    for file in "shared.safetensors", "later/best.safetensors":
        assert load_file(file).keys() == run.model.state_dict().keys()


def test_a_validation_split_of_changed_data_has_nothing_that_was_trained_on(capsys):
    save("photos", range(30))
    train(validation=0.2)
    before = scored(capsys, "run", "--split", "validation")
    wider = "--set", "data.validation=0.5"
    assert scored(capsys, "run", "--split", "validation", *wider) == before


def test_a_run_that_goes_on_from_another_holds_out_the_same_whatever_its_seed(capsys):
    save("photos", range(30))
    train(validation=0.2)
    first = scored(capsys, "run", "--split", "validation")
    later = {"model.weights": "run", "seed": 1}
    train("later", later, validation=0.2)
    cnnlab.fit("later/config.yaml", {"train.epochs": 2}, "later", resume=True, quiet=True)
    train("third", {"model.weights": "later", "seed": 2}, validation=0.2)
    assert "flatters" not in capsys.readouterr().err
    assert scored(capsys, "third", "--split", "validation") == first
    cnnlab.load("later").save("shared.safetensors")
    words = "--split", "validation", "--set", "data.path=photos"
    assert scored(capsys, "shared.safetensors", *words) == first
    train("wider", later, validation=0.5)
    assert "trained on 9 of the 15 validation samples" in capsys.readouterr().err

    save("other", range(30, 60))
    train("fresh", {"seed": 1}, path="other", validation=0.2)
    train("tuned", later, path="other", validation=0.2)
    own = scored(capsys, "fresh", "--split", "validation")
    assert scored(capsys, "tuned", "--split", "validation") == own


def test_a_run_that_goes_on_from_another_reads_the_same_images_as_that_did():
    for row in range(6):
        Path(f"photos/{row % 2}").mkdir(parents=True, exist_ok=True)
        dim = X[row, :, :, 0].astype(np.uint16)
        Image.fromarray(dim).save(f"photos/{row % 2}/{row}.png")
    two = {"model.layers": ["flatten", {"dense": 2}]}
    train(overrides=two, white_level=4095)
    train("later", two | {"model.weights": "run"})
    assert "white_level: 4095" in Path("later/config.yaml").read_text()


def as_stored_without_digests(monkeypatch, **data):
    with monkeypatch.context() as patch:
        patch.setattr("cnnlab.formats.model_file.SEEN", ["other/training", "other/validation"])
        return train(**data)


@pytest.mark.parametrize("folder", ["photos", "photos/train"])
def test_a_run_without_digests_knows_its_training_folder_by_its_path(capsys, monkeypatch, folder):
    save(folder, range(12))
    save("more", range(12, 18))
    as_stored_without_digests(monkeypatch)
    outcome = command(capsys, "evaluate", "run", "--set", f"data.path={folder}")
    assert outcome.status == 2 and "was trained on" in outcome.err
    with pytest.raises(cnnlab.Error, match="was trained on"):
        cnnlab.evaluate_folder(cnnlab.load("run"), folder)
    assert scored(capsys, "run", "--set", "data.path=more") == list(range(12, 18))


def test_a_stored_run_keeps_its_split(capsys):
    shutil.copytree(Path(__file__).parents[1] / "formats/3", "run")
    words = "evaluate", "run", "--split", "validation", "--csv", "--set", "data.path=run/tiny.npz"
    before = command(capsys, *words)
    assert before.status == 0 and "warning" not in before.err  # its fingerprints are the same
    cnnlab.fit("run/config.yaml", {"train.epochs": 3}, "run", resume=True, quiet=True)
    cnnlab.fit("run/config.yaml", {"train.epochs": 4}, "run", resume=True, quiet=True)
    after = command(capsys, *words)
    rows = [{line.partition(",")[0] for line in one.out.splitlines()} for one in (before, after)]
    assert rows[0] == rows[1]


def test_a_run_that_goes_on_from_a_stored_run_keeps_its_split(capsys):
    shutil.copytree(Path(__file__).parents[1] / "formats/3", "run")
    cnnlab.fit("run/config.yaml", {"train.epochs": 3}, "run", resume=True, quiet=True)
    cnnlab.fit("run/config.yaml", {"model.weights": "run", "seed": 5}, "later", quiet=True)
    words = "--split", "validation", "--csv", "--set", "data.path=run/tiny.npz"
    each = [command(capsys, "evaluate", run, *words).out.splitlines() for run in ("run", "later")]
    first, later = ({line.partition(",")[0] for line in lines} for lines in each)
    assert first == later and len(first) > 1


def test_a_stored_run_protects_only_named_classes_and_keeps_its_val_whole():
    split = Split(X[:6], np.array([0, 0, 0, 0, 1, 2]))
    data = source("npz", validation=0.8)
    assert len(data.divide(Dataset(split, None), 0, True, "position").train.y) == 1
    named = Dataset(split, None, classes=list("abc"))
    assert sorted(data.divide(named, 0, True, "position").train.y) == [0, 1, 2]
    assert data.divide(Dataset(split, None, split), 0, True, "position").validation is split


# ---- New data ----


def test_another_table_has_its_own_images(capsys):
    for split, rows in ("a", range(6)), ("b", range(6, 12)):
        Path(split, "images").mkdir(parents=True)
        for number, row in enumerate(rows):
            Image.fromarray(X[row]).save(f"{split}/images/{number}.png")
        Path(split, "t.csv").write_text("".join(f"{n}.png,{Y[n]}\n" for n in range(6)))
    table = {"name": "table", "path": "a/t.csv", "images": "a/images"}
    model = train(**table).model
    outcome = command(capsys, "evaluate", "run", "--set", "data.path=b/t.csv", "--json")
    loss = model.evaluate(X[6:12], Y[6:12])["loss"]
    assert json.loads(outcome.out)["loss"] == pytest.approx(loss)
    train("second", {"data.path": "b/t.csv"}, **table)
    assert "b/images/" in command(capsys, "evaluate", "second", "--split", "train", "--csv").out


def test_a_sweep_counts_a_run_as_done_only_with_its_report_and_todays_data(capsys, reports):
    config = write_tiny(Path())
    words = "sweep", "--config", config, "--vary", "seed=0", "--output", "out"
    command(capsys, *words)
    Path("out/seed=0/report.html").unlink()
    assert "is done" not in command(capsys, *words).err and Path("out/seed=0/report.html").exists()
    write_tiny(Path(), y_test=(Y[:31] + 1) % 3)
    result = Path("out/seed=0/result.json").read_text()
    assert command(capsys, *words).status == 0
    assert Path("out/seed=0/result.json").read_text() != result
    write_tiny(Path(), y_train=(Y[:90] + 1) % 3)
    outcome = command(capsys, *words)
    assert outcome.status == 1 and "the data has changed" in outcome.err


@pytest.mark.parametrize("change", [{"model.input": [12, 12, 3]}, {"data.fit": "pad"}])
def test_a_run_that_goes_on_at_another_size_holds_out_the_same_photos(capsys, change):
    photos = np.random.default_rng(0).integers(256, size=(40, 20, 30, 3), dtype=np.uint8)
    for number, photo in enumerate(photos):
        Path(f"photos/{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(photo).save(f"photos/{number % 2}/{number}.png")
    config = {
        "data": {"name": "folder", "path": "photos", "validation": 0.25},
        "model": {"input": [8, 8, 3], "layers": [{"conv": 2}, "global_avgpool", {"dense": 2}]},
        "train": {"epochs": 1},
    }
    cnnlab.fit(config, output="first", quiet=True)
    cnnlab.fit(config, change | {"model.weights": "first"}, "second", quiet=True)
    cnnlab.fit("second/config.yaml", {"train.epochs": 2}, "second", resume=True, quiet=True)
    cnnlab.fit(config, {"model.weights": "second", "model.input": [6, 6, 3]}, "third", quiet=True)
    held = []
    for run in "first", "second", "third":
        rows = command(capsys, "evaluate", run, "--split", "validation", "--csv").out.splitlines()
        held.append({row.split(",")[0] for row in rows[1:]})
    assert len(held[0]) == 10 and held[0] == held[1] == held[2]
