import numpy as np
import pytest

from cnnlab import Error
from cnnlab.data.dataset import Dataset, Split
from cnnlab.data.normalization import Normalization
from cnnlab.data.source import DataSource


def read(y, **options):
    """Each sample's x is its row, so that it can be traced."""
    x = np.arange(len(y), dtype=np.float32)[:, None]
    np.savez("d.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    return DataSource("npz", "d.npz", **options).read((1,))


@pytest.mark.parametrize(
    ("y", "classes", "rows", "labels"),
    [
        (["cat", "dog", "ant", "dog"], ["dog", "ant"], [1, 2, 3], [0, 1, 0]),
        ([7, 3, 5, 7], ["7", "3"], [0, 1, 3], [0, 1, 0]),
        ([0, 2, 1, 0], ["yes", "no", "007"], [0, 1, 2, 3], [0, 2, 1, 0]),
    ],
)
def test_classes_are_chosen_and_numbered_in_the_order_given(y, classes, rows, labels):
    dataset = read(y, classes=classes)
    assert dataset.classes == classes
    for split in (dataset.train, dataset.test):
        assert (split.x.ravel().tolist(), split.y.tolist()) == (rows, labels)


@pytest.mark.parametrize(
    ("y", "classes", "message"),
    [
        (["cat", "dog"], ["cats", "dog"], "Did you mean 'cat'"),
        (["cat", "dog"], ["cat", "cat"], "listed twice"),
        ([0.5, 1.5], ["a", "b"], "not class labels"),
    ],
)
def test_bad_classes(y, classes, message):
    with pytest.raises(Error, match=message):
        read(y, classes=classes)


def test_validation_and_limit_keep_the_classes_in_proportion():
    split = Split(np.arange(200)[:, None], np.repeat([0, 1, 2], [100, 60, 40]))
    parts = DataSource("npz", validation=0.25).divide(Dataset(split, split), seed=0)
    assert np.bincount(parts.validation.y).tolist() == [25, 15, 10]
    assert sorted([*parts.train.x.ravel(), *parts.validation.x.ravel()]) == list(range(200))
    assert (split.y[parts.validation.x.ravel()] == parts.validation.y).all()
    other = DataSource("npz", validation=0.25).divide(Dataset(split, split), seed=1)
    assert (other.validation.x != parts.validation.x).any()

    limited = DataSource("npz", limit=10).divide(Dataset(split, split), seed=0)
    assert (
        np.bincount(limited.train.y).tolist() == np.bincount(limited.test.y).tolist() == [5, 3, 2]
    )
    with pytest.raises(Error, match="empty"):
        DataSource("npz", validation=0.001).divide(Dataset(split, split), seed=0)


def test_normalization_is_each_channels_mean_and_deviation():
    x = np.random.default_rng(0).integers(256, size=(900, 20, 20, 3), dtype=np.uint8)
    x[..., 2] = 77
    measured = Normalization.measure(x)
    assert measured.mean == pytest.approx((x / 255).mean(axis=(0, 1, 2)))
    assert measured.std == pytest.approx([*(x / 255).std(axis=(0, 1, 2))[:2], 1])
    far = np.random.default_rng(0).standard_normal((100, 2)) + 1e9
    assert Normalization.measure(far).std == pytest.approx(far.std(axis=0))


def test_the_real_cifar10s_four_classes(real_cifar10):
    source = DataSource("cifar10", str(real_cifar10), ["bird", "cat", "dog", "ship"])
    dataset = source.read((32, 32, 3))
    assert (len(dataset.train.x), len(dataset.test.x)) == (20_000, 4_000)
    assert dataset.train.x.dtype == np.uint8
    assert dataset.test.y[:4].tolist() == [1, 3, 3, 1]  # cat, ship, ship, cat
