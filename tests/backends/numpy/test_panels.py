"""Weights in panels, which only a BLAS with a kernel for small products gets."""

import numpy as np
import pytest

from cnnlab import Model, Trainer
from cnnlab import layers as L
from cnnlab.backends.numpy import blas, conv, few_pixels, panels, threads, winograd
from tests import oracle
from tests.backends.sliding import Case


@pytest.fixture(autouse=True)
def small_kernel(monkeypatch):
    monkeypatch.setattr(blas, "has_small_kernel", lambda: True)


def arrays(case, seed):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape) for shape in (case.x_shape, case.w_shape, case.y_shape)]


@pytest.mark.parametrize("depth", [24, 512, 1302])
@pytest.mark.parametrize("rows", [1, 13, 31, 128, 661])
def test_any_number_of_rows_in_small_products(monkeypatch, rows, depth):
    rng, sizes, matmul = np.random.default_rng(0), [], np.matmul
    a, b = rng.standard_normal((2, rows, depth)), rng.standard_normal((2, depth, 128))

    def measured(left, right, out):
        sizes.append(left.shape[-2] * depth * right.shape[-1])
        matmul(left, right, out=out)

    monkeypatch.setattr(np, "matmul", measured)
    panels.multiply(a, panels.of(b), out := np.full((2, rows, 128), np.nan))
    np.testing.assert_allclose(out, a @ b, atol=1e-10)
    assert panels.fit(depth, 128) and max(sizes) <= panels.SMALL_PRODUCT


@pytest.mark.parametrize("seed", range(12))
def test_winograd_in_panels(seed):
    rng = np.random.default_rng(seed)
    size = (2, 2) if seed % 4 == 0 else tuple(rng.integers(3, 10, 2).tolist())
    channels, filters = [(64, 64), (24, 128), (192, 64)][seed % 3]
    case = Case(17, size, channels, (3, 3), padding=(1, 1), filters=filters)
    x, w, dy = arrays(case, seed)
    with threads.working(int(rng.integers(1, 4))):
        (chosen := conv.choose(w, case.geometry, len(x))).prepare(backward=False)
        y, dw = conv.conv(x, w, None, case.geometry), np.empty_like(w)
        dx = conv.conv_backward(dy, x, w, case.geometry, dw, None, True)
    assert isinstance(chosen, winograd.Winograd) and chosen.U.shape[2:] == (channels, panels.PANEL)
    expected = oracle.conv(case, x, w, np.zeros(filters), dy)
    for found, right in zip((y, dx, dw), expected[:3], strict=True):
        np.testing.assert_allclose(found, right, atol=1e-9)


@pytest.mark.parametrize("seed", range(12))
def test_one_small_map_with_many_weights(seed):
    rng = np.random.default_rng(seed)
    size, stride = tuple(rng.integers(2, 13, 2).tolist()), (1 + seed % 2,) * 2
    kernel, channels = [((3, 3), 128), ((1, 1), 1280), ((2, 3), 200)][seed % 3]
    case = Case(1, size, channels, kernel, stride, (1, 1), filters=192)
    x, w, y = arrays(case, seed)
    assert few_pixels.wins(w, case.geometry)
    expected = oracle.conv(case, x, w, np.zeros(len(w)), y)[0]
    with threads.working(int(rng.integers(1, 6))):
        few_pixels.FewPixels(w, case.geometry).forward(x, y)
    np.testing.assert_allclose(y, expected, atol=1e-9)


def test_the_panels_of_one_image_are_kept_until_the_weights_change(monkeypatch):
    layers = [L.Conv(128), L.BatchNorm(), L.ReLU(), L.MaxPool(2), L.Flatten(), L.Dense(2)]
    x, made, of = np.random.default_rng(0).standard_normal((2, 4, 4, 128)), [], panels.of
    monkeypatch.setattr(panels, "of", lambda matrices: made.append(1) or of(matrices))
    fused, plain = (
        Model(layers, x.shape[1:], "mse", "numpy", "fp64", fuse=f) for f in (True, False)
    )
    for round_ in 1, 2:
        for _ in range(4):
            np.testing.assert_allclose(fused.predict(x[:1]), plain.predict(x[:1]), atol=1e-10)
        assert len(made) == 2 * round_
        for model in fused, plain:
            Trainer(model, "sgd").step(x, np.eye(2))
