"""`health` measures what the other methods give, and speaks up only where something is wrong."""

import tracemalloc

import numpy as np
import pytest

import cnnlab
from cnnlab import Error, Model, Trainer
from cnnlab import layers as L
from cnnlab.model import inspection
from tests.devices import BACKENDS, use_backend

X = np.random.default_rng(0).standard_normal((64, 20))
Y = (X[:, 0] > 0).astype(int)


def deep(activation, depth=10, **options):
    return [L.Repeat(depth, [L.Dense(16, **options), activation]), L.Dense(2)]


def notes_of(layers, x=X, y=Y):
    return " ".join(Model(layers, x.shape[1:], backend="numpy").health(x, y).notes)


@pytest.mark.parametrize("backend", BACKENDS)
def test_its_numbers_over_several_batches(monkeypatch, backend):
    layers = [L.Conv(4, trainable=False), L.Residual([L.Conv(4), L.ReLU()]), L.Flatten()]
    model = Model([*layers, L.Dense(2)], (2, 5, 2), backend=use_backend(monkeypatch, backend))
    model.load_state_dict(model.state_dict() | {"conv2.bias": np.array([0, -99, 0, -99])})
    x, y = X[:13].reshape(13, 2, 5, 2), Y[:13]
    monkeypatch.setattr(inspection, "BATCH", 5)
    health = model.health(x, y)
    traces, (_, gradients) = model.trace(x, y), model.gradients(x, y)
    assert [row.name for row in health] == list(traces)
    for row in health:
        trace = traces[row.name]
        expected = trace.output.mean(), trace.output.std(), np.linalg.norm(trace.delta)
        assert (row.mean, row.deviation, row.delta_norm) == pytest.approx(expected, 1e-3, 1e-7)
    both = np.append(gradients["conv2.weight"], gradients["conv2.bias"])
    assert health["conv2"].gradient_norm == pytest.approx(np.linalg.norm(both), 1e-4)
    assert (health["conv1"].gradient_norm, health["conv1"].dead) == (None, None)
    assert (health["relu1"].dead, health["relu1"].units) == (2, 4)
    assert "2 of 4" in repr(health) and "<td>2 of 4</td>" in health._repr_html_()


@pytest.mark.parametrize(("init", "is_sick"), [("he", True), ("auto", False)])
def test_cnn4_after_an_epoch(real_cifar10, monkeypatch, init, is_sick):
    monkeypatch.setenv("CNNLAB_DATA", str(real_cifar10))
    options = {"model.layers.9": {"dense": {"units": 4, "init": init}}, "backend": "numpy"}
    options |= {"schedule": "constant", "train.epochs": 1}
    model = cnnlab.fit("cnn4", options, quiet=True).model
    data = cnnlab.load_data("cifar10", classes=model.classes, limit=128)
    notes = model.health(*data.train).notes
    assert ["of 128 in relu3" in note for note in notes] == [True] * is_sick


@pytest.mark.parametrize(
    "name", ["cnn4", "mlp", "fashion_mnist", "cifar10_fast", "unet", "autoencoder"]
)
def test_a_shipped_network_starts_well(name):
    model = Model.from_config(name, {"backend": "numpy"})
    targets = {"unet": {"targets": "masks"}, "autoencoder": {"targets": "inputs"}}.get(name, {})
    x, y = cnnlab.load_data("shapes", limit=32, **targets).train
    height, width, channels = model.input_shape
    health = model.health(x[:, :height, :width, :channels], y)
    assert repr(health).endswith("Nothing looks wrong, on 32 samples.")


def test_ten_sigmoids_before_and_after_training():
    model = Model(deep(L.Sigmoid()), [20], backend="numpy")
    for _ in range(2):
        (note,) = model.health(X, Y).notes
        assert note.startswith("The gradient vanishes") and "at dense1." in note
        Trainer(model, "adam", 16).fit(X, Y, epochs=5)


@pytest.mark.parametrize(
    ("layers", "words"),
    [
        ([L.Concat([[], deep(L.Sigmoid())]), L.Dense(2)], "The gradient vanishes"),
        (deep(L.Tanh(), init=0.01), "The signal fades: the outputs of tanh10"),
        (deep(L.ReLU(), init=2.0), "The signal explodes"),
        (deep(L.ReLU(), 14, init=1000.0), "The output of dense11 is NaN or infinite"),
        (deep(L.ReLU(), 5, init="zero"), "16 of 16 in relu3, and as large a share in 2 more"),
    ],
)
def test_a_fault_is_named(layers, words):
    assert words in notes_of(layers)


@pytest.mark.parametrize(
    "layers",
    [
        deep(L.ReLU()),
        deep(L.Sigmoid(), 3),
        [*deep(L.ReLU(), 3)[:-1], L.Dense(2, init="zero")],
        [L.Residual([L.Dense(8), L.GELU(), L.Dense(20), L.ChannelScale(1e-6)]), *deep(L.ReLU(), 2)],
        [L.Gate([L.Dense(4, init="zero"), L.ReLU(), L.Dense(20), L.Sigmoid()]), L.Dense(2)],
        [L.Scale(1e5), L.Dense(16), L.BatchNorm(), L.ReLU(), *deep(L.ReLU(), 2)],
        [L.ReLU()],
    ],
)
def test_what_is_meant_or_harmless_raises_no_alarm(layers):
    assert notes_of(layers) == ""


@pytest.mark.parametrize(("dead", "notes"), [(75, 0), (91, 1)])
def test_the_limit_lies_between_a_trained_cnn4_and_one_that_started_with_he(dead, notes):
    x = np.tile([-1.0] * dead + [1] * (128 - dead), (32, 1))
    assert len(Model([L.ReLU()], [128], "mse", "numpy").health(x, x).notes) == notes


def test_on_one_sample_most_units_may_be_silent():
    model = Model([L.ReLU()], [8], "mse", "numpy")
    x = np.tile([1.0] + [-1] * 7, (32, 1))
    assert (len(model.health(x[:1], x[:1]).notes), len(model.health(x, x).notes)) == (0, 1)


def test_many_samples_are_neither_copied_nor_all_read():
    x = np.broadcast_to(X[0], (2_000_000, 20))
    y = np.zeros(len(x), int)
    model = Model(deep(L.Tanh(), 1), [20], backend="numpy")
    tracemalloc.start()
    health = model.health(x, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert health.samples == 512 and peak < 5_000_000
    with pytest.raises(Error, match="599 targets for 600 samples"):
        model.health(x[:600], y[:599])
    with pytest.raises(Error, match="Did you mean 'tanh1'"):
        health["tanh"]


def test_it_knows_its_layers_and_how_one_sample_is_given():
    model = Model([L.Dense(3), L.ReLU(), L.Dense(2)], [2])
    health = model.health([[1, 2]], [0])
    assert len(health) == 3 and "relu1" in health and "relu2" not in health
    with pytest.raises(Error, match=r"pass \[y\]"):
        model.health([[1, 2]], 0)
