"""Pickles that were written before the modules moved into packages still open."""

import pickle
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

import cnnlab
from cnnlab.support.moved import NEW_NAMES


@pytest.mark.parametrize("old", NEW_NAMES)
def test_an_old_name_gives_the_new_module(old):
    assert import_module(old) is import_module(NEW_NAMES[old])


def test_a_released_pickle():
    saved = pickle.loads((Path(__file__).parents[1] / "formats/2/objects.pickle").read_bytes())
    np.testing.assert_allclose(saved["model"].predict(saved["x"]), saved["predictions"], atol=1e-6)
    assert [row["epoch"] for row in saved["history"]] == [1, 2]
    assert "dense1" in str(saved["summary"]) and isinstance(saved["error"], cnnlab.Error)
    model = cnnlab.Model(saved["layers"], (2,), backend="numpy")
    cnnlab.Trainer(model, saved["optimizer"]).fit(saved["x"], [0, 1])
