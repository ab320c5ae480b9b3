"""Sums down columns at sizes that take each shape of grid, up to the cap on blocks."""

import numpy as np
import pytest

from cnnlab.backends.cuda.runtime.gpu import down_columns

SHAPES = [(1, 1), (3, 700), (1025, 5), (4200, 33), (20_000, 17)]


@pytest.mark.parametrize(("rows", "columns"), SHAPES)
def test_moments_and_bias_gradient(gpu, rows, columns):
    values = np.random.default_rng(rows).normal(3, 2, (rows, columns)).astype(np.float32)
    x, db, exact = gpu.upload(values), gpu.gpu.empty((columns,)), values.astype(np.float64)
    mean, variance = map(gpu.download, gpu.moments(x))
    gpu.dense_backward(x, gpu.zeros((rows, 1)), gpu.zeros((columns, 1)), None, db, need_dx=False)
    np.testing.assert_allclose(mean, exact.mean(0), rtol=1e-6)
    np.testing.assert_allclose(variance, exact.var(0), rtol=1e-6)
    np.testing.assert_allclose(gpu.download(db), exact.sum(0), rtol=1e-6, atol=1e-6)


def test_clipping_more_gradients_than_the_largest_grid_takes_in_one_turn(gpu):
    count = 2_200_001
    assert down_columns(count, 1) == down_columns(2 * count, 1)
    values = np.random.default_rng(0).standard_normal(count, np.float32)
    gradients = gpu.upload(values)
    gpu.clip(gradients, 1.0)
    expected = values / np.linalg.norm(values.astype(np.float64))
    np.testing.assert_allclose(gpu.download(gradients), expected, rtol=1e-6)
