"""Layer norm: each row of x (M, C) gets mean 0 and variance 1.

The rows are short, and NumPy is slow both to sum along them and to spread a number over each. So
BLAS does both, as products with a vector and as outer products.
"""

import numpy as np

from cnnlab.backends.numpy import scratch
from cnnlab.backends.numpy.channels import column_sums
from cnnlab.backends.numpy.threads import each_chunk, per_chunk, sum_chunks


def layer_norm(
    x: np.ndarray, gamma: np.ndarray, beta: np.ndarray, eps: float
) -> tuple[np.ndarray, np.ndarray]:
    """The statistics are (2, M): μ and 1 / σ."""
    y, statistics = scratch.empty_like(x), np.empty((2, len(x)), x.dtype)
    ones, shifts = np.ones_like(gamma), np.tile(beta, (min(_rows_at_once(x), len(x)), 1))

    def work(some: slice) -> None:
        (mean, factor), spare = statistics[:, some], scratch.empty_like(x[some])
        mean[...] = x[some] @ ones / len(ones)
        centred = np.subtract(x[some], _outer(mean, ones, spare), out=y[some])
        factor[...] = 1 / np.sqrt(np.square(centred, out=spare) @ ones / len(ones) + eps)
        centred *= _outer(factor, gamma, spare)
        centred += shifts[: len(centred)]

    each_chunk(work, len(x), _rows_at_once(x))
    return y, statistics


def layer_norm_backward(
    dy: np.ndarray, x: np.ndarray, statistics: np.ndarray, gamma: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """dx, and dγ above dβ.

    With g = γ dy, d = x − μ and f = 1 / σ:   dx = f g − f mean(g) − d f³ mean(g d)
    """
    dx, ones, shares = scratch.empty_like(x), np.ones_like(gamma), gamma / len(gamma)

    def work(some: slice) -> np.ndarray:
        (mean, f), deltas, result = statistics[:, some], dy[some], dx[some]
        d = _outer(mean, ones, scratch.empty_like(result))
        np.subtract(x[some], d, out=d)
        products = np.multiply(deltas, d, out=result)
        sums = np.array([f @ products, column_sums(deltas)], np.float64)
        d *= _outer(f * f * (products @ shares * f), ones, result)
        d += _outer(f * (deltas @ shares), ones, result)
        np.multiply(deltas, _outer(f, gamma, result), out=result)
        result -= d
        return sums

    return dx, sum_chunks(work, len(x), _rows_at_once(x))


def _rows_at_once(x: np.ndarray) -> int:
    """Not so many that float32 loses digits in adding them up."""
    return min(per_chunk(2 * x.shape[1]), 4096)


def _outer(column: np.ndarray, row: np.ndarray, out: np.ndarray) -> np.ndarray:
    """out[i, j] = column[i] · row[j]. NumPy calls BLAS only for a sum, so zeros are added."""
    left, right = np.zeros((2, len(column)), out.dtype), np.zeros((2, len(row)), out.dtype)
    left[0], right[0] = column, row
    return np.matmul(left.T, right, out=out)
