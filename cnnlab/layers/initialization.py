"""The weights that a layer starts with.

A weight tensor is (outputs, inputs), or for a convolution (filters, height, width, channels).
Its fan-in is the number of values that each output adds up.
"""

import math
from typing import Literal

import numpy as np

from cnnlab.backends.types import Shape

Init = Literal["he", "glorot", "uniform", "identity", "zero"]


def draw(rule: Init, shape: Shape, key: int, groups: int = 1) -> np.ndarray:
    """he        normal with variance 2 / fan-in, as a ReLU drops half of the signal
    glorot    normal with variance 2 / (fan-in + fan-out)
    uniform   within ±1 / √fan-in, as in PyTorch
    identity  the same, except that output c of each group copies input c of that group
    zero      only for a last layer: before others, all its units would learn the same
    """
    if rule == "zero":
        return np.zeros(shape, np.float32)
    generator = np.random.default_rng(key)
    size = math.prod(shape)
    fan_in = size // shape[0]
    fan_out = size // shape[-1]
    if rule in ("he", "glorot"):
        values = generator.standard_normal(shape, np.float32)
        values *= math.sqrt(2 / fan_in if rule == "he" else 2 / (fan_in + fan_out))
        return values
    values = (2 * generator.random(shape, np.float32) - 1) / math.sqrt(fan_in)
    if rule == "identity":
        for group in np.split(values, groups):
            _copy_inputs(group)
    return values


def _copy_inputs(weights: np.ndarray) -> None:
    """Each filter that has a channel of its own number becomes a single 1, at its centre."""
    both = np.arange(min(weights.shape[0], weights.shape[-1]))
    centre = [(side - 1) // 2 for side in weights.shape[1:-1]]
    weights[both] = 0
    weights[(both, *centre, both)] = 1
