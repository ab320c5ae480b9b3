"""A CNN whose every part is a student's own, and the slips that they make on the way."""

import traceback

import numpy as np
import pytest

import cnnlab
from cnnlab import Error, Model, Trainer
from cnnlab import layers as L
from tests.running import tinted

CELLS = """
from dataclasses import dataclass

import numpy as np

import cnnlab
from cnnlab.layers import Layer


@dataclass
class Dense(Layer, kind="dense"):
    units: int

    def build(self, shape):
        self.w = self.declare("w", (self.units, shape[0]), "he")
        self.b = self.declare("b", self.units, 0)
        return (self.units,)

    def forward(self, x, ctx):
        ctx.save(self, x)
        return x @ self.w.value.T + self.b.value

    def backward(self, dy, ctx):
        (x,) = ctx.restore(self)
        self.w.grad = dy.T @ x
        self.b.grad = dy.sum(axis=0)
        return dy @ self.w.value


@dataclass
class Conv(Layer, kind="conv"):
    filters: int

    def build(self, shape):
        self.k = self.declare("k", (self.filters, 3, 3, shape[2]), "he")
        return shape[0] - 2, shape[1] - 2, self.filters

    def forward(self, x, ctx):
        windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (1, 2))
        ctx.save(self, windows, x.shape)
        return np.einsum("nhwcij,kijc->nhwk", windows, self.k.value)

    def backward(self, dy, ctx):
        windows, shape = ctx.restore(self)
        self.k.grad = np.einsum("nhwcij,nhwk->kijc", windows, dy)
        dx = np.zeros(shape)
        for i, j in np.ndindex(3, 3):
            dx[:, i : i + dy.shape[1], j : j + dy.shape[2]] += dy @ self.k.value[:, i, j]
        return dx


class Pool(Layer, kind="pool"):
    def build(self, shape):
        return shape[0] // 2, shape[1] // 2, shape[2]

    def forward(self, x, ctx):
        n, h, w, c = x.shape
        y = x.reshape(n, h // 2, 2, w // 2, 2, c).max(axis=(2, 4))
        ctx.save(self, x == y.repeat(2, 1).repeat(2, 2))
        return y

    def backward(self, dy, ctx):
        return ctx.restore(self)[0] * dy.repeat(2, 1).repeat(2, 2)


class Norm(Layer, kind="norm"):
    def build(self, shape):
        self.gamma = self.declare("gamma", shape[-1:], 1)
        self.mean = self.declare("mean", shape[-1:], 0, statistic=True)
        self.var = self.declare("var", shape[-1:], 1, statistic=True)
        return shape

    def forward(self, x, ctx):
        mean, var = self.mean.value, self.var.value
        if ctx.training:
            mean, var = x.mean((0, 1, 2)), x.var((0, 1, 2))
        if ctx.learning:
            self.mean.value = 0.8 * self.mean.value + 0.2 * mean
            self.var.value = 0.8 * self.var.value + 0.2 * var
        std = np.sqrt(var + 1e-5)
        ctx.save(self, (x - mean) / std, std)
        return self.gamma.value * (x - mean) / std

    def backward(self, dy, ctx):
        z, std = ctx.restore(self)
        self.gamma.grad = (dy * z).sum((0, 1, 2))
        dz = dy * self.gamma.value
        return (dz - dz.mean((0, 1, 2)) - z * (dz * z).mean((0, 1, 2))) / std


def softmax(x):
    e = np.exp(x - x.max(1, keepdims=True))
    return e / e.sum(1, keepdims=True)


class Softmax(Layer, kind="softmax"):
    def forward(self, x, ctx):
        ctx.save(self, softmax(x))
        return softmax(x)

    def backward(self, dy, ctx):
        (p,) = ctx.restore(self)
        return p * (dy - (dy * p).sum(1, keepdims=True))


class OfShares(cnnlab.losses.Loss, kind="of_shares"):
    def forward(self, output, target, xp):
        return -(target * xp.log(xp.maximum(output, 1e-12))).sum(1)

    def backward(self, output, target, xp):
        return -target / xp.maximum(output, 1e-12)


class OfScores(cnnlab.losses.Loss, kind="of_scores"):
    def forward(self, output, target, xp):
        return -(target * xp.log(softmax(output))).sum(1)

    def backward(self, output, target, xp):
        return softmax(output) - target


class Descent(cnnlab.optim.Optimizer, kind="descent"):
    def apply(self, w, grad, state, lr, xp):
        w -= lr * grad
"""
CHECKS = {
    "Dense": "Dense(5), (5,)",
    "Conv": "Conv(4), (6, 6, 2)",
    "Pool": "Pool(), (4, 4, 2)",
    "Norm": "Norm(), (4, 4, 2)",
    "Softmax": "Softmax(), (5,)",
    "OfShares": "OfShares(), (5,)",
    "OfScores": "OfScores(), (5,)",
}


@pytest.fixture(autouse=True)
def _forget(monkeypatch):
    for family in L.Layer, cnnlab.losses.Loss, cnnlab.optim.Optimizer:
        monkeypatch.setattr(family, "kinds", dict(family.kinds))


def run(last, old="", new=""):
    assert old in CELLS
    names = {"__name__": __name__, "L": L}
    exec(compile(CELLS.replace(old, new, 1), "cell", "exec"), names)
    return eval(last, names)


def check(part, old="", new=""):
    return run(f"cnnlab.gradcheck({CHECKS[part]})", old, new)


@pytest.mark.parametrize("part", CHECKS)
def test_each_part_passes_gradcheck(part):
    assert check(part).ok


