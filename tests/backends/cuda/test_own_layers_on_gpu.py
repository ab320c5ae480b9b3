"""A user's own layer among the GPU's ops."""

from dataclasses import dataclass

import numpy as np
import pytest

from cnnlab import Model, Trainer
from cnnlab import layers as L
from tests.backends.cuda.small_run import calls_of, images, outcome
from tests.devices import use_backend


@pytest.fixture
def gain(monkeypatch):
    """A class of layer that is forgotten after the test."""
    monkeypatch.setattr(L.Layer, "kinds", dict(L.Layer.kinds))

    @dataclass
    class Gain(L.Layer, kind="gain"):
        def build(self, shape):
            self.g = self.declare("g", shape, 1.5)
            return shape

        def forward(self, x, ctx):
            assert x.dtype == np.float32 and isinstance(x, ctx.xp.ndarray)
            ctx.save(self, x)
            return x * self.g.value

        def backward(self, dy, ctx):
            (x,) = ctx.restore(self)
            self.g.grad[...] = (dy * x).sum(axis=0)
            return dy * self.g.value

    return Gain


def trainer(layer, backend, precision):
    layers = [L.Flatten(), L.Dense(8), layer, L.Dense(8), L.Softmax()]
    return Trainer(Model(layers, (3, 3, 8), backend=backend, precision=precision), "sgd", 4)


@pytest.mark.parametrize("device", ["emulator", "gpu"])
def test_in_bf16_it_learns_as_on_numpy_with_python_at_every_step(monkeypatch, gain, device):
    backend, changes = use_backend(monkeypatch, device, "bf16"), []
    for training in trainer(gain(), "numpy", "fp32"), trainer(gain(), backend, "bf16"):
        before = training.model.state_dict()
        in_python = calls_of(monkeypatch, training._step, "_find_gradient")
        training.fit(*images(20))
        assert len(in_python) == 5
        changes.append({k: v - before[k] for k, v in training.model.state_dict().items()})
    for name, expected in changes[0].items():
        assert np.abs(changes[1][name] - expected).max() < 0.05 * np.abs(expected).max(), name


@pytest.mark.parametrize("device", ["emulator", "gpu"])
def test_a_capturable_layer_is_replayed(monkeypatch, gain, device):
    backend, outcomes = use_backend(monkeypatch, device, "bf16"), []
    if device == "emulator":  # its graphs cannot hold NumPy's arithmetic
        gain.forward = gain.backward = lambda self, x, ctx: x
    forwards = calls_of(monkeypatch, gain, "forward")
    for gain.capturable in False, True:
        training = trainer(gain(), backend, "bf16")
        training.fit(*images(20))
        outcomes.append(outcome(training))
    assert len(forwards) == 5 + 2  # it is run and recorded, but never rehearsed
    assert outcomes[0] == outcomes[1]
