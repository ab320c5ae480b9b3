"""Masks in folders and npz files, and those that `predict` writes."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import cnnlab
from cnnlab.data.images import mask_files, reading
from tests.running import command, write_tiny

MASK = np.kron([[0, 1, 2], [2, 0, 1]], np.ones((6, 6))).astype(np.uint8)  # 12×18
NETWORK = {"model.layers": [{"conv": {"filters": 3, "kernel": 1}}], "optimizer.lr": 0.3}


def save(name, picture, **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture).save(name, **options)


def pair(mask=MASK, image="set/images/a.png", name="set/masks/a.png", level=255):
    save(image, (level * np.eye(3, dtype=np.uint8))[MASK])
    save(name, mask)


def read(**keys):
    return cnnlab.load_data("masks", path="set", input=(6, 6, 3), **keys)


def with_palette(mask):
    picture = Image.fromarray(mask).convert("P")
    picture.putpalette([9, 9, 9, 200, 0, 0, 0, 200, 0])
    return picture


@pytest.mark.parametrize(
    "form", [np.asarray, with_palette, np.uint16, lambda m: np.dstack([m] * 3)]
)
def test_class_numbers_in_any_mode(form):
    pair(form(MASK), "set/images/a.jpg", "set/masks/a_mask.png")
    np.testing.assert_array_equal(read().train.y, [MASK[::2, ::3]])


@pytest.mark.parametrize("form", [lambda m: m * np.uint8(255), np.asarray])
def test_black_and_white_is_two_classes_and_padding_is_neither(form):
    pair(form(MASK == 1))
    (found,) = read(fit="pad").train.y
    assert (found[[0, 5]] == 255).all()
    np.testing.assert_array_equal(found[1:5], MASK[::3, ::3] == 1)


def test_a_palette_that_only_stores_grey():
    white = (MASK == 1) * np.uint8(255)
    pair(Image.fromarray(white).quantize(2))
    pair(white, "set/images/b.png", "set/masks/b.gif")
    pair(MASK == 1, "set/images/c.png", "set/masks/c_Mask.PNG")
    np.testing.assert_array_equal(read().train.y, [MASK[::2, ::3] == 1] * 3)
    pair(MASK, "set/images/c.png", "set/masks/c_Mask.PNG")
    with pytest.raises(cnnlab.Error, match=r"Most masks hold only 0 and 255, but .*c_Mask"):
        read()


def test_no_pair_is_left_out_for_its_folders_name():
    for folder in "train_01", "bus_01":
        pair(MASK, f"set/images/{folder}/a.png", f"set/masks/{folder}/a.png")
    assert len(read().train.y) == 2
    pair(MASK, "set/images/test/a.png", "set/masks/test/a.png")
    with pytest.raises(cnnlab.Error, match=r"bus_01.* is not in train, val or test"):
        read()


@pytest.mark.parametrize("layout", ["set/{split}/{kind}/a.png", "set/{kind}/{split}/a.png"])
def test_splits(layout):
    for level, split in enumerate(["train", "val", "test"]):
        pair(MASK, *(layout.format(split=split, kind=kind) for kind in ("images", "masks")), level)
    assert all(len(split.y) == 1 for split in (read().train, read().validation, read().test))


def test_a_photo_is_upright_before_it_meets_its_mask():
    pair()
    (exif := Image.Exif())[274] = 6
    Path("set/images/a.png").unlink()
    save(
        "set/images/a.jpg", np.rot90(np.eye(3, dtype=np.uint8)[MASK] * 255), exif=exif, quality=100
    )
    x, y = read().train
    np.testing.assert_array_equal(x.argmax(-1), y)


@given(*[st.integers(8, 40)] * 4, st.sampled_from(["crop", "pad", "stretch"]))
def test_a_mask_is_fitted_as_its_image_is(height, width, high, wide, fit):
    """Each pixel holds 5 times its row, so a mask may be half a row from the blended image."""
    ramp, how = np.indices((height, width))[0].astype(np.uint8) * 5 + 10, reading.Fitting(fit)
    image = np.asarray(reading._fitted(Image.fromarray(ramp), wide, high, how), float)
    mask, box = mask_files.fitted(ramp, (high, wide), how)
    assert np.abs(mask - image)[box].max() <= 4 and ((mask == 255) == (image == 0)).all()


def train(**keys):
    keys = NETWORK | {"data": {"name": "masks", "path": "set"}, "train.epochs": 12} | keys
    return cnnlab.fit(write_tiny(Path()), keys, "run")


@pytest.mark.parametrize(
    ("name", "mask", "message"),
    [
        ("b.png", MASK[:9], r"b\.png is 18×9, but its image is 18×12"),
        ("b.png", np.pad([[7]], [(0, 11), (0, 17)]).astype("u1"), r"b\.png has pixels of value 7"),
        ("b.png", np.eye(3, dtype="u1")[MASK], "is in colour"),
        ("b.jpg", MASK, "is a JPEG"),
        ("b.webp", MASK, "is a JPEG or the like"),
        ("c.png", MASK, r"b\.png has no mask.\n.*c\.png has no image"),
    ],
)
def test_a_wrong_mask_is_named_before_training(name, mask, message):
    pair()
    pair(mask, "set/images/b.png", f"set/masks/{name}")
    with pytest.raises(cnnlab.Error, match=message):
        train()
    assert not Path("run").exists()


def test_from_training_to_written_masks(capsys, reports):
    for split, level in ("train", 255), ("test", 250):
        pair(MASK, f"set/{split}/images/a.png", f"set/{split}/masks/a.png", level)
    run = train(**{"data.classes": ["r", "g", "b"], "data.fit": "crop"})
    assert Path("run/figures/masks.png").exists()
    scores = json.loads(command(capsys, "evaluate", "run", "--json").out)
    for words in ["evaluate", "run"], ["evaluate", "run", "--csv"], ["report", "run"]:
        assert command(capsys, *words).status == 0
    photo = "set/test/images/a.png"
    assert command(capsys, "visualize", "run", photo, "--output", "maps").status == 0

    assert "--output" in command(capsys, "predict", "run", photo).err
    for _ in range(2):
        assert command(capsys, "predict", "run", photo, "--output", "out").status == 0
    found = np.asarray(Image.open("out/a.png"))
    assert (
        found.shape == MASK.shape and (found[:, :3] == 255).all() and (found[:, 15:] == 255).all()
    )
    np.testing.assert_array_equal(found[:, 7:11], MASK[:, 7:11])
    ious = [
        ((found == k) & (k == MASK)).sum() / ((found == k) | (k == MASK)).sum() for k in range(3)
    ]
    assert [row["iou"] for row in scores["classes"]] == pytest.approx(ious)
    assert run.result["test_mean_iou"] == scores["mean_iou"] == pytest.approx(np.mean(ious))
    refused = command(capsys, "predict", "run", photo, "--output", "set/test/masks")
    assert refused.status == 2 and (np.asarray(Image.open("set/test/masks/a.png")) == MASK).all()


def test_predictions_among_the_data_are_not_taken_for_it(capsys):
    pair(MASK, "set/image/a.png", "set/label/a.png")
    train(**{"train.epochs": 1})
    assert (
        command(capsys, "predict", "run", "set/image", "--output", "set/out", "--overlay").status
        == 0
    )
    np.testing.assert_array_equal(read().train.y, [MASK[::2, ::3]])


def test_black_and_white_masks_in_an_npz_file(tmp_path):
    x = np.random.default_rng(0).integers(2, size=(20, 6, 6, 3), dtype=np.uint8) * 255
    config = write_tiny(
        tmp_path, x_train=x[4:], y_train=x[4:, ..., 0], x_test=x[:4], y_test=x[:4, ..., 0]
    )
    keys = {"model.layers.0.conv.filters": 1, "loss": "binary_cross_entropy", "train.epochs": 40}
    assert cnnlab.fit(config, NETWORK | keys).result["test_mean_iou"] == 1
    assert cnnlab.load_data("npz", path="tiny.npz", targets="values").train.y.max() == 255


@pytest.mark.parametrize(
    ("name", "figure"), [("unet", "masks"), ("autoencoder", "reconstructions")]
)
def test_the_shipped_configs_learn_report_and_export(reports, name, figure):
    keys = {"data.limit": 96, "train.epochs": 3, "train.batch_size": 8, "backend": "numpy"}
    run = cnnlab.fit(name, keys)
    assert run.history[-1]["loss"] < 0.9 * run.history[0]["loss"]
    assert (run.folder / f"figures/{figure}.png").exists()
    run.model.export("m.onnx")
    x = cnnlab.load_data("shapes", limit=4).test.x
    (found,) = onnxruntime.InferenceSession("m.onnx").run(None, {"input": x})
    np.testing.assert_allclose(found, run.model.predict(x), atol=1e-5)
