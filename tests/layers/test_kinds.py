"""A user's own kind keeps its meaning when a later release builds in one of the same name."""

from dataclasses import dataclass

import jsonschema
import numpy as np
import pytest
import yaml

import cnnlab
from cnnlab import Error, Model
from cnnlab.config.json_schema import config_schema
from cnnlab.layers import Layer
from cnnlab.layers.base import FIRST_KINDS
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
        def forward(self, x, ctx):
            return 2 * x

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
    with pytest.raises(Error, match=r"'times' was a user's own layer.*--import"):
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

    assert Pick(["a"], 2).plain() == {"pick": {"names": ["a"], "width": 2}}


def test_the_schema_takes_both_names():
    later_built_in()
    config = yaml.safe_load("model: {input: [2], layers: [times, cnnlab.times: {name: a}]}")
    jsonschema.validate(config, config_schema())


def test_the_first_kinds_are_all_built_in_and_never_grow():
    assert len(FIRST_KINDS) == 17
    assert all(Layer.kinds[kind].built_in for kind in FIRST_KINDS)


def test_a_loss_that_no_backend_knows_is_refused(monkeypatch):
    monkeypatch.setattr(Loss, "kinds", dict(Loss.kinds))

    class Hinge(Loss, kind="hinge"):
        pass

    with pytest.raises(Error, match="cannot compute Hinge"):
        Model(["relu"], (2,), Hinge())
