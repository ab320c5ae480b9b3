"""A user's own loss. Most tests hold it against the built-in one with the same formula."""

from dataclasses import dataclass
from pathlib import Path

import jsonschema
import numpy as np
import pytest

import cnnlab
from cnnlab import Error, Model, Trainer, optim
from cnnlab import layers as L
from cnnlab.api.model import core_of
from cnnlab.config import load_config
from cnnlab.config.json_schema import config_schema
from cnnlab.losses import Loss, Quadratic
from cnnlab.support.errors import InputError, RunError
from tests.backends.cuda.small_run import calls_of, outcome
from tests.devices import use_backend
from tests.running import assert_same_bits, command, write_tiny

SOURCE = """
from dataclasses import dataclass

from cnnlab.losses import Loss


@dataclass
class Squares(Loss, kind="squares"):
    factor: float = 1.0

    def forward(self, output, target, xp):
        assert output.dtype == target.dtype and output.shape == target.shape
        return self.factor / 2 * ((output - target) ** 2).reshape(len(output), -1).sum(axis=1)

    def backward(self, output, target, xp):
        return self.factor * (output - target)
"""
GPUS = ["emulator", "gpu"]
X = np.random.default_rng(0).standard_normal((20, 8))
LABELS = np.arange(20) % 3


@pytest.fixture(autouse=True)
def forget(monkeypatch):
    """Calling it is like starting a new process."""
    released = dict(Loss.kinds)
    monkeypatch.setattr(Loss, "kinds", dict(released))
    return lambda: setattr(Loss, "kinds", dict(released))


def define():
    names = {"__name__": __name__}
    exec(SOURCE, names)
    return names["Squares"]


@pytest.fixture
def Squares(forget):
    return define()


def model_of(loss, backend="numpy", precision="fp64", outputs=3, end=()):
    return Model([L.Dense(8), L.Tanh(), L.Dense(outputs), *end], (8,), loss, backend, precision)


# ---- Training and using a model ----


@pytest.mark.parametrize(
    ("device", "precision"),
    [("numpy", "fp64"), *((gpu, one) for gpu in GPUS for one in ("fp32", "bf16", "fp16"))],
)
def test_it_trains_as_the_built_in_does(monkeypatch, Squares, device, precision):
    backend, found = use_backend(monkeypatch, device, precision), []
    for loss in Squares(), Quadratic():
        model = model_of(loss, backend, precision)
        before = model.state_dict()["dense1.weight"]
        row = Trainer(model, optim.SGD(0.1), 4, accumulate=2).fit(X, LABELS)[0]
        assert not np.array_equal(before, model.state_dict()["dense1.weight"])
        found.append((model.state_dict(), row["loss"], row["accuracy"]))
    assert_same_bits(found[0][0], found[1][0])
    assert found[0][1:] == pytest.approx(found[1][1:], rel=1e-6)


@pytest.mark.parametrize("device", GPUS)
def test_in_fp16_the_loss_scale_saves_a_tiny_gradient(monkeypatch, Squares, device):
    """2⁻²⁶ is below fp16's smallest number, and the rate makes up for it."""
    moves = []
    for backend, precision in (use_backend(monkeypatch, device, "fp16"), "fp16"), ("numpy", "fp64"):
        model = model_of(Squares(2.0**-26), backend, precision)
        before = model.state_dict()["dense2.weight"]
        Trainer(model, optim.SGD(2.0**23), 4).fit(X[:4], LABELS[:4])
        moves.append(model.state_dict()["dense2.weight"] - before)
    np.testing.assert_allclose(*moves, atol=0.01 * np.abs(moves[1]).max())


@pytest.mark.parametrize("device", GPUS)
def test_only_a_capturable_loss_is_replayed(monkeypatch, Squares, device):
    backend, outcomes, counts = use_backend(monkeypatch, device), [], []
    if device == "emulator":  # its graphs cannot hold NumPy's arithmetic, or NumPy's copies
        ops = core_of(model_of(Squares(), backend, "bf16")).ops
        values = ops.to_xp(ops.upload(np.float32([1, -2, 3, 4])))
        Squares.forward = lambda self, output, target, xp: values
        Squares.backward = lambda self, output, target, xp: values[:, None]
    for Squares.capturable in False, True:
        forwards = calls_of(monkeypatch, Squares, "forward")
        trainer = Trainer(model_of(Squares(), backend, "bf16", outputs=1), "sgd", 4)
        trainer.fit(X, LABELS % 2)
        outcomes.append(outcome(trainer))
        counts.append(len(forwards))
    assert counts == [5, 2]  # run once and recorded once
    assert outcomes[0] == outcomes[1]


