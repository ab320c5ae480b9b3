import numpy as np
import pytest

from tests.data.loading import loaded


@pytest.fixture(scope="module")
def data():
    return loaded("shapes")


@pytest.fixture(scope="module")
def masks(data):
    """Which pixels (N, H, W) of the test images differ clearly from the corner, the background."""
    brightness = data.test.x.mean(axis=3)
    contrast = abs(brightness - brightness[:, :1, :1])
    return contrast > contrast.max(axis=(1, 2), keepdims=True) / 2


def test_the_splits_are_balanced_uint8_images(data):
    assert data.classes == ["circle", "square", "triangle", "cross"]
    for split, size in ((data.train, 8000), (data.test, 2000)):
        assert (split.x.shape, split.x.dtype) == ((size, 32, 32, 3), np.uint8)
        assert split.y.dtype == np.int32
        assert np.bincount(split.y).tolist() == [size // 4] * 4


def test_it_is_the_same_every_time(data):
    again = loaded("shapes")
    assert np.array_equal(again.train.x, data.train.x)
    assert np.array_equal(again.test.x, data.test.x)


def test_no_image_appears_twice(data):
    assert len({hash(x.tobytes()) for split in (data.train, data.test) for x in split.x}) == 10_000


def test_each_label_has_its_shape(data, masks):
    """Spread about the centre ÷ area² depends on the shape alone, not on place, size or angle."""
    points = map(np.argwhere, masks)
    spread = np.array([xy.var(axis=0).sum() / len(xy) for xy in points])
    exact = {"circle": 1 / (2 * np.pi), "square": 1 / 6, "triangle": 3**-1.5, "cross": 0.2231}
    for label, name in enumerate(data.classes):
        assert np.median(spread[data.test.y == label]) == pytest.approx(exact[name], rel=0.02)


def test_place_size_and_colour_vary(data, masks):
    circles = masks[data.test.y == 0]
    centres = np.array([np.argwhere(mask).mean(axis=0) for mask in circles])
    assert (np.ptp(centres, axis=0) > 8).all()
    smallest, largest = np.percentile(circles.sum(axis=(1, 2)), [5, 95])
    assert largest > 1.5 * smallest
    assert (data.test.x[:, 0, 0].std(axis=0) > 50).all()


def test_a_linear_classifier_does_badly(data):
    train, test = (x[:, ::2, ::2].reshape(len(x), -1) / 255 for x in (data.train.x, data.test.x))
    ridge = train.T @ train + np.eye(train.shape[1])
    weights = np.linalg.solve(ridge, train.T @ np.eye(4)[data.train.y])
    assert np.mean((test @ weights).argmax(axis=1) == data.test.y) < 0.4
