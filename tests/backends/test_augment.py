"""Colour, rotation, mixing and masks: against their definitions, and alike on all backends."""

import numpy as np
import pytest
from PIL import Image, ImageEnhance

from cnnlab.backends.augmentation import ONE, Augment
from cnnlab.backends.types import Tick
from cnnlab.data.batches import Samples
from cnnlab.data.preprocessing import Normalization, Preprocessing
from cnnlab.support.randomness import random_bits, stream_key
from tests.devices import BACKENDS, open_backend

MOVES = {"flip": True, "flip_vertical": True, "shift": 2, "crop": 0.5, "rotate": 40}
COLOURS = {"brightness": 0.4, "contrast": 0.4, "saturation": 0.4}
RNG = np.random.default_rng(0)
X = RNG.integers(256, size=(7, 9, 12, 3), dtype=np.uint8)


def batch(device, options, x=X, y=None, start=0, how=None, streamed=None):
    ops, count = open_backend(device), streamed or len(x) - start
    with ops.working():
        samples = Samples(ops, x, y, how or Preprocessing(), Augment(**options), 0, streamed)
        samples.fetch(start, count)
        clock = ops.clock(Tick(epoch=3, position=start))
        inputs = ops.download(samples.inputs(count, clock))
        return inputs if y is None else (inputs, ops.download(samples.targets(count, clock, 7)))


def around(strength, row, number):
    image_key = random_bits(random_bits(stream_key(0, "augment"), 3), row)
    return strength * (2 * int(random_bits(image_key, number)[0]) / 2**32 - 1)


@pytest.mark.parametrize(
    ("option", "number", "kind"),
    [("brightness", 11, "Brightness"), ("contrast", 12, "Contrast"), ("saturation", 13, "Color")],
)
@pytest.mark.parametrize("device", BACKENDS)
def test_colours_are_pillows_but_for_its_rounding(device, option, number, kind):
    for row, found in enumerate(batch(device, {option: 0.6})):
        enhancer = getattr(ImageEnhance, kind)(Image.fromarray(X[row]))
        expected = enhancer.enhance(1 + around(0.6, row, number))
        np.testing.assert_allclose((255 * found).clip(0, 255), expected, atol=1.4)


@pytest.mark.parametrize("fill", ["zero", "reflect"])
@pytest.mark.parametrize("device", BACKENDS)
def test_rotation_is_pytorchs_grid_sample(torch, device, fill):
    how = Preprocessing(Normalization([0.4, 0.5, 0.6], [0.2, 0.3, 0.1]))
    angles = np.radians([around(170, row, 10) for row in range(7)])[:, None, None]
    y, x = np.arange(9)[:, None] - 4, np.arange(12) - 5.5
    grid = (
        (np.cos(angles) * x - np.sin(angles) * y) / 5.5,
        (np.cos(angles) * y + np.sin(angles) * x) / 4,
    )
    plain = torch.tensor(batch("numpy64", {}, how=how)).permute(0, 3, 1, 2)
    border = {"zero": "zeros", "reflect": "reflection"}[fill]
    theirs = torch.nn.functional.grid_sample(
        plain, torch.tensor(np.stack(grid, -1)), "bilinear", border, True
    )
    found = batch(device, {"rotate": 170, "fill": fill}, how=how)
    np.testing.assert_allclose(found, theirs.permute(0, 2, 3, 1), atol=1e-4)


@pytest.mark.parametrize("options", [*({key: MOVES[key]} for key in MOVES), MOVES], ids=str)
@pytest.mark.parametrize("device", BACKENDS)
def test_a_mask_stays_on_its_image(device, options):
    """The image holds each pixel's own row and column, and the mask its number."""
    rows, columns = np.indices((9, 12))
    x = np.tile(np.stack([rows, columns, rows * 0 + 1], -1), (20, 1, 1, 1)).astype(np.float32)
    y = np.tile(12 * rows + columns, (20, 1, 1)).astype(np.uint8)
    images, masks = batch(device, options, x, y)
    shown = images[..., 2] > 0.9999
    assert (masks != y).any() and (masks[shown] != 255).all()
    assert (masks[images[..., 2] < 1e-4] == 255).all()
    gap = np.abs(np.stack(np.divmod(masks, 12), -1) - images[..., :2])[shown].max()
    assert gap < (1.25 if options is MOVES else 0.501)  # a crop and a rotation each round


@pytest.mark.parametrize("options", [{"mixup": 1}, {"cutmix": 1}, {"mixup": 0.4, "cutmix": 2}])
@pytest.mark.parametrize("device", BACKENDS)
def test_targets_are_mixed_as_much_as_their_images(device, options):
    x = np.eye(7, dtype=np.float32)[:, None, None] * np.ones((9, 12, 1), np.float32)
    images, targets = batch(device, options, x, np.arange(7, dtype=np.int32))
    np.testing.assert_allclose(targets, images.mean(axis=(1, 2)), atol=1e-5)
    assert 0.1 < targets.diagonal().mean() < 0.9
    assert np.isin(images, [0, 1]).all() == ("mixup" not in options)


@pytest.mark.parametrize("alpha", [0.05, 0.2, 1, 8, 100])
def test_the_table_is_a_beta_distribution(alpha):
    table, drawn = Augment(mixup=alpha).mixing_table()[0] / ONE, RNG.beta(alpha, alpha, 100_000)
    assert table.var() == pytest.approx(1 / (4 * (2 * alpha + 1)), rel=5e-3)
    for point in 0.01, 0.2, 0.47, 0.9:
        assert (table < point).mean() == pytest.approx((drawn < point).mean(), abs=0.01)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("device", ["emulator", "gpu"])
def test_everything_at_once_is_numpys(device, seed):
    rng = np.random.default_rng(seed)
    size, channels = rng.integers(5, 30, 2), [3, 1, 6][seed % 3]
    x = rng.integers(256, size=(9, *size, channels), dtype=np.uint8)
    x = x.astype(np.float32) / 255 if seed == 3 else x
    y = rng.integers(7, size=x.shape[:3] if seed % 2 else 9).astype("u1" if seed % 2 else "i4")
    options = MOVES | COLOURS | {"cutout": 3, "cutmix": 1, "mixup": 0 if seed % 2 else 1}
    options |= {"fill": "reflect"} if seed > 2 else {}
    where = {"start": 4, "streamed": 4 if seed in (1, 4) else None}
    for found, expected in zip(
        *(batch(d, options, x, y, **where) for d in (device, "numpy")), strict=True
    ):
        np.testing.assert_allclose(found, expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize("rotate", [0, 40])
@pytest.mark.parametrize("device", ["emulator", "gpu"])
def test_an_image_that_many_blocks_share_is_numpys(device, rotate):
    rng = np.random.default_rng(0)
    x = rng.integers(256, size=(4, 70, 45, 3), dtype=np.uint8)
    y = rng.integers(7, size=x.shape[:3], dtype=np.uint8)
    options = MOVES | COLOURS | {"cutmix": 1, "rotate": rotate}
    (images, masks), expected = (batch(d, options, x, y) for d in (device, "numpy"))
    np.testing.assert_allclose(images, expected[0], rtol=0, atol=2e-5)
    np.testing.assert_array_equal(masks, expected[1])
