"""The 8-bit file against the model that it was made from."""

import numpy as np
import onnx
import pytest

from cnnlab import Model
from cnnlab import layers as L
from cnnlab.api.model import core_of
from cnnlab.interop import int8, onnx_model

LAYERS = [L.Conv(16), L.ReLU(), L.Conv(128), L.ReLU(), L.GlobalAvgPool(), L.Dense(256), L.ReLU()]
X = np.random.default_rng(0).random((32, 6, 6, 3), np.float32)


def files(change=lambda state: None):
    model = Model([*LAYERS, L.Dense(4)], X.shape[1:], "mse", "numpy")
    change(state := model.state_dict())
    model.load_state_dict(state)
    content = onnx_model.serialize(onnx_model.translate(core_of(model)), core_of(model))
    return model, content, int8.quantize(content, core_of(model), X)


@pytest.mark.parametrize("layer", ["conv2", "dense1"])
def test_a_filter_whose_weights_have_died_keeps_its_bias(layer):
    """As many of MobileNetV3's have. The bias is stored in units of the weights' scale."""

    def kill(state):
        state[f"{layer}.weight"][::2] *= 1e-12
        state[f"{layer}.bias"][::2] = 1

    model, _, small = files(kill)
    expected = model.predict(X)
    np.testing.assert_allclose(
        int8.outputs(small, core_of(model), X), expected, atol=abs(expected).max() / 20
    )


def test_the_file_is_small_and_two_products_fit_in_16_bits():
    _, content, small = files()
    tensors = map(onnx.numpy_helper.to_array, onnx.load_from_string(small).graph.initializer)
    weights = [one for one in tensors if one.dtype == np.int8 and one.ndim > 1]
    assert len(weights) == 3 and len(small) < 0.35 * len(content)
    assert all(2 * 255 * abs(one.astype(int)).max() < 2**15 for one in weights)
