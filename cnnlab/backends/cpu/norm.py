"""Batch, group and layer norm. The formulas stand in backends/numpy/norm.py.

A kernel takes the sums, NumPy turns those into a few numbers for each channel, and a kernel
applies them. Only the first and the last step touch the maps.
"""

import math

import numpy as np

from cnnlab.backends.cpu import pointwise
from cnnlab.backends.cpu.cpu import Cpu
from cnnlab.backends.cpu.pointwise import DOUBLE, Formula, Reader
from cnnlab.backends.cpu.structures import address

Pair = tuple[np.ndarray, np.ndarray]


def _floats(values: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(values, np.float32)


def moments_from(sums: np.ndarray, m: int) -> Pair:
    """The mean and the variance of m values, from Σ x and Σ x² in float64."""
    mean, mean_square = sums / m
    return _floats(mean), _floats(np.maximum(mean_square - mean * mean, 0))


def moments(cpu: Cpu, x: np.ndarray) -> Pair:
    return moments_from(pointwise.sums(cpu, x), math.prod(x.shape[:-1]))


def sum_channels(cpu: Cpu, x: np.ndarray, out: np.ndarray) -> None:
    out[...] = pointwise.sums(cpu, x, z=x)[0]


class Normalizer:
    """One batch norm, with the mean and variance of one batch."""

    def __init__(
        self, mean: np.ndarray, variance: np.ndarray, gamma: np.ndarray | None, eps: float
    ) -> None:
        self.mean = mean
        self.inverse_sigma = 1 / np.sqrt(variance + eps)
        self.scale = self.inverse_sigma if gamma is None else gamma * self.inverse_sigma

    def write_gradients(
        self, sums: np.ndarray, dgamma: np.ndarray | None, dbeta: np.ndarray | None
    ) -> None:
        """`sums` are Σ dy and Σ dy (x − mean)."""
        if dbeta is not None:
            dbeta[...] = sums[0]
        if dgamma is not None:
            dgamma[...] = sums[1] * self.inverse_sigma

    def input_gradient(self, dy: np.ndarray, x: np.ndarray, sums: np.ndarray | None) -> Reader:
        """dx = γ/σ · (dy − mean(dy) − x̂ · mean(dy x̂)), or for running averages, which come without
        `sums`, just γ/σ · dy."""
        if sums is None:
            return Reader(dy, Formula.times(self.scale))
        offset, tilt = _floats(sums * (-1 / math.prod(x.shape[:-1]))) * self.scale
        tilt *= self.inverse_sigma * self.inverse_sigma
        return Reader(x, Formula(self.mean, tilt, offset, gain=self.scale, other=dy))


def normalize(
    cpu: Cpu,
    x: np.ndarray,
    mean: np.ndarray,
    variance: np.ndarray,
    gamma: np.ndarray | None,
    beta: np.ndarray,
    eps: float,
) -> np.ndarray:
    scale = Normalizer(mean, variance, gamma, eps).scale
    return pointwise.apply(cpu, x, Formula(mean, scale, beta))


def normalize_backward(
    cpu: Cpu,
    dy: np.ndarray,
    x: np.ndarray,
    mean: np.ndarray,
    variance: np.ndarray,
    gamma: np.ndarray | None,
    eps: float,
    from_batch: bool,
    dgamma: np.ndarray | None,
    dbeta: np.ndarray | None,
) -> np.ndarray:
    normalizer = Normalizer(mean, variance, gamma, eps)
    sums = pointwise.sums(cpu, dy, x, mean)
    normalizer.write_gradients(sums, dgamma, dbeta)
    dx = normalizer.input_gradient(dy, x, sums if from_batch else None)
    return pointwise.apply(cpu, dx.values, dx.formula)


# ---- Within a sample ----


def group_norm(
    cpu: Cpu, x: np.ndarray, groups: int, gamma: np.ndarray, beta: np.ndarray, eps: float
) -> tuple[np.ndarray, np.ndarray | Pair]:
    """Its statistics are the mean and 1 / σ, for each sample and channel."""
    if x.shape[1] == groups == 1:
        return _layer_norm(cpu, x, gamma, beta, eps)
    sums = _group_sums(pointwise.sums(cpu, x, by_image=True), groups)
    mean, variance = moments_from(sums, x[0].size // groups)
    inverse_sigma = 1 / np.sqrt(variance + eps)
    formula = Formula(mean, gamma * inverse_sigma, np.tile(beta, (len(x), 1)))
    return pointwise.apply(cpu, x, formula, by_image=True), (mean, inverse_sigma)


def group_norm_backward(
    cpu: Cpu,
    dy: np.ndarray,
    x: np.ndarray,
    groups: int,
    statistics: np.ndarray | Pair,
    gamma: np.ndarray,
    dgamma: np.ndarray | None,
    dbeta: np.ndarray | None,
) -> np.ndarray:
    if isinstance(statistics, np.ndarray):
        dx, totals = _layer_norm_backward(cpu, dy, x, statistics, gamma)
    else:
        mean, inverse_sigma = statistics
        sums = pointwise.sums(cpu, dy, x, mean, by_image=True)
        sums[:, 1] *= inverse_sigma  # Σ dy and Σ dy x̂
        totals = sums.sum(axis=0)
        mean_g, mean_g_x_hat = _group_sums(sums * gamma, groups) / (x[0].size // groups)
        tilt = _floats(-mean_g_x_hat * inverse_sigma * inverse_sigma)
        offset = _floats(-mean_g * inverse_sigma)
        formula = Formula(mean, tilt, offset, gain=gamma * inverse_sigma, other=dy)
        dx = pointwise.apply(cpu, x, formula, by_image=True)
    if dbeta is not None:
        dbeta[...] = totals[0]
    if dgamma is not None:
        dgamma[...] = totals[1]
    return dx


def _group_sums(sums: np.ndarray, groups: int) -> np.ndarray:
    """(N, 2, C) → (2, N, C), where each channel has the sum of its group."""
    images, _, channels = sums.shape
    totals = sums.reshape(images, 2, groups, -1).sum(axis=3)
    return totals.repeat(channels // groups, axis=2).swapaxes(0, 1)


def _layer_norm(
    cpu: Cpu, x: np.ndarray, gamma: np.ndarray, beta: np.ndarray, eps: float
) -> tuple[np.ndarray, np.ndarray]:
    """Its statistics (N, 2) are for whole samples, which are too small for NumPy's step between."""
    rows, _, channels = x.shape
    y = cpu.empty(x.shape)
    statistics = cpu.empty((rows, 2))
    inputs = address(x, y.shape), address(gamma, (channels,)), address(beta, (channels,)), eps
    outputs = address(y, y.shape), address(statistics, (rows, 2))
    cpu.run("layer_norm", x.size, rows, channels, *inputs, *outputs)
    return y, statistics


def _layer_norm_backward(
    cpu: Cpu, dy: np.ndarray, x: np.ndarray, statistics: np.ndarray, gamma: np.ndarray
) -> Pair:
    rows, _, channels = x.shape
    shape = rows, 1, channels
    dx = cpu.empty(shape)
    totals = np.empty((2, channels))
    maps = address(dy, shape), address(x, shape)
    settings = address(gamma, (channels,)), address(statistics, (rows, 2))
    outputs = address(dx, shape), address(totals, totals.shape, DOUBLE)
    cpu.run("layer_norm_backward", x.size, rows, channels, *maps, *settings, *outputs)
    return dx, totals
