"""Arithmetic with one number for each channel, at the speed of long contiguous rows."""

from functools import lru_cache

import numpy as np

from cnnlab.backends.numpy.threads import each_chunk, per_chunk, sum_chunks

ROW_VALUES = 8192  # NumPy broadcasts along shorter rows through a buffer, at half the speed
RUN_PIXELS = 512


def long_rows(x: np.ndarray) -> np.ndarray:
    """x (…, C) as a matrix with many pixels to a row."""
    channels = x.shape[-1]
    return x.reshape(-1, _pixels_in_row(x.size // channels, channels) * channels)


@lru_cache(maxsize=4096)
def _pixels_in_row(pixels: int, channels: int) -> int:
    """The fewest that make a row long enough and divide the pixels evenly, or else the most."""
    least = -(-ROW_VALUES // channels)
    enough = (count for count in range(least, 4 * least) if pixels % count == 0)
    return next(enough, 0) or largest_divisor(pixels, least)


@lru_cache(maxsize=4096)
def largest_divisor(number: int, most: int) -> int:
    return next(count for count in range(max(min(number, most), 1), 0, -1) if number % count == 0)


def in_runs(x: np.ndarray) -> np.ndarray:
    """x (…, C) as maps of one row, (runs, 1, pixels, C), for work that takes each pixel alone."""
    channels = x.shape[-1]
    return x.reshape(-1, 1, largest_divisor(x.size // channels, RUN_PIXELS), channels)


def along(rows: np.ndarray, values: np.ndarray) -> np.ndarray:
    """values (C,), repeated for each pixel of a row, unless they already are."""
    if len(values) == rows.shape[1] and values.dtype == rows.dtype:
        return values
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


def in_each_image(op: np.ufunc, x: np.ndarray, values: np.ndarray, out: np.ndarray) -> None:
    """The same for x (N, H, W, C) and values (N, C)."""
    shape = (len(x), *long_rows(x[0]).shape)
    repeated = np.tile(values, shape[2] // values.shape[1])[:, None]
    op(x.reshape(shape), repeated, out=out.reshape(shape))


def rows_per_sum(rows: np.ndarray) -> int:
    """A chunk's worth, but not so many that float32 loses digits in adding them one by one."""
    return min(per_chunk(rows.shape[1]), 2048)


def column_sums(rows: np.ndarray) -> np.ndarray:
    """(…, rows, columns) → (…, columns), as a product, which is several times faster than sum."""
    return np.ones(rows.shape[-2], rows.dtype) @ rows


def map_sums(x: np.ndarray) -> np.ndarray:
    """(N, H, W, C) → (N, C). Down and then across, so that no sum is long enough to lose digits."""
    count, height, width, channels = x.shape
    columns = column_sums(x.reshape(count, height, -1))
    return column_sums(columns.reshape(count, width, channels))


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
