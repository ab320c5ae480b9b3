"""Samples in a large mapped file are read from the disk ahead of their step, and no others."""

import mmap

import numpy as np
import pytest

from cnnlab import Model, Trainer
from cnnlab import layers as L
from cnnlab.data import dataset
from cnnlab.data.dataset import Rows

pytestmark = pytest.mark.skipif(not hasattr(mmap, "MADV_WILLNEED"), reason="it takes no advice")
SHAPE = (40, 64, 64, 3)


@pytest.fixture
def path(monkeypatch, tmp_path):
    monkeypatch.setattr(dataset, "LARGE_FILE", 100_000)
    np.save(tmp_path / "x.npy", np.random.default_rng(0).integers(256, size=SHAPE, dtype=np.uint8))
    return tmp_path / "x.npy"


def test_it_asks_for_the_pages_of_the_samples_and_for_no_others(monkeypatch, path):
    monkeypatch.setattr(dataset, "READ_AHEAD", 2 * mmap.PAGESIZE)
    x, asked = np.load(path, mmap_mode="r"), set()

    def advise(file, advice, start, size):
        assert start % mmap.PAGESIZE == 0 and size <= dataset.READ_AHEAD
        asked.update(byte // mmap.PAGESIZE for byte in range(start, start + size))

    monkeypatch.setattr(dataset, "_advise", advise)
    Rows(x, np.arange(40)[::-1]).ask_for(np.array([0, 20, 39, 19]))
    header, size = path.stat().st_size - x.nbytes, x[0].nbytes
    needed = (header + row * size + byte for row in (39, 19, 0, 20) for byte in range(size))
    assert asked == {byte // mmap.PAGESIZE for byte in needed}


def test_each_batch_is_asked_for_a_step_ahead_and_trains_as_from_memory(monkeypatch, path):
    asked, ask_for, weights = [], Rows.ask_for, []

    def spy(rows, some):
        if np.size(rows.rows[some]) == 10:
            asked.append(int(rows.rows[some][0]))
        ask_for(rows, some)

    monkeypatch.setattr(Rows, "ask_for", spy)
    for mode in None, "r":
        model = Model([L.MaxPool(8), L.Flatten(), L.Dense(2)], SHAPE[1:], backend="numpy")
        Trainer(model, "sgd", 10, shuffle=False).fit(np.load(path, mode), np.arange(40) % 2)
        weights.append(model.state_dict()["dense1.weight"])
    assert asked == [10, 0, 20, 10, 30, 20, 30]  # reading a batch asks for it once more
    np.testing.assert_array_equal(*weights)


def test_changes_to_a_private_map_are_not_lost(path):
    x = np.load(path, mmap_mode="c")
    x[3] = 7
    rows = Rows(x, np.arange(40))
    rows[:]
    assert (rows[3] == 7).all()