@pytest.mark.parametrize("device", ["numpy", *GPUS])
def test_the_first_step_without_a_finite_loss_is_named(monkeypatch, Squares, device):
    Squares.forward = lambda self, output, target, xp: xp.where(target[:, 2] > 0, xp.nan, 1.0)
    model = model_of(Squares(), use_backend(monkeypatch, device), "fp32")
    with pytest.raises(RunError, match=r"step 4\b"):
        Trainer(model, "sgd", 4, shuffle=False).fit(X, np.sort(LABELS))


def test_labels_have_an_accuracy_and_predictions_are_the_outputs(Squares):
    model = model_of(Squares(), end=[L.Softmax()])
    outputs = model.predict(X)
    np.testing.assert_allclose(outputs.sum(axis=1), 1)
    scores = model.evaluate(X, LABELS)
    assert scores["loss"] == pytest.approx(np.square(outputs - np.eye(3)[LABELS]).sum() / 40)
    assert scores["accuracy"] == (outputs.argmax(axis=1) == LABELS).mean()


def test_values_may_be_maps_of_any_numbers_and_have_no_accuracy(Squares):
    model = Model([L.Conv(2)], (2, 2, 2), Squares(reduction="sum"), "numpy", "fp64")
    x = X.reshape(20, 2, 2, 2)
    expected = np.square(model.predict(x) - 9 * x).sum() / 2
    scores = model.evaluate(x, 9 * x)
    assert scores["loss"] == pytest.approx(expected) and scores["accuracy"] is None


# ---- Mistakes ----


@pytest.mark.parametrize(
    ("method", "result", "problem"),
    [
        ("forward", lambda z: z.sum(), r"a loss for each sample, .* \(20,\), not shape \(\)"),
        ("forward", lambda z: z, r".* \(20,\), not shape \(20, 3\)"),
        ("forward", lambda z: 1.0, ".* not a float"),
        ("backward", lambda z: z.T, r"a value for each output, .* \(20, 3\), not shape \(3, 20\)"),
    ],
)
def test_a_wrong_shape_is_explained(Squares, method, result, problem):
    setattr(Squares, method, lambda self, output, target, xp: result(output))
    with pytest.raises(InputError, match=f"^squares: {method} must return {problem}"):
        model_of(Squares()).gradients(X, LABELS)


@pytest.mark.parametrize("method", ["forward", "backward"])
def test_a_missing_method_is_named(Squares, method):
    delattr(Squares, method)
    with pytest.raises(InputError, match=rf"Give it a method {method}\(self, output, target, xp\)"):
        Squares()


@pytest.mark.parametrize(
    ("base", "kind", "problem"),
    [
        (Quadratic, "mine", "must derive from Loss"),
        (Loss, "", r'class Mine\(Loss, kind="mine"\)'),
    ],
)
def test_a_class_that_would_pass_for_a_built_in_is_refused(base, kind, problem):
    with pytest.raises(InputError, match=problem):
        type("Mine", (base,), {"__module__": __name__}, kind=kind)


# ---- gradcheck ----


def wrong_rows(model):
    return [row.name for row in cnnlab.gradcheck(model).rows if not row.ok]


@pytest.mark.parametrize(("outputs", "end"), [(1, []), (3, []), (3, [L.Softmax()])])
def test_gradcheck_blames_a_wrong_backward_on_the_loss(Squares, outputs, end):
    assert wrong_rows(model_of(Squares(), outputs=outputs, end=end)) == []
    Squares.backward = lambda self, output, target, xp: (output - target) / len(output)
    assert wrong_rows(model_of(Squares(), outputs=outputs, end=end)) == ["loss"]


