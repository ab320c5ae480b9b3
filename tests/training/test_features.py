"""Where only the head learns, the frozen layers run once."""

import numpy as np
import pytest

import cnnlab
from cnnlab.model.core import ModelCore
from cnnlab.training import feature_cache
from tests.devices import use_backend
from tests.running import assert_same_bits, write_tiny

HEAD_ONLY = {
    "model.freeze": ["conv1", "batchnorm1"],
    "data.augment": {},
    "data.validation": 0.2,
    "schedule": "constant",
}


@pytest.fixture
def computed(monkeypatch):
    """The number of samples in each pass through the frozen layers."""
    counts, compute = [], feature_cache.compute

    def counting(core, count, samples, callbacks):
        counts.append(len(samples.y))
        return compute(core, count, samples, callbacks)

    monkeypatch.setattr(feature_cache, "compute", counting)
    return counts


@pytest.mark.parametrize("device", ["numpy", "emulator", "gpu"])
def test_it_learns_the_same_and_resumes_to_the_same_bits(tmp_path, monkeypatch, computed, device):
    keys = HEAD_ONLY | {
        "backend": "numpy" if device == "numpy" else use_backend(monkeypatch, device)
    }
    once = cnnlab.fit(config := write_tiny(tmp_path), keys, quiet=True)
    assert computed == [72, 18]
    cnnlab.fit(config, keys | {"train.epochs": 1}, "cut", quiet=True)
    resumed = cnnlab.fit(config, keys, "cut", resume=True, quiet=True)
    assert_same_bits(resumed.model.state_dict(), once.model.state_dict())

    monkeypatch.setattr(feature_cache, "MOST_VALUES", 0)
    monkeypatch.delattr(ModelCore, "part")
    every_epoch = cnnlab.fit(config, keys, quiet=True)
    for key in ("loss", "validation_loss"):
        ours, expected = ([row[key] for row in run.history] for run in (once, every_epoch))
        np.testing.assert_allclose(ours, expected, rtol=1e-4)


@pytest.mark.parametrize(
    "change",
    [{"data.augment.flip": True}, {"model.freeze": ["conv1"]}, {"model.layers.2": "dropout"}],
)
def test_features_that_vary_are_computed_each_time(tmp_path, computed, change):
    cnnlab.fit(write_tiny(tmp_path), HEAD_ONLY | change, quiet=True)
    assert computed == []
