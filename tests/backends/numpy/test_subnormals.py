"""Running averages that fade away must end at 0, and not among the slow, subnormal numbers."""

import numpy as np
import pytest

from cnnlab.backends.numpy import update
from cnnlab.backends.types import Segment, Tick


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_the_averages_of_a_gradient_that_stops_reach_zero(optimizer):
    weights = np.float32([1, -1, 2e-38, 1e-40, 1e-40])  # the last is frozen
    gradients, segments = np.zeros_like(weights), [Segment(0, 4, 1.0, 0.0)]
    mean, square = np.float32([1e-36, -1e-36, 0, 0, 0]), np.float32([1e-36, 1e-36, 0, 0, 0])
    for step in range(1, 201):
        clock = Tick(step, lr=0.1)
        if optimizer == "sgd":
            update.sgd(weights, gradients, mean, segments, clock, 0.9, False)
        else:
            update.adam(weights, gradients, mean, square, segments, clock, (0.9, 0.9), 1e-8, False)
    assert not mean.any()
    assert optimizer == "sgd" or not square.any()
    np.testing.assert_array_equal(weights, np.float32([1, -1, 2e-38, 0, 1e-40]))
