"""`fuse: false` runs the layers' own code, and `gradcheck` checks that and the fused plan."""

import pickle
from dataclasses import dataclass

import numpy as np
import pytest

import cnnlab
from cnnlab import Model, Trainer
from cnnlab import layers as L
from cnnlab.backends.geometry import Geometry
from cnnlab.backends.numpy import fused_conv, pooled, winograd
from tests.devices import BACKENDS, use_backend
from tests.running import command, tinted, write_tiny

BLOCK = [L.Conv(8), L.BatchNorm(), L.ReLU(), L.MaxPool(2)]
LAYERS = [*BLOCK, L.Residual(BLOCK[:2]), L.ReLU(), L.Flatten(), L.Dense(8), L.ReLU(), L.Dense(3)]


@pytest.fixture
def calls(monkeypatch):
    """Gathers names such as "conv1.backward", as the layers' own methods run."""
    found = set()

    def spy_on(kind, name):
        def method(layer, *arguments, original=getattr(kind, name)):  # noqa: B008
            found.add(f"{layer.name}.{name}")
            return original(layer, *arguments)

        monkeypatch.setattr(kind, name, method)

    for kind in {type(layer) for layer in LAYERS}:
        spy_on(kind, "forward"), spy_on(kind, "backward")
    return found


@pytest.mark.parametrize("backend", BACKENDS)
def test_every_layers_own_code_runs_and_gives_the_same_weights(monkeypatch, calls, backend):
    weights, counts = [], []
    for fuse in True, False:
        model = Model(LAYERS, (6, 6, 3), backend=use_backend(monkeypatch, backend), fuse=fuse)
        Trainer(model, {"name": "sgd", "lr": 0.01}, 8).fit(*tinted(24))
        weights.append(model.state_dict()), counts.append(len(calls))
    assert counts[0] < counts[1] == 2 * 12
    for name, expected in weights[0].items():
        np.testing.assert_allclose(weights[1][name], expected, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("method", ["predict", "forward"])
def test_inference_and_copies_stay_unfused(calls, method):
    model = pickle.loads(pickle.dumps(Model(LAYERS, (6, 6, 3), backend="numpy", fuse=False)))
    getattr(model, method)(tinted(2)[0])
    assert len(calls) == 12


def test_it_may_change_on_resuming(calls, tmp_path):
    config = write_tiny(tmp_path)
    cnnlab.fit(config, {"train.epochs": 1}, "run")
    calls.clear()
    run = cnnlab.fit(config, {"train.epochs": 2, "fuse": False}, "run", resume=True)
    assert len(run.history) == 2 and "conv1.backward" in calls


@pytest.mark.parametrize(("owner", "verdict"), [(L.Conv, "WRONG"), (fused_conv.FusedConv, "fused")])
def test_gradcheck_finds_a_wrong_backward_in_either_plan(capsys, monkeypatch, owner, verdict):
    right = owner.backward
    monkeypatch.setattr(owner, "backward", lambda self, dy, *rest: right(self, 1.01 * dy, *rest))
    done = command(capsys, "gradcheck", "--config", "shapes")
    rows = {line.split()[0]: line.split()[-1] for line in done.out.splitlines()}
    assert (done.status, rows["conv1.weight"], rows["dense1.weight"]) == (1, verdict, "ok")


def test_fast_paths_decline_an_option_that_they_do_not_know():
    @dataclass(frozen=True)
    class Later(Geometry):
        unheard_of: int = 1

    fields = vars(Geometry.of((16, 16), (3, 3), (1, 1), "same"))
    w, pool = np.zeros((32, 3, 3, 32)), Geometry.of((16, 16), (2, 2), (2, 2), "valid")
    for value in 1, 2:
        geometry = Later(**fields, unheard_of=value)
        assert winograd.wins(8, w, geometry) == (value == 1)
        assert (pooled.choose(w[..., :3], geometry, pool, 8) is not None) == (value == 1)
