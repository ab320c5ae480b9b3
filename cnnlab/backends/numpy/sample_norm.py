"""Normalisation within a sample: group norm, whose simplest case has a path of its own."""

import numpy as np

from cnnlab.backends.numpy import scratch
from cnnlab.backends.numpy.layer_norm import layer_norm, layer_norm_backward
from cnnlab.backends.numpy.threads import each_chunk, per_chunk, sum_chunks


def group_norm(
    x: np.ndarray, groups: int, gamma: np.ndarray, beta: np.ndarray, eps: float
) -> tuple[np.ndarray, np.ndarray]:
    """The statistics are (2, N, groups): μ and 1 / σ."""
    if x.shape[1] == groups == 1:
        y, statistics = layer_norm(x[:, 0], gamma, beta, eps)
        return y[:, None], statistics[..., None]
    y, statistics = scratch.empty_like(x), np.empty((2, len(x), groups), x.dtype)

    def work(some: slice) -> None:
        mean, factor = statistics[:, some]
        mean[...] = _group_means(x[some], groups)
        centred = np.subtract(x[some], _spread(mean, x), out=y[some])
        factor[...] = 1 / np.sqrt(_group_means(np.square(centred), groups) + eps)
        centred *= _spread(factor, x) * gamma
        centred += beta

    each_chunk(work, len(x), per_chunk(2 * x[0].size))
    return y, statistics


def group_norm_backward(
    dy: np.ndarray,
    x: np.ndarray,
    groups: int,
    statistics: np.ndarray,
    gamma: np.ndarray,
    dgamma: np.ndarray | None,
    dbeta: np.ndarray | None,
) -> np.ndarray:
    if x.shape[1] == groups == 1:
        dx, sums = layer_norm_backward(dy[:, 0], x[:, 0], statistics[..., 0], gamma)
    else:
        dx, sums = _backward(dy, x, groups, statistics, gamma)
    for place, values in zip((dgamma, dbeta), sums, strict=True):
        if place is not None:
            place[...] = values
    return dx.reshape(x.shape)


def _backward(
    dy: np.ndarray, x: np.ndarray, groups: int, statistics: np.ndarray, gamma: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """dx = (g − mean(g) − x̂ · mean(g x̂)) / σ with g = γ dy; and dγ above dβ."""
    dx = scratch.empty_like(x)

    def work(some: slice) -> np.ndarray:
        mean, factor = (_spread(values, x) for values in statistics[:, some])
        x_hat = (x[some] - mean) * factor
        both = dy[some] * x_hat
        g = np.multiply(dy[some], gamma, out=dx[some])
        g -= _spread(_group_means(g, groups), x)
        g -= x_hat * _spread(_group_means(both * gamma, groups), x)
        g *= factor
        return np.stack([one.sum(axis=(0, 1), dtype=np.float64) for one in (both, dy[some])])

    return dx, sum_chunks(work, len(x), per_chunk(4 * x[0].size))


def _group_means(x: np.ndarray, groups: int) -> np.ndarray:
    """(N, L, C) → (N, groups)"""
    by_channel = x.mean(axis=1, dtype=np.float64)
    return by_channel.reshape(len(x), groups, -1).mean(axis=2).astype(x.dtype)


def _spread(values: np.ndarray, x: np.ndarray) -> np.ndarray:
    """(N, groups) → (N, 1, C): each group's value for all of its channels."""
    return values.repeat(x.shape[2] // values.shape[1], axis=1)[:, None]
