"""The ways in which a user's own layer may write its gradients, its statistics and its arrays."""

from dataclasses import dataclass

import numpy as np
import pytest

from cnnlab import Error, Model, Trainer
from cnnlab import layers as L
from tests.devices import BACKENDS, use_backend

X = np.random.default_rng(0).standard_normal((12, 3)).astype(np.float32)
Y = np.arange(12) % 3


@pytest.fixture
def Gain(monkeypatch):
    """y = w x, as channel_scale computes it, with a line of code for an option."""
    monkeypatch.setattr(L.Layer, "kinds", dict(L.Layer.kinds))

    @dataclass
    class Gain(L.Layer, kind="gain"):
        in_backward: str = "w.grad[...] = dw"
        in_forward: str = "pass"
        in_build: str = "pass"

        def build(self, shape):
            self.w = self.declare("weight", shape, 1.0)
            self.total = self.declare("total", shape, 0.0, statistic=True)
            exec(self.in_build, vars(self) | {"np": np})
            return shape

        def forward(self, x, ctx):
            ctx.save(self, x.copy())
            y = x * self.w.value
            if ctx.learning:
                exec(self.in_forward, vars(self) | {"x": x})
            return y

        def backward(self, dy, ctx):
            (x,) = ctx.restore(self)
            dx = dy * self.w.value
            exec(self.in_backward, vars(self) | {"x": x, "dy": dy, "dw": (dy * x).sum(axis=0)})
            return dx

    return Gain


def trained(layers, backend="numpy"):
    model = Model(layers, (3,), backend=backend)
    Trainer(model, {"name": "sgd", "lr": 0.5}, 2, accumulate=2).fit(X, Y)
    return model.state_dict()


@pytest.mark.parametrize("device", BACKENDS)
@pytest.mark.parametrize(
    "line",
    [
        "w.grad[...] = dw",
        "w.grad = dw",
        "w.grad += dw",
        "w.grad = w.grad + dw[None]",
        "w.grad = dw; dy[...] = 0",
    ],
)
def test_each_spelling_learns_as_the_built_in_layer_does(monkeypatch, Gain, device, line):
    def layers(middle):
        return [L.Dense(3), L.Tanh(), L.Residual([middle]), L.Dense(3)]

    own = Gain(line, in_forward="x[...] = 0", name="g")
    found = trained(layers(own), use_backend(monkeypatch, device))
    expected = trained(layers(L.ChannelScale(name="g")))
    assert np.abs(expected["g.weight"] - 1).max() > 0.01
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, atol=1e-5)


@pytest.mark.parametrize("device", BACKENDS)
@pytest.mark.parametrize(
    "line", ["total.value = total.value + x.sum(axis=0)", "total.value += x.sum(axis=0)"]
)
def test_an_assigned_statistic_is_kept(monkeypatch, Gain, device, line):
    found = trained([Gain(in_forward=line)], use_backend(monkeypatch, device))
    np.testing.assert_allclose(found["gain1.total"], X.sum(axis=0), atol=1e-5)


@pytest.mark.parametrize("device", BACKENDS)
def test_a_value_that_build_assigns_is_the_first(monkeypatch, Gain, device):
    layer = Gain(in_build="w.value = np.arange(3)")
    model = Model([layer], (3,), "mse", use_backend(monkeypatch, device))
    assert model.predict([[5.0, 5, 5]]).tolist() == [[0, 5, 10]]


@pytest.mark.parametrize("device", BACKENDS)
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"in_backward": "w.grad = dy * x"}, r"weight.grad was given shape \(2, 3\).*\(3,\). Sum"),
        ({"in_backward": "w.grad = dw.sum()"}, r"weight.grad was given shape \(\).*\(3,\)"),
        ({"in_backward": "w.grad = None"}, r"weight.grad was given nothing"),
        ({"in_backward": "w.grad[...] = dy * x"}, r"parameters.py:\d+ .*weight has \(3,\)"),
        ({"in_backward": "w.grad += dy * x"}, r"parameters.py:\d+ .*weight has \(3,\)"),
        ({"in_forward": "total.value = x"}, r"total.value was given shape \(2, 3\)"),
        ({"in_build": "w.value = np.ones(2)"}, r"weight.value was given shape \(2,\)"),
    ],
)
def test_a_wrong_shape_is_explained(monkeypatch, Gain, device, options, message):
    with pytest.raises(Error, match=f"^gain1.*{message}"):
        trained([Gain(**options)], use_backend(monkeypatch, device))
