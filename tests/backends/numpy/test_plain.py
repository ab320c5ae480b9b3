"""What the plain backend promises beyond each op's formula."""

import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from cnnlab import Model
from cnnlab.backends.augmentation import Augment
from cnnlab.backends.numpy import NumpyBackend, conv, loss
from cnnlab.backends.numpy.batch import sampling
from cnnlab.backends.types import IGNORED, LossOptions, Tally, Tick
from tests import oracle
from tests.backends.sliding import Case, random_case, random_grouped_case

MEGABYTE = 1 << 20


def operands(case, dtype):
    rng = np.random.default_rng(0)
    shapes = case.x_shape, case.w_shape, (case.filters,), case.y_shape
    return [rng.standard_normal(shape, dtype) for shape in shapes]


def convolve(case, x, w, b, dy):
    """(y, dx, dw, db)"""
    dw = np.empty_like(w)
    db = np.empty_like(b)
    y = conv.conv(x, w, b, case.geometry)
    return y, conv.conv_backward(dy, x, w, case.geometry, dw, db, True), dw, db


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("patch_values", [1, 500, 5000])
@pytest.mark.parametrize("seed", range(8))
def test_a_convolution_is_the_same_in_pieces_of_any_size(monkeypatch, seed, patch_values):
    monkeypatch.setattr(conv, "PATCH_VALUES", patch_values)
    depthwise = Case(3, (9, 7), 5, (3, 2), (1 + seed % 3, 1), (seed, 1), 5, groups=5)
    for case in random_case(seed, pooling=False), random_grouped_case(seed), depthwise:
        arrays = operands(case, np.float64)
        for found, right in zip(convolve(case, *arrays), oracle.conv(case, *arrays), strict=True):
            np.testing.assert_allclose(found, right, rtol=0, atol=1e-10)


@pytest.mark.parametrize(("count", "side"), [(256, 32), (1, 512)], ids=["many", "large"])
def test_a_convolution_never_holds_all_of_its_patches(count, side):
    case = Case(count, (side, side), 4, (7, 7), padding="same", filters=2)  # they take 196 MB
    arrays = operands(case, np.float32)
    assert peak_bytes(lambda: convolve(case, *arrays)) < 40 * MEGABYTE


def test_a_huge_dilation_pads_nothing():
    case = Case(2, (12, 12), 3, (3, 3), padding="same", filters=2, dilation=(4000, 4000))
    x, w, b, dy = operands(case, np.float64)
    assert peak_bytes(lambda: convolve(case, x, w, b, dy)) < MEGABYTE
    y, dx, _, _ = convolve(case, x, w, b, dy)
    np.testing.assert_allclose(y, x @ w[:, 1, 1].T + b)  # only the middle cell meets the image
    np.testing.assert_allclose(dx, dy @ w[:, 1, 1])


def test_the_pixel_loss_is_the_same_in_runs_of_any_length(monkeypatch):
    rng = np.random.default_rng(0)
    outputs = rng.standard_normal((2, 5, 7, 3))
    masks = rng.choice(np.uint8([0, 1, 2, IGNORED]), (2, 5, 7))

    def gradient_and_totals():
        tally = Tally(np.zeros(4), Tick())
        gradient = loss.pixel_loss(LossOptions("cross_entropy"), outputs, masks, 1, True, tally)
        return np.append(gradient, tally.totals)

    whole = gradient_and_totals()
    monkeypatch.setattr(loss, "OUTPUTS_AT_ONCE", 25)
    np.testing.assert_allclose(gradient_and_totals(), whole, rtol=1e-12)


def test_a_float32_sum_of_many_rows_keeps_its_digits():
    x = np.full((1 << 20, 2), 0.1, np.float32)
    total = np.empty(2, np.float32)
    NumpyBackend("fp32").sum_channels(x, total)
    np.testing.assert_allclose(total, 0.1 * len(x), rtol=1e-6)


@pytest.mark.parametrize(("precision", "error"), [("fp32", 1e-6), ("fp64", 1e-14)])
def test_how_exact_the_exact_gelu_is(precision, error):
    backend = NumpyBackend(precision)
    x = np.linspace(-8, 8, 20_001, dtype=backend.dtype)
    y, slopes = oracle.activation("exact_gelu", x.astype(np.float64), 1)
    assert (abs(backend.activate("exact_gelu", x) - y) <= error * abs(x)).all()
    found = backend.activate_backward("exact_gelu", np.ones_like(x), x)
    np.testing.assert_allclose(found, slopes, rtol=0, atol=error)


def test_overflow_gives_no_warning():
    backend = NumpyBackend("fp32")
    with warnings.catch_warnings(action="error"), backend.working():
        assert backend.scale(np.float32([1e38]), 10) == np.inf


@pytest.mark.parametrize("crop", [None, 0.3])
@pytest.mark.parametrize("fill", ["zero", "reflect"])
def test_a_sampling_never_points_outside_its_image(fill, crop):
    changes = Augment(flip=True, shift=9, fill=fill, crop=crop)
    where = sampling((5, 7), np.arange(200), 0, changes, key=1)
    for places, size in (where.down, 5), (where.across, 7):
        assert (places.shape, places.dtype) == ((200, size), np.float64)
        assert 0 <= places.min() <= places.max() <= size - 1
        assert (places % 1).any() == bool(crop)
    assert where.outside_down.any() == where.outside_across.any() == (fill == "zero")


def test_many_threads_predict_with_one_model():
    model = Model.from_config("cnn4", {"backend": "numpy", "fuse": False})
    batches = np.random.default_rng(0).integers(256, size=(12, 2, 32, 32, 3), dtype=np.uint8)
    with ThreadPoolExecutor(4) as callers:
        together = list(callers.map(model.predict, batches))
    np.testing.assert_array_equal(together, [model.predict(batch) for batch in batches])
