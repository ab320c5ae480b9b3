import numpy as np
import pytest

from cnnlab import Error, Model, Trainer, optim
from cnnlab import layers as L
from cnnlab.api.model import core_of
from cnnlab.optim.schedules import Schedule
from tests.running import assert_same_bits, tinted

LAYERS = [L.Conv(4), L.BatchNorm(), L.ReLU(), L.Flatten(), L.Dropout(0.2), L.Dense(3)]


def trainer(layers=LAYERS, optimizer="adam", batch_size=8, **options):
    return Trainer(Model(layers, (6, 6, 3), backend="numpy"), optimizer, batch_size, **options)


def line(optimizer, loss="quadratic", **options):
    model = Model([L.Dense(1)], (1,), loss, backend="numpy", precision="fp64")
    model.load_state_dict({"dense1.weight": [[0.0]], "dense1.bias": [0.0]})
    return Trainer(model, optimizer, "full", **options)


@pytest.mark.parametrize(("reduction", "total"), [("mean", 1), ("sum", 2)])
def test_one_step_of_gradient_descent_by_hand(reduction, total):
    # The errors are −2 and −4, so the mean loss is 5, ∂L/∂w = −5 and ∂L/∂b = −3.
    descent = line(optim.SGD(0.1), {"name": "quadratic", "reduction": reduction})
    (row,) = descent.fit([1, 2], [2, 4])
    assert (row["loss"], row["accuracy"]) == (5 * total, None)
    assert descent.model.predict([0, 1]).ravel() == pytest.approx([0.3 * total, 0.8 * total])


def test_calling_fit_again_goes_on():
    once, twice = (trainer(augment={"flip": "alternate", "shift": 1}) for _ in range(2))
    once.fit(*tinted(30), epochs=3)
    twice.fit(*tinted(30), epochs=1)
    assert [row["epoch"] for row in twice.fit(*tinted(30), epochs=2)] == [1, 2, 3]
    assert_same_bits(once.model.state_dict(), twice.model.state_dict())


def test_each_epoch_sees_every_sample_once_in_a_new_order(monkeypatch):
    shuffling, seen = Trainer(line("sgd").model, "sgd", 4), []
    ops = core_of(shuffling.model).ops
    gather = ops.gather_targets
    monkeypatch.setattr(ops, "gather_targets", lambda *a: seen.append(gather(*a)) or seen[-1])
    shuffling.fit(np.zeros(10), np.arange(10.0), epochs=2)
    first, second = np.concatenate(seen).reshape(2, 10).tolist()
    assert sorted(first) == sorted(second) == list(range(10))
    assert sorted(first) != first != second


def test_accumulating_equals_a_larger_batch():
    layers = [layer for layer in LAYERS if not isinstance(layer, L.BatchNorm)]
    whole, parts = trainer(layers, "sgd", 12), trainer(layers, "sgd", 4, accumulate=3)
    for each in (whole, parts):
        each.fit(*tinted(29), epochs=2)
    for name, value in whole.model.state_dict().items():
        np.testing.assert_allclose(parts.model.state_dict()[name], value, atol=1e-6)


def test_a_last_batch_of_one_sample_passes_batch_norm():
    training = trainer(
        [L.Flatten(), L.Dense(5), L.BatchNorm(), L.ReLU(), L.Dense(3)], optim.Adam(0.02)
    )
    training.fit(*tinted(33), epochs=15)
    assert training.model.evaluate(*tinted(33))["accuracy"] == 1


def test_frozen_layers_do_not_move_and_use_their_running_statistics():
    frozen = [L.Conv(4, trainable=False), L.BatchNorm(trainable=False), L.ReLU()]
    training = trainer([*frozen, L.Flatten(), L.Dense(3)], optim.AdamW(0.01))
    model, (x, y) = training.model, tinted(16)
    before = model.state_dict()
    assert model.gradients(x / 255, y)[0] == pytest.approx(model.evaluate(x, y)["loss"], rel=1e-5)
    training.fit(x, y)
    moved = [name for name, value in model.state_dict().items() if (value != before[name]).any()]
    assert moved == ["dense1.weight", "dense1.bias"]


def test_a_loss_that_is_not_finite_names_its_step():
    # The first step takes the weights to 1e200, so the second squares its way past float64.
    with pytest.raises(Error, match="the loss became NaN or infinite at step 2, in epoch 2"):
        line(optim.SGD(1e200)).fit([1.0], [1.0], epochs=5)


def test_a_last_step_that_ruins_the_weights_is_caught_and_cannot_be_saved(tmp_path):
    descent = line(optim.SGD(1e308))
    with pytest.raises(Error, match="a weight became NaN or infinite at step 1"):
        descent.fit([10.0], [10.0])
    with pytest.raises(Error, match="NaN or infinite"):
        descent.model.save("model.safetensors")
    assert not list(tmp_path.iterdir())


def test_tolerance_stops_at_the_first_small_change():
    history = line(optim.SGD(0.1), tolerance=1e-3).fit([1, 2], [2, 4], epochs=1000)
    changes = np.abs(np.diff([row["loss"] for row in history]))
    assert changes[-1] < 1e-3 <= changes[:-1].min()


def test_patience_stops_when_validation_stops_improving():
    # On its way to 4, the output passes the validation target of 2.
    history = line(optim.SGD(0.1), patience=2).fit([1], [4], epochs=50, validation=([1], [2]))
    assert np.argmin([row["validation_loss"] for row in history]) == 2
    assert len(history) == 5
    with pytest.raises(Error, match="give fit a validation"):
        line("sgd", patience=2).fit([1], [4])


def test_a_logistic_output_learns_xor():
    layers = [L.Dense(8), L.Tanh(), L.Dense(1)]
    model = Model(layers, (2,), "binary_cross_entropy", backend="numpy")
    x, y = [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0]
    assert Trainer(model, optim.Adam(0.1), "full").fit(x, y, 100)[-1]["accuracy"] == 1
    np.testing.assert_allclose(model.predict(x).ravel(), y, atol=0.05)


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        ("constant", [1, 1, 1, 1, 1, 1]),
        ({"name": "constant", "warmup": 0.5}, [1 / 3, 2 / 3, 1, 1, 1, 1]),
        ({"name": "step", "every": 1, "factor": 0.5}, [1, 1, 0.5, 0.5, 0.25, 0.25]),
        ("cosine", [1, 0.9330127, 0.75, 0.5, 0.25, 0.0669873]),
        ({"name": "linear", "warmup": 1 / 3}, [0.5, 1, 1, 0.75, 0.5, 0.25]),
    ],
)
def test_schedules(schedule, factors):
    assert [Schedule.parse(schedule).at(done, 2, 3) for done in range(6)] == pytest.approx(factors)
