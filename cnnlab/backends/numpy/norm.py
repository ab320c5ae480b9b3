"""Batch norm and group norm. They differ only in which values share a mean and a variance.

    x̂ = (x − mean) / σ, where σ = √(variance + eps)
    y = γ x̂ + β

The mean and σ depend on x too, which gives the last two terms of the gradient. With g = γ dy:

    dx = (g − mean(g) − x̂ · mean(g x̂)) / σ        dγ = Σ dy x̂        dβ = Σ dy
"""

import numpy as np


def channel_sums(x: np.ndarray) -> np.ndarray:
    """(…, C) → (C,). In float64, because a float32 total of many rows would lose their digits."""
    return x.reshape(-1, x.shape[-1]).sum(axis=0, dtype=np.float64)


def sum_channels(x: np.ndarray, out: np.ndarray) -> None:
    out[...] = channel_sums(x)


def moments(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The variance is E[(x − mean)²]. E[x²] − mean² would subtract two large numbers."""
    m = x.size // x.shape[-1]
    mean = channel_sums(x) / m
    rounded = mean.astype(x.dtype)
    squares = x - rounded
    squares *= squares
    # Measuring from the rounded mean adds the square of its error.
    variance = np.maximum(channel_sums(squares) / m - (mean - rounded) ** 2, 0)
    return rounded, variance.astype(x.dtype)


def normalize(
    x: np.ndarray,
    mean: np.ndarray,
    variance: np.ndarray,
    gamma: np.ndarray | None,
    beta: np.ndarray,
    eps: float,
) -> np.ndarray:
    y = x - mean
    y *= (1 if gamma is None else gamma) / np.sqrt(variance + eps)
    y += beta
    return y


def normalize_backward(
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
    """All of a channel's m values share one γ, so dx = γ / σ · (dy − dβ / m − x̂ · dγ / m)."""
    sigma = np.sqrt(variance + eps)
    x_hat = x - mean
    x_hat /= sigma
    sum_dy = channel_sums(dy).astype(x.dtype)
    sum_dy_x_hat = channel_sums(dy * x_hat).astype(x.dtype)
    if dgamma is not None:
        dgamma[...] = sum_dy_x_hat
    if dbeta is not None:
        dbeta[...] = sum_dy

    factor = (1 if gamma is None else gamma) / sigma
    if not from_batch:
        return factor * dy
    m = x.size // x.shape[-1]
    dx = x_hat * (-sum_dy_x_hat / m)
    dx += dy
    dx -= sum_dy / m
    dx *= factor
    return dx


def group_norm(
    x: np.ndarray, groups: int, gamma: np.ndarray, beta: np.ndarray, eps: float
) -> tuple[np.ndarray, tuple[np.ndarray, np.ndarray]]:
    """y (N, L, C), and the mean and σ (N, 1, groups, 1)."""
    mean = _group_means(x, groups)
    centred = _in_groups(x, groups) - mean
    sigma = np.sqrt(_group_means(centred * centred, groups) + eps)
    x_hat = (centred / sigma).reshape(x.shape)
    return gamma * x_hat + beta, (mean, sigma)


def group_norm_backward(
    dy: np.ndarray,
    x: np.ndarray,
    groups: int,
    statistics: tuple[np.ndarray, np.ndarray],
    gamma: np.ndarray,
    dgamma: np.ndarray | None,
    dbeta: np.ndarray | None,
) -> np.ndarray:
    mean, sigma = statistics
    x_hat = (_in_groups(x, groups) - mean) / sigma
    if dgamma is not None:
        dgamma[...] = channel_sums(dy * x_hat.reshape(x.shape))
    if dbeta is not None:
        dbeta[...] = channel_sums(dy)
    g = _in_groups(gamma * dy, groups)
    dx = (g - _group_means(g, groups) - x_hat * _group_means(g * x_hat, groups)) / sigma
    return dx.reshape(x.shape)


def _in_groups(x: np.ndarray, groups: int) -> np.ndarray:
    """(N, L, C) → (N, L, groups, C / groups)"""
    return x.reshape(*x.shape[:2], groups, -1)


def _group_means(x: np.ndarray, groups: int) -> np.ndarray:
    """(N, 1, groups, 1)"""
    means = _in_groups(x, groups).mean(axis=(1, 3), dtype=np.float64, keepdims=True)
    return means.astype(x.dtype)
