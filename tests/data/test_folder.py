import sys

import numpy as np
import pytest
from PIL import Image

from cnnlab import machine
from cnnlab.data import folder, images
from cnnlab.errors import InputError

SHAPE = (4, 6, 3)


@pytest.fixture
def photos(tmp_path):
    """Write files, each of its own size, and of a grey that is its place in the list."""

    def write(*names):
        for grey, name in enumerate(names):
            path = tmp_path / "photos" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.new("L", (5 + grey, 9), grey).save(path, "PNG")
        return tmp_path / "photos"

    return write


def greys_and_labels(split):
    assert (split.x.shape[1:], split.x.dtype, split.y.dtype) == (SHAPE, np.uint8, np.int32)
    return list(zip(split.x.mean(axis=(1, 2, 3)), split.y, strict=True))


def test_a_folder_per_class(photos):
    data = folder.load(photos("γάτα/1.png", "dog/2.PNG", "dog/1.png", "=1+1/old/1.png"), SHAPE)
    assert data.classes == ["=1+1", "dog", "γάτα"]
    assert greys_and_labels(data.train) == [(3, 0), (2, 1), (1, 1), (0, 2)]
    assert data.test is None
    assert data.validation is None


def test_splits_share_the_labels_of_the_training_set(photos):
    training = ["train/ant/1.png", "train/bee/1.png", "train/cat/1.png"]
    path = photos(*training, "val/cat/1.png", "test/bee/1.png", "test/cat/1.png", "notes/a.txt")
    data = folder.load(path, SHAPE)
    assert data.classes == ["ant", "bee", "cat"]
    assert greys_and_labels(data.train) == [(0, 0), (1, 1), (2, 2)]
    assert greys_and_labels(data.validation) == [(3, 2)]
    assert greys_and_labels(data.test) == [(4, 1), (5, 2)]


def test_litter_is_neither_a_class_nor_an_image(photos):
    litter = [".ipynb_checkpoints/1.png", "__MACOSX/a/._1.png", ".DS_Store", "a/._1.png"]
    data = folder.load(photos("a/1.png", "b/1.png", "b/Thumbs.db", *litter), SHAPE)
    assert data.classes == ["a", "b"]
    assert greys_and_labels(data.train) == [(0, 0), (1, 1)]


def test_a_train_can_be_a_vehicle(photos):
    assert folder.load(photos("bus/1.png", "train/1.png"), SHAPE).classes == ["bus", "train"]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train/cat/1.png", "val/cats/1.png"], "'cats' is in .*val.*Did you mean 'cat'"),
        (["train/cat/1.png", "test/dog/1.png"], "'dog' is in .*test"),
        (["cat/1.png", "dog/notes.txt"], "no images in .*dog"),
        (["cat/1.png", "stray.png"], "stray.png is in no class"),
        (["train/1.png", "test/1.png"], "1.png is in no class"),
        (["train/cat/1.png", "dev/cat/1.png"], "dev holds images"),
        (["Training/cat/1.png", "validation/cat/1.png"], "Training holds images"),
        (["test/cat/1.png"], "no train folder"),
        (["notes.txt"], "photos has no classes"),
        ([], "photos: No such file"),
    ],
)
def test_a_wrong_layout_is_explained(photos, names, message):
    with pytest.raises(InputError, match=f"(?s){message}"):
        folder.load(photos(*names), SHAPE)


def test_unreadable_files_are_named_together_across_splits(photos):
    path = photos("train/a/good.png", "train/a/empty.png", "test/a/cut.png")
    (path / "train/a/empty.png").write_bytes(b"")
    (path / "test/a/cut.png").write_bytes((path / "test/a/cut.png").read_bytes()[:45])
    with pytest.raises(InputError, match=r"2 of the 3 .*\n.*empty\.png.*\n.*cut\.png") as caught:
        folder.load(path, SHAPE)
    assert "good.png" not in str(caught.value)


def test_a_missing_heic_decoder_is_reported_before_decoding(photos, monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    monkeypatch.delattr(images, "read_image")
    with pytest.raises(InputError, match="pillow-heif"):
        folder.load(photos("a/1.png", "b/1.heic"), SHAPE)


def test_a_set_too_large_for_memory_is_refused_before_decoding(photos, monkeypatch):
    monkeypatch.setattr(machine, "memory_limit", lambda: 5_000_000)
    monkeypatch.delattr(images, "read_image")
    with pytest.raises(InputError, match=r"2 images .* 6 MB at 1000×1000×3, and there are 5 MB"):
        folder.load(photos("train/a/1.png", "test/a/1.png"), (1000, 1000, 3))


def test_an_unknown_memory_limit_refuses_nothing(photos, monkeypatch):
    monkeypatch.setattr(machine, "memory_limit", lambda: None)
    assert len(folder.load(photos("a/1.png"), SHAPE).train.x) == 1
