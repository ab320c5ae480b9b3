"""A user's kind shadows a built-in of the same name, and files keep what they meant."""

import copy
import pickle
from dataclasses import dataclass
from pathlib import Path

import jsonschema
import numpy as np
import pytest
import yaml
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import cnnlab
from cnnlab import Error, Model, Trainer
from cnnlab.config import load_config
from cnnlab.config.json_schema import config_schema
from cnnlab.formats import migrations, model_file
from cnnlab.layers import Dense, Layer, Repeat
from cnnlab.losses import Loss
from tests.running import write_tiny

X = np.array([[1.0, -2.0]])


@pytest.fixture(autouse=True)
def forget(monkeypatch):
    """Calling it is like starting a new process."""
    released = dict(Layer.kinds)
    monkeypatch.setattr(Layer, "kinds", dict(released))
    return lambda: setattr(Layer, "kinds", dict(released))


def users_own(kind="times"):
    @dataclass
    class Mine(Layer, kind=kind):
        factor: float = 2

        def forward(self, x, ctx):
            return self.factor * x

        backward = forward


def later_built_in():
    @dataclass
    class Times(Layer, kind="times"):
        __module__ = "cnnlab.layers.later"

        def forward(self, x, ctx):
            return ctx.ops.scale(x, 3.0)

        backward = forward

    return Times


def model_of(layer):
    return Model([layer], (2,), "quadratic", backend="numpy")


def factor(model):
    return model.predict(X)[0, 0]


@pytest.mark.parametrize("own", ["times", "ti_mes"])
@pytest.mark.parametrize("typed", ["times", "Times"])
def test_in_a_config_the_users_kind_comes_first(own, typed):
    built_in = later_built_in()
    assert factor(model_of(typed)) == 3
    users_own(own)
    assert factor(model_of(typed)) == 2
    assert factor(model_of("cnnlab.times")) == factor(model_of(built_in())) == 3


def test_a_saved_own_layer_never_becomes_the_built_in(forget):
    users_own()
    model_of("times").save("m.safetensors")
    forget()
    later_built_in()
    with pytest.raises(Error, match=r"'own.times' is not a kind of layer.*--import"):
        cnnlab.load("m.safetensors")
    users_own()
    assert factor(cnnlab.load("m.safetensors", "numpy")) == 2


def test_a_saved_built_in_never_becomes_the_users():
    later_built_in()
    model_of("times").save("m.safetensors")
    users_own()
    assert factor(cnnlab.load("m.safetensors", "numpy")) == 3


def test_a_run_resumes_only_with_the_kind_that_it_began_with(forget, tmp_path):
    config, changes = write_tiny(tmp_path), {"model.layers": ["times", "flatten", {"dense": 3}]}
    users_own()
    cnnlab.fit(config, changes | {"train.epochs": 1}, "run")
    forget()
    later_built_in()
    for source, folder in ("run/config.yaml", "again"), (config, "run"):
        with pytest.raises(Error, match="--import"):
            cnnlab.fit(source, {} if folder == "again" else changes, folder, resume=True)
    users_own()
    assert len(cnnlab.fit("run/config.yaml", {"train.epochs": 2}, "run", resume=True).history) == 2


def test_an_own_layers_options_can_have_any_ordinary_name():
    @dataclass
    class Pick(Layer, kind="pick"):
        names: list[str]
        width: int

    assert Pick(["a"], 2).plain() == {"own.pick": {"names": ["a"], "width": 2}}


def test_the_schema_takes_both_names():
    later_built_in()
    config = yaml.safe_load("model: {input: [2], layers: [times, cnnlab.times: {name: a}]}")
    jsonschema.validate(config, config_schema())


def test_the_first_kinds_are_all_built_in_and_never_grow():
    assert [len(kinds) for kinds in migrations.FIRST_KINDS.values()] == [17, 5]
    for family, kinds in migrations.FIRST_KINDS.items():
        assert all(family.kinds[kind].built_in for kind in kinds)


def test_a_built_in_is_written_bare_unless_it_is_shadowed():
    silu = Layer.parse("cnnlab.silu")
    assert silu.plain() == "silu"
    users_own("silu")
    assert silu.plain() == "cnnlab.silu"
    assert Layer.parse("silu").plain() == {"own.silu": {"factor": 2}}


def test_stored_built_ins_stay_so_inside_containers():
    inner = {"residual": {"layers": ["relu"], "shortcut": [{"concat": [["relu"]]}]}}
    model = model_of({"repeat": {"times": 1, "layers": [inner]}})
    model.save("m.safetensors")
    pickled = pickle.dumps(model)
    for kind in "relu", "residual", "concat":
        users_own(kind)
    for opened in cnnlab.load("m.safetensors", "numpy"), pickle.loads(pickled):
        assert opened.predict(X).tolist() == [[2, 0]]


