import sys

import numpy as np
import pytest

import cnnlab
from cnnlab.data.dataset import Rows
from cnnlab.data.images import reading
from cnnlab.support.errors import InputError
from tests.data.loading import load_folder, source

SHAPE = (4, 6, 3)


def greys_and_labels(split):
    assert (split.x.shape[1:], split.x.dtype, split.y.dtype) == (SHAPE, np.uint8, np.int32)
    return list(zip(np.asarray(split.x).mean(axis=(1, 2, 3)), split.y, strict=True))


def test_a_folder_per_class(photos):
    data = load_folder(photos("γάτα/1.png", "dog/2.PNG", "dog/1.png", "=1+1/old/1.png"), SHAPE)
    assert data.classes == ["=1+1", "dog", "γάτα"]
    assert greys_and_labels(data.train) == [(3, 0), (2, 1), (1, 1), (0, 2)]
    assert data.test is None
    assert data.validation is None
    assert not data.has_splits


def test_splits_share_the_labels_of_the_training_set(photos):
    training = ["train/ant/1.png", "train/bee/1.png", "train/cat/1.png"]
    path = photos(*training, "val/cat/1.png", "test/bee/1.png", "test/cat/1.png", "notes/a.txt")
    data = load_folder(path, SHAPE)
    assert data.classes == ["ant", "bee", "cat"]
    assert greys_and_labels(data.train) == [(0, 0), (1, 1), (2, 2)]
    assert greys_and_labels(data.validation) == [(3, 2)]
    assert greys_and_labels(data.test) == [(4, 1), (5, 2)]
    assert data.has_splits


def test_litter_is_neither_a_class_nor_an_image(photos):
    litter = [".ipynb_checkpoints/1.png", "__MACOSX/a/._1.png", ".DS_Store", "a/._1.png"]
    data = load_folder(photos("a/1.png", "b/1.png", "b/Thumbs.db", *litter), SHAPE)
    assert data.classes == ["a", "b"]
    assert greys_and_labels(data.train) == [(0, 0), (1, 1)]
    assert data.notes == []


def test_other_files_are_counted(photos):
    path = photos("train/a/1.png", "train/a/2.CR2", "train/a/3.cr2", "train/a/4", "cover.png")
    assert load_folder(path, SHAPE).notes == [
        "ignored 3 files without an image suffix (2 .cr2, 1 with none), "
        f"such as {path / 'train/a/2.CR2'}",
        f"ignored 1 of the images, which lie beside the splits in {path}",
    ]


def test_the_current_folder_can_be_the_path(photos, monkeypatch):
    monkeypatch.chdir(photos("a/1.png", "b/1.png"))
    assert greys_and_labels(source("folder", ".").read(SHAPE).train) == [(0, 0), (1, 1)]


def test_a_train_can_be_a_vehicle(photos):
    assert load_folder(photos("bus/1.png", "train/1.png"), SHAPE).classes == ["bus", "train"]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train/cat/1.png", "val/cats/1.png"], "'cats' is in .*val.*Did you mean 'cat'"),
        (["train/cat/1.png", "test/dog/1.png"], "'dog' is in .*test"),
        (["cat/1.png", "dog/notes.txt"], "no images in .*dog"),
        (["cat/1.png", "stray.png"], "stray.png is in no class"),
        (["train/1.png", "test/1.png"], "1.png is in no class"),
        (["train/cat/1.png", "extra/cat/1.png"], "extra holds images"),
        (["test/cat/1.png"], "no train folder"),
        (["notes.txt"], "photos has no classes"),
        ([], "photos: No such file"),
    ],
)
def test_a_wrong_layout_is_explained(photos, names, message):
    with pytest.raises(InputError, match=f"(?s){message}"):
        load_folder(photos(*names), SHAPE)


def test_unreadable_files_are_named_together_across_splits(photos):
    path = photos("train/a/good.png", "train/a/empty.png", "test/a/cut.png")
    (path / "train/a/empty.png").write_bytes(b"")
    (path / "test/a/cut.png").write_bytes((path / "test/a/cut.png").read_bytes()[:45])
    with pytest.raises(InputError, match=r"2 of the 3 .*\n.*empty\.png.*\n.*cut\.png") as caught:
        load_folder(path, SHAPE)
    assert "good.png" not in str(caught.value)


