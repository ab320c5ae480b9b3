"""`fuse: false` runs the layers' own code, which is what `gradcheck` checks."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cnnlab
from cnnlab import Model, Trainer
from cnnlab import layers as L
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


def test_gradcheck_finds_a_wrong_backward(capsys, monkeypatch):
    right = L.Conv.backward
    monkeypatch.setattr(L.Conv, "backward", lambda self, dy, ctx: right(self, 1.01 * dy, ctx))
    done = command(capsys, "gradcheck", "--config", "shapes")
    rows = {line.split()[0]: line.split()[-1] for line in done.out.splitlines()}
    assert (done.status, rows["conv1.weight"], rows["dense1.weight"]) == (1, "WRONG", "ok")


@pytest.mark.parametrize("backend", BACKENDS)
def test_many_threads_predict_with_one_model(monkeypatch, backend):
    model = Model(LAYERS, (6, 6, 3), backend=use_backend(monkeypatch, backend))
    x = tinted(300)[0]
    batches = [x[:1], x[1:3], x, x[3:7]] * 3
    expected = [model.predict(batch) for batch in batches]
    with ThreadPoolExecutor(4) as threads:
        for found, right in zip(threads.map(model.predict, batches), expected, strict=True):
            np.testing.assert_array_equal(found, right)
