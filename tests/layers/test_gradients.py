"""Every kind of layer and loss against finite differences, in float64."""

import numpy as np
import pytest

from cnnlab import Model
from cnnlab import layers as L
from cnnlab.layers.base import Layer, walk

CASES = {
    "conv": [L.Conv(3)],
    "conv, even kernel and stride": [L.Conv(3, (2, 4), (2, 1), "same", bias=False)],
    "conv, full": [L.Conv(2, 3, 3, "full")],
    "maxpool": [L.MaxPool(2)],
    "maxpool, overlapping": [L.MaxPool(3, 2, 1)],
    "avgpool": [L.AvgPool((3, 2), 2, "same")],
    "global_avgpool": [L.GlobalAvgPool()],
    "dense": [L.Flatten(), L.Dense(4), L.Tanh()],
    "batchnorm": [L.BatchNorm()],
    "batchnorm, no scale, on vectors": [L.Flatten(), L.BatchNorm(scale=False)],
    "batchnorm, frozen": [L.BatchNorm(trainable=False)],
    "dropout": [L.Dropout(0.3)],
    "relu": [L.ReLU()],
    "leaky_relu": [L.LeakyReLU(0.2)],
    "gelu": [L.GELU()],
    "sigmoid": [L.Sigmoid()],
    "softmax": [L.Softmax()],
    "scale": [L.Scale(-1.5)],
    "product": [L.Flatten(), L.Dense(6), L.Sigmoid(), L.Product(3)],
    "residual": [L.Residual([L.Conv(4), L.BatchNorm(), L.ReLU()])],
    "residual, shortcut": [L.Residual([L.Conv(2, stride=2)], [L.Conv(2, 1, 2), L.BatchNorm()])],
    "conv, grouped and dilated": [L.Conv(6, 2, (1, 2), groups=2, dilation=(2, 1))],
    "conv, depthwise": [L.Conv(4, groups="depthwise"), L.Conv(8, 5, 2, groups="depthwise")],
    "relu6": [L.Scale(4), L.ReLU6()],
    "gelu, exact": [L.GELU(exact=True)],
    "silu": [L.SiLU()],
    "hardswish": [L.Scale(2), L.HardSwish()],
    "hardsigmoid": [L.Scale(2), L.HardSigmoid()],
    "layernorm": [L.LayerNorm(), L.Flatten(), L.LayerNorm(trainable=False)],
    "groupnorm": [L.GroupNorm(2), L.Flatten(), L.GroupNorm(3)],
    "channel_scale": [L.ChannelScale(0.5), L.Flatten(), L.ChannelScale()],
    "concat": [L.Concat([[L.Conv(2), L.Tanh()], [], [L.Concat([[], [L.Conv(1, 1)]])]])],
    "gate": [L.Gate([L.Conv(4), L.Sigmoid()]), L.Gate([])],
    "gate, by channel": [L.Gate([L.GlobalAvgPool(), L.Dense(4), L.Sigmoid()])],
    "repeat": [L.Repeat(2, [L.Conv(4), L.Repeat(2, [L.BatchNorm()]), L.Tanh()])],
    "residual, drop": [L.Residual([L.Conv(4), L.BatchNorm()], drop=0.5), L.ReLU()],
    "conv, frozen": [L.Conv(3, trainable=False), L.ReLU(), L.MaxPool(2)],
    "conv_transpose": [L.ConvTranspose(3), L.ConvTranspose(2, (3, 4), (1, 3), (1, 2), (0, 2))],
    "upsample": [L.Upsample(), L.Upsample(3, "bilinear")],
    "reshape": [L.Reshape([120]), L.Reshape([4, 10, 3]), L.Conv(2)],
    "block": [L.BatchNorm(), L.ReLU(), L.MaxPool(2)],
}


def assert_gradients_match(model, x, y):
    """Along a random direction d of each parameter: (L(w + εd) − L(w − εd)) / 2ε = ∇L · d."""
    generator, step = np.random.default_rng(1), 1e-6
    state = {k: v + 0.1 * generator.random(v.shape) for k, v in model.state_dict().items()}
    model.load_state_dict(state)
    _, gradients = model.gradients(x, y)
    assert any(np.abs(gradient).max() > 1e-3 for gradient in gradients.values())
    for name, gradient in gradients.items():
        for _ in range(3):
            direction, losses = generator.standard_normal(gradient.shape), []
            for sign in (1, -1):
                model.load_state_dict(state | {name: state[name] + sign * step * direction})
                losses.append(model.gradients(x, y)[0])
            slope = (losses[0] - losses[1]) / (2 * step)
            assert (gradient * direction).sum() == pytest.approx(slope, rel=1e-6, abs=1e-8), name


@pytest.mark.parametrize("case", CASES)
def test_layer(case):
    # The first convolution's gradient passes through the layers under test, so it checks their dx.
    layers = [L.Conv(4), *CASES[case], L.Flatten(), L.Dense(3)]
    model = Model(layers, (5, 6, 2), backend="numpy", precision="fp64")
    x = np.random.default_rng(0).standard_normal((4, 5, 6, 2))
    assert_gradients_match(model, x, [0, 2, 1, 2])


def test_the_cases_cover_every_kind():
    covered = {layer.kind for layers in CASES.values() for layer in walk(layers)}
    assert covered == {getattr(L, name).kind for name in L.__all__ if name != "Layer"}
    built_in = {cls.kind for cls in Layer.kinds.values() if cls.built_in}
    assert covered == built_in


@pytest.mark.parametrize(
    ("loss", "last", "y"),
    [
        ("cross_entropy", [L.Softmax()], [0, 2]),
        ({"name": "cross_entropy", "label_smoothing": 0.2, "class_weights": [1, 2, 5]}, [], [0, 2]),
        ({"name": "cross_entropy", "reduction": "sum"}, [], [[0.5, 0.5, 0], [0, 0, 1]]),
        ("binary_cross_entropy", [L.Sigmoid()], [[1, 0, 1], [0, 0.3, 1]]),
        ("quadratic", [], [[1.5, -2, 0], [0, 3, 1]]),
        ("quadratic", [L.Softmax()], [1, 0]),
    ],
)
def test_loss(loss, last, y):
    layers = [L.Dense(4), L.Tanh(), L.Dense(3), *last]
    model = Model(layers, (5,), loss, backend="numpy", precision="fp64")
    assert_gradients_match(model, np.random.default_rng(0).standard_normal((2, 5)), y)


def test_a_residual_block_can_come_first_with_a_frozen_branch():
    block = L.Residual([L.Conv(2, trainable=False), L.Tanh()], [L.Tanh(), L.Conv(2, 1)])
    model = Model([block, L.GlobalAvgPool()], (4, 4, 2), backend="numpy", precision="fp64")
    x = np.random.default_rng(0).standard_normal((2, 4, 4, 2))
    assert list(model.gradients(x, [0, 1])[1]) == ["conv2.weight", "conv2.bias"]
    assert_gradients_match(model, x, [0, 1])
