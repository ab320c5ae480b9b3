"""Layers inside layers, and the tools that must find them there."""

from dataclasses import dataclass

import jsonschema
import numpy as np
import pytest
import yaml

import cnnlab
from cnnlab import Error, Model, Trainer, optim
from cnnlab import layers as L
from cnnlab.api.model import core_of
from cnnlab.config.json_schema import config_schema
from cnnlab.layers.base import walk
from cnnlab.model import attribution, memory
from tests.running import tinted, write_tiny

SHAPE = (6, 6, 3)
BLOCK = yaml.safe_load("""
- residual:
    drop: 0.3
    layers:
      - conv: {filters: 4, groups: depthwise, bias: false}
      - batchnorm
      - hardswish
      - gate: [global_avgpool, dense: 4, hardsigmoid]
      - channel_scale: 0.5
- concat: [[conv: {filters: 2, groups: 2, dilation: [2, 1]}, groupnorm: 1, relu6], []]
- conv: {filters: 4, kernel: 1}
- layernorm
- gelu: {exact: true}
""")
HEAD = ["silu", "global_avgpool", {"dense": 3}]
REPEATED = [{"conv": 4}, {"repeat": {"times": 2, "layers": BLOCK}}, *HEAD]
WRITTEN_OUT = [{"conv": 4}, *BLOCK, *BLOCK, *HEAD]


def build(layers=REPEATED, **options):
    return Model(layers, SHAPE, backend="numpy", **options)


def assert_same_bits(found, expected):
    assert list(found.state_dict()) == list(expected.state_dict())
    for name, tensor in expected.state_dict().items():
        np.testing.assert_array_equal(found.state_dict()[name], tensor, err_msg=name)


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("optimizer", [optim.Adam(0.01), optim.Muon()], ids=["adam", "muon"])
def test_a_repeat_is_named_and_trained_as_if_written_out(optimizer, fuse):
    models = build(REPEATED, fuse=fuse), build(WRITTEN_OUT, fuse=fuse)
    before = models[0].state_dict()
    for model in models:
        Trainer(model, optimizer, 6).fit(*tinted(12))
    assert_same_bits(*models)
    assert all((before[name] != tensor).any() for name, tensor in models[0].state_dict().items())


def test_a_repeat_counts_as_if_written_out():
    repeated, written_out = build(REPEATED), build(WRITTEN_OUT)
    assert repeated.summary().total == written_out.summary().total
    networks = core_of(repeated).network, core_of(written_out).network
    assert len({memory.sample_values(network, training=True) for network in networks}) == 1


def test_the_summary_counts_a_groups_weights_and_work():
    rows = {row.name: (row.weights, row.biases, row.macs) for row in build().summary().rows}
    assert rows["conv2"] == (4 * 9, 0, 36 * 4 * 9)
    assert rows["conv3"] == (2 * 9 * 2, 2, 36 * 2 * 9 * 2)
    assert (rows["layernorm2"], rows["channel_scale2"]) == ((4, 4, 0), (4, 0, 0))


def test_it_is_saved_loaded_and_resumed_to_the_same_bits(tmp_path):
    config, changes = write_tiny(tmp_path), {"model.layers": REPEATED, "train.epochs": 2}
    changes["schedule"] = "constant"  # so that a run of one epoch is the start of one of two
    whole = cnnlab.fit(config, changes, "whole", quiet=True).model
    cnnlab.fit(config, changes | {"train.epochs": 1}, "halves", quiet=True)
    assert_same_bits(cnnlab.fit(config, changes, "halves", resume=True, quiet=True).model, whole)
    whole.save("model.safetensors")
    loaded, x = cnnlab.load("model.safetensors", "numpy"), tinted(3)[0]
    assert_same_bits(loaded, whole)
    np.testing.assert_array_equal(loaded.predict(x), whole.predict(x))


def test_gradcheck_passes_and_reaches_every_parameter():
    model = build(precision="fp64")
    result = cnnlab.gradcheck(model)
    assert result.ok, result
    expected = {f"{layer.name}.dx" for layer in walk(model.layers)} | {"loss"}
    expected |= {p.name for p in core_of(model).parameters.trainable}
    assert {row.name for row in result.rows} == expected


