"""timm's crop modes. The sizes and corners are those of timm 1.0.32's own transform."""

import numpy as np
import pytest
from PIL import Image

from cnnlab.backends.types import IGNORED
from cnnlab.data.images import decoding, mask_files, reading
from cnnlab.data.images.reading import Fitting

MEAN = [0.485, 0.456, 0.406]
CASES = [  # the mode, crop_pct, and as (height, width): the photo, the input, as scaled, its corner
    ("center", 0.875, (71, 97), (32, 32), (36, 49), (-2, -8)),
    ("center", 0.9, (97, 71), (24, 40), (60, 44), (-18, -2)),
    ("squash", 0.9, (71, 97), (32, 32), (35, 35), (-2, -2)),
    ("border", 0.9, (71, 97), (32, 32), (26, 35), (3, -2)),
    ("border", 1.15, (50, 97), (32, 32), (14, 27), (9, 2)),
]


def read(name, size, fitting):
    with decoding.session():
        return reading.read(name, (*size, 3), fitting)[0]


@pytest.mark.parametrize(("mode", "share", "old", "new", "scaled", "corner"), CASES)
def test_a_photo_and_its_mask(tmp_path, mode, share, old, new, scaled, corner):
    pixels = np.random.default_rng(0).integers(256, size=(*old, 3), dtype=np.uint8)
    Image.fromarray(pixels).save("a.png")
    fitting = Fitting(mode, None, "lanczos", share).with_mean(MEAN)
    expected = Image.new("RGB", new[::-1], (124, 116, 104))
    expected.paste(Image.open("a.png").resize(scaled[::-1], Image.Resampling.LANCZOS), corner[::-1])
    np.testing.assert_array_equal(read(tmp_path / "a.png", new, fitting), expected)

    mask = (np.indices(old) // [[[11]], [[13]]]).sum(axis=0).astype(np.uint8)
    Image.fromarray(mask).save("mask.png")
    nearest = Fitting(mode, None, "nearest", share, [IGNORED])
    as_image = read(tmp_path / "mask.png", new, nearest)[..., 0]
    np.testing.assert_array_equal(mask_files.fitted(mask, new, nearest)[0], as_image)


def test_a_large_jpeg_is_decoded_whole(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(256, 256, 3), dtype=np.uint8)
    Image.fromarray(pixels).save("a.jpg")
    expected = Image.open("a.jpg").resize((8, 8))
    np.testing.assert_array_equal(read(tmp_path / "a.jpg", (8, 8), Fitting("squash")), expected)


def test_a_thin_strip_is_not_scaled_whole(tmp_path):
    Image.new("RGB", (60_000, 1), (1, 2, 3)).save("a.png")  # that would take 12 GB
    assert (read(tmp_path / "a.png", (224, 224), Fitting("center")) == (1, 2, 3)).all()


@pytest.mark.parametrize("fit", ["pad", "stretch"])
def test_a_stored_share_still_does_nothing_to_the_older_fits(fit):
    assert Fitting.parse({"fit": fit, "central_share": 0.8}) == Fitting(fit)
