"""A user's own optimizer, against the built-in ones and PyTorch's."""

import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from cnnlab import Error, Model, Trainer, optim
from cnnlab import layers as L
from cnnlab.api.trainer import loop_of
from cnnlab.config import load_config
from cnnlab.formats import model_file
from tests.devices import use_backend
from tests.running import assert_same_bits, command, hand_over, tinted, write_tiny

SOURCE = """
from dataclasses import dataclass

import cnnlab


@dataclass
class Momentum(cnnlab.optim.Optimizer, kind="my_momentum"):
    beta: float = 0.9

    def apply(self, w, grad, state, lr, xp):
        v = state.setdefault("v", xp.zeros_like(w))
        v[...] = self.beta * v + grad
        w -= lr * v


@dataclass
class Adam(cnnlab.optim.Optimizer, kind="my_adam"):
    def apply(self, w, grad, state, lr, xp):
        t = state["t"] = state.get("t", 0) + 1
        m = state["m"] = 0.9 * state.get("m", 0) + 0.1 * grad
        v = state["v"] = 0.999 * state.get("v", 0) + 0.001 * grad**2
        w -= lr * (m / (1 - 0.9**t)) / (xp.sqrt(v / (1 - 0.999**t)) + 1e-8)


class AdamW(Adam, kind="my_adamw"):
    decoupled = True
"""
X, Y = tinted(24)
X = X / 255
TWINS = {"my_momentum": {"name": "sgd", "momentum": 0.9}, "my_adam": {"name": "adam"}}
TWINS["my_adamw"] = {"name": "adamw"}
GROUPS = [{"match": "*.bias", "lr_factor": 2, "decay_factor": 0}]
RECIPE = {"schedule": "cosine", "clip_norm": 0.5, "accumulate": 2, "average": 0.5}
GPUS = ["emulator", "gpu"]


@pytest.fixture(autouse=True)
def _define(monkeypatch):
    monkeypatch.setattr(optim.Optimizer, "kinds", dict(optim.Optimizer.kinds))
    monkeypatch.setattr(sys, "path", list(sys.path))
    exec(SOURCE, {"__name__": __name__})


def model_of(backend="numpy", precision="fp32"):
    layers = [L.Conv(8), L.Tanh(), L.Flatten(), L.Dense(3, init="he")]
    return Model(layers, (6, 6, 3), backend=backend, precision=precision)


def with_body(body):
    @dataclass
    class Mine(optim.Optimizer, kind="mine"):
        def apply(self, w, grad, state, lr, xp):
            exec(body, locals())

    return Mine(0.1)


def moves(model, optimizer, **recipe):
    """Each epoch is validated, so filters that a backend has kept would show in the losses."""
    before = model.state_dict()
    history = Trainer(model, optimizer, 4, **recipe).fit(X[:16], Y[:16], 2, (X[16:], Y[16:]))
    moved = np.concatenate([(w - before[name]).ravel() for name, w in model.state_dict().items()])
    return moved, history["validation_loss"]


@pytest.mark.parametrize("recipe", [{}, RECIPE])
@pytest.mark.parametrize("kind", TWINS)
@pytest.mark.parametrize(("precision", "tolerance"), [("fp64", 1e-9), ("fp32", 1e-3)])
def test_it_trains_as_the_built_in_does(kind, precision, tolerance, recipe):
    options = {"lr": 0.01, "weight_decay": 0.1, "groups": GROUPS}
    ours, theirs = (
        moves(model_of(precision=precision), one | options, **recipe)
        for one in ({"name": kind}, TWINS[kind])
    )
    np.testing.assert_allclose(ours[0], theirs[0], atol=tolerance * np.abs(theirs[0]).max())
    assert ours[1] == pytest.approx(theirs[1], rel=tolerance)


