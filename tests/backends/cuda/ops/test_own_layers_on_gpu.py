"""A user's own layer among the GPU's ops."""

import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from cnnlab import Model, Trainer
from cnnlab import layers as L
from cnnlab.support.errors import InputError
from tests.backends.cuda.small_run import calls_of, images, outcome
from tests.devices import use_backend
from tests.simulation.stand_in import child


@pytest.fixture
def gain(monkeypatch):
    """A class of layer that is forgotten after the test."""
    monkeypatch.setattr(L.Layer, "kinds", dict(L.Layer.kinds))

    @dataclass
    class Gain(L.Layer, kind="gain"):
        def build(self, shape):
            self.g = self.declare("g", shape, 1.5)
            return shape

        def forward(self, x, ctx):
            assert x.dtype == np.float32 and isinstance(x, ctx.xp.ndarray)
            ctx.save(self, x)
            return x * self.g.value

        def backward(self, dy, ctx):
            (x,) = ctx.restore(self)
            self.g.grad[...] = (dy * x).sum(axis=0)
            return dy * self.g.value

    return Gain


def trainer(layer, backend, precision):
    layers = [L.Flatten(), L.Dense(8), layer, L.Dense(8), L.Softmax()]
    return Trainer(Model(layers, (3, 3, 8), backend=backend, precision=precision), "sgd", 4)


@pytest.mark.parametrize("device", ["emulator", "gpu"])
def test_in_16_bits_it_learns_as_on_numpy_with_python_at_every_step(monkeypatch, gain, device):
    backend, changes = use_backend(monkeypatch, device), []
    for training in trainer(gain(), "numpy", "fp32"), trainer(gain(), backend, "mixed"):
        before = training.model.state_dict()
        in_python = calls_of(monkeypatch, training._loop.step, "_find_gradient")
        training.fit(*images(20))
        dry_runs = 2 if training.model.backend == "cuda" else 0  # which count the memory
        assert len(in_python) == dry_runs + 5
        changes.append({k: v - before[k] for k, v in training.model.state_dict().items()})
    for name, expected in changes[0].items():
        assert np.abs(changes[1][name] - expected).max() < 0.05 * np.abs(expected).max(), name


@pytest.mark.parametrize("device", ["emulator", "gpu"])
def test_a_capturable_layer_is_replayed(monkeypatch, gain, device):
    backend, outcomes = use_backend(monkeypatch, device), []
    if device == "emulator":  # its graphs cannot hold NumPy's arithmetic
        gain.forward = gain.backward = lambda self, x, ctx: x
    forwards = calls_of(monkeypatch, gain, "forward")
    for gain.capturable in False, True:
        training = trainer(gain(), backend, "mixed")
        training.fit(*images(20))
        outcomes.append(outcome(training))
    assert len(forwards) == 5 + 2  # it is run and recorded, but has no dry run
    assert outcomes[0] == outcomes[1]


@pytest.mark.parametrize("device", ["gpu"])
@pytest.mark.parametrize("spelling", ["self.g.grad = dw", "self.g.grad += dw"])
def test_a_graph_holds_each_way_to_write_a_gradient(monkeypatch, gain, device, spelling):
    def backward(self, dy, ctx):
        (x,) = ctx.restore(self)
        exec(spelling, {"self": self, "dw": (dy * x).sum(axis=0)})
        return dy * self.g.value

    backend, outcomes = use_backend(monkeypatch, device), []
    for gain.capturable in False, True:
        if gain.capturable:
            gain.backward = backward
        training = trainer(gain(), backend, "fp32")
        training.fit(*images(20))
        outcomes.append(outcome(training))
    assert outcomes[0] == outcomes[1]


@pytest.mark.parametrize("device", ["gpu"])
@pytest.mark.parametrize(
    ("capturable", "forward", "problem"),
    [
        (True, lambda x, xp: x * xp.asarray(np.ones(8, np.float32)), "Remove `capturable = True`"),
        (True, lambda x, xp: x / float(abs(x).max()), "Remove `capturable = True`"),
        (False, lambda x, xp: x * np.ones(8, np.float32), "Use `ctx.xp` in place of NumPy"),
        (False, lambda x, xp: np.asarray(x), "Use `ctx.xp` in place of NumPy"),
    ],
    ids=["uploads", "reads", "mixes", "converts"],
)
def test_what_works_only_on_numpy_is_explained(
    monkeypatch, gain, device, capturable, forward, problem
):
    backend = use_backend(monkeypatch, device)
    gain.capturable, gain.backward = capturable, lambda self, dy, ctx: dy
    gain.forward = lambda self, x, ctx: forward(x, ctx.xp)
    trainer(gain(), "numpy", "fp32").fit(*images(12))
    with pytest.raises(InputError, match=f"^gain1: .*{problem}"):
        trainer(gain(), backend, "mixed").fit(*images(12))


@pytest.mark.parametrize("device", ["emulator", "gpu"])
def test_a_layers_own_mistake_keeps_its_traceback(monkeypatch, gain, device):
    gain.forward = lambda self, x, ctx: 1 / 0
    with pytest.raises(ZeroDivisionError):
        trainer(gain(), use_backend(monkeypatch, device), "mixed").fit(*images(4))


NEEDING_LIBRARIES = """
from dataclasses import dataclass
import numpy as np
from cnnlab import Error, Model, layers

@dataclass
class Mine(layers.Layer, kind="mine"):
    def forward(self, x, ctx):
        return eval(formula, {"x": x, "xp": ctx.xp})

for formula in "x @ x", "xp.einsum('ij,jk', x, x)", "xp.random.rand(2, 2)", "xp.fft.fft(x).real":
    try:
        Model([Mine()], (2,), "quadratic", "cuda").predict(np.eye(2, dtype=np.float32))
    except Error as error:
        print(" ".join(str(error).split()))
"""


def test_a_library_that_the_extras_lack_is_named_with_its_command():
    if any(folder for path in sys.path for folder in Path(path).glob("nvidia/*/lib/libcublas*")):
        pytest.skip("cuBLAS is installed")
    lines = child.printed("t4", NEEDING_LIBRARIES).splitlines()
    for line, library in zip(lines, ["cuBLAS", "cuBLAS", "cuRAND", "cuFFT"], strict=True):
        assert line.startswith(f"mine1: on a GPU it needs {library}")
        assert f'Run: pip install "cuda-toolkit[{library.lower()}]==1' in line
