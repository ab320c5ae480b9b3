"""Activations, softmax, products and the small arithmetic ops, against the oracle."""

from typing import get_args

import numpy as np
import pytest

from cnnlab.backends.types import KEEPS_OUTPUT, Function
from tests import oracle
from tests.backends.bench import random_shape, shape_name

SHAPES = [(1, 1), (3, 1), (4, 8, 8, 16), (3, 37, 41, 31)]
SHAPES += [random_shape(seed, 5000) for seed in range(10, 13)]
FUNCTIONS = get_args(Function)


def check_activation(backend, bench, function, x, slope=0.2):
    dy = bench.normal(*x.shape)
    expected_y, expected_dx = oracle.activation(function, x, dy, slope)
    x, slope = bench.input(x), slope if function == "leaky_relu" else 0.0
    y = backend.activate(function, x, slope)
    bench.check(y, expected_y)
    kept = bench.input(backend.download(y)) if KEEPS_OUTPUT[function] else x
    dx = backend.activate_backward(function, bench.input(dy), kept, slope)
    # Where φ is flat, φ′ is a small difference of values near 1: it is exact only next to dy.
    bench.check(dx, expected_dx, size=np.abs(dy).max())


@pytest.mark.parametrize("shape", SHAPES, ids=shape_name)
@pytest.mark.parametrize("function", FUNCTIONS)
def test_activations_and_their_gradients(backend, bench, function, shape):
    check_activation(backend, bench, function, bench.normal(*shape, spread=2))


@pytest.mark.parametrize("function", FUNCTIONS)
def test_activations_at_zero(backend, bench, function):
    check_activation(backend, bench, function, np.array([[0.0, -0.0, 2**-20, -(2**-20)]]))


@pytest.mark.parametrize("function", ["relu6", "hardswish", "hardsigmoid"])
def test_hard_activations_at_their_bends(backend, bench, function):
    check_activation(backend, bench, function, np.add.outer([-(2**-10), 0, 2**-10], [-3, 3, 6]))


@pytest.mark.parametrize("function", FUNCTIONS)
def test_activations_far_from_zero(backend, bench, function):
    check_activation(backend, bench, function, np.array([[-1e4, -100, -20, 20, 100, 1e4]]))


@pytest.mark.parametrize("slope", [0.0, 0.01, -0.5, 3.0])
def test_leaky_relu_with_any_slope(backend, bench, slope):
    check_activation(backend, bench, "leaky_relu", bench.normal(5, 9), slope)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_nan_travels_through_activations(backend, bench, function):
    x, ones = bench.input([[1, np.nan, -1]]), bench.input(np.ones((1, 3)) / 2)
    for result in backend.activate(function, x), backend.activate_backward(function, x, ones):
        assert np.isnan(backend.download(result)).tolist() == [[False, True, False]]


def check_softmax(backend, bench, x):
    dy = bench.normal(*x.shape)
    y, dx = oracle.softmax(x, dy)
    bench.check(backend.softmax(bench.input(x)), y)
    bench.check(backend.softmax_backward(bench.input(dy), bench.input(y)), dx)


@pytest.mark.parametrize(
    "shape", [(1, 1), (1, 2), (130, 10), (5, 33), (3, 1000), (2, 3, 5, 7)], ids=shape_name
)
def test_softmax_and_its_gradient(backend, bench, shape):
    check_softmax(backend, bench, bench.normal(*shape, spread=2))


def test_softmax_of_huge_logits(backend, bench):
    x = np.array([[1e4, -1e4, 0], [1e4, 1e4 - 1, 1e4 - 2], [-1e4, -1e4, -1e4 + 1]])
    check_softmax(backend, bench, x)


def test_nan_fills_its_own_row_of_a_softmax(backend, bench):
    y = backend.softmax(bench.input([[0, np.nan], [3, 3], [np.nan, 0]]))
    bench.check(y, [[np.nan, np.nan], [0.5, 0.5], [np.nan, np.nan]])


@pytest.mark.parametrize("shape", SHAPES, ids=shape_name)
def test_scale_and_add(backend, bench, shape):
    a, b = bench.normal(*shape), bench.normal(*shape)
    bench.check(backend.scale(bench.input(a), -0.3), -0.3 * a)
    bench.check(backend.add(bench.input(a), bench.input(b)), a + b)


@pytest.mark.parametrize("shape", SHAPES, ids=shape_name)
def test_scale_channels_and_its_gradients(backend, bench, shape):
    values = bench.normal(*shape), bench.normal(shape[-1]), bench.normal(*shape)
    (x, w, dy), (y, dx, dw) = map(bench.input, values), oracle.scale_channels(*values)
    bench.check(backend.scale_channels(x, w), y)
    bench.check(backend.scale_channels_backward(dy, x, w, None), dx)
    bench.check(backend.scale_channels_backward(dy, x, w, place := bench.place(shape[-1])), dx)
    bench.check(place, dw)


@pytest.mark.parametrize("by_channel", [False, True], ids=["by_value", "by_channel"])
@pytest.mark.parametrize("shape", [*SHAPES, (2, 1, 1, 5)], ids=shape_name)
def test_gate_and_its_gradients(backend, bench, shape, by_channel):
    factors = (shape[0], shape[-1]) if by_channel else shape
    values = bench.normal(*shape), bench.normal(*factors), bench.normal(*shape)
    x, g, dy = map(bench.input, values)
    found = backend.gate(x, g), *backend.gate_backward(dy, x, g)
    for array, expected in zip(found, oracle.gate(*values), strict=True):
        bench.check(array, expected)


@pytest.mark.parametrize("widths", [[3], [1, 1], [8, 16], [5, 1, 8, 2]], ids=shape_name)
@pytest.mark.parametrize("shape", [(1,), (7,), (3, 5, 4)], ids=shape_name)
def test_concat_and_split(backend, bench, shape, widths):
    parts = [bench.normal(*shape, width) for width in widths]
    whole = np.concatenate(parts, axis=-1)
    bench.check_exactly(backend.concat([bench.input(part) for part in parts]), whole)
    for array, part in zip(backend.split(bench.input(whole), widths), parts, strict=True):
        bench.check_exactly(array, part)


def test_an_array_can_be_added_to_itself(backend, bench):
    values = bench.normal(3, 5)
    array = bench.input(values)
    bench.check_exactly(backend.add(array, array), 2 * values)


def test_ops_take_a_slice_that_starts_at_an_odd_address(backend, bench):
    values = bench.normal(9, 3)
    rows = bench.input(values)[1:]
    bench.check_exactly(backend.activate("relu", rows), np.maximum(values[1:], 0))
    bench.check_exactly(backend.add(rows, rows), 2 * values[1:])


@pytest.mark.parametrize("zeros", [0, 0.4], ids=["no_zeros", "zero_factors"])
@pytest.mark.parametrize(
    ("shape", "group"), [((1, 1), 1), ((4, 6), 1), ((70, 12), 3), ((9, 7), 7), ((2, 3, 5, 8), 2)]
)
def test_product_and_its_gradient(backend, bench, shape, group, zeros):
    """A gradient worked out as y / x would fail where a factor is 0."""
    x = bench.normal(*shape) * (bench.rng.random(shape) >= zeros)
    dy = bench.normal(*shape[:-1], shape[-1] // group)
    y, dx = oracle.product(x, group, dy)
    bench.check(backend.product(bench.input(x), group), y)
    bench.check(backend.product_backward(bench.input(dy), bench.input(x), group), dx)
