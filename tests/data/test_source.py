import numpy as np
import pytest

from cnnlab import Error
from cnnlab.data import preprocessing
from cnnlab.data.classes import class_table
from cnnlab.data.dataset import Dataset, Rows, Split
from cnnlab.data.preprocessing import Normalization
from cnnlab.data.sources import DataSource
from tests.data.loading import source


def read(y, **options):
    """Each sample's x is its row, so that it can be traced."""
    x = np.arange(len(y), dtype=np.float32)[:, None]
    np.savez("d.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    return source("npz", "d.npz", **options).read((1,))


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
    parts = source("npz", validation=0.25).divide(Dataset(split, split), seed=0, are_classes=False)
    assert np.bincount(parts.validation.y).tolist() == [25, 15, 10]
    assert sorted([*parts.train.x.ravel(), *parts.validation.x.ravel()]) == list(range(200))
    assert (split.y[parts.validation.x.ravel()] == parts.validation.y).all()
    other = source("npz", validation=0.25).divide(Dataset(split, split), seed=1, are_classes=False)
    assert (other.validation.x != parts.validation.x).any()

    limited = source("npz", limit=10).divide(Dataset(split, split), seed=0, are_classes=False)
    assert (
        np.bincount(limited.train.y).tolist() == np.bincount(limited.test.y).tolist() == [5, 3, 2]
    )
    with pytest.raises(Error, match="empty"):
        source("npz", validation=0.001).divide(Dataset(split, split), seed=0, are_classes=False)


def test_normalization_is_each_channels_mean_and_deviation():
    x = np.random.default_rng(0).integers(256, size=(900, 20, 20, 3), dtype=np.uint8)
    x[..., 2] = 77
    measured = Normalization.measure(x)
    assert measured.mean == pytest.approx((x / 255).mean(axis=(0, 1, 2)))
    assert measured.std == pytest.approx([*(x / 255).std(axis=(0, 1, 2))[:2], 1])
    far = np.random.default_rng(0).standard_normal((100, 2)) + 1e9
    assert Normalization.measure(far).std == pytest.approx(far.std(axis=0))


def test_a_large_set_is_measured_on_evenly_spaced_samples(monkeypatch):
    monkeypatch.setattr(preprocessing, "MOST_VALUES", 400)
    monkeypatch.setattr(preprocessing, "SAMPLE_VALUES", 100)
    x = np.random.default_rng(0).integers(256, size=(60, 10), dtype=np.uint8)
    assert Normalization.measure(x[:40]).mean == pytest.approx((x[:40] / 255).mean(axis=0))
    measured = Normalization.measure(Rows(x, np.arange(60)))
    assert measured.mean == pytest.approx((x[::6] / 255).mean(axis=0))
    assert measured.std == pytest.approx((x[::6] / 255).std(axis=0))


def test_bytes_are_measured_without_rounding():
    x = np.full((100_000, 2), 255, np.uint8)
    x[0] = 0
    assert Normalization.measure(x).std == pytest.approx((x / 255).std(axis=0), rel=1e-9)


@pytest.mark.parametrize("share", [0.5, 0.8, 0.99])
def test_validation_leaves_each_class_a_training_sample(share):
    split = Split(np.arange(24)[:, None], np.repeat([0, 1, 2, 3], [1, 1, 2, 20]))
    data = source("npz", validation=share).divide(Dataset(split, None, None, list("abcd")), 0, True)
    assert set(data.train.y) == {0, 1, 2, 3}
    assert len(data.validation.y) == min(round(share * 24), 20)
    assert sorted([*data.train.x.ravel(), *data.validation.x.ravel()]) == list(range(24))


def test_only_a_folder_can_skip_files():
    with pytest.raises(Error, match="skip_unreadable"):
        source("cifar10", skip_unreadable=True)


def test_rows_are_indexed_like_the_array_that_they_stand_for():
    base = np.arange(24).reshape(6, 2, 2)
    rows, array = Rows(base, np.array([4, 0, 3])), base[[4, 0, 3]]
    assert (len(rows), rows.shape, rows.ndim, rows.dtype) == (3, array.shape, 3, array.dtype)
    assert rows.nbytes == array.nbytes
    for some in (1, slice(1, None), np.array([2, 0]), np.array([True, False, True])):
        np.testing.assert_array_equal(rows[some], array[some], strict=True)
    np.testing.assert_array_equal(np.asarray(rows, float), array.astype(float), strict=True)
    with pytest.raises(IndexError, match="whole samples"):
        rows[..., None]


@pytest.mark.parametrize("encode", [lambda y: y, lambda y: y[:, None] / 1, lambda y: np.eye(2)[y]])
def test_the_class_table(encode):
    train, test = (Split(y, encode(y)) for y in (np.repeat([0, 1], [1200, 3]), np.array([0])))
    assert class_table(Dataset(train, test, classes=["cat", "dog"])).splitlines() == [
        "class  training  test",
        "cat       1,200     1",
        "dog           3     0",
        "(all)     1,203     1",
    ]
    assert class_table(Dataset(train, test)) == ""


def test_a_long_class_table_keeps_the_largest_and_the_smallest():
    counts = np.full(1000, 2)
    counts[[400, 500]] = 1, 9
    y = np.repeat(np.arange(1000), counts)
    text = class_table(Dataset(Split(y, y), None, classes=[f"c{n}" for n in range(1000)]))
    rows = [line.split() for line in text.splitlines()]
    assert len(rows) == 22
    assert [rows[1], rows[11], *rows[-2:]] == [
        ["c500", "9"],
        ["(981", "more)", "1,962"],
        ["c400", "1"],
        ["(all)", "2,006"],
    ]


def test_the_real_cifar10s_four_classes(real_cifar10):
    chosen = source("cifar10", str(real_cifar10), ["bird", "cat", "dog", "ship"])
    dataset = chosen.read((32, 32, 3))
    assert (len(dataset.train.x), len(dataset.test.x)) == (20_000, 4_000)
    assert dataset.train.x.dtype == np.uint8
    assert dataset.test.y[:4].tolist() == [1, 3, 3, 1]  # cat, ship, ship, cat


SPELT_OUT = {"skip_unreadable": "false", "fit": "crop", "white_level": None, "targets": None}
SPELT_OUT |= dict.fromkeys(["file_column", "label_column", "images", "tags"])


@pytest.mark.parametrize("name", DataSource.kinds)
def test_another_sources_option_is_dropped_if_it_says_nothing(name):
    stored = source(name, **SPELT_OUT)
    assert stored.name == name
    assert stored.plain() == source(name, fit="crop").plain()
    assert ("tags" in stored.plain()) == (name == "table")
    assert DataSource.parse(stored.plain()) == stored


def test_another_sources_option_is_refused_with_its_owner():
    with pytest.raises(Error, match=r"tags: folder has no such option\. It is for: table"):
        source("folder", tags=";")


@pytest.mark.parametrize(
    ("name", "given", "expected", "taken"),
    [
        ("table", None, "tags", "tags"),
        ("table", "labels", "values", "labels"),
        ("table", None, "labels", None),
        ("npz", None, "values", "values"),
        ("shapes", None, "masks", "masks"),
        ("folder", None, "masks", None),
    ],
)
def test_a_source_takes_the_expected_targets_if_it_has_them(name, given, expected, taken):
    chosen = source(name, targets=given)
    chosen.expect(expected)
    assert chosen.targets == taken


def test_numbered_samples_remember_their_rows():
    read(np.arange(30) % 3)
    chosen = source("npz", "d.npz", ["2", "0"], validation=0.3, limit=9)
    data = chosen.divide(chosen.read((1,), numbered=True), 0, are_classes=True)
    for split in data.train, data.validation, chosen.read_test((1,), numbered=True).test:
        assert split.rows == split.x[:].ravel().tolist()