@pytest.mark.parametrize("device", GPUS)
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_on_a_gpu_too(monkeypatch, device, precision):
    backend = use_backend(monkeypatch, device, precision)
    ours, theirs = (
        moves(model_of(backend, precision), one | {"lr": 0.05}, clip_norm=2)
        for one in ({"name": "my_momentum"}, TWINS["my_momentum"])
    )
    np.testing.assert_allclose(ours[0], theirs[0], atol=0.01 * np.abs(theirs[0]).max())
    assert ours[1] == pytest.approx(theirs[1], rel=0.01)


@pytest.mark.parametrize("device", GPUS)
def test_a_step_that_overflows_in_fp16_never_reaches_it(monkeypatch, device):
    trainer = Trainer(model_of(use_backend(monkeypatch, device, "fp16"), "fp16"), "my_adam", 4)
    step = loop_of(trainer).step
    step.ops.write(step.loss_scale, np.float32([2.0**24, 0, 0, 0]))
    before = trainer.model.state_dict()
    trainer.step(X[:4], Y[:4])
    assert list(step.state()) == ["loss_scale"]
    assert_same_bits(before, trainer.model.state_dict())


def test_muon_may_leave_it_the_rest():
    ours, theirs = (
        moves(model_of(precision="fp64"), {"name": "muon", "rest": rest}, average=0.5)[0]
        for rest in ("my_adam", "adam")
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-10)


@pytest.mark.parametrize("kind", ["my_momentum", "my_adam"])
def test_it_steps_as_pytorch_does(torch, kind):
    model = Model([L.Dense(3, init="he")], (108,), precision="fp64")
    x = X.reshape(len(X), -1)
    w, b = (torch.tensor(one, requires_grad=True) for one in model.state_dict().values())
    theirs = torch.optim.Adam([w, b], 0.01, weight_decay=0.1)
    if kind == "my_momentum":
        theirs = torch.optim.SGD([w, b], 0.01, momentum=0.9, weight_decay=0.1)
    trainer = Trainer(model, {"name": kind, "lr": 0.01, "weight_decay": 0.1})
    for _ in range(5):
        trainer.step(x, Y)
        theirs.zero_grad()
        torch.nn.functional.cross_entropy(torch.tensor(x) @ w.T + b, torch.tensor(Y)).backward()
        theirs.step()
    np.testing.assert_allclose(model.state_dict()["dense1.weight"], w.detach(), atol=1e-12)


EVERY_FORM = """
state["t"] = state.get("t", 0) + 1
state["fade/d"] = state.get("fade/d", 1.0) * 0.9
state["size"] = state.get("size", 0) + abs(grad).mean()
state["ups"] = state.get("ups", 0) + (grad > 0).astype("int32")
w -= lr * (grad * state["fade/d"] * 0.9 ** state["t"] / state["size"] + state["ups"] / 100)
"""


@pytest.mark.parametrize("device", ["numpy", *GPUS])
def test_all_that_state_holds_resumes_to_the_same_bits(monkeypatch, device):
    backend = use_backend(monkeypatch, device)
    first, second = (Trainer(model_of(backend), with_body(EVERY_FORM), 12) for _ in range(2))
    first.fit(X, Y)
    hand_over(first, second)
    for trainer in first, second:
        trainer.fit(X, Y)
    assert_same_bits(first.model.state_dict(), second.model.state_dict())
    assert_same_bits(*(loop_of(one).step.state() for one in (first, second)))


def test_the_commands_take_it_through_import(capsys, tmp_path, monkeypatch):
    monkeypatch.setattr("cnnlab.run.running._write_report", lambda record: None)
    Path("mine.py").write_text(SOURCE)
    del optim.Optimizer.kinds["own.my_adam"]
    train = "train", "--config", write_tiny(tmp_path), "--set", "optimizer.name=my_adam"
    train += "--set", "schedule=constant"
    assert "For an optimizer of your own, --import" in command(capsys, *train).err
    train += "--import", "mine.py"
    assert command(capsys, *train, "--output", "whole").status == 0
    assert command(capsys, *train, "--output", "parts", "--epochs", 1).status == 0
    more = "train", "--resume", "parts", "--epochs", 3, "--import", "mine.py"
    assert command(capsys, *more).status == 0
    whole, parts = (model_file.read(Path(one, "last.safetensors")) for one in ("whole", "parts"))
    assert_same_bits(whole.tensors | whole.training_tensors, parts.tensors | parts.training_tensors)
    del optim.Optimizer.kinds["own.my_adam"]
    assert command(capsys, "evaluate", "parts").status == 0  # the model needs no optimizer


