"""An optimizer group that earlier ones cover is refused, except in a run that already has it."""

import json
from pathlib import Path

import pytest
import yaml
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import cnnlab
from cnnlab import Error, Model, Trainer
from cnnlab import layers as L
from cnnlab.formats import model_file
from tests.running import assert_same_bits, write_tiny

LAYERS = [L.Conv(2), L.Flatten(), L.Dense(3)]


def groups(*patterns):
    return [{"match": one, "lr_factor": 2.0 + index} for index, one in enumerate(patterns)]


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        ({"name": "sgd", "groups": groups("*", "conv1")}, r"groups\.1.*conv1\.weight has '\*'"),
        ({"name": "sgd", "groups": groups("*.bias", "*.weight", "dense1")}, r"groups\.2.*dense1\."),
        ({"name": "muon", "groups": groups("conv1", "*")}, r"groups\.1.*conv1\.weight"),
        (
            {"name": "muon", "rest": {"name": "sgd", "groups": groups("*.bias", "conv1")}},
            r"rest\.groups\.1.*conv1\.bias",
        ),
    ],
)
def test_a_covered_group_is_refused(optimizer, message):
    with pytest.raises(Error, match=message):
        Trainer(Model(LAYERS, (4, 4, 1)), optimizer)


def test_a_group_that_is_partly_covered_gets_the_rest():
    optimizer = cnnlab.optim.SGD(groups=groups("a.bias", "*"))
    assert optimizer.settings(["a.bias", "a.weight"], None) == {
        "a.bias": (2, 0),
        "a.weight": (3, 0),
    }


def store_with(optimizer):
    """Makes the run one of format 3 that had this optimizer."""
    file = Path("run/last.safetensors")
    with safe_open(file, "numpy") as opened:
        metadata = opened.metadata()
    training = json.loads(metadata["training"])
    training["config"]["optimizer"] = optimizer
    metadata |= {"cnnlab_format": "3", "training": json.dumps(training)}
    tensors = load_file(file)
    save_file(tensors, file, metadata | {"checksum": model_file.checksum(metadata, tensors)})
    config = Path("run/config.yaml")
    config.write_text(
        yaml.safe_dump(yaml.safe_load(config.read_bytes()) | {"optimizer": optimizer})
    )


@pytest.mark.parametrize("name", ["adam", "muon"])
@pytest.mark.parametrize("by_own_config", [True, False])
def test_a_stored_run_with_one_resumes_to_the_same_bits(tmp_path, name, by_own_config):
    def optimizer(*patterns):
        own = {"name": name, "groups": groups(*patterns)}
        return own | ({"rest": own | {"name": "adam"}} if name == "muon" else {})

    config = write_tiny(tmp_path)
    changes = {"model.layers": LAYERS, "schedule": "constant", "train.epochs": 2}
    changes["optimizer"] = optimizer("*")
    whole = cnnlab.fit(config, changes, "whole", quiet=True).model.state_dict()
    cnnlab.fit(config, changes | {"train.epochs": 1}, "run", quiet=True)
    changes["optimizer"] = optimizer("*", "conv1")
    store_with(changes["optimizer"])
    cnnlab.load("run/last.safetensors")
    given = ("run/config.yaml", {"train.epochs": 2}) if by_own_config else (config, changes)
    resumed = cnnlab.fit(*given, "run", resume=True, quiet=True).model
    assert_same_bits(resumed.state_dict(), whole)
    with pytest.raises(Error, match="would do nothing"):
        cnnlab.fit(config, changes, "new", resume=True)
