"""Batch normalisation, in two passes over the data each way: one to sum, one to apply."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cnnlab.backends.numpy import scratch
from cnnlab.backends.numpy.channels import along, by_channel, column_sums, long_rows, rows_per_sum
from cnnlab.backends.numpy.threads import each_chunk, per_chunk, sum_chunks


def moments(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From the sums of d = x − guess and of d², where the guess is the mean of a few pixels.

    E[x²] − E[x]² would subtract two large numbers to find a small one; d is small already.
    """
    rows, channels = long_rows(x), x.shape[-1]
    size, guesses = rows_per_sum(rows), along(rows, rough_mean(x))

    def sums(some: slice) -> np.ndarray:
        d = np.subtract(rows[some], guesses, out=scratch.empty_like(rows[some]))
        return _sums_with(d, d)

    d_mean, d2_mean = by_channel(sum_chunks(sums, len(rows), size), channels) / (x.size // channels)
    mean, variance = guesses[:channels] + d_mean, np.maximum(d2_mean - d_mean**2, 0)
    return mean.astype(x.dtype), variance.astype(x.dtype)


def joint_moments(parts: list[tuple[int, np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    """Those of a whole, from the (size, mean, variance) of each part.

    Its variance is the parts' mean variance plus the variance of their means.
    """
    sizes, means, variances = (np.array(column, np.float64) for column in zip(*parts, strict=True))
    shares, dtype = sizes / sizes.sum(), parts[0][1].dtype
    mean = shares @ means
    return mean.astype(dtype), (shares @ (variances + (means - mean) ** 2)).astype(dtype)


def rough_mean(x: np.ndarray) -> np.ndarray:
    pixels = x.reshape(-1, x.shape[-1])
    return pixels[:: len(pixels) // 64 | 1].mean(axis=0, dtype=np.float64)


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
    """With `over_dy`, dx is written over dy."""
    dy_rows, m = long_rows(dy), x.size // len(mean)
    sums = gradient_sums(lambda some: dy_rows[some], long_rows(x), mean)
    slopes = Slopes.of(sums, m, mean, variance, gamma, eps, dgamma, dbeta)
    slopes.along(x, from_batch)(dy, x, dx := dy if over_dy else scratch.empty_like(x))
    return dx


def gradient_sums(
    dy_of: Callable[[slice], np.ndarray], x: np.ndarray, mean: np.ndarray
) -> np.ndarray:
    """Σ dy and Σ dy (x − mean) by channel: (2, C). It asks for dy by slices of x's first axis."""
    first = long_rows(x[:1].reshape(-1, len(mean)))
    means = along(first, mean)

    def sums(some: slice) -> np.ndarray:
        dy, rows = dy_of(some).reshape(-1, len(means)), x[some].reshape(-1, len(means))
        return _sums_with(dy, np.subtract(rows, means, out=scratch.empty_like(rows)))

    size = max(rows_per_sum(first) // len(first), 1)
    return by_channel(sum_chunks(sums, len(x), size), len(mean))


class Slopes(NamedTuple):
    """dx = a (dy − Σdy/m − x̂ Σ(dy·x̂)/m) over m values, rearranged as a·dy + b·x + c."""

    a: np.ndarray
    b: np.ndarray
    c: np.ndarray

    @classmethod
    def of(
        cls,
        sums: np.ndarray,
        m: int,
        mean: np.ndarray,
        variance: np.ndarray,
        gamma: np.ndarray | None,
        eps: float,
        dgamma: np.ndarray | None,
        dbeta: np.ndarray | None,
    ) -> "Slopes":
        """From the `gradient_sums`. It also writes `dgamma` and `dbeta`, where given."""
        (sum_dy, sum_dy_centred), sigma = sums, np.sqrt(variance.astype(np.float64) + eps)
        if dbeta is not None:
            dbeta[...] = sum_dy
        if dgamma is not None:
            dgamma[...] = sum_dy_centred / sigma
        a = (1 if gamma is None else gamma) / sigma
        b = -a * sum_dy_centred / (m * sigma**2)
        return cls(a, b, -a * sum_dy / m - b * mean)

    def along(self, like: np.ndarray, from_batch: bool) -> Callable[..., None]:
        """A function of (dy, x, dx) that fills in dx. Each has a multiple of the pixels of `like`.

        Statistics that are not `from_batch` do not depend on x, which leaves only a·dy.
        """
        rows = long_rows(like)
        a, b, c = (along(rows, values) for values in self)

        def apply(dy: np.ndarray, x: np.ndarray, dx: np.ndarray) -> None:
            np.multiply(dy, a, out=dx)
            if from_batch:
                through_moments = np.multiply(x, b, out=scratch.empty_like(x))
                through_moments += c
                dx += through_moments

        def in_chunks(*arrays: np.ndarray) -> None:
            each = [array.reshape(-1, len(a)) for array in arrays]
            size = rows_per_sum(rows)
            each_chunk(lambda some: apply(*(one[some] for one in each)), len(each[0]), size)

        return in_chunks


def _sums_with(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The column sums of a and of a·b: (2, columns). It overwrites b."""
    sums = column_sums(a)
    return np.stack([sums, column_sums(np.multiply(a, b, out=b))])
