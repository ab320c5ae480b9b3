"""Muon as users meet it: its options, its two halves, resuming, and runs from before it."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import cnnlab
from cnnlab import Error, Model, Trainer, optim
from cnnlab.config import load_config
from tests.devices import BACKENDS, use_backend
from tests.running import assert_same_bits, tinted, write_tiny

LAYERS = [{"conv": 8}, "batchnorm", "relu", "flatten", {"dense": 3}]


def moved_by(optimizer, layers=LAYERS):
    model = Model(layers, (6, 6, 3), backend="numpy")
    before = model.state_dict()
    Trainer(model, optimizer, 8).fit(*tinted(8))
    after = model.state_dict()
    return {
        name for name in before if "running" not in name and (after[name] != before[name]).any()
    }


def test_each_half_has_its_own_rate():
    assert moved_by(optim.Muon(rest=optim.SGD(0))) == {"conv1.weight"}
    assert moved_by(optim.Muon(0)) == moved_by("adam") - {"conv1.weight"}


def test_either_half_may_have_nothing_to_do():
    assert moved_by("muon", ["flatten", {"dense": 3}]) == {"dense1.weight", "dense1.bias"}
    only_filters = [{"conv": {"filters": 3, "bias": False}}, "global_avgpool"]
    assert moved_by("muon", only_filters) == {"conv1.weight"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rest": "muon"}, "cannot take the rest"),
        (
            {"groups": [{"match": "*.bias"}]},
            r"groups.*no trainable parameter of this.*conv1.weight",
        ),
        ({"rest": {"name": "sgd", "groups": [{"match": "conv1.weight"}]}}, r"rest.groups"),
        ({"steps": 0}, "from 1 to 100"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(Error, match=message):
        moved_by({"name": "muon", **options})


@pytest.mark.parametrize("rest", [{}, {"optimizer.rest": "adamw"}])
def test_one_option_of_the_rest_can_be_set(rest):
    config, _ = load_config("shapes", {"optimizer": "muon", **rest, "optimizer.rest.lr": 0.5})
    assert config.optimizer.rest == optim.AdamW(0.5)


@pytest.mark.parametrize("backend", BACKENDS)
def test_it_resumes_to_the_same_bits(monkeypatch, tmp_path, backend):
    settings = {"backend": use_backend(monkeypatch, backend), "precision": "mixed"}
    settings |= {"optimizer": "muon", "schedule": "constant", "data.limit": 24}
    config = write_tiny(tmp_path)
    whole = cnnlab.fit(config, settings | {"train.epochs": 2}, "whole")
    cnnlab.fit(config, settings | {"train.epochs": 1}, "parts")
    parts = cnnlab.fit(config, settings | {"train.epochs": 2}, "parts", resume=True)
    assert_same_bits(parts.model.state_dict(), whole.model.state_dict())
    assert whole.history[-1]["lr"] == 0.02


def test_a_run_of_the_earlier_cifar10_fast_keeps_its_recipe():
    """The file is what the last release wrote for `train --config cifar10_fast --seed 1`."""
    (run := Path("run")).mkdir()
    shutil.copy(Path(__file__).parents[1] / "formats/2/cifar10_fast.yaml", run / "config.yaml")
    config, _ = load_config(run / "config.yaml")
    assert (config.optimizer.kind, config.train.epochs) == ("sgd", 12)
    assert load_config("cifar10_fast")[0].optimizer.kind == "muon"
    assert np.isclose(config.network.layers[-2].factor, 1 / 9)
