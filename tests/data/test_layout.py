"""Folders as people really have them."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import cnnlab
from cnnlab.support.errors import InputError, RunError
from tests.data.loading import load_folder, source
from tests.running import command

SHAPE = (4, 4, 3)
JOINED, APART = "caf\u00e9", "cafe\u0301"


def pets(*folders):
    return [f"{one}/{name}/1.png".lstrip("/") for one in folders for name in ("cat", "dog")]


def sizes(data):
    return [split and len(split.x) for split in (data.train, data.validation, data.test)]


def fit(path, outputs=2, **model):
    config = {
        "backend": "numpy",
        "data": {"name": "folder", "path": str(path)},
        "model": {"input": SHAPE, "layers": ["flatten", {"dense": outputs}], **model},
        "train": {"epochs": 1},
    }
    return cnnlab.fit(config, quiet=True)


@pytest.mark.parametrize(
    "splits",
    [
        ("train", "valid", "test"),
        ("Training", "Validation", "Testing"),
        ("TRAIN", "dev", "TEST"),
        ("training_set", "val set", "test-set"),
        ("trainImages", "validationdata", "testset"),
        ("train2017", "val2017", "test2017"),
        ("seg_train/seg_train", "seg_val/seg_val", "seg_test/seg_test"),
        ("train/train", "val/images", "test/test"),
        ("archive/data/train", "archive/data/val", "archive/data/test"),
    ],
)
def test_the_usual_spellings_are_splits(photos, splits):
    data = load_folder(photos(*pets(*splits)), SHAPE)
    assert (data.classes, data.notes) == (["cat", "dog"], [])
    greys = [
        np.asarray(one.x)[:, 0, 0, 0].tolist() for one in (data.train, data.validation, data.test)
    ]
    assert greys == [[0, 1], [2, 3], [4, 5]]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([*pets("seg_train", "seg_test"), "seg_pred/1.png"], "seg_pred holds images"),
        (pets("Training", "holdout"), "holdout holds images"),
        (pets("train", "val", "validation"), "val and .*validation both look like the val split"),
        (pets("", "test"), "test looks like a split"),
        (pets("", "extra"), "extra looks like a split"),
        (["cat/train/1.png", "cat/test/1.png", "dog/1.png"], "cat looks like a class with splits"),
        (["seg_train/1.png", "seg_test/1.png"], "seg_train.1.png is in no class"),
        (["1.png", "2.png"], "If photos is one class, name the folder above it"),
        (["cat/1.png"], "photos has only one class, cat"),
        ([f"{JOINED}/1.png", f"{APART}/1.png"], "two folders called"),
    ],
)
def test_what_only_looks_right_is_refused_by_name(photos, names, message):
    with pytest.raises(InputError, match=f"(?s){message}"):
        source("folder", str(photos(*names))).read(SHAPE)


@pytest.mark.parametrize(
    "classes",
    [("bullet_train", "test_tube"), ("invalid", "valid"), ("control", "test"), ("car", "train")],
)
def test_classes_may_have_a_splits_name_in_theirs(photos, classes):
    data = load_folder(photos(*(f"{name}/1.png" for name in classes)), SHAPE)
    assert (tuple(data.classes), data.notes) == (classes, [])


@pytest.mark.parametrize(
    ("names", "note"),
    [
        (pets("fold_a", "fold_b"), "each holds the same folders"),
        ([*pets(""), "test/1.png"], "test is taken for a class"),
    ],
)
def test_classes_that_may_be_splits_are_noted(photos, names, note):
    assert note in load_folder(photos(*names), SHAPE).notes[0]


def test_an_archive_unpacked_into_a_folder_of_its_name(photos):
    data = load_folder(photos(*pets("photos"), "__MACOSX/photos/._cat"), SHAPE)
    assert (data.classes, sizes(data)) == (["cat", "dog"], [2, None, None])


def test_a_lone_class_with_subfolders_is_not_taken_for_a_wrapper(photos):
    path = photos(*pets("train"), "test/cat/indoors/1.png", "test/cat/outdoors/1.png")
    model = fit(path).model
    for place in (path, path / "test"):
        assert [row["samples"] for row in cnnlab.evaluate_folder(model, place)["classes"]] == [2, 0]


def test_what_tools_leave_is_neither_class_nor_sample(photos, capsys, monkeypatch):
    litter = ["cat/@eaDir/1.png/SYNOPHOTO_THUMB_M.jpg", "#recycle/1.png", "$RECYCLE.BIN/a/1.png"]
    monkeypatch.chdir(path := photos(*pets(""), *litter, "env/pyvenv.cfg", "env/lib/logo.png"))
    run = fit(".", layers=[{"conv": 2}, "flatten", {"dense": 2}])
    assert command(capsys, "visualize", run.folder, "cat/1.png", "--output", "maps").status == 0
    assert run.folder.resolve().is_relative_to(path)
    data = load_folder(path, SHAPE)
    assert (data.classes, sizes(data), data.notes) == (["cat", "dog"], [2, None, None], [])


def test_an_accent_matches_in_either_form(photos):
    path = photos(f"train/{APART}/1.png", "train/tea/1.png", f"test/{JOINED}/1.png")
    model = fit(path).model
    assert cnnlab.evaluate_folder(model, path / "test")["classes"][0]["samples"] == 1
    assert source("folder", str(path), ["tea", JOINED]).read(SHAPE).test.y.tolist() == [1]


def test_numbered_folders_keep_a_models_outputs_or_say_how(photos, capsys):
    path = photos(*(f"{number}/1.png" for number in range(12)))
    model = cnnlab.Model(["flatten", {"dense": 12}], SHAPE)
    model.save("first.safetensors")
    with pytest.raises(InputError, match="another order") as caught:
        fit(path, 12, weights="first.safetensors")
    remedy = str(caught.value).partition("data.classes to ")[2].rstrip(".")
    with Path("c.yaml").open("w") as file:
        file.write(
            f"data: {{name: folder, path: photos, classes: {remedy}}}\n"
            "model: {input: [4, 4, 3], layers: [flatten, dense: 12], weights: first.safetensors}"
        )
    assert cnnlab.fit("c.yaml", quiet=True).model.classes == [str(n) for n in range(12)]


def test_a_class_that_moves_to_another_output_is_noted(photos, capsys):
    first = fit(path := photos(*pets("")))
    (path / "dog").rename(path / "bird")
    fit(path, weights=str(first.folder))
    assert "note: 'cat' has another output" in capsys.readouterr().err


def test_a_class_without_validation_images(photos, capsys, reports):
    path = photos(*pets("train"), "val/cat/1.png")
    (path / "val/dog").mkdir()
    run = fit(path)
    assert f"note: {path / 'val'} has no images of dog" in capsys.readouterr().err
    assert "n/a" in (run.folder / "report.html").read_text("utf-8")
    out = command(capsys, "evaluate", run.folder, "--set", f"data.path={path / 'val'}").out
    assert next(line for line in out.splitlines() if line.startswith("dog")).split()[2] == "n/a"


def test_copies_of_training_images_are_left_out(photos):
    path = photos(*pets("train", "val", "test"))
    shutil.copy(path / "train/cat/1.png", path / "test/dog/copy.png")
    Image.open(path / "train/dog/1.png").save(path / "val/dog/saved_again.bmp")
    data = cnnlab.load_data("folder", path=path, input=SHAPE)
    assert len(data.validation.x) == len(data.test.x) == 2
    x = np.arange(5 * 4, dtype=np.uint8).reshape(5, 2, 2)
    np.savez("a.npz", x_train=x[:4], y_train=[0, 1, 0, 1], x_test=x[2:], y_test=[0, 1, 0])
    np.testing.assert_array_equal(cnnlab.load_data("npz", path="a.npz").test.x[..., 0], x[4:])


def test_nothing_in_a_class_that_is_left_out_matters(photos):
    path = photos(*pets("train", "test"), "train/eel/1.heic", "test/fox/1.png", "train/gnu/a.txt")
    (path / "train/eel/2.png").write_bytes(b"")
    data = source("folder", str(path), ["dog", "cat"]).read(SHAPE)
    assert (sizes(data), data.train.y.tolist()) == ([2, None, 2], [1, 0])


@pytest.mark.parametrize("first_label", [0, 1])
def test_labels_named_in_training_can_be_evaluated_on_a_subset(capsys, first_label):
    x, y = np.eye(3, dtype=np.float32)[[0, 1, 2, 2]], np.array([0, 1, 2, 2]) + first_label
    np.savez("a.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    config = {
        "data": {"name": "npz", "path": "a.npz", "classes": ["ant", "bee", "cat"]},
        "model": {"input": [3], "layers": [{"dense": 3}]},
        "optimizer": {"name": "adam", "lr": 0.5},
    }
    run = cnnlab.fit(config, quiet=True)
    out = command(capsys, "evaluate", run.folder, "--set", "data.classes=[cat, ant]").out
    assert ", accuracy 100.00%," in out and "AUC 100.00% on 3 samples" in out


@pytest.mark.parametrize("change", ["folders swap", "contents swap"])
def test_the_cache_notices_files_of_equal_name_size_and_time(tmp_path, change):
    def write(name, grey):
        (tmp_path / "photos" / name).mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), grey).save(file := tmp_path / "photos" / name / "1.bmp")
        os.utime(file, (1e9, 1e9))

    def greys():
        return np.asarray(load_folder(tmp_path / "photos", SHAPE).train.x)[:, 0, 0, 0].tolist()

    write("a", 10), write("b", 200)
    assert greys() == [10, 200]
    if change == "folders swap":
        for old, new in ("ax", "ba", "xb"):
            (tmp_path / "photos" / old).rename(tmp_path / "photos" / new)
    elif os.name == "nt":
        pytest.skip("Windows does not say when a file was last changed, only what was set")
    else:
        write("a", 200), write("b", 10)
    assert greys() == [200, 10]


def test_a_cache_that_cannot_be_mapped_is_named(photos, monkeypatch):
    def refuse(*arguments):
        raise OSError(19, "No such device")

    monkeypatch.setattr(np, "memmap", refuse)
    with pytest.raises(RunError, match=r"\.pixels into memory: No such device"):
        load_folder(photos(*pets("")), SHAPE)


@pytest.mark.parametrize("run", ["runs/first", "results", "out/sweep/seed=0", "cat/run", "."])
def test_a_run_is_never_a_class_or_a_source_of_images(photos, run):
    path = photos("cat/1.png", "cat/2.png", "dog/1.png", f"{run}/figures/loss.png")
    if run != ".":
        photos(f"{run}/mine.png", f"{run}/predicted/1.png")
    if run == "runs/first":
        photos("runs/plot.png")
        (path / "runs/empty").mkdir()
    for name in "config.yaml", "last.safetensors":
        (path / run / name).touch()
    data = load_folder(path, SHAPE)
    assert data.classes == ["cat", "dog"] and len(data.train.x) == 3


def test_a_run_is_not_written_where_it_would_hide_a_class(photos):
    path = photos("cat/1.png", "dog/1.png")
    model = {"input": SHAPE, "layers": ["flatten", {"dense": 2}]}
    with pytest.raises(cnnlab.Error, match="holds images of the data"):
        cnnlab.fit({"data": {"name": "folder", "path": path}, "model": model}, None, path / "cat")