def test_activations_and_traces_reach_inside():
    model, (x, y) = build(), tinted(4)
    outputs, traces = model.activations(x / 255), model.trace(x / 255, y)
    assert outputs["hardsigmoid2"].shape == traces["hardsigmoid2"].delta.shape == (4, 4)
    np.testing.assert_array_equal(outputs["repeat1"], outputs["gelu2"])
    np.testing.assert_array_equal(outputs["concat1"][..., 2:], outputs["residual1"])
    np.testing.assert_array_equal(traces["repeat1"].delta, traces["residual1"].delta)


def test_grad_cam_looks_inside_a_repeat():
    models = build([L.Repeat(1, WRITTEN_OUT)]), build(WRITTEN_OUT)
    assert [attribution.choose_layer(core_of(model)).name for model in models] == ["silu1"] * 2
    heats = [model.gradcam(tinted(1)[0], 1) for model in models]
    np.testing.assert_array_equal(*heats)


@pytest.mark.parametrize(
    ("pattern", "frozen"),
    [("concat1", {"conv3", "groupnorm1"}), ("gate*", {"dense1", "dense2"})],
)
def test_freezing_a_container_freezes_what_it_holds(pattern, frozen):
    section = {"input": SHAPE, "layers": REPEATED, "freeze": [pattern]}
    model = Model.from_config({"model": section, "backend": "numpy"})
    x, y = tinted(4)
    found, every = model.gradients(x / 255, y)[1], build().gradients(x / 255, y)[1]
    assert {name.partition(".")[0] for name in every if name not in found} == frozen
    np.testing.assert_allclose(found["conv1.weight"], every["conv1.weight"], atol=1e-6)


def test_the_schema_takes_the_short_forms_and_marks_a_mistake():
    jsonschema.validate({"model": {"input": list(SHAPE), "layers": REPEATED}}, config_schema())
    for wrong in {"concat": ["relu"]}, {"conv": {"filters": 2, "groups": "all"}}, {"repeat": 2}:
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate({"model": {"input": [3], "layers": [wrong]}}, config_schema())


def test_drop_skips_the_branch_of_whole_samples_and_only_in_training():
    model = Model([L.Residual([], drop=0.75), L.Dense(2)], (5,), backend="numpy")
    x = np.ones((200, 5))
    y = model.trace(x, np.zeros(200, int))["residual1"].output
    assert {tuple(row) for row in y} == {(1,) * 5, (5,) * 5}
    assert np.mean(y == 1) == pytest.approx(0.75, abs=0.13)  # over four standard deviations
    assert (model.activations(x)["residual1"] == 2).all()


def test_a_users_own_kind_outranks_the_built_in_inside_containers(monkeypatch):
    monkeypatch.setattr(L.Layer, "kinds", dict(L.Layer.kinds))

    @dataclass
    class Mine(L.Layer, kind="silu"):
        def forward(self, x, ctx):
            return 2 * x

    layers = [{"repeat": {"times": 2, "layers": [{"concat": [["silu"], ["cnnlab.relu6"]]}]}}]
    Model(layers, (1,), "quadratic", backend="numpy").save("model.safetensors")
    assert cnnlab.load("model.safetensors", "numpy").forward([[5]]).tolist() == [[20, 10, 6, 5]]


@pytest.mark.parametrize("groups", [1, 3, "depthwise"])
def test_identity_copies_every_channel_of_every_group(groups):
    layer, x = L.Conv(6, init="identity", groups=groups), np.arange(96.0).reshape(1, 4, 4, 6)
    model = Model([layer], x.shape[1:], "quadratic", backend="numpy")
    np.testing.assert_array_equal(model.forward(x), x)


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        (L.Conv(4, groups=3), "do not both divide into 3 groups"),
        (L.Conv(4, 3, padding="valid", dilation=3), "7×7 window does not fit"),
        (L.Conv(9, init="whitening", groups=3), "neither groups nor a dilation"),
        (L.Repeat(2, [L.Conv(27, init="whitening")]), "only the first layer"),
        (L.GroupNorm(2), "3 channels do not divide into 2 groups"),
        ({"concat": []}, "it needs a branch"),
        (L.Concat([[L.MaxPool()], []]), "may differ only in their channels"),
        (L.Concat([[], [L.Dense(2)]]), "it needs a vector"),
        (L.Gate([L.Conv(2)]), "a factor for each channel"),
        (L.Repeat(2, [L.Conv(3, name="mine")]), "the name 'mine' is taken"),
        (L.Repeat(1000, [L.Repeat(1000, ["relu"])]), "more than 100,000 layers"),
    ],
)
def test_a_mistake_is_explained(layer, words):
    with pytest.raises(Error, match=words):
        build([layer])