@pytest.mark.parametrize("end", ["], OfScores()", "Softmax()], OfShares()"])
def test_they_train_a_cnn_though_the_cells_are_run_again(capsys, end):
    parts = f"Descent(0.05), [Conv(6), Norm(), L.ReLU(), Pool(), L.Flatten(), Dense(3), {end}"
    optimizer, layers, loss = run(parts)
    model = Model(layers, (6, 6, 3), loss)
    run("None")
    Trainer(model, optimizer, 10).fit(*tinted(60), epochs=6)
    assert model.evaluate(*tinted(30, seed=1))["accuracy"] > 0.9
    model.save("mine.safetensors")
    x = tinted(4)[0]
    np.testing.assert_array_equal(cnnlab.load("mine.safetensors").predict(x), model.predict(x))
    assert cnnlab.gradcheck(model).ok
    assert not capsys.readouterr().err


def test_a_config_that_meets_a_students_kind_says_whose_it_is():
    with pytest.raises(Error, match=r"Your class Conv has taken the name conv. Write cnnlab.conv"):
        run("cnnlab.Model.from_config('shapes')")


def test_a_softmax_before_that_of_the_built_in_loss_is_pointed_out(capsys):
    Trainer(Model(run("[Dense(3), Softmax()]"), (4,)), "sgd")
    assert "softmax1 would be a second" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("part", "old", "new", "hint"),
    [
        ("Dense", "return dy @", "return -dy @", "dense1.dx has the wrong sign"),
        ("Dense", "= dy.T @ x", "= 2 * dy.T @ x", "dense1.w is 2 times what"),
        ("Dense", "dy.sum(", "dy.mean(", "dense1.b is 0.25 times what it should be. The check"),
        ("Dense", "dy.T @ x", "x.T @ dy", "dense1.w is transposed"),
        ("Dense", "dy.T @ x", "0 * dy.T @ x", "dense1.w is 0 everywhere"),
        ("Dense", "self.b.grad =", "self.db =", "dense1.b is 0 everywhere"),
        ("Dense", "dy.T @ x", "dy.T @ x / 0", "dense1.w holds NaN"),
        ("Pool", "return y", "return y.astype('f')", "rounds to float32"),
        ("Pool", "return y", "return y * np.random.default_rng().random()", "other outputs"),
        ("Conv", "windows, dy)", "windows, dy)[:, ::-1, ::-1]", "flipped along its axes 1 and 2"),
        ("Conv", 'kijc", windows, dy)', 'kcij", windows, dy).reshape(4, 3, 3, 2)', "a reshape"),
        ("Conv", "]] +=", "]] =", "= in place of +="),
        ("Norm", " - dz.mean((0, 1, 2))", "", "a missing term"),
        ("OfScores", "softmax(output) - target", "(softmax(output) - target) / 4", "do not divide"),
        ("OfShares", "-target /", "target /", "loss has the wrong sign"),
    ],
)
def test_gradcheck_says_what_a_mistake_looks_like(part, old, new, hint):
    result = check(part, old, new)
    assert not result.ok
    assert hint in str(result) and hint in result._repr_html_()


@pytest.mark.parametrize(
    ("part", "old", "new", "message"),
    [
        ("Dense", "@dataclass", "", "put @dataclass above"),
        ("Dense", "units: int", "units = 3", "Each needs a type"),
        ("Dense", "units: int", "def __init__(self, units): pass", "has an __init__"),
        (
            "Dense",
            "units: int",
            "units: int\n    def __post_init__(self): pass",
            r"super\(\).__post",
        ),
        ("Dense", "def backward", "def back", "has no method backward"),
        ("Dense", "(self, x, ctx)", "(self, x)", r"Write def forward\(self, x, ctx\)"),
        ("Dense", "return (self.units,)", "", "build returned nothing"),
        ("Pool", "shape[0] // 2", "shape[0] / 3", "divide with //"),
        ("Dense", 'declare("b"', 'declare("w"', "only once"),
        ("Pool", "n, h, w, c =", "self.declare('a', 1, 0); n, h, w, c =", "declare a in build"),
        ("Dense", "ctx.save(self, x)", "", "Call ctx.save"),
        ("Dense", "ctx.save(self, x)", "ctx.save(x)", "takes the layer first"),
        ("Dense", "(x,) = ctx.restore(self)", "x = ctx.restore(self).T", r"write \(x,\) ="),
        ("Pool", "ctx.restore(self)[0]", "ctx.restore(self)", r"write \(x,\) ="),
        ("Dense", "self.w.value.T", "self.w.T", r"at cell:\d+ .* Compute with its .value"),
        ("Dense", "+ self.b.value", "+ self.b", "dense1.b is a parameter, not an array"),
        ("Dense", "return dy @", "dy @", "returned None.* return statement"),
        ("Dense", "return dy @", "return x, dy @", "returned a tuple"),
        ("Dense", "return dy @", "return 1j * dy @", "not of real numbers"),
        ("Conv", "->kijc", "->ijck", "so transpose it"),
        ("Pool", "return y", "return y.transpose(1, 2, 3, 0)", "axes are in another order"),
        ("OfScores", "return softmax(output) -", "softmax(output) -", "not nothing"),
        ("OfShares", "(self, output, target, xp)", "(self, output, target)", "Write def forward"),
    ],
)
def test_a_slip_is_explained(part, old, new, message):
    with pytest.raises(Error, match=message):
        check(part, old, new)


def test_any_other_exception_passes_unchanged_with_the_students_line():
    with pytest.raises(ValueError, match="matmul") as caught:
        check("Dense", "dy.T @ x", "dy @ x")
    last = traceback.extract_tb(caught.tb)[-1]
    assert "self.w.grad" in CELLS.splitlines()[last.lineno - 1]
