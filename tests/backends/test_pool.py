"""Max and average pooling, against the oracle."""

import numpy as np
import pytest

from tests import oracle
from tests.backends.sliding import Case, random_case

CASES = {
    "halving": Case(3, (8, 8), 32, (2, 2), (2, 2)),
    "last_row_left_over": Case(2, (7, 9), 5, (2, 2), (2, 2)),
    "halving_same": Case(2, (7, 5), 4, (2, 2), (2, 2), "same"),
    "overlapping": Case(2, (9, 9), 3, (3, 3), (2, 2), (1, 1)),
    "every_cell": Case(2, (6, 5), 7, (3, 3), (1, 1), "same"),
    "gaps": Case(1, (10, 11), 2, (2, 2), (3, 4)),
    "one_cell": Case(1, (3, 3), 1, (1, 1)),
    "whole_map": Case(3, (7, 7), 37, (7, 7)),
    "more_cells_than_a_byte_counts": Case(2, (19, 18), 9, (18, 17)),
    "many_images": Case(67, (12, 12), 15, (2, 2), (2, 2)),
    **{f"random{seed}": random_case(seed, pooling=True) for seed in range(100, 124)},
}
PADDED = ["halving_same", "overlapping", "every_cell", "random102", "random103"]


def check_max_pool(backend, bench, case, x):
    dy = bench.normal(*case.y_shape)
    expected_y, expected_dx = oracle.max_pool(case, x, dy)
    y, winners = backend.max_pool(bench.input(x), case.geometry)
    bench.check_exactly(y, expected_y)
    bench.check(backend.max_pool_backward(bench.input(dy), winners, case.geometry), expected_dx)


@pytest.mark.parametrize("name", CASES)
def test_max_pool_and_its_gradient(backend, bench, name):
    check_max_pool(backend, bench, CASES[name], bench.normal(*CASES[name].x_shape))


@pytest.mark.parametrize("name", CASES)
def test_the_first_cell_wins_a_tie(backend, bench, name):
    x = bench.rng.integers(-1, 2, CASES[name].x_shape).astype(float)
    check_max_pool(backend, bench, CASES[name], x)


@pytest.mark.parametrize("name", PADDED)
def test_padding_does_not_beat_negative_cells(backend, bench, name):
    x = -np.abs(bench.normal(*CASES[name].x_shape, mean=1e6, spread=1e3))
    check_max_pool(backend, bench, CASES[name], x)


def test_padding_does_not_beat_minus_infinity(backend, bench):
    geometry = Case(1, (2, 2), 1, (2, 2), (2, 2), (1, 1)).geometry  # one cell in each window
    x, dy = np.full((1, 2, 2, 1), -np.inf), bench.normal(1, 2, 2, 1)
    y, winners = backend.max_pool(bench.input(x), geometry)
    bench.check_exactly(y, x)
    bench.check_exactly(backend.max_pool_backward(bench.input(dy), winners, geometry), dy)


@pytest.mark.parametrize("side", [2, 3])
def test_nan_travels_through_pooling_from_any_cell(backend, bench, side):
    cells = side * side
    x = bench.normal(cells, cells, 2)
    x[range(cells), range(cells), 0] = np.nan  # in image i, cell i of the first channel
    x = x.reshape(cells, side, side, 2)
    geometry = Case(cells, (side, side), 2, (side, side), (side, side)).geometry
    largest, _ = backend.max_pool(bench.input(x), geometry)
    bench.check_exactly(largest, x.max(axis=(1, 2), keepdims=True))
    bench.check(backend.avg_pool(bench.input(x), geometry), x.mean(axis=(1, 2), keepdims=True))


@pytest.mark.parametrize("name", CASES)
def test_avg_pool_and_its_gradient(backend, bench, name):
    case = CASES[name]
    x, dy = bench.normal(*case.x_shape), bench.normal(*case.y_shape)
    y, dx = oracle.avg_pool(case, x, dy)
    bench.check(backend.avg_pool(bench.input(x), case.geometry), y)
    bench.check(backend.avg_pool_backward(bench.input(dy), case.geometry), dx)
