"""One image on many threads, and what inference keeps from call to call."""

import gc

import numpy as np
import pytest

from cnnlab import Model, Trainer
from cnnlab import layers as L
from cnnlab.backends.numpy import single_image, winograd
from cnnlab.optim import Optimizer


@pytest.mark.parametrize("seed", range(40))
def test_one_image_in_bands_is_the_layers_one_by_one(monkeypatch, seed):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    monkeypatch.setenv("CNNLAB_THREADS", str(pick(2, 3, 16)))
    monkeypatch.setattr(single_image, "LEAST_PRODUCTS", 1)
    monkeypatch.setattr(single_image, "LEAST_PIXELS", 1)
    window = pick(1, 2, 3, 3, 3, 7), pick(1, 1, 2), pick("same", "valid", "full", 3)
    options = pick({}, {}, {"groups": "depthwise"}, {"groups": 2}, {"dilation": 2})
    pool = pick([], [L.MaxPool(2)], [L.MaxPool(3, 2, 1)], [L.MaxPool(2, 3, "same")])
    layers = [L.Conv(24, *window, **options), L.BatchNorm(), L.ReLU(), *pool]
    layers += [L.Residual([L.Conv(24), L.BatchNorm()]), L.SiLU()]
    shape = (*pick(rng.integers(20, 50, 2), (48, 32)), 24)
    fused, plain = (Model(layers, shape, "mse", "numpy", "fp64", fuse=f) for f in (True, False))
    state = {
        k: v + 0.1 * rng.random(v.shape) * (v.ndim == 1) for k, v in fused.state_dict().items()
    }
    for model in fused, plain:
        model.load_state_dict(state)
    for x in rng.standard_normal((3, 1, *shape)):  # prepared, then kept, then used again
        np.testing.assert_allclose(fused.predict(x), plain.predict(x), atol=1e-10)


LAYERS = [L.Conv(24), L.BatchNorm(), L.ReLU(), L.Conv(24), L.ReLU(), L.GlobalAvgPool(), L.Dense(2)]
X, Y = np.random.default_rng(0).standard_normal((4, 16, 16, 3)), [0, 1, 0, 1]
CHANGES = {
    **{kind: lambda model, kind=kind: Trainer(model, kind).fit(X, Y) for kind in Optimizer.kinds},
    "statistics": lambda model: Trainer(model, "sgd").step(X, Y, lr=0),
    "loading": lambda model: model.load_state_dict(Model(LAYERS, X.shape[1:], seed=1).state_dict()),
}


@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.parametrize("change", CHANGES)
def test_filters_are_prepared_once_and_never_outlive_their_weights(monkeypatch, change, count):
    # Without batch norm, nothing but the optimizer's own op changes anything.
    layers = [one for one in LAYERS if one.kind != "batchnorm" or change not in Optimizer.kinds]
    model, fresh = (Model(layers, X.shape[1:], backend="numpy") for _ in range(2))
    before = [model.predict(X[:count]) for _ in range(2)]
    with monkeypatch.context() as patch:
        patch.delattr(winograd, "each_filter")
        np.testing.assert_array_equal(model.predict(X[:count]), before[0])
    CHANGES[change](model)
    fresh.load_state_dict(model.state_dict())
    np.testing.assert_array_equal(after := model.predict(X[:count]), fresh.predict(X[:count]))
    assert (after != before[0]).any()


def test_nothing_is_kept_for_the_blocks_of_one_call():
    model = Model(LAYERS, X.shape[1:], backend="numpy")
    for _ in range(3):
        model.embed(X)
    gc.collect()
    assert not model._core.ops.prepared._asked