@pytest.mark.parametrize("kind", ["softmax", "sigmoid"])
def test_a_loss_does_not_take_a_users_last_layer_for_the_built_in(kind):
    expected = Model([{"scale": 2}], (2,), backend="numpy").predict(X)
    users_own(kind)
    np.testing.assert_allclose(Model([kind], (2,), backend="numpy").predict(X), expected)


@pytest.mark.parametrize("typed", ["times", "own.times"])
def test_an_override_reaches_a_stored_own_layer(typed):
    users_own()
    stored = {"model": {"input": [2], "layers": [{"own.times": {"factor": 2}}]}}
    config, _ = load_config(stored, {f"model.layers.0.{typed}.factor": 5})
    assert config.model.layers[0].factor == 5


def as_format_3(file):
    with safe_open(file, "numpy") as opened:
        metadata = {key: text.replace('"own.', '"') for key, text in opened.metadata().items()}
    metadata["cnnlab_format"] = "3"
    tensors = load_file(file)
    save_file(tensors, file, metadata | {"checksum": model_file.checksum(metadata, tensors)})


def test_a_run_of_format_3_resumes_with_its_own_layer_and_loss(forget, monkeypatch, tmp_path):
    monkeypatch.setattr(Loss, "kinds", dict(Loss.kinds))

    @dataclass
    class Squares(Loss, kind="squares"):
        def forward(self, output, target, xp):
            return ((output - target) ** 2).sum(axis=1)

        def backward(self, output, target, xp):
            return 2 * (output - target)

    users_own("silu")
    layers = [{"residual": ["silu"]}, "flatten", {"dense": 3}]
    changes = {"model.layers": layers, "loss": "squares", "train.epochs": 1}
    cnnlab.fit(write_tiny(tmp_path), changes, "run")
    for file in Path("run").glob("*.safetensors"):
        as_format_3(file)
    config = Path("run/config.yaml")
    config.write_bytes(config.read_bytes().replace(b"own.", b"").replace(b"{factor: 2.0}", b"{}"))
    forget()
    with pytest.raises(Error, match=r"'own.silu' is not a kind of layer.*--import"):
        cnnlab.fit(config, {"train.epochs": 2}, "run", resume=True)
    users_own("silu")
    assert len(cnnlab.fit(config, {"train.epochs": 2}, "run", resume=True).history) == 2


def test_a_loss_that_no_backend_knows_is_refused(monkeypatch):
    monkeypatch.setattr(Loss, "kinds", dict(Loss.kinds))

    class Hinge(Loss, kind="hinge"):
        pass

    with pytest.raises(Error, match="cannot compute Hinge"):
        Model(["relu"], (2,), Hinge())


def define_cells(k):
    """A layer and a loss, as a notebook defines them each time that their cell runs."""

    @dataclass
    class Times(Layer, kind="times"):
        def forward(self, x, ctx):
            return k * x

        backward = forward

    @dataclass
    class Squares(Loss, kind="squares"):
        def forward(self, output, target, xp):
            return k * ((output - target) ** 2).sum(axis=1)

        def backward(self, output, target, xp):
            return 2 * k * (output - target)

    return Times, Squares


@pytest.fixture
def outdated(monkeypatch):
    """Its layer and its loss both double, and the classes that now have their kinds triple."""
    monkeypatch.setattr(Loss, "kinds", dict(Loss.kinds))
    Times, Squares = define_cells(2)
    define_cells(3)
    return Model([Dense(2, init="identity"), Repeat(2, [Times()])], (2,), Squares(), "numpy")


@pytest.mark.parametrize("make", [lambda model: model, copy.copy, copy.deepcopy])
def test_a_model_and_its_copies_keep_the_classes_of_their_objects(outdated, make):
    model = make(outdated)
    assert factor(model) == 4
    assert model.evaluate(X, 0 * X)["loss"] == 2 * (4**2 + 8**2)
    assert model.layers[1].layers[0].forward(1, None) == 2


def test_a_copy_shares_nothing_with_its_model(outdated):
    outdated.classes = ["a", "b"]
    other = copy.copy(outdated)
    other.classes[0] = "c"
    Trainer(other, "sgd").step(X, np.array([0]))
    assert (factor(outdated), outdated.classes) == (4, ["a", "b"]) and factor(other) != 4


def test_find_lr_tries_the_models_own_classes(outdated):
    search = Trainer(outdated, {"name": "sgd"}).find_lr(X, 0 * X)
    assert search.losses[0] == pytest.approx(160)


def test_an_outdated_model_is_not_pickled_and_the_advice_works(outdated):
    with pytest.raises(Error, match=r"times has been defined anew.*model\.save"):
        pickle.dumps(outdated)
    outdated.save("m.safetensors")
    assert factor(cnnlab.load("m.safetensors", "numpy")) == 9


def test_an_option_of_none_is_saved_though_its_default_is_another():
    @dataclass
    class Clip(Layer, kind="clip"):
        top: float | None = 0.5

        def forward(self, x, ctx):
            return x.clip(-9, self.top)

    model_of(Clip(None)).save("m.safetensors")
    assert factor(cnnlab.load("m.safetensors", "numpy")) == 1