def test_it_may_shadow_a_built_in_but_not_the_default_or_a_stored_one():
    hand_over(*(Trainer(model_of(), "adam") for _ in range(2)))
    exec(SOURCE.replace("my_adam", "adam"), {"__name__": __name__})
    stored = model_file.read(Path("last.safetensors")).training["config"]
    assert stored["optimizer"]["name"] == "cnnlab.adam"
    model = {"model": {"input": [2], "layers": [{"dense": 2}]}}
    assert type(load_config(model)[0].optimizer) is optim.Adam
    assert not load_config(model | {"optimizer": "adam"})[0].optimizer.built_in


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("w = w - lr * grad", "leaves w as it was"),
        ("self.t = 1; w -= lr * grad", r'self.t, which .* state\["t"\]'),
        ("state['both'] = grad, grad; w -= lr * grad", "is a tuple"),
        ("state['old'] = w; w -= lr * grad", r"w.copy\(\)"),
        ("state['old'] = w[:]; w -= lr * grad", r"w.copy\(\)"),
        ("state['v'] += grad; w -= lr * state['v']", r"state.setdefault\('v'"),
    ],
)
def test_a_slip_is_explained(body, message):
    with pytest.raises(Error, match=f"^mine: .*{message}"):
        Trainer(model_of(), with_body(body), 12).fit(X, Y)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("def apply", "def step", "has no method apply"),
        ("state, lr, xp)", "state, lr)", r"Write def apply\(self, w, grad, state, lr, xp\)"),
        ("lr * v", "lr * (v + self.weight_decay * w)", "already added to grad"),
    ],
)
def test_a_slip_in_the_class_is_explained(old, new, message):
    exec(SOURCE.replace(old, new), {"__name__": __name__})
    with pytest.raises(Error, match=message):
        Trainer(model_of(), "my_momentum")


def test_an_average_that_is_never_stored_is_pointed_out(capsys):
    Trainer(model_of(), "my_momentum", 12).fit(X, Y)
    assert not capsys.readouterr().err
    exec(SOURCE.replace("v[...] =", "v ="), {"__name__": __name__})
    Trainer(model_of(), "my_momentum", 12).fit(X, Y)
    assert capsys.readouterr().err.count("state['v'] stays 0") == 1


def test_a_first_step_that_moves_nothing_is_no_slip():
    Trainer(model_of(), "my_momentum").step(X, Y, lr=0)
    patient = "state['t'] = state.get('t', 0) + 1\nif state['t'] % 5 == 0: w -= lr * grad"
    Trainer(model_of(), with_body(patient)).step(X, Y)


def test_without_the_decorator_its_constants_are_no_options():
    exec(SOURCE.replace("@dataclass", ""), {"__name__": __name__})
    Trainer(model_of(), "my_momentum")
    with pytest.raises(Error, match="To make beta an option, put @dataclass"):
        Trainer(model_of(), {"name": "my_momentum", "beta": 0.5})


def test_it_may_read_its_first_rate_only_beside_the_steps():
    exec(SOURCE.replace("w -= lr * v", "w -= self.lr * v"), {"__name__": __name__})
    with pytest.raises(Error, match="Use the argument lr"):
        Trainer(model_of(), "my_momentum", 12).fit(X, Y)
    exec(SOURCE.replace("w -= lr * v", "w -= lr / self.lr * v"), {"__name__": __name__})
    Trainer(model_of(), "my_momentum", 12).fit(X, Y)
