"""Which file is taken for the mask of which image, in the layouts of published sets."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import cnnlab
from cnnlab.data.images import pairing
from tests.running import command, write_tiny

TRAIN_AND_TEST = {"train": "train", "test": "test"}
NAMES = ["07_a1", "08_a1", "09_b2", "11_c2"]


def write(*templates, splits=("",), names=NAMES, folder="set"):
    """The first template's files are noise, as photos are, and the others' are flat."""
    rng = np.random.default_rng(0)
    for split in splits:
        for name in names:
            for side, template in enumerate(templates):
                file = Path(folder, template.format(s=split, n=name))
                file.parent.mkdir(parents=True, exist_ok=True)
                flat = np.repeat([[0] * 4 + [255] * 4], 8, axis=0)
                pixels = flat if side else rng.integers(256, size=(8, 8, 3))
                Image.fromarray(pixels.astype(np.uint8)).save(file)


def found(images=None, masks=None):
    pairs = pairing.find(Path("set"), images, masks).pairs
    return {(*(f.relative_to("set").as_posix() for f in pair[:2]), pair.split) for pair in pairs}


def expected(image, mask, splits, names=NAMES):
    return {
        (image.format(s=s, n=n), mask.format(s=s, n=n), split)
        for s, split in splits.items()
        for n in names
    }


LAYOUTS = {
    "CamVid": ("{s}/{n}.jpg", "{s}annot/{n}.png"),
    "CamVid in colour": ("CamVid/{s}/{n}.png", "CamVid/{s}_labels/{n}_L.png"),
    "YOLO": ("images/{s}/{n}.jpg", "labels/{s}/{n}.png"),
    "ADE20K": ("ADE/images/{s}/ADE_{s}_{n}.jpg", "ADE/annotations/{s}/ADE_{s}_{n}.png"),
    "Roboflow": ("{s}/{n}_jpg.rf.3f.jpg", "{s}/{n}_jpg.rf.3f_mask.png"),
    "Carvana": ("{s}/{n}.jpg", "{s}_masks/{n}_mask.gif"),
    "ISIC": ("Task1-2_{s}_Input/I_{n}.jpg", "Task1_{s}_GroundTruth/I_{n}_segmentation.png"),
    "Cityscapes": (
        "leftImg8bit/{s}/ulm/ulm_{n}_leftImg8bit.png",
        "gtFine/{s}/ulm/ulm_{n}_gtFine_labelIds.png",
        "gtFine/{s}/ulm/ulm_{n}_gtFine_color.png",
        "gtFine/{s}/ulm/ulm_{n}_gtFine_instanceIds.png",
    ),
    "MMSegmentation": ("img_dir/{s}/{n}.jpg", "ann_dir/{s}/{n}.png"),
    "splits far down": ("images/10k/{s}/{n}.jpg", "masks/10k/{s}/{n}.png"),
    "BDD100K": (
        "images/10k/{s}/{n}.jpg",
        "labels/sem_seg/masks/{s}/{n}.png",
        "labels/sem_seg/colormaps/{s}/{n}.png",
    ),
    "labelme": (
        "JPEGImages/{n}.jpg",
        "SegmentationClassPNG/{n}.png",
        "SegmentationClassVisualization/{n}.jpg",
    ),
    "VOC": (
        "VOC2012/JPEGImages/{n}.jpg",
        "VOC2012/SegmentationClass/{n}.png",
        "VOC2012/SegmentationObject/{n}.png",
    ),
    "membranes": ("image/{n}.png", "label/{n}.png"),
    "Oxford Pets": ("images/{n}.jpg", "annotations/trimaps/{n}.png"),
    "prefixes": ("{s}/img_{n}.png", "{s}/mask_{n}.png"),
    "two suffixes": ("{n}_sat.jpg", "{n}_gt.png"),
    "a suffix on the images": ("{n}_photo.png", "{n}.png"),
    "only the types differ": ("all/{n}.jpg", "all/{n}.png"),
    "a folder for each pair": ("{s}/{n}/image.png", "{s}/{n}/mask.png"),
    "a folder for each place": ("{n}/scans/{n}.tif", "{n}/gt/{n}.tif"),
    "masks below the images": ("{s}/{n}.jpg", "{s}/masks/{n}.png"),
    "names that say nothing": ("zebra/{n}.png", "apple/{n}.png"),
    "labelled photos": ("labeled_images/{n}.png", "outlines/{n}.png"),
    "x and y": ("x_{s}/{n}.png", "y_{s}/{n}.png"),
    "the usual folders come first": ("images/{n}.jpg", "masks/{n}.png", "labels/{n}.png"),
}


@pytest.mark.parametrize("names", [NAMES, ["1", "2", "10"], ["cat", "dog", "café au lait"]])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_are_found_unaided(layout, names):
    image, mask, *_ = LAYOUTS[layout]
    splits = {"train": "train", "valid": "val", "test": "test"} if "{s}" in image else {"": ""}
    write(*LAYOUTS[layout], splits=splits, names=names)
    assert found() == expected(image, mask, splits, names)


@pytest.mark.parametrize(
    ("image", "mask", "videos"),
    [
        ("JPEGImages/{s}/{n}.jpg", "Annotations/{s}/{n}.png", ["train", "bus"]),
        ("{s}/t{n}.tif", "{s}_GT/SEG/man_seg{n}.tif", ["01", "02"]),
    ],
)
def test_two_videos_whose_frames_have_the_same_numbers(image, mask, videos):
    frames = [f"{n:03}" for n in range(12)]
    write(image, mask, splits=videos, names=frames)
    assert found() == expected(image, mask, dict.fromkeys(videos, ""), frames)


def test_a_broken_link_is_named_as_any_unreadable_file_is():
    write("img/{n}.jpg", "gt/{n}.png")
    first = Path(f"set/gt/{NAMES[0]}.png")
    first.unlink()
    first.symlink_to("gone.png")
    with pytest.raises(cnnlab.Error, match=f"Cannot read the image .*{first.name}"):
        cnnlab.load_data("masks", input=(8, 8, 3), path="set")


def test_photos_without_masks_and_litter_are_left_out():
    write(*LAYOUTS["VOC"])
    write(LAYOUTS["VOC"][0], names=range(100, 400))
    write("__MACOSX/JPEGImages/{n}.jpg", "VOC2012/SegmentationClass/._{n}.png")
    assert found() == expected(*LAYOUTS["VOC"][:2], {"": ""})
    notes = "\n".join(pairing.find(Path("set"), None, None).notes)
    assert "SegmentationClass/{name}.* (4 pairs)" in notes
    assert "300 images without a mask" in notes and "such as VOC2012/SegmentationObject" in notes


def test_splits_may_be_spelt_and_arranged_in_different_ways():
    write("train/img/{n}.jpg", "train/gt/{n}.png")
    write("val/{n}.jpg", "val/{n}_label.png")
    train = expected("train/img/{n}.jpg", "train/gt/{n}.png", {"": "train"})
    assert found() == train | expected("val/{n}.jpg", "val/{n}_label.png", {"": "val"})


def test_drive_is_refused_with_keys_that_work(capsys):
    drive = "{s}/images/{n}_{s}.tif", "{s}/1st_manual/{n}_manual1.gif"
    write(*drive, "{s}/mask/{n}_{s}_mask.gif", splits=["training"], names=range(21, 26))
    write(*drive, "{s}/mask/{n}_{s}_mask.gif", splits=["test"], names=["01", "02", "03"])
    keys = ["--set", "data={name: masks, path: set}", "--set", "model.layers=[conv: 2]"]
    words = ["train", "--config", str(write_tiny(Path())), *keys, "--epochs", "1"]
    refused = command(capsys, *words)
    assert refused.status == 2 and "several ways" in refused.err and "/mask/" in refused.err
    (offer,) = re.findall(r"(--set .*1st_manual.*?) +\(8 pairs\)", refused.err)
    done = command(capsys, *words, *shlex.split(offer))
    assert done.status == 0 and "(5 train, 3 test)" in done.out + done.err


def test_sides_that_look_alike_are_offered_both_ways_round():
    write("other/{n}.png", "a/{n}.png", "b/{n}.png")
    for file in Path("set/other").iterdir():
        file.unlink()
    with pytest.raises(cnnlab.Error, match=r"(?s)'a/\{name\}.*'b/\{name\}.*'b/\{name\}.*'a/"):
        found()


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        ("{split}/{name}.jpg", "{split}annot/{name}_gt.png"),
        ("{split}", ".\\{split}annot\\*_GT.png"),
        (None, "{split}annot/{name}_gt"),
    ],
)
def test_patterns(images, masks):
    templates = "{s}/{n}.jpg", "{s}annot/{n}_gt.png", "{s}annot/{n}_fov.png"
    write(*templates, splits=TRAIN_AND_TEST)
    tidy = [one and pairing.tidy_pattern(one, "masks") for one in (images, masks)]
    assert found(*tidy) == expected(*templates[:2], TRAIN_AND_TEST)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"masks": "../gt/{name}.png"}, "within data.path"),
        ({"masks": "gt/{name.png"}, "braces must hold a word"),
        ({"images": "img", "masks": "typo"}, r"(?s)typo/\{name\}.\*, fits 0 files.*'gt/\{name\}"),
        ({"path": "set/img"}, r"(?s)Found no images with masks.*07_a1\.jpg"),
    ],
)
def test_what_pairs_nothing_is_explained(keys, message):
    write("img/{n}.jpg", "gt/{n}.png")
    with pytest.raises(cnnlab.Error, match=message):
        cnnlab.load_data("masks", input=(8, 8, 3), **{"path": "set"} | keys)


@pytest.mark.parametrize(
    ("image", "mask", "test"),
    [
        ("images{s}/{n}_0000.png", "labels{s}/{n}.png", "Ts"),
        ("DUTS-{s}/DUTS-{s}-Image/{n}.jpg", "DUTS-{s}/DUTS-{s}-Mask/{n}.png", "TE"),
    ],
)
def test_abbreviated_splits_are_not_trained_on(image, mask, test):
    splits = {"TR" if test.isupper() else "Tr": "train", test: "test"}
    write(image, mask, splits=splits)
    assert found() == expected(image, mask, splits)
