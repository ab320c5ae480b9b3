"""Arrays go to a backend and come back; slices and reshapes are views."""

import numpy as np
import pytest


@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.float32, np.float64])
def test_an_array_comes_back_as_it_went(backend, dtype):
    values = np.arange(24, dtype=dtype).reshape(2, 3, 4).transpose(2, 0, 1)
    np.testing.assert_array_equal(backend.download(backend.upload(values)), values, strict=True)


@pytest.mark.parametrize("dtype", [None, np.uint8, np.int32, np.float64])
def test_zeros(backend, dtype):
    expected = np.zeros((3, 7), dtype or backend.dtype)
    zeros = backend.zeros((3, 7), dtype)
    np.testing.assert_array_equal(backend.download(zeros), expected, strict=True)


def test_a_download_is_a_copy(backend, bench):
    array = backend.zeros((4,))
    backend.download(array)[:] = 1
    bench.check_exactly(array, np.zeros(4))


def test_write_casts_and_goes_through_a_view(backend, bench):
    flat = backend.zeros((10,))
    backend.write(flat[2:8].reshape((3, 2))[1:], np.array([[1, 3], [2, 4]]).T)
    bench.check_exactly(flat, [0, 0, 0, 0, 1, 2, 3, 4, 0, 0])


def test_a_result_outlasts_later_ops(backend, bench):
    """A backend that recycles memory must not hand out what a view still uses."""
    values = bench.normal(4, 10_000)
    x = bench.input(values)
    kept = backend.scale(x, 2.0)[1:].reshape((-1,))
    for factor in 3.0, 4.0:
        backend.scale(x, factor)
    bench.check_exactly(kept, 2 * values[1:].ravel())
