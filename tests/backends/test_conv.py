"""Convolution and dense layers, against the oracle."""

import itertools
from functools import partial

import numpy as np
import pytest

from tests import oracle
from tests.backends.bench import shape_name
from tests.backends.sliding import Case, random_case, random_grouped_case

CASES = {
    "first_layer": Case(2, (32, 32), 3, (3, 3), padding="same", filters=32),
    "one_value": Case(1, (1, 1), 1, (1, 1), filters=1),
    "pointwise": Case(3, (5, 7), 16, (1, 1), filters=8),
    "pointwise_strided": Case(3, (8, 7), 8, (1, 1), (2, 2), "same", 12),
    "even_kernel": Case(2, (6, 7), 5, (2, 4), padding="same", filters=3),
    "halving": Case(2, (8, 8), 4, (3, 3), (2, 2), "same", 8),
    "stride_beyond_kernel": Case(2, (11, 12), 3, (2, 2), (3, 5), filters=5),
    "kernel_covers_input": Case(3, (4, 5), 6, (4, 5), filters=7),
    "kernel_beyond_input": Case(2, (2, 3), 2, (7, 7), padding="same", filters=3),
    "windows_of_only_padding": Case(1, (3, 3), 2, (2, 2), padding=(4, 3), filters=3),
    "large_kernel": Case(1, (23, 23), 3, (11, 11), (4, 4), (2, 2), 6),
    "many_channels": Case(1, (3, 3), 259, (2, 2), filters=5),
    "many_filters": Case(2, (9, 9), 5, (2, 2), padding="same", filters=131),
    "large_image": Case(1, (131, 127), 3, (3, 3), padding="same", filters=2),
    "many_images": Case(301, (7, 7), 3, (3, 3), padding="same", filters=4),
    # CUDA picks the size of its tiles from the number of pixels, channels and filters.
    "large_tiles": Case(2, (7, 9), 124, (1, 2), padding="same", filters=128),
    "tall_tiles": Case(3, (9, 9), 60, (2, 1), padding="same", filters=64),
    # NumPy gives wide 3×3 layers to Winograd's algorithm, in tiles of 4×4 or 2×2.
    "wide_whole_tiles": Case(4, (8, 8), 32, (3, 3), padding="same", filters=32),
    "wide_ragged_tiles": Case(3, (7, 9), 33, (3, 3), padding="same", filters=35),
    "wide_valid": Case(4, (9, 7), 32, (3, 3), filters=37),
    "wide_full": Case(4, (3, 5), 34, (3, 3), padding="full", filters=32),
    "wide_padded_unevenly": Case(4, (3, 8), 32, (3, 3), padding=(3, 0), filters=32),
    "wide_two_by_two": Case(17, (2, 2), 40, (3, 3), padding="same", filters=36),
    "wide_many_tiles": Case(140, (3, 2), 32, (3, 3), padding="same", filters=32),
    "very_wide": Case(16, (2, 3), 130, (3, 3), padding="same", filters=129),
    **{f"random{seed}": random_case(seed, pooling=False) for seed in range(32)},
    "dilated": Case(2, (9, 8), 5, (3, 3), padding="same", filters=4, dilation=(2, 3)),
    "dilated_wide": Case(4, (8, 8), 24, (3, 3), padding="same", filters=24, dilation=(2, 2)),
    "dilated_by_its_stride": Case(2, (9, 8), 3, (2, 2), (2, 2), filters=4, dilation=(2, 2)),
    "grouped": Case(3, (6, 7), 32, (3, 3), padding="same", filters=32, groups=8),
    "grouped_halving": Case(2, (8, 7), 16, (3, 3), (2, 2), (1, 1), 24, groups=2),
    "grouped_pointwise": Case(2, (5, 4), 12, (1, 1), filters=18, groups=3),
    "depthwise_with_more_filters": Case(2, (6, 5), 8, (3, 3), (1, 1), "same", 16, groups=8),
    "depthwise_odd_channels": Case(3, (5, 9), 13, (3, 3), (1, 1), "same", 13, groups=13),
    "depthwise_small_map": Case(5, (2, 1), 8, (7, 7), (1, 1), "same", 8, groups=8),
    **{
        f"depthwise{k}_stride{s}": Case(
            2, (9, 10), 16, (k, k), (s, s), (k // 2,) * 2, 16, groups=16
        )
        for k, s in itertools.product([3, 5, 7], [1, 2])
    },
    **{f"random_grouped{seed}": random_grouped_case(seed) for seed in range(12)},
}
DENSE = [(1, 1, 1), (1, 37, 10), (5, 1, 3), (7, 129, 1), (128, 64, 4), (67, 33, 131), (3, 4099, 5)]
WANTED = list(itertools.product([False, True], repeat=3))  # (dw, db, dx)


def slack(case):
    """Winograd's transforms magnify rounding errors."""
    wide = case.geometry.is_plain and min(case.channels, case.filters) >= 32
    return 5 if wide and (case.kernel, case.stride) == ((3, 3), (1, 1)) else 1


def conv_problem(bench, case):
    """(x, w, b, dy), and the oracle's (y, dx, dw, db)."""
    shapes = case.x_shape, case.w_shape, (case.filters,), case.y_shape
    x, w, b, dy = (bench.normal(*shape) for shape in shapes)
    return map(bench.input, (x, w, b, dy)), oracle.conv(case, x, w, b, dy)


def dense_problem(bench, count, inputs, units):
    shapes = (count, inputs), (units, inputs), (units,), (count, units)
    x, w, b, dy = (bench.normal(*shape) for shape in shapes)
    expected = oracle.dense(x, w, b, dy)
    return map(bench.input, (x, w, b, dy)), expected


def check_wanted(bench, backward, wanted, expected, slack=1):
    """Calls backward(dw, db, need_dx) for the wanted gradients alone, and checks them."""
    dx, dw, db = expected
    want_dw, want_db, want_dx = wanted
    dw_place = bench.place(*dw.shape) if want_dw else None
    db_place = bench.place(*db.shape) if want_db else None
    result = backward(dw_place, db_place, want_dx)
    assert (result is not None) == want_dx
    for array, values in (result, dx), (dw_place, dw), (db_place, db):
        if array is not None:
            bench.check(array, values, slack=slack)


@pytest.mark.parametrize("name", CASES)
def test_conv_and_its_gradients(backend, bench, name):
    case = CASES[name]
    (x, w, b, dy), (y, *gradients) = conv_problem(bench, case)
    bench.check(backend.conv(x, w, b, case.geometry), y, slack=slack(case))
    backward = partial(backend.conv_backward, dy, x, w, case.geometry)
    check_wanted(bench, backward, (True, True, True), gradients, slack(case))


@pytest.mark.parametrize("name", ["halving", "wide_full", "grouped", "depthwise3_stride2"])
def test_conv_without_a_bias_or_some_gradients(backend, bench, name):
    case = CASES[name]
    (x, w, b, dy), (y, *gradients) = conv_problem(bench, case)
    unbiased = y - backend.download(b)
    bench.check(backend.conv(x, w, None, case.geometry), unbiased, slack=slack(case))
    backward = partial(backend.conv_backward, dy, x, w, case.geometry)
    for wanted in WANTED:
        check_wanted(bench, backward, wanted, gradients, slack(case))


def test_conv_correlates_and_does_not_flip_the_kernel(backend, bench):
    x = np.arange(1.0, 10).reshape(1, 3, 3, 1)
    w = np.reshape([1000.0, 100, 10, 1], (1, 2, 2, 1))
    geometry = Case(1, (3, 3), 1, (2, 2)).geometry
    y = backend.conv(bench.input(x), bench.input(w), bench.input([0.5]), geometry)
    bench.check_exactly(y, np.reshape([1245.5, 2356.5, 4578.5, 5689.5], (1, 2, 2, 1)))


@pytest.mark.parametrize("name", ["first_layer", "wide_two_by_two", "depthwise3_stride1"])
def test_conv_gives_the_same_bits_every_time(backend, bench, name):
    case = CASES[name]
    x, w, dy = (bench.input(bench.normal(*s)) for s in (case.x_shape, case.w_shape, case.y_shape))

    def step():
        dw, db = bench.place(*case.w_shape), bench.place(case.filters)
        dx = backend.conv_backward(dy, x, w, case.geometry, dw, db, True)
        return backend.conv(x, w, None, case.geometry), dx, dw, db

    for first, second in zip(step(), step(), strict=True):
        bench.check_exactly(second, backend.download(first))


@pytest.mark.parametrize("name", ["halving", "wide_full"])
def test_nan_travels_through_conv_but_stays_in_its_image(backend, bench, name):
    case = CASES[name]
    x = bench.normal(*case.x_shape)
    x[1, 0, 0, 0] = np.nan
    w = bench.input(bench.normal(*case.w_shape))
    y = backend.download(backend.conv(bench.input(x), w, None, case.geometry))
    assert np.isnan(y[1, 0, 0]).all()
    assert np.isfinite(np.delete(y, 1, axis=0)).all()


@pytest.mark.parametrize("sizes", DENSE, ids=shape_name)
def test_dense_and_its_gradients(backend, bench, sizes):
    (x, w, b, dy), (y, *gradients) = dense_problem(bench, *sizes)
    bench.check(backend.dense(x, w, b), y)
    backward = partial(backend.dense_backward, dy, x, w)
    check_wanted(bench, backward, (True, True, True), gradients)


def test_dense_without_a_bias_or_some_gradients(backend, bench):
    (x, w, b, dy), (y, *gradients) = dense_problem(bench, 9, 21, 6)
    bench.check(backend.dense(x, w, None), y - backend.download(b))
    backward = partial(backend.dense_backward, dy, x, w)
    for wanted in WANTED:
        check_wanted(bench, backward, wanted, gradients)


def test_dense_reads_weights_from_the_flat_buffer_and_a_slice_of_a_batch(backend, bench):
    x, w, b = bench.normal(6, 7), bench.normal(5, 7), bench.normal(5)
    y = backend.dense(bench.input(x)[1:4], bench.state(w), bench.state(b))
    bench.check(y, x[1:4] @ w.T + b)
