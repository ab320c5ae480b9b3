"""`cnnlab.gradcheck` finds a planted mistake wherever its layer stands, and blames no other."""

from dataclasses import dataclass

import numpy as np
import pytest

import cnnlab
from cnnlab import Error, Model
from cnnlab import layers as L


@pytest.fixture
def Formula(monkeypatch):
    monkeypatch.setattr(L.Layer, "kinds", dict(L.Layer.kinds))

    @dataclass
    class Formula(L.Layer, kind="formula"):
        y: str = "x * x"
        dx: str = "2 * x * dy"

        def forward(self, x, ctx):
            noise = ctx.xp.random.random(x.shape)
            ctx.save(self, x, noise)
            return eval(self.y, {"x": x, "np": np, "noise": noise})

        def backward(self, dy, ctx):
            x, noise = ctx.restore(self)
            return eval(self.dx, {"x": x, "dy": dy, "np": np, "noise": noise})

    return Formula


PLACES = {
    "first": lambda one: [one, L.Dense(3)],
    "alone": lambda one: [one],
    "behind frozen": lambda one: [L.Dense(3, trainable=False), one, L.Dense(3)],
    "before a zero head": lambda one: [L.Dense(3), one, L.Dense(3, init="zero")],
    "behind zeros": lambda one: [L.Dense(3, init="zero"), one],
    "behind huge values": lambda one: [L.Scale(1e9), one, L.Scale(1e-18)],
    "behind tiny values": lambda one: [L.Scale(1e-9), one],
    "nested": lambda one: [L.Residual([L.Concat([[L.Repeat(1, [one])]])]), L.Dense(3)],
    "in a gate": lambda one: [L.Gate([one, L.Sigmoid()])],
    "in a faint branch": lambda one: [L.Residual([one, L.ChannelScale(1e-9)])],
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    ("dx", "wrong"),
    [("2 * x * dy", []), ("0 * dy", ["formula1"]), ("2.002 * x * dy", ["formula1"])],
)
def test_a_wrong_dx_is_found_and_named(Formula, place, dx, wrong):
    result = cnnlab.gradcheck(Model(PLACES[place](Formula(dx=dx)), (3,), "mse"))
    assert (result.wrong, result.ok, bool(result)) == (wrong, not wrong, not wrong), result


def test_two_mistakes_are_both_named(Formula):
    layers = [Formula(dx="dy"), L.Dense(3), Formula(), Formula(dx="dy")]
    assert cnnlab.gradcheck(Model(layers, (3,))).wrong == ["formula1", "formula3"]


@pytest.mark.parametrize(
    ("y", "dx"),
    [("np.log(x)", "dy / x"), ("x * (noise > 0.5)", "dy * (noise > 0.5)"), ("0 * x", "0 * dy")],
)
def test_a_narrow_domain_or_a_random_mask_is_no_mistake(Formula, y, dx):
    assert cnnlab.gradcheck(Formula(y, dx), (6, 6, 2)).ok
    assert not cnnlab.gradcheck(Formula(y, f"{dx} + 0.1 * dy"), (6, 6, 2)).ok


def test_values_on_a_kink_are_no_mistake(Formula):
    root = Formula("np.sqrt(x)", "dy / (2 * np.sqrt(x))")
    layers = [L.Conv(3), L.ReLU(), L.Dropout(), L.ReLU(), L.MaxPool(), root, L.Flatten()]
    assert cnnlab.gradcheck(Model(layers, (6, 6, 2))).ok


def test_a_layer_whose_statistic_moves_in_every_pass_is_checked(monkeypatch):
    monkeypatch.setattr(L.Layer, "kinds", dict(L.Layer.kinds))

    @dataclass
    class Growing(L.Layer, kind="growing"):
        def build(self, shape):
            self.count = self.declare("count", (1,), 1.0, statistic=True)
            return shape

        def forward(self, x, ctx):
            self.count.value = self.count.value + 1
            return self.count.value * x

        def backward(self, dy, ctx):
            return self.count.value * dy

    assert cnnlab.gradcheck(Growing(), 3).ok


def test_the_result_is_a_table():
    result = cnnlab.gradcheck(L.Conv(4), (6, 6, 2))
    names = ["conv1.dx", "conv1.weight", "conv1.bias"]
    lines = [line.split() for line in str(result).splitlines()[1:-1]]
    assert [(line[0], line[-1]) for line in lines] == [(name, "ok") for name in names]
    assert all(f"<tr><td>{name}</td>" in result._repr_html_() for name in names)


def test_the_model_is_left_as_it_was():
    model = Model([L.Conv(2), L.BatchNorm(), L.ReLU(), L.Flatten(), L.Dense(3)], (4, 4, 1))
    x = np.linspace(0, 1, 32).reshape(2, 4, 4, 1)
    before = model.state_dict(), model.predict(x), model.task
    assert cnnlab.gradcheck(model).ok
    np.testing.assert_equal((model.state_dict(), model.predict(x), model.task), before)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda: (L.ReLU(),), "the shape of one input"),
        (lambda: (L.ReLU, (3,)), "Call it"),
        (lambda: (Model([L.Dense(2)], (3,)), (3,)), "without one"),
    ],
)
def test_a_wrong_call_is_explained(arguments, message):
    with pytest.raises(Error, match=message):
        cnnlab.gradcheck(*arguments())
