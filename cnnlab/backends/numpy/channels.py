"""Arithmetic with one number for each channel, at the speed of long contiguous rows."""

import math

import numpy as np

from cnnlab.backends.numpy.threads import each_chunk, per_chunk, sum_chunks

ROW_VALUES = 8192  # NumPy broadcasts along shorter rows through a buffer, at half the speed


def long_rows(x: np.ndarray) -> np.ndarray:
    """x (…, C) as a matrix with many pixels to a row."""
    channels = x.shape[-1]
    wanted = 1 << ((ROW_VALUES - 1) // channels).bit_length()
    return x.reshape(-1, math.gcd(x.size // channels, wanted) * channels)


def along(rows: np.ndarray, values: np.ndarray) -> np.ndarray:
    """values (C,), repeated for each pixel of a row."""
    repeated = np.empty(rows.shape[1], rows.dtype)
    repeated.reshape(-1, len(values))[...] = values
    return repeated


def in_each_channel(op: np.ufunc, x: np.ndarray, values: np.ndarray, out: np.ndarray) -> None:
    """out = op(x, values) for x (…, C) and values (C,)."""
    in_each_row(op, x, along(long_rows(x), values), out)


def in_each_row(op: np.ufunc, x: np.ndarray, row: np.ndarray, out: np.ndarray) -> None:
    """The same for values that are already repeated along a row."""
    rows, out = x.reshape(-1, len(row)), out.reshape(-1, len(row))
    size = 2 * per_chunk(len(row))
    each_chunk(lambda some: op(rows[some], row, out=out[some]), len(rows), size)


def rows_per_sum(rows: np.ndarray) -> int:
    """A chunk's worth, but not so many that float32 loses digits in adding them one by one."""
    return min(per_chunk(rows.shape[1]), 2048)


def column_sums(rows: np.ndarray) -> np.ndarray:
    """As a matrix-vector product, which is several times faster than sum(axis=0)."""
    return np.ones(len(rows), rows.dtype) @ rows


def by_channel(sums: np.ndarray, channels: int) -> np.ndarray:
    """Sums for each column of long rows (…, columns), added up by channel in float64: (…, C)."""
    return sums.reshape(*sums.shape[:-1], -1, channels).sum(axis=-2, dtype=np.float64)


def channel_sums(x: np.ndarray) -> np.ndarray:
    """x (…, C) summed over all but the last axis."""
    rows = long_rows(x)
    size = rows_per_sum(rows)
    return by_channel(
        sum_chunks(lambda some: column_sums(rows[some]), len(rows), size), x.shape[-1]
    )
