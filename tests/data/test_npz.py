import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from cnnlab.support.errors import InputError
from tests.data.loading import load_npz

X = np.random.default_rng(0).integers(0, 256, (5, 4, 6, 3), np.uint8)
GOOD = {"x_train": X[:3], "y_train": [2, 0, 1], "x_test": X[3:], "y_test": [1, 2]}


@pytest.fixture
def save(tmp_path):
    def save(writer=np.savez, **changes):
        arrays = {key: value for key, value in (GOOD | changes).items() if value is not None}
        writer(tmp_path / "set.npz", **arrays)
        return tmp_path / "set.npz"

    return save


@pytest.mark.parametrize("writer", [np.savez, np.savez_compressed])
def test_arrays_come_back_as_they_were_saved(save, writer):
    data = load_npz(save(writer, notes=np.array([{"not": "read"}])))
    for loaded, saved in zip([*data.train, *data.test], GOOD.values(), strict=True):
        assert_array_equal(loaded, saved, strict=True)
    assert data.classes is None


@pytest.mark.parametrize("dtype", [np.uint8, np.int64, np.float64])
@pytest.mark.parametrize(("saved", "loaded"), [((), (1,)), ((7,), (7,)), ((4, 6), (4, 6, 1))])
def test_numbers_and_greyscale_get_a_last_axis(save, saved, loaded, dtype):
    data = load_npz(save(x_train=np.ones((3, *saved), dtype), x_test=np.ones((2, *saved), dtype)))
    assert (data.train.x.shape, data.test.x.shape) == ((3, *loaded), (2, *loaded))
    assert data.train.x.dtype == dtype


def test_values_to_regress_on_are_left_alone(save):
    values = np.linspace(-1, 1, 10).reshape(5, 2)
    data = load_npz(save(y_train=values[:3], y_test=values[3:]))
    assert_array_equal(data.train.y, values[:3], strict=True)


@pytest.mark.parametrize("kind", [str, str.encode])
def test_names_become_labels_in_sorted_order(save, kind):
    names = [kind(name) for name in ("γάτα", "ant", "dog")]
    data = load_npz(save(y_train=names, y_test=[names[2], names[0]]))
    assert data.classes == ["ant", "dog", "γάτα"]
    assert (data.train.y.tolist(), data.test.y.tolist()) == ([2, 0, 1], [1, 2])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x_test": None, "X_test": X}, "lacks x_test. It has: x_train, y_train, y_test, X_test"),
        ({"y_train": [0, 1]}, r"x_train has 3 samples, but y_train has the shape \(2,\)"),
        ({"y_test": 1}, r"y_test has the shape \(\)"),
        ({"x_test": X[3:, :2]}, r"\(3, 4, 6, 3\), and x_test \(2, 2, 6, 3\)"),
        ({"y_test": np.eye(2)}, r"\(3,\), and y_test \(2, 2\)"),
        ({"x_test": X[:0], "y_test": []}, "x_test is empty"),
        ({"x_train": X[:3, None]}, r"x_train has the shape \(3, 1, 4, 6, 3\)"),
        ({"x_train": ["a.png", "b.png", "c.png"]}, "x_train must hold real numbers"),
        ({"y_train": [1j, 2j, 3j]}, "y_train must hold real numbers or names"),
        ({"x_test": X[3:] / 1.0}, "x_train is uint8 and x_test is float64"),
        ({"y_train": np.array([0, 1, 2], object)}, "y_train holds Python objects"),
        ({"y_train": ["a", "b", "c"]}, "both as names"),
        ({"y_train": ["a", "b", "c"], "y_test": ["a", "bb"]}, "y_train lacks: 'bb'"),
        ({"y_train": ["a", "", "c"], "y_test": ["a", "c"]}, "some labels are empty"),
        ({"y_train": ["a", "\ud800", "c"], "y_test": ["a", "c"]}, "not valid text"),
        ({"y_train": np.uint32([97, 98, 2**30]).view("U1"), "y_test": ["a", "b"]}, "not valid"),
    ],
)
def test_wrong_arrays_are_explained(save, changes, message):
    with pytest.raises(InputError, match=f"(?s)set.npz.*{message}"):
        load_npz(save(**changes))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: b"", "cut short"),
        (lambda content: content[:-40], "cut short"),
        (lambda content: re.sub(rb"(PK\x01\x02..).", rb"\1~", content), "corrupt"),  # zip version
        (lambda content: content.replace(X[0].tobytes(), X[1].tobytes()), "x_train is corrupt"),
    ],
)
def test_a_damaged_file_is_named(save, damage, message):
    path = save()
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=f"set.npz.*{message}"):
        load_npz(path)


def test_an_npy_file_is_explained(tmp_path):
    np.save(tmp_path / "x.npy", X)
    with pytest.raises(InputError, match=r"(?s)x\.npy holds a single array.*np\.savez"):
        load_npz(tmp_path / "x.npy")


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"absent\.npz: No such file"):
        load_npz(tmp_path / "absent.npz")