def test_a_loss_may_change_its_arguments(Squares):
    def forward(self, output, target, xp):
        output -= target
        target[...] = 0
        return (output**2).sum(axis=1)

    def backward(self, output, target, xp):
        target -= output
        output[...] = 0
        return -2 * target

    Squares.forward, Squares.backward = forward, backward
    model = Model([L.Scale(1)], (2,), Squares(), "numpy")
    x, y = np.float32([[1, 3]]), np.float32([[2, 1]])
    trace = model.trace(x, y)["scale1"]
    assert (trace.output.tolist(), trace.delta.tolist()) == ([[1, 3]], [[-2, 4]])
    assert y.tolist() == [[2, 1]]


def test_gradcheck_gives_targets_that_suit_a_loss_for_classes(Squares):
    """This cross-entropy's gradient holds only for targets that add up to 1."""
    Squares.forward = lambda self, z, t, xp: xp.log(xp.exp(z).sum(axis=1)) - (t * z).sum(axis=1)
    Squares.backward = lambda self, z, t, xp: xp.exp(z) / xp.exp(z).sum(axis=1)[:, None] - t
    assert wrong_rows(model_of(Squares())) == []


@pytest.mark.parametrize("kind", ["mse", "mae"])
def test_gradcheck_passes_the_mean_errors(kind):
    assert wrong_rows(Model([L.Conv(2)], (3, 3, 2), kind, "numpy", "fp64")) == []


# ---- Configs and files ----


def test_the_commands_take_it_through_import(capsys, forget, tmp_path):
    Path("squares.py").write_text(SOURCE, encoding="utf-8")
    start = ["train", "--config", write_tiny(tmp_path), "--set", "loss={name: squares, factor: 2}"]
    for line in (
        [*start, "--set", "schedule=constant", "--output", "whole"],
        [*start, "--set", "schedule=constant", "--output", "parts", "--epochs", 1],
        ["train", "--resume", "parts", "--epochs", 3],
        ["evaluate", "parts"],
    ):
        forget()
        refused = command(capsys, *line)
        assert refused.status == 2 and "For a loss of your own, --import" in refused.err
        assert command(capsys, *line, "--import", "squares.py").status == 0
    whole, parts = (cnnlab.load(f"{run}/last.safetensors") for run in ("whole", "parts"))
    assert_same_bits(whole.state_dict(), parts.state_dict())


def later_built_in():
    @dataclass
    class Later(Loss, kind="squares"):
        __module__ = "cnnlab.losses"


def saved_loss(path):
    return type(cnnlab.api.model.core_of(cnnlab.load(path, "numpy")).loss).__name__


def test_a_saved_loss_keeps_its_meaning_when_its_name_is_built_in(forget, Squares):
    model_of("squares").save("own.safetensors")
    forget()
    later_built_in()
    model_of("squares").save("later.safetensors")
    with pytest.raises(Error, match=r"'own.squares' is not a loss.*--import"):
        cnnlab.load("own.safetensors")
    assert Loss.parse("squares").built_in
    define()
    assert not Loss.parse("squares").built_in
    assert (saved_loss("own.safetensors"), saved_loss("later.safetensors")) == ("Squares", "Later")


def test_the_schema_takes_both_names():
    later_built_in()
    validator = jsonschema.Draft7Validator(config_schema())
    for loss, known in ("squares", True), ({"name": "cnnlab.squares"}, True), ("cubes", False):
        config = {"model": {"input": [2], "layers": ["relu"]}, "loss": loss}
        assert validator.is_valid(config) == known


def test_a_users_loss_shadows_any_built_in_but_not_the_default():
    model_of("cross_entropy").save("built-in.safetensors")

    @dataclass
    class Mine(Loss, kind="cross_entropy"):
        power: float = 2
        forward = backward = lambda self, output, target, xp: output

    assert saved_loss("built-in.safetensors") == "CrossEntropy"
    config = {"model": {"input": [2], "layers": ["relu"]}}
    assert load_config(config)[0].loss.plain()["name"] == "cnnlab.cross_entropy"
    stored = load_config(config, {"loss": "cross_entropy"})[0].plain()
    assert stored["loss"]["name"] == "own.cross_entropy"
    assert load_config(stored, {"loss.power": 3})[0].loss == Mine(3)
