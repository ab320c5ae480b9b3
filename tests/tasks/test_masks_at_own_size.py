"""Masks are scored and written at each image's own size, from one map or from tiles."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import cnnlab
from cnnlab.api.model import core_of
from cnnlab.data.images.reading import Fitting
from tests.devices import BACKENDS, use_backend
from tests.running import command

COLOURS = np.array([[20, 20, 20], [220, 30, 30], [30, 30, 220]], np.uint8)
SIZES = [(40, 52), (33, 20), (12, 9), (16, 16)]


def scene(seed, size):
    """Thin lines, which are lost when they are scaled down, and a box."""
    rng = np.random.default_rng(seed)
    mask = np.zeros(size, np.uint8)
    mask[size[0] // 2 :, : size[1] // 2] = 2
    mask[rng.choice(size[0], 3)] = 1
    photo = COLOURS[mask] + rng.integers(20, size=(*size, 3), dtype=np.uint8)
    mask[0, :3] = 255
    return photo, mask


def write_set():
    for first, split in enumerate(["train", "val", "test"]):
        for number, size in enumerate(SIZES):
            for side, pixels in zip(
                ["images", "masks"], scene(10 * first + number, size), strict=True
            ):
                Path(f"set/{split}/{side}").mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels).save(f"set/{split}/{side}/{number}.png")


def config(fit, **data):
    return {
        "backend": "numpy",
        "data": {"name": "masks", "path": "set", "fit": fit} | data,
        "model": {"input": [16, 16, 3], "layers": [{"conv": {"filters": 3, "kernel": 1}}]},
        "optimizer": {"name": "adam", "lr": 0.2},
        "train": {"epochs": 8, "batch_size": 4},
    }


def iou_of_files(split):
    true, made = (
        np.concatenate([np.ravel(Image.open(f"{folder}/{n}.png")) for n in range(len(SIZES))])
        for folder in (f"set/{split}/masks", "out")
    )
    true, made = true[true != 255], made[true != 255]
    return np.mean(
        [((true == k) & (made == k)).sum() / ((true == k) | (made == k)).sum() for k in range(3)]
    )


@pytest.mark.parametrize("fit", ["stretch", "pad", "crop", "tiles"])
def test_every_score_is_that_of_the_files_which_predict_writes(capsys, fit):
    write_set()
    run = cnnlab.fit(config(fit), output="run", quiet=True)
    for split, name in ("val", "validation"), ("test", "test"):
        list(cnnlab.predict_files(run.model, f"set/{split}/images", output="out"))
        told = json.loads(command(capsys, "evaluate", "run", "--split", name, "--json").out)
        assert told["mean_iou"] == pytest.approx(iou_of_files(split))
        assert run.result[f"{name}_mean_iou"] == pytest.approx(told["mean_iou"])
    assert told["mean_iou"] > 0.99 if fit == "tiles" else told["mean_iou"] < 0.9
    assert command(capsys, "evaluate", "run", "--csv").out.count("\n") == 1 + len(SIZES)


@pytest.mark.parametrize("backend", BACKENDS)
def test_tiles_learn_alike_on_every_backend_and_resume_to_the_same_bits(monkeypatch, backend):
    write_set()
    keys = config("tiles", augment={"flip": True, "crop": 0.5}) | {
        "train": {"epochs": 2, "batch_size": 8}
    }
    plain = cnnlab.fit(keys, {"fuse": False}, "plain", quiet=True).history
    keys["backend"] = use_backend(monkeypatch, backend)
    whole = cnnlab.fit(keys, output="whole", quiet=True).history
    cnnlab.fit(keys, {"train.epochs": 1}, "parts", quiet=True)
    parts = cnnlab.fit(keys, output="parts", resume=True, quiet=True).history
    for key in "loss", "validation_loss", "validation_mean_iou":
        assert [row[key] for row in parts] == [row[key] for row in whole]
        assert [row[key] for row in whole] == pytest.approx([row[key] for row in plain], rel=1e-3)


def test_arrays_go_by_tiles_as_files_do(capsys, reports):
    x, y = map(np.array, zip(*(scene(seed, (40, 52)) for seed in range(6)), strict=True))
    np.savez("set.npz", x_train=x[:4], y_train=y[:4], x_test=x[4:], y_test=y[4:])
    run = cnnlab.fit(config("tiles", name="npz", path="set.npz", validation=0.25), output="run")
    assert run.result["test_mean_iou"] == 1 and Path("run/figures/masks.png").exists()
    assert json.loads(command(capsys, "evaluate", "run", "--json").out)["mean_iou"] == 1
    assert run.model.evaluate(x, y)["mean_iou"] == 1
    # A 1×1 convolution gives a pixel the same answer in any tile.
    found = run.model.predict(x)
    np.testing.assert_allclose(
        found[:, 20:36, 30:46], run.model.predict(x[:, 20:36, 30:46]), atol=1e-5
    )
    with pytest.raises(cnnlab.Error, match="uint8 images and masks of their size"):
        run.model.evaluate(x, y[:, :20])
    with pytest.raises(cnnlab.Error, match="the model's input is 16×16×3"):
        cnnlab.Trainer(run.model, "adam").step(x, y)


@pytest.mark.parametrize("fit", ["stretch", "tiles"])
def test_an_8_bit_file_is_judged_by_the_score_that_evaluate_gives(capsys, fit):
    pytest.importorskip("onnxruntime")
    write_set()
    run = cnnlab.fit(config(fit), {"train.epochs": 1}, "run", quiet=True)
    done = command(capsys, "export", "run", "--output", "a.onnx", "--int8", "--accept-loss")
    assert f"mean IoU: float32 {run.result['test_mean_iou']:.2%}" in done.out


def test_an_inherited_crop_mode_holds_for_the_validation_split(capsys):
    write_set()
    model = cnnlab.fit(config("center"), {"train.epochs": 1}, "base", quiet=True).model
    core_of(model).preprocessing.images = Fitting("center", central_share=0.6)
    model.save("base.safetensors")
    run = cnnlab.fit(config("center"), {"model.weights": "base.safetensors"}, "run", quiet=True)
    told = json.loads(command(capsys, "evaluate", "run", "--split", "validation", "--json").out)
    assert told["loss"] == pytest.approx(run.result["validation_loss"])


def test_all_of_each_picture_counts_and_not_one_tile_of_it():
    x, y = map(np.array, zip(*(scene(seed, (40, 52)) for seed in range(4)), strict=True))
    y[:, :16, :16] = y[:, 12:28, 18:34] = 255
    for side, pictures in ("images", x), ("masks", y):
        Path("set", side).mkdir(parents=True)
        for number, pixels in enumerate(pictures):
            Image.fromarray(pixels).save(f"set/{side}/{number}.png")
    data = cnnlab.load_data("masks", path="set", input=(16, 16, 3), fit="tiles")
    np.testing.assert_array_equal(data.train.x, x)
    np.testing.assert_array_equal(data.train.y, y)

    keys = {"loss": {"name": "cross_entropy", "class_weights": "balanced"}, "train.epochs": 1}
    model = cnnlab.fit(config("tiles"), keys, "run", quiet=True).model
    counts = np.bincount(y.ravel())[:3]
    assert core_of(model).loss.class_weights == pytest.approx(counts.mean() / counts)
    assert max(cnnlab.Trainer(model, "adam").find_lr(x, y).losses) > 0
    keys = {"data.validation": 0.25, "train.monitor": "mean_iou", "train.epochs": 1}
    assert (
        cnnlab.fit(config("tiles"), keys, "watched", quiet=True).result["validation_mean_iou"] > 0
    )


def test_resuming_notices_a_changed_corner_of_a_mask():
    write_set()
    cnnlab.fit(config("tiles"), {"train.epochs": 1}, "run", quiet=True)
    mask = scene(0, SIZES[0])[1]
    mask[-1, -1] = 255
    Image.fromarray(mask).save("set/train/masks/0.png")
    with pytest.raises(cnnlab.Error, match="checksum"):
        cnnlab.fit(config("tiles"), output="run", resume=True, quiet=True)


def test_weights_that_have_learned_from_tiles_go_on_so():
    write_set()
    cnnlab.fit(config("tiles"), output="run", quiet=True)
    keys = {"model.weights": "run", "train.epochs": 1, "optimizer.lr": 1e-4}
    assert cnnlab.fit(config(None), keys, "on", quiet=True).result["test_mean_iou"] > 0.99
    assert cnnlab.fit(config("stretch"), keys, "off", quiet=True).result["test_mean_iou"] < 0.9


def test_large_arrays_hold_out_the_same_samples_when_they_are_scored_again(capsys):
    x, y = map(np.array, zip(*(scene(seed, (600, 16)) for seed in range(12)), strict=True))
    np.savez("set.npz", x_train=x[2:], y_train=y[2:], x_test=x[:2], y_test=y[:2])
    keys = config("tiles", name="npz", path="set.npz", validation=0.25)
    run = cnnlab.fit(keys, {"train.epochs": 1}, "run", quiet=True)
    told = json.loads(command(capsys, "evaluate", "run", "--split", "validation", "--json").out)
    assert told["loss"] == pytest.approx(run.result["validation_loss"])


def test_pictures_of_several_sizes_make_no_array_of_wholes():
    write_set()
    with pytest.raises(cnnlab.Error, match="own size, and these differ"):
        cnnlab.load_data("masks", path="set", input=(16, 16, 3), fit="tiles")


def test_tiles_are_refused_for_a_classifier():
    with pytest.raises(cnnlab.Error, match="tiles need a model that gives a mask"):
        cnnlab.fit("shapes", {"data.fit": "tiles", "data.limit": 8}, "run")


def test_predict_writes_palettes_and_overlays_and_replaces_only_its_own(capsys):
    write_set()
    cnnlab.fit(config("tiles"), output="run", quiet=True)
    Path("set/test/images/bad.png").write_text("no picture")
    words = "predict", "run", "set/test/images", "--output", "out", "--overlay"
    for _ in range(2):
        assert "Cannot read the image" in command(capsys, *words).err
    mask = Image.open("out/0.png")
    assert mask.mode == "P" and len(mask.convert("RGB").getcolors()) == 3
    halfway = (
        np.asarray(mask.convert("RGB")) / 2 + np.asarray(Image.open("set/test/images/0.png")) / 2
    )
    assert np.median(np.abs(np.asarray(Image.open("out/0_overlay.jpg")) - halfway)) < 5
    Image.new("RGB", (4, 4)).save("out/1_overlay.jpg")
    assert "1_overlay.jpg: is there already" in command(capsys, *words).err
