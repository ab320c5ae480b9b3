"""What a model says of itself: its summary's windows, its outline and its layers' names."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import cnnlab
from cnnlab import Model
from cnnlab import layers as L
from cnnlab.config import load_config
from cnnlab.model.summary import Summary


def rows_of(layers, shape):
    summary = Model(layers, shape, "mse", "numpy").summary()
    return {row["name"]: row for row in summary.as_dict()["layers"]}, str(summary)


@pytest.mark.parametrize(
    ("layer", "padding", "shown"),
    [
        (L.Conv(1, 7, 2), [[2, 3], [2, 3]], " 2+3 "),
        (L.Conv(1, (1, 3), dilation=2), [[0, 0], [2, 2]], " 0, 2 "),
        (L.Conv(1, 3, 2, 1), [[1, 1], [1, 1]], " 1 "),
        (L.Conv(1, 3, 1, "full"), [[2, 2], [2, 2]], " 2 "),
        (L.MaxPool(3, 2, "same"), [[0, 1], [0, 1]], " 0+1 "),
    ],
)
def test_padding(layer, padding, shown):
    rows, text = rows_of([layer], (224, 224, 1))
    assert list(rows.values())[1]["padding"] == padding
    assert shown in text.splitlines()[2][-28:]


@pytest.mark.parametrize(
    "layers",
    [
        [L.Conv(1, (3, 5), 2), L.AvgPool(2), L.Conv(1, dilation=2)],
        [L.Residual([L.Conv(1, 3, 2), L.Conv(1)], [L.Conv(1, 1, 2)]), L.Repeat(2, [L.Conv(1)])],
        [L.Concat([[], [L.AvgPool(2), L.Conv(1), L.ConvTranspose(1)]]), L.Conv(1)],
        [L.Conv(1, 3, 2), L.ConvTranspose(1, 4, 2, 1)],
        [L.AvgPool(2), L.Upsample(2, "bilinear")],
        [L.Conv(1), L.GlobalAvgPool(), L.Dense(16), L.Reshape([4, 4, 1]), L.Conv(1)],
    ],
)
def test_a_receptive_field_is_where_the_gradient_reaches(layers):
    model = Model(layers, (48, 48, 1), "mse", "numpy", "fp64")
    dy = np.zeros((1, *model.layers[-1].output_shape))
    dy[0, dy.shape[1] // 2, dy.shape[2] // 2] = 1
    trace = model.trace(np.ones((1, 48, 48, 1)), output_gradient=dy)
    reached = np.nonzero(trace[model.layers[0].name].delta[0, ..., 0])
    assert model.summary().rows[-1].receptive_field == [np.ptp(axis) + 1 for axis in reached]


def test_vgg16s_last_pool_sees_212_pixels():
    rows = Summary(load_config("vgg16_imagenet")[0].network).rows
    assert next(row for row in rows if row.name == "maxpool5").receptive_field == [212, 212]


def test_no_field_is_claimed_for_a_users_own_layer(monkeypatch):
    monkeypatch.setattr(L.Layer, "kinds", dict(L.Layer.kinds))

    @dataclass
    class Blur(L.Layer, kind="blur"):
        pass

    rows, _ = rows_of([Blur(), L.Conv(1), L.GlobalAvgPool()], (6, 8, 1))
    assert [row["receptive_field"] for row in rows.values()] == [[1, 1], None, None, [6, 8]]


def test_a_model_shows_its_layers():
    layers = [L.Conv(2, 5, 2, trainable=False), L.Residual([L.Conv(2)]), L.Flatten(), L.Dense(3)]
    model = Model(layers, (4, 4, 1), backend="numpy")
    assert repr(model).splitlines() == [
        "Model: 4×4×1 → 3, 117 parameters, loss cross_entropy",
        "layer      kind                        output  parameters",
        "conv1      conv 5×5, stride 2, frozen   2×2×2          52",
        "residual1  residual                     2×2×2          38",
        "flatten1   flatten                          8",
        "dense1     dense                            3          27",
    ]
    assert "<td>dense1</td><td>dense</td>" in model._repr_html_()


def test_a_relu6_does_not_take_a_relus_name():
    layers = [L.ReLU6(), *[L.ReLU()] * 61, L.ReLU6()]
    names = [layer.name for layer in Model(layers, [2], backend="numpy").layers]
    assert (names[0], *names[-2:]) == ("relu6_1", "relu61", "relu6_2")


def test_a_stored_relu6_keeps_its_name():
    model = cnnlab.load(Path(__file__).parent.parent / "formats/3", "numpy")
    assert "relu61" in model.activations(np.zeros((1, *model.input_shape), np.uint8))
