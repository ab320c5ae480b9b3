"""The CUDA backend against NumPy, for every kind of layer, loss and optimizer that cnnlab has.

The kinds come from the registries, so a new one is tested as soon as it exists. Its required
options get their values from EXAMPLES.
"""

from dataclasses import MISSING, fields

import numpy as np
import pytest

from cnnlab import Error, Model, Trainer
from cnnlab.layers import Layer
from cnnlab.losses import Loss
from cnnlab.optim import Optimizer
from tests.devices import use_backend

EXAMPLES = {"filters": 8, "units": 8, "factor": 2, "group": 2, "layers": [{"conv": 8}, "tanh"]}
EXAMPLES |= {"groups": 2, "times": 2, "shape": [5, 4, 12], "branches": [[{"conv": 3}, "tanh"], []]}
SHAPE = (6, 5, 2)

pytestmark = [
    pytest.mark.parametrize("device", ["emulator", "gpu"]),
    pytest.mark.usefixtures("large_scores"),
]


def built_in(family):
    return [kind for kind, one in family.kinds.items() if one.__module__.startswith("cnnlab.")]


def required_options(member):
    required = [f.name for f in fields(member) if f.default is f.default_factory is MISSING]
    return {name: EXAMPLES[name] for name in required}


def around(layer):
    """A network with that layer, on a map if it takes one. The conv's gradient tests its dx."""
    layers = [{"conv": 8}, layer, "flatten", {"dense": 3}]
    try:
        Model(layers, SHAPE, backend="numpy")
    except Error:
        layers.insert(1, "flatten")
    return layers


def assert_trains_alike(backend, layers, loss="cross_entropy", optimizer=None, fuse=True):
    """Three steps, of which the GPU runs one, records one and replays one."""
    generator, moves = np.random.default_rng(0), []
    x, y = generator.standard_normal((12, *SHAPE)), generator.integers(3, size=12)
    for where, precision in (backend, "fp32"), ("numpy", "fp64"):
        model = Model(layers, SHAPE, loss, where, precision, fuse=fuse)
        before = model.state_dict()
        history = Trainer(model, optimizer or {"name": "sgd", "lr": 0.01}, 4).fit(x, y)
        moved = {name: value - before[name] for name, value in model.state_dict().items()}
        moves.append(moved | {"loss": history[0]["loss"], "predictions": model.predict(x)})
    assert np.abs(moves[1]["conv1.weight"]).max() > 1e-5
    for name, expected in moves[1].items():
        # A weight near 1 is stored to 6e-8, however little it moves.
        atol = 1e-3 * np.abs(expected).max() + 3e-7
        np.testing.assert_allclose(moves[0][name], expected, rtol=0, atol=atol, err_msg=name)


@pytest.mark.parametrize("fuse", [True, False], ids=["fused", "layer_by_layer"])
@pytest.mark.parametrize("kind", built_in(Layer))
def test_layer(monkeypatch, device, kind, fuse):
    layers = around({kind: required_options(Layer.kinds[kind])})
    assert_trains_alike(use_backend(monkeypatch, device), layers, fuse=fuse)


@pytest.mark.parametrize("kind", [kind for kind in built_in(Loss) if kind != "dice"])
def test_loss(monkeypatch, device, kind):
    """Dice needs masks, and test_segmentation.py trains it so."""
    loss = {"name": kind, **required_options(Loss.kinds[kind])}
    assert_trains_alike(use_backend(monkeypatch, device), around("tanh"), loss)


@pytest.mark.parametrize("kind", built_in(Optimizer))
def test_optimizer(monkeypatch, device, kind):
    optimizer = {"name": kind, "weight_decay": 0.1, **required_options(Optimizer.kinds[kind])}
    assert_trains_alike(use_backend(monkeypatch, device), around("tanh"), optimizer=optimizer)