def test_a_missing_heic_decoder_is_reported_before_decoding(photos, monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    monkeypatch.delattr(reading, "read")
    with pytest.raises(InputError, match="pillow-heif"):
        load_folder(photos("a/1.png", "b/1.heic"), SHAPE)


def test_unreadable_files_can_be_skipped(photos):
    path = photos("train/a/1.png", "train/a/2.png", "train/b/1.png", "val/a/1.png", "val/b/1.png")
    for name in ("train/a/1.png", "val/a/1.png"):
        (path / name).write_bytes(b"")
    for _ in ("decoded", "from the cache"):
        data = source("folder", str(path), skip_unreadable=True).read(SHAPE)
        assert greys_and_labels(data.train) == [(1, 0), (2, 1)]
        assert greys_and_labels(data.validation) == [(4, 1)]
        assert data.notes[0] == "skipped 2 of the 5 images:"
        assert f"{path / 'val/a/1.png'}: it is empty" in data.notes[2]
    with pytest.raises(InputError, match=r"data\.skip_unreadable"):
        load_folder(path, SHAPE)


@pytest.mark.parametrize(("name", "emptied"), [("train/b/1.png", "b"), ("val/a/1.png", "val")])
def test_skipping_may_not_empty_a_class_or_a_split(photos, name, emptied):
    path = photos("train/a/1.png", "train/b/1.png", "val/a/1.png")
    (path / name).write_bytes(b"")
    with pytest.raises(InputError, match=f"None of the images in .*{emptied} can be read"):
        load_folder(path, SHAPE, skip_unreadable=True)


def test_very_many_unreadable_files_are_counted(photos):
    path = photos("a/good.png")
    for number in range(70):
        (path / "a" / f"{number}.png").touch()
    with pytest.raises(InputError, match=r"(?s)70 of the 71.*and 20 more") as caught:
        load_folder(path, SHAPE)
    assert str(caught.value).count("is empty") == 50


def test_subsets_and_splits_copy_nothing_and_know_their_files(photos):
    names = [f"{name}/{number}.png" for name in "abc" for number in range(8)]
    path = photos(*names)
    chosen = source("folder", str(path), ["c", "a"], validation=0.25, limit=10)
    data = chosen.divide(chosen.read(SHAPE), seed=0, are_classes=True)
    assert (len(data.train.x), len(data.validation.x)) == (10, 4)
    assert data.train.x.base is data.validation.x.base
    assert not data.train.x.base.flags.writeable
    for split in (data.train, data.validation):
        for file, (grey, label) in zip(split.files, greys_and_labels(split), strict=True):
            assert file == path / names[int(grey)]
            assert file.parent.name == data.classes[label]


def test_val_wins_over_the_validation_share(photos):
    path = photos("train/a/1.png", "train/b/2.png", "val/a/1.png", "val/b/1.png")
    chosen = source("folder", str(path), validation=0.5)
    data = chosen.divide(chosen.read(SHAPE), seed=0, are_classes=True)
    assert (len(data.train.x), greys_and_labels(data.validation)) == (2, [(2, 0), (3, 1)])
    assert "data.validation is not used" in data.notes[0]


@pytest.mark.parametrize(
    ("split", "others", "has_splits"),
    [("", [], False), ("test/", [], True), ("test/", ["train/a/1.png", "train/c/1.png"], True)],
)
def test_a_folder_to_test_on_may_lack_splits_and_classes(photos, split, others, has_splits):
    path = photos(f"{split}a/1.png", f"{split}c/1.png", *others)
    data = source("folder", str(path), ["c", "b", "a"], validation=0.01).read_test(SHAPE)
    assert (data.classes, data.has_splits) == (["c", "b", "a"], has_splits)
    assert greys_and_labels(data.test) == [(0, 2), (1, 0)]
    assert len(source("folder", str(path), limit=1).read_test(SHAPE).test.x) == 1
    with pytest.raises(InputError, match="no class 'x'"):
        source("folder", str(path), ["x", "y"]).read_test(SHAPE)


def test_a_run_reads_batches_only_and_learns_as_from_arrays(photos, monkeypatch):
    names = [f"{s}/{c}/{n}.png" for s in ("train", "test") for c in "ab" for n in range(8)]
    path = photos(*names)
    data = load_folder(path, SHAPE)
    train, test = data.train, data.test
    np.savez("same.npz", x_train=train.x, y_train=train.y, x_test=test.x, y_test=test.y)
    monkeypatch.setattr(Rows, "__array__", lambda *_, **__: pytest.fail("all of it was read"))

    def weights(name, path):
        config = {
            "backend": "numpy",
            "data": {"name": name, "path": path, "validation": 0.25, "augment": {"flip": True}},
            "model": {"input": SHAPE, "layers": ["flatten", {"dense": 2}]},
            "train": {"epochs": 2, "batch_size": 5},
        }
        run = cnnlab.fit(config, quiet=True)
        return run.model.state_dict()["dense1.weight"]

    np.testing.assert_array_equal(weights("folder", str(path)), weights("npz", "same.npz"))


def test_classes_may_begin_like_splits(photos):
    path = photos("test_tube/1.png", "valve/1.png")
    assert load_folder(path, SHAPE).classes == ["test_tube", "valve"]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name themselves")
def test_a_class_whose_name_is_not_text_is_named(photos):
    with pytest.raises(InputError, match=r"caf.*not valid UTF-8"):
        load_folder(photos("caf\udce9/1.png", "tea/1.png"), SHAPE)
