"""Windows from whole pictures, and the way back from a model's maps to an image's own size."""

from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import cnnlab
from cnnlab.backends.augmentation import Augment
from cnnlab.backends.numpy.batch import gather_inputs, gather_masks
from cnnlab.backends.types import Tick
from cnnlab.data import windows
from cnnlab.data.dataset import Ragged, Rows, Split
from cnnlab.data.images import mask_drawing, own_size, reading
from cnnlab.data.images.reading import Fitting
from cnnlab.support.randomness import stream_key
from tests.devices import BACKENDS, use_backend

TILES = Fitting("tiles")
sides = st.integers(1, 40)


def on_disk(arrays, shape):
    wholes = Ragged(np.concatenate([a.ravel() for a in arrays]), [a.shape for a in arrays])
    return Rows(np.zeros((len(arrays), *shape), np.uint8), np.arange(len(arrays)), wholes=wholes)


def places(height, width):
    """A picture in which each pixel holds its row and its column, from 1."""
    return np.dstack(np.indices((height, width))).astype(np.uint8) + 1


def assembled(maps, size, inputs, how):
    *before, mask = map(own_size.Assembly(size, inputs, how).add, maps)
    assert all(one is None for one in before)
    return mask


@given(sides, sides, sides, sides, st.integers(1, 4))
def test_tiles_put_back_together_are_the_picture(height, width, high, wide, classes):
    truth = np.random.default_rng(height).integers(max(classes, 2), size=(height, width))
    picture = np.eye(max(classes, 2), dtype=np.uint8)[truth][..., -classes:]
    x = on_disk([picture], (high, wide, classes))
    tiles = windows.tiles_of(x, x.shape[1:])
    np.testing.assert_array_equal(assembled(tiles[:], truth.shape, (high, wide), TILES), truth)


@given(st.integers(1, 500), st.integers(4, 64))
def test_neighbouring_tiles_overlap_by_a_quarter(size, side):
    starts = windows.tile_starts(size, side)
    assert starts[0] == 0 and starts[-1] == max(size - side, 0)
    assert all(0 < step <= 0.75 * side for step in np.diff(starts))


def test_a_tiles_edge_leaves_no_seam():
    """Each tile is surely wrong along its edge, as zero padding can make it."""
    tile = np.ones((32, 32, 1), np.float32)
    tile[2:-2, 2:-2] = 0.2
    count = len(windows.tile_starts(200, 32)) * len(windows.tile_starts(104, 32))
    assert not assembled([tile] * count, (200, 104), (32, 32), TILES)[2:-2, 2:-2].any()


@given(sides, sides, sides, sides, st.integers(2, 5))
def test_maps_are_enlarged_as_pytorch_does(torch, height, width, high, wide, classes):
    p = np.random.default_rng(high).dirichlet(np.ones(classes), (high, wide))
    maps = torch.from_numpy(p).permute(2, 0, 1)[None]
    large = torch.nn.functional.interpolate(maps, (height, width), mode="bilinear")[0].numpy()
    mask = assembled([p], (height, width), (2 * high, 2 * wide), Fitting("stretch"))
    chosen = np.take_along_axis(large, mask[None].astype(int), 0)[0]
    np.testing.assert_allclose(chosen, large.max(axis=0), atol=1e-6)


@pytest.mark.parametrize("fit", ["crop", "pad", "stretch"])
def test_a_mask_goes_back_to_where_its_image_was(fit):
    truth = np.zeros((40, 80), np.uint8)
    truth[8:24, 32:48] = 1
    Image.fromarray(truth * 255).save("a.png")
    seen, _ = reading.read(Path("a.png"), (20, 20, 1), Fitting(fit))
    mask = assembled([seen / 255], truth.shape, (20, 20), Fitting(fit))
    if fit == "crop":
        truth[:, :20] = truth[:, 60:] = 255
    assert (mask != truth).sum() <= 12  # the corners are rounded


def test_an_epoch_of_tiles_covers_each_picture_once_and_keeps_masks_with_them():
    pictures = [places(20, 33), places(5, 9), places(8, 8)]
    train = Split(on_disk(pictures, (8, 8, 2)), on_disk([p[..., 1] for p in pictures], (8, 8)))
    x, y = windows.for_training(train.take(np.array([1, 0])), TILES, Augment(), seed=0)
    assert len(x) == len(y) == 1 * 2 + 3 * 5
    corners = set()
    for epoch in range(300):
        x.draw(epoch)
        np.testing.assert_array_equal(np.where(x[:][..., 1], x[:][..., 1], 255), y[:])
        corners |= set(map(tuple, x[2:][:, 0, 0].tolist()))
    assert corners == {(top, left) for top in range(1, 14) for left in range(1, 27)}
    assert (y[0][5:] == 255).all()


@pytest.mark.parametrize("flip_vertical", [False, True])
def test_a_crops_box_falls_evenly_over_the_whole_picture(flip_vertical):
    picture = places(120, 40)
    own_mask = picture[..., 0].repeat(2, 0).repeat(2, 1)  # which is larger than the scaled picture
    train = Split(on_disk([picture] * 600, (40, 40, 2)), on_disk([own_mask] * 600, (40, 40)))
    augment = Augment(crop=0.3, flip_vertical=flip_vertical)
    x, y = windows.for_training(train, Fitting("crop"), augment, seed=3)
    x.draw(2)
    batch = np.arange(600), 600, Tick(epoch=2)
    key = stream_key(3, "augment")
    rows = gather_inputs(x, *batch, np.ones(2), np.zeros(2), augment, key)[..., 0]
    assert np.abs(gather_masks(y, *batch, augment, key) - rows).max() <= 0.5
    above = rows.min(axis=(1, 2)) - 1
    shares = np.sort(above / (above + 120 - rows.max(axis=(1, 2))))
    np.testing.assert_allclose(shares, np.linspace(0, 1, 600), atol=0.06)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_run_with_crops_sees_the_sides_of_its_photos_and_resumes_alike(monkeypatch, backend):
    noise = np.random.default_rng(0).integers(118, 138, (2, 30, 8, 16, 3), np.uint8)
    for label, photos in enumerate(noise):
        photos[:, :, :4] = photos[:, :, -4:] = 255 * label
        Path(f"photos/{label}").mkdir(parents=True)
        for number, photo in enumerate(photos):
            Image.fromarray(photo).save(f"photos/{label}/{number}.png")
    config = {
        "backend": use_backend(monkeypatch, backend),
        "data": {"name": "folder", "path": "photos", "augment": {"crop": 0.5}},
        "model": {"input": [8, 8, 3], "layers": ["global_avgpool", {"dense": 2}]},
        "optimizer": {"name": "adam", "lr": 0.05},
        "train": {"epochs": 6, "batch_size": 30},
    }
    whole = cnnlab.fit(config, output="whole", quiet=True).history
    assert whole[-1]["accuracy"] > 0.8
    cnnlab.fit(config, {"train.epochs": 3}, "parts", quiet=True)
    parts = cnnlab.fit(config, output="parts", resume=True, quiet=True).history
    assert [row["loss"] for row in parts] == [row["loss"] for row in whole]


def test_the_first_classes_colours_are_far_apart():
    colours = mask_drawing.palette().astype(int)
    assert len(np.unique(colours, axis=0)) == 256
    assert min(np.linalg.norm(a - b) for a, b in combinations(colours[:12], 2)) > 90
    assert mask_drawing.palette(["#804080"])[0].tolist() == [128, 64, 128]
