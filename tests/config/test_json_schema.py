import json
import math
import re
from dataclasses import dataclass, fields

import pytest
import yaml
from jsonschema import Draft7Validator

from cnnlab import Error
from cnnlab.cli.main import main
from cnnlab.config import Config, load_config
from cnnlab.config.json_schema import config_schema
from cnnlab.layers.base import Layer
from cnnlab.support.files import shipped_configs


class EditorLoader(yaml.SafeLoader):
    """PyYAML reads YAML 1.1. Editors read 1.2, in which 1e-3 is a number."""


EditorLoader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"\d+e-?\d+$"), None)


@pytest.fixture(scope="module")
def validator():
    return Draft7Validator(config_schema())


def config_with(change):
    """`change` is a layer if it starts with a dash, and otherwise a section."""
    layers, section = (change, "") if change.startswith("-") else ("- flatten", change)
    return f"model:\n  input: [8, 8, 3]\n  layers:\n    {layers}\n{section}\n"


def editor_accepts(validator, text):
    return validator.is_valid(yaml.load(text, EditorLoader))


def test_the_command_prints_a_valid_schema_with_every_key(capsys):
    assert main(["schema"]) == 0
    schema = json.loads(capsys.readouterr().out)
    Draft7Validator.check_schema(schema)
    assert list(schema["properties"]) == [*(option.name for option in fields(Config)), "when"]


def test_options_have_their_descriptions_and_defaults(validator):
    schema = validator.schema
    epochs = schema["properties"]["train"]["properties"]["epochs"]
    assert (epochs["default"], epochs["description"]) == (10, "a whole number from 1 to 2³¹ − 1")
    assert schema["properties"]["optimizer"]["default"]["betas"] == [0.9, 0.999]
    adam, *_ = (f for f in schema["definitions"]["optimizer"]["anyOf"] if f.get("const") == "adam")
    assert "Kingma" in adam["description"]
    assert "Cosine(" not in json.dumps(schema), "a signature is no description"


@pytest.mark.parametrize("name", shipped_configs())
def test_shipped_configs_pass_as_written_and_as_resolved(validator, name):
    for text in (shipped_configs()[name].read_text("utf-8"), load_config(name)[0].as_yaml()):
        validator.validate(yaml.load(text, EditorLoader))


@pytest.mark.parametrize(
    "change",
    [
        "- relu",
        "- relu:",
        "- relu: {name: first}",
        "- conv: 64",
        "test_augment: false",
        "- conv: {filters: 4, kernel: [3, 1], padding: valid, trainable: false}",
        "- maxpool: [2, 1]",
        "- maxpool: {stride: null}",
        "- residual: [conv: 3, residual: [relu]]",
        "- residual: {layers: [conv: 4], shortcut: [conv: {filters: 4, kernel: 1}]}",
        "name: 2024",
        "loss: quadratic",
        "loss: {name: cross_entropy, label_smoothing: 0.1, class_weights: null}",
        "optimizer: {name: adamw, lr: 1e-3, groups: [{match: '*.bias', decay_factor: 0}]}",
        "data:",
        "data: shapes",
        "data: {name: npz, path: d.npz, classes: [007, true, cat], normalize: false}",
        "data: {name: mnist, normalize: {mean: [0.5], std: [0.2]}, augment: {flip: alternate}}",
        "train:",
        "train: {batch_size: full, clip_norm: null}",
    ],
)
def test_what_cnnlab_reads_passes(validator, tmp_path, change):
    (tmp_path / "c.yaml").write_text(config_with(change))
    assert editor_accepts(validator, config_with(change))
    assert editor_accepts(validator, load_config("c.yaml")[0].as_yaml())


@pytest.mark.parametrize(
    "change",
    [
        "- conv: {filters: 4, kernal: 3}",
        "- conv: {filters: 0}",
        "- conv: {kernel: 3}",
        "- conv: {filters: 4, kernel: [3, 0]}",
        "- conv: {filters: 4, kernel: [3, 3, 3]}",
        "- conv: 1.5",
        "- conv:",
        "- conv",
        "- convolution: 4",
        "- rellu",
        "- relu: 3",
        "- {conv: 4, relu: null}",
        "- {}",
        "- dropout: 1",
        "- residual: [residual: [conv: 0]]",
        "epochs: 3",
        "seed:",
        "backend: gpu",
        "loss: hinge",
        "loss:",
        "optimizer: {lr: 0.1}",
        "optimizer: {name: adam, momentum: 0.9}",
        "optimizer: {name: sgd, lr: fast}",
        "data: cifar",
        "data: {name: mnist, normalize: {mean: [0.5]}}",
        "data: {name: mnist, classes: cat}",
        "train: {batch_size: all}",
    ],
)
def test_what_cnnlab_refuses_fails(validator, tmp_path, change):
    (tmp_path / "c.yaml").write_text(config_with(change))
    with pytest.raises(Error):
        load_config("c.yaml")
    assert not editor_accepts(validator, config_with(change))


def test_a_users_layer_appears_once_it_is_imported(validator, monkeypatch):
    monkeypatch.setattr(Layer, "kinds", dict(Layer.kinds))

    @dataclass
    class Clip(Layer, kind="clip"):
        low: float
        high: float = math.inf
        axes: int | tuple[int, int] | None = None

    schema = json.loads(json.dumps(config_schema(), allow_nan=False))
    Draft7Validator.check_schema(schema)
    for change in ("- clip: 0.5", "- clip: {low: 0, high: 6, axes: [1, 2]}"):
        assert not editor_accepts(validator, config_with(change))
        assert editor_accepts(Draft7Validator(schema), config_with(change))
    for change in ("- clip", "- clip: low", "- clip: {low: 0, axes: all}"):
        assert not editor_accepts(Draft7Validator(schema), config_with(change))
