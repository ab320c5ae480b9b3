"""The builders, against published counts. tests/zoo/test_pretrained.py has real weights."""

from pathlib import Path

import numpy as np
import pytest

import cnnlab
from cnnlab import zoo
from cnnlab.config import load_config
from cnnlab.layers.base import walk
from cnnlab.layers.network import named_by
from cnnlab.model.summary import Summary
from tests.running import command

# As torchvision's and timm's tables of models give them.
PARAMETERS = {
    "timm/vgg16": 138_357_544,
    "vgg11_bn": 132_868_840,
    "timm/resnet18": 11_689_512,
    "resnet50": 25_557_032,
    "resnext50_32x4d": 25_028_904,
    "densenet121": 7_978_856,
    "mobilenetv2_100": 3_504_872,
    "mobilenetv3_small_100": 2_542_856,
    "mobilenetv3_large_100": 5_483_032,
    "efficientnet_b0": 5_288_548,
    "efficientnet_b2": 9_109_994,
    "convnext_atto": 3_695_520,
    "convnext_tiny": 28_589_128,
}


@pytest.mark.parametrize("name", PARAMETERS)
def test_a_printed_config_is_the_architecture(capsys, name):
    Path("mine.yaml").write_text(text := command(capsys, "configs", name).out)
    printed = load_config("mine.yaml")[0].network
    built = load_config({"model": zoo.architecture(name)})[0].network
    assert Summary(printed).total["parameters"] == PARAMETERS[name]
    assert Summary(printed).total == Summary(built).total
    assert [p.name for p in printed.parameters] == [p.name for p in built.parameters]
    assert len(text.splitlines()) < 160

    # The same patterns name every layer but the head, each once, in every family.
    patterns = ["stem", *(f"block{stage}_*" for stage in range(1, 6))]
    stages = [[one.name for one in named_by(printed, pattern)] for pattern in patterns]
    assert stages == [[one.name for one in named_by(built, pattern)] for pattern in patterns]
    assert all(stages[:5])
    with_weights = [one.name for one in walk(built.layers) if one.parameters]
    assert [name for stage in stages for name in stage] + ["head"] == with_weights
    assert built.layers[-1].kind == "softmax"


def test_the_shipped_configs_keep_their_names():
    assert load_config("vgg16")[0].network.input_shape == (32, 32, 3)
    assert load_config("timm/vgg16")[0].network.input_shape == (224, 224, 3)


def test_an_architecture_can_be_trained_from_its_name():
    small = {"model.input": [32, 32, 3], "model.new_head": True, "backend": "numpy"}
    data = {"data": {"name": "shapes", "limit": 8}, "train.epochs": 1}
    run = cnnlab.fit("mobilenetv3_small_050", small | data, quiet=True)
    assert run.model.predict(np.zeros((1, 32, 32, 3), np.uint8)).shape == (1, 4)


@pytest.mark.parametrize("kind", ["silu", "conv", "repeat", "residual"])
def test_a_users_own_kind_does_not_enter_a_known_architecture(monkeypatch, kind):
    monkeypatch.setattr(cnnlab.layers.Layer, "kinds", dict(cnnlab.layers.Layer.kinds))

    class Mine(cnnlab.layers.Layer, kind=kind):
        pass

    assert all(one.built_in for one in walk(load_config("efficientnet_b0")[0].network.layers))
