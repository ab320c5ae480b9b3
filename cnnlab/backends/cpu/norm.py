"""Batch, group and layer norm. The formulas stand in backends/numpy/norm.py.

One pass over a map takes its sums. Those become a few numbers for each channel, which a second
pass applies.
"""

import math
from typing import NamedTuple

import numpy as np

from cnnlab.backends.block import Norm
from cnnlab.backends.cpu import pointwise
from cnnlab.backends.cpu.pointwise import DOUBLE, Formula, Reader
from cnnlab.backends.cpu.runtime import Cpu
from cnnlab.backends.cpu.structures import address

Pair = tuple[np.ndarray, np.ndarray]


def _floats(values: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(values, np.float32)


def _moments_from(sums: np.ndarray, m: int) -> Pair:
    """The mean and the variance of m values, from Σ x and Σ x² in float64."""
    mean, mean_square = sums / m
    return _floats(mean), _floats(np.maximum(mean_square - mean * mean, 0))


def moments(cpu: Cpu, x: np.ndarray) -> Pair:
    return _moments_from(pointwise.sums(cpu, x), math.prod(x.shape[:-1]))


def sum_channels(cpu: Cpu, x: np.ndarray, out: np.ndarray) -> None:
    out[...] = pointwise.sums(cpu, x, z=x)[0]


class Normalizer(NamedTuple):
    """What one batch norm does to one batch: y = (x − mean) · scale + β."""

    mean: np.ndarray
    scale: np.ndarray  # γ / σ
    inverse_sigma: np.ndarray

    @classmethod
    def of(
        cls, mean: np.ndarray, variance: np.ndarray, gamma: np.ndarray | None, eps: float
    ) -> "Normalizer":
        inverse_sigma = 1 / np.sqrt(variance + eps)
        return cls(mean, inverse_sigma if gamma is None else gamma * inverse_sigma, inverse_sigma)

    @classmethod
    def of_batch(
        cls, cpu: Cpu, norm: Norm, sums: np.ndarray, m: int, learning: bool
    ) -> "Normalizer":
        """From Σ x and Σ x² over m values. While `learning`, the running averages move."""
        row = norm.beta.shape
        statistics = np.empty((3, *row), np.float32)
        inputs = address(sums, (2, *row), DOUBLE), address(norm.gamma, row), norm.eps
        running: list[int | None] = [None, None]
        if learning:
            running = [
                address(one, row, output=True) for one in (norm.running_mean, norm.running_var)
            ]
        outputs = address(statistics, statistics.shape), *running
        cpu.run_on_weights("batch_statistics", 0, *row, m, *inputs, *outputs, norm.momentum)
        return cls(statistics[0], statistics[1], statistics[2])

    def backward(
        self,
        cpu: Cpu,
        dy: np.ndarray,
        x: np.ndarray,
        sums: np.ndarray | None,
        from_batch: bool,
        dgamma: np.ndarray | None,
        dbeta: np.ndarray | None,
    ) -> Reader:
        """Writes the parameters' gradients, and gives dx. `sums` are Σ dy and Σ dy (x − mean).

        Only a frozen norm can do without them.
        """
        row = self.scale.shape
        terms = np.empty((2, *row), np.float32)
        if sums is not None:
            m = math.prod(x.shape[:-1])
            statistics = address(self.scale, row), address(self.inverse_sigma, row)
            gradients = address(dgamma, row, output=True), address(dbeta, row, output=True)
            arrays = address(sums, (2, *row), DOUBLE), *statistics, *gradients
            cpu.run("batch_norm_gradients", 0, *row, m, *arrays, address(terms, terms.shape))
        if not from_batch:
            return Reader(dy, Formula.times(self.scale))
        return Reader(x, Formula(self.mean, terms[1], terms[0], gain=self.scale, other=dy))


def normalize(
    cpu: Cpu,
    x: np.ndarray,
    mean: np.ndarray,
    variance: np.ndarray,
    gamma: np.ndarray | None,
    beta: np.ndarray,
    eps: float,
) -> np.ndarray:
    scale = Normalizer.of(mean, variance, gamma, eps).scale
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
    normalizer = Normalizer.of(mean, variance, gamma, eps)
    sums = pointwise.sums(cpu, dy, x, mean)
    dx = normalizer.backward(cpu, dy, x, sums, from_batch, dgamma, dbeta)
    return pointwise.stored(cpu, dx)


# ---- Within a sample ----


def group_norm(
    cpu: Cpu, x: np.ndarray, groups: int, gamma: np.ndarray, beta: np.ndarray, eps: float
) -> tuple[np.ndarray, np.ndarray | Pair]:
    """Its statistics are the mean and 1 / σ, for each sample and channel."""
    if x.shape[1] == groups == 1:
        return _layer_norm(cpu, x, gamma, beta, eps)
    sums = _group_sums(pointwise.sums(cpu, x, by_image=True), groups)
    mean, variance = _moments_from(sums, x[0].size // groups)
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
