"""Batch normalisation, in two passes over the data each way: one to sum, one to apply."""

import numpy as np

from cnnlab.backends.numpy import scratch
from cnnlab.backends.numpy.channels import along, by_channel, column_sums, long_rows, rows_per_sum
from cnnlab.backends.numpy.threads import each_chunk, per_chunk, sum_chunks


def moments(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From the sums of d = x − guess and of d², where the guess is the mean of a few pixels.

    E[x²] − E[x]² would subtract two large numbers to find a small one; d is small already.
    """
    rows, channels = long_rows(x), x.shape[-1]
    size, pixels = rows_per_sum(rows), x.reshape(-1, channels)
    guesses = along(rows, pixels[:: len(pixels) // 64 | 1].mean(axis=0, dtype=np.float64))

    def sums(some: slice) -> np.ndarray:
        d = np.subtract(rows[some], guesses, out=scratch.empty_like(rows[some]))
        return _sums_with(d, d)

    d_mean, d2_mean = by_channel(sum_chunks(sums, len(rows), size), channels) / (x.size // channels)
    mean, variance = guesses[:channels] + d_mean, np.maximum(d2_mean - d_mean**2, 0)
    return mean.astype(x.dtype), variance.astype(x.dtype)


def scale_and_shift(
    mean: np.ndarray, variance: np.ndarray, gamma: np.ndarray | None, beta: np.ndarray, eps: float
) -> tuple[np.ndarray, np.ndarray]:
    """y = a·x + c, with a = γ/σ and c = β − a·mean."""
    a = (1 if gamma is None else gamma) / np.sqrt(variance.astype(np.float64) + eps)
    return a, beta - a * mean


def normalize(
    x: np.ndarray,
    mean: np.ndarray,
    variance: np.ndarray,
    gamma: np.ndarray | None,
    beta: np.ndarray,
    eps: float,
) -> np.ndarray:
    rows = long_rows(x)
    y = scratch.empty_like(rows)
    a, c = (along(rows, values) for values in scale_and_shift(mean, variance, gamma, beta, eps))

    def apply(some: slice) -> None:
        np.multiply(rows[some], a, out=y[some])
        y[some] += c

    each_chunk(apply, len(rows), per_chunk(rows.shape[1]))
    return y.reshape(x.shape)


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
    over_dy: bool = False,
) -> np.ndarray:
    """dx = a (dy − Σdy/m − x̂ Σ(dy·x̂)/m) over m values, rearranged as a·dy + b·x + c.

    With `over_dy` it is written over dy.
    """
    dy_rows, rows, channels = long_rows(dy), long_rows(x), x.shape[-1]
    size, m = rows_per_sum(rows), x.size // channels
    sigma = np.sqrt(variance.astype(np.float64) + eps)
    means = along(rows, mean)

    def sums(some: slice) -> np.ndarray:
        centred = np.subtract(rows[some], means, out=scratch.empty_like(rows[some]))
        return _sums_with(dy_rows[some], centred)

    sum_dy, sum_dy_centred = by_channel(sum_chunks(sums, len(rows), size), channels)
    if dbeta is not None:
        dbeta[...] = sum_dy
    if dgamma is not None:
        dgamma[...] = sum_dy_centred / sigma

    a = (1 if gamma is None else gamma) / sigma
    b = -a * sum_dy_centred / (m * sigma**2)
    a, b, c = (along(rows, values) for values in (a, b, -a * sum_dy / m - b * mean))
    dx = dy_rows if over_dy else scratch.empty_like(rows)

    def apply(some: slice) -> None:
        np.multiply(dy_rows[some], a, out=dx[some])
        if from_batch:
            through_moments = np.multiply(rows[some], b, out=scratch.empty_like(rows[some]))
            through_moments += c
            dx[some] += through_moments

    each_chunk(apply, len(rows), size)
    return dx.reshape(x.shape)


def _sums_with(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The column sums of a and of a·b: (2, columns). It overwrites b."""
    sums = column_sums(a)
    return np.stack([sums, column_sums(np.multiply(a, b, out=b))])
