"""A user's own layer: the one that docs/own-layers.md shows."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml

import cnnlab
from cnnlab import Error, Model, Trainer
from cnnlab import layers as L
from cnnlab.cli.main import run_users_code
from tests.devices import BACKENDS, use_backend
from tests.running import command, tinted

PAGE = (Path(__file__).parents[2] / "docs/own-layers.md").read_text(encoding="utf-8")
SWISH = re.search(r'title="swish.py"\n(.*?)```', PAGE, re.DOTALL)[1]
NETWORK = [{"conv": 8}, {"swish": 1.5}, "maxpool", "flatten", {"dense": 3}]
GRADCHECK = "gradcheck --config shapes --import swish.py --set model.layers.4=swish"


@pytest.fixture(autouse=True)
def _forget_imports(monkeypatch):
    monkeypatch.setattr(L.Layer, "kinds", dict(L.Layer.kinds))
    monkeypatch.setattr(sys, "path", list(sys.path))


def write(old="", new=""):
    assert old in SWISH
    Path("swish.py").write_text(SWISH.replace(old, new), encoding="utf-8")
    return "swish.py"


@pytest.mark.parametrize("backend", BACKENDS)
def test_it_trains_saves_and_loads(monkeypatch, backend):
    run_users_code(write())
    models = [
        Model(NETWORK, (6, 6, 3), backend=b) for b in ("numpy", use_backend(monkeypatch, backend))
    ]
    for model in models:
        Trainer(model, {"name": "sgd", "lr": 0.1}, 8).fit(*tinted(30), epochs=2)
    models[1].save("m.safetensors")
    loaded = cnnlab.load("m.safetensors", backend="numpy")
    assert np.abs(loaded.state_dict()["swish1.beta"] - 1.5).max() > 1e-3
    np.testing.assert_allclose(
        loaded.predict(tinted(5)[0]), models[0].predict(tinted(5)[0]), atol=1e-4
    )
    assert loaded.summary().as_dict()["layers"][2]["weights"] == 8

    del L.Layer.kinds["own.swish"]
    with pytest.raises(Error, match=r"'own.swish' is not a kind of layer.*--import"):
        cnnlab.load("m.safetensors")


def test_it_can_be_frozen():
    run_users_code(
        write("    start: float = 1.0\n", "    start: float = 1.0\n    trainable: bool = False\n")
    )
    model = Model(NETWORK, (6, 6, 3), backend="numpy")
    Trainer(model, "adam").fit(*tinted(9))
    assert (model.state_dict()["swish1.beta"] == 1.5).all()


@pytest.mark.parametrize(
    ("old", "new", "wrong"),
    [
        ("", "", []),
        ("(inner * x).reshape", "(1.01 * inner * x).reshape", ["swish1.beta"]),
        (".sum(axis=0)", ".sum(axis=0) * (ctx.xp.arange(64) > 0)", ["swish1.beta"]),
        ("inner * self.beta.value", "inner", ["swish1.dx"]),
        (".sum(axis=0)", ".sum(axis=0) * float('nan')", ["swish1.beta"]),
    ],
)
def test_gradcheck_finds_a_planted_mistake(capsys, old, new, wrong):
    write(old, new)
    done = command(capsys, *GRADCHECK.split())
    assert [line.split()[0] for line in done.out.splitlines() if "WRONG" in line] == wrong
    assert done.status == (1 if wrong else 0)
    assert ("backward of swish1." in done.err) == bool(wrong)


def test_gradcheck_passes_a_gradient_that_is_truly_zero(capsys):
    # Batch norm takes away whatever conv1's bias adds.
    sets = "--set model.layers.1=batchnorm --set model.layers.8=dropout"
    assert command(capsys, "gradcheck", "--config", "shapes", *sets.split()).status == 0


def test_gradcheck_reaches_every_parameter_inside_fused_and_nested_residuals(capsys):
    block = "residual: {layers: [conv: 3, batchnorm], shortcut: [conv: 3]}"
    layers = f"[{block}, relu, dropout, residual: [{block}], flatten, dense: 4, softmax]"
    done = command(capsys, "gradcheck", "--config", "shapes", "--set", f"model.layers={layers}")
    model = Model.from_config("shapes", {"model.layers": yaml.safe_load(layers)})
    learned = [name for name in model.state_dict() if "running" not in name]
    rows = [line.split()[0] for line in done.out.splitlines()[1:]]
    assert [name for name in rows if not name.endswith(".dx")] == [*learned, "loss"]
    assert done.status == 0


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "return x * gate",
            "return (x * gate)[:, 1:]",
            r"swish1: forward returned \(4, 15, 16, 64\)",
        ),
        ("return dy * gate", "dy * gate", "swish1: backward returned None"),
        (', kind="swish"', "", r"swish\.py:\d+: .*name the kind"),
        ("import Layer", "import ReLU as Layer", "must derive from Layer"),
        ("import Layer", "import Layr", r"swish\.py:3: ImportError"),
        ("def build(self, shape):", "def build(self, shape)", "SyntaxError.*line 10"),
    ],
)
def test_mistakes_in_the_file_are_named(capsys, old, new, message):
    write(old, new)
    done = command(capsys, *GRADCHECK.split())
    assert done.status == 2 and re.search(message, done.err), done.err


def test_a_module_can_be_imported_by_name_and_options_are_typed(capsys, monkeypatch):
    write()
    monkeypatch.delitem(sys.modules, "swish", raising=False)
    arguments = ["summary", "--config", "shapes", "--set", "model.layers.1=swish: high", "--import"]
    assert "start: 'high' is not a valid float" in command(capsys, *arguments, "swish").err
    assert command(capsys, *arguments, "absent.py").status == 2
