"""The ops of normalisation, against the oracle."""

import itertools

import numpy as np
import pytest

from tests import oracle
from tests.backends.bench import random_shape, shape_name

SHAPES = [(7, 1), (5, 300), (1, 5, 3, 2), (4, 8, 8, 32), (33, 31, 29, 5), (9, 3, 3, 1031)]
SHAPES += [random_shape(seed, 20_000) for seed in range(6)]
EPS = 1e-3  # large enough for a misplaced one to show


def columns(x):
    return x.reshape(-1, x.shape[-1])


def problem(bench, shape, from_batch, scaled=True):
    """(x, mean, variance, gamma, beta, dy), and the oracle's (y, dx, dgamma, dbeta)."""
    channels = shape[-1]
    x, dy = bench.normal(*shape, mean=1, spread=2), bench.normal(*shape, mean=0.5)
    gamma = bench.normal(channels) if scaled else np.ones(channels)
    beta = bench.normal(channels)
    if from_batch:
        mean, variance = columns(x).mean(axis=0), columns(x).var(axis=0)
    else:
        mean, variance = bench.normal(channels), 0.1 + bench.normal(channels) ** 2

    expected = oracle.batch_norm(x, gamma, beta, dy, EPS, None if from_batch else (mean, variance))
    return map(bench.input, (x, mean, variance, gamma if scaled else None, beta, dy)), expected


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), *SHAPES], ids=shape_name)
def test_moments(backend, bench, shape):
    x = bench.normal(*shape, mean=1, spread=2)
    mean, variance = backend.moments(bench.input(x))
    bench.check(mean, columns(x).mean(axis=0))
    bench.check(variance, columns(x).var(axis=0))


@pytest.mark.parametrize("shape", [(16, 3), (33, 31, 29, 5)], ids=shape_name)
def test_moments_when_the_mean_dwarfs_the_spread(backend, bench, shape):
    """In float32, the mean of x² less the square of the mean would be all rounding error."""
    x = bench.normal(*shape, mean=1e4)
    mean, variance = backend.moments(bench.input(x))
    bench.check(mean, columns(x).mean(axis=0))
    bench.check(variance, columns(x).var(axis=0))


def test_a_constant_channel_has_no_variance_and_nan_stays_in_its_channel(backend, bench):
    x = np.tile(bench.normal(3, mean=100), (1000, 1))
    x[500, 1] = np.nan
    mean, variance = backend.moments(bench.input(x))
    bench.check(mean, x.mean(axis=0))
    bench.check(variance, [0, np.nan, 0], size=1e-2)
    assert not (backend.download(variance) < 0).any()


@pytest.mark.parametrize("from_batch", [True, False], ids=["training", "inference"])
@pytest.mark.parametrize("shape", SHAPES, ids=shape_name)
def test_normalize_and_its_gradients(backend, bench, shape, from_batch):
    (x, mean, variance, gamma, beta, dy), expected = problem(bench, shape, from_batch)
    y = backend.normalize(x, mean, variance, gamma, beta, EPS)
    dgamma, dbeta = bench.place(shape[-1]), bench.place(shape[-1])
    dx = backend.normalize_backward(dy, x, mean, variance, gamma, EPS, from_batch, dgamma, dbeta)
    for array, values in zip((y, dx, dgamma, dbeta), expected, strict=True):
        bench.check(array, values)


@pytest.mark.parametrize("from_batch", [True, False], ids=["training", "inference"])
@pytest.mark.parametrize("scaled", [True, False], ids=["gamma", "no_gamma"])
def test_normalize_without_gamma_or_some_gradients(backend, bench, scaled, from_batch):
    inputs, (y, dx, *sums) = problem(bench, (3, 5, 4, 7), from_batch, scaled)
    x, mean, variance, gamma, beta, dy = inputs
    bench.check(backend.normalize(x, mean, variance, gamma, beta, EPS), y)
    for wanted in itertools.product([False, scaled], [False, True]):
        places = [bench.place(7) if want else None for want in wanted]
        result = backend.normalize_backward(dy, x, mean, variance, gamma, EPS, from_batch, *places)
        bench.check(result, dx)
        for place, values in zip(places, sums, strict=True):
            if place is not None:
                bench.check(place, values)


def test_one_sample_normalizes_to_beta_and_has_no_gradient(backend, bench):
    beta = bench.normal(5)
    x, dy = bench.input(bench.normal(1, 5)), bench.input(bench.normal(1, 5))
    mean, variance = backend.moments(x)
    bench.check(backend.normalize(x, mean, variance, None, bench.input(beta), 0.1), [beta])
    dx = backend.normalize_backward(dy, x, mean, variance, None, 0.1, True, None, None)
    bench.check(dx, np.zeros((1, 5)), size=1)


# (samples, pixels, channels, groups). One pixel and one group make a layer norm.
GROUPS = [(1, 1, 1, 1), (70, 1, 40, 1), (9, 1, 3, 1), (3, 1, 1031, 1), (5, 1, 12, 3)]
GROUPS += [(3, 35, 12, 4), (2, 9, 7, 7), (2, 20, 16, 1), (1, 4099, 6, 2)]


def check_group_norm(backend, bench, sizes, mean, wanted=(True, True)):
    (*shape, groups), channels = sizes, sizes[2]
    x, dy = bench.normal(*shape, mean=mean, spread=2), bench.normal(*shape, mean=0.5)
    gamma, beta = bench.normal(channels), bench.normal(channels)
    expected = oracle.group_norm(x, groups, gamma, beta, dy, EPS)
    x, gamma, beta, dy = map(bench.input, (x, gamma, beta, dy))
    y, statistics = backend.group_norm(x, groups, gamma, beta, EPS)
    places = [bench.place(channels) if want else None for want in wanted]
    dx = backend.group_norm_backward(dy, x, groups, statistics, gamma, *places)
    # Rounding a large mean to the backend's type moves every x̂ by that much.
    slack = max(1, mean / 100)
    for array, values in zip((y, dx, *places), expected, strict=True):
        if array is not None:
            bench.check(array, values, slack=slack, size=max(np.abs(values).max(), 1))


@pytest.mark.parametrize("sizes", GROUPS, ids=shape_name)
def test_group_norm_and_its_gradients(backend, bench, sizes):
    check_group_norm(backend, bench, sizes, mean=1)


@pytest.mark.parametrize("sizes", [(70, 1, 40, 1), (3, 35, 12, 4)], ids=shape_name)
def test_group_norm_when_the_mean_dwarfs_the_spread(backend, bench, sizes):
    check_group_norm(backend, bench, sizes, mean=1e4)


@pytest.mark.parametrize("sizes", [(7, 1, 8, 1), (3, 5, 12, 4)], ids=shape_name)
def test_group_norm_without_some_gradients(backend, bench, sizes):
    for wanted in (False, False), (True, False), (False, True):
        check_group_norm(backend, bench, sizes, 1, wanted)


@pytest.mark.parametrize("count", [1, 7, 70_001])
@pytest.mark.parametrize(("keep", "take"), [(0.9, 0.1), (1.0, 1.0), (1.0, -0.5)])
def test_blend(backend, bench, count, keep, take):
    old, source = bench.normal(count), bench.normal(count)
    target = bench.state(old)
    backend.blend(target, keep, bench.input(source), take)
    bench.check(target, keep * old + take * source)


def test_blend_does_not_read_a_target_that_it_does_not_keep(backend, bench):
    source, target = bench.normal(9), bench.state(np.full(9, np.nan))
    backend.blend(target, 0.0, bench.input(source), 0.25)
    bench.check_exactly(target, source / 4)
