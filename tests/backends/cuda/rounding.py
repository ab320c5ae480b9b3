"""Holds a GPU's results against NumPy's in float64, to within the rounding of its precision."""

import numpy as np

from tests.backends.bench import TOLERANCE

FLOAT32 = TOLERANCE[np.dtype(np.float32)]


def rounded(gpu, values):
    """The values as the GPU would store them as activations, in float64."""
    return gpu.real.decode(gpu.real.encode(values)).astype(np.float64)


def activations(gpu, values):
    array = gpu.gpu.empty_real(values.shape)
    gpu.write(array, values)
    return array


def floats(gpu, values):
    return None if values is None else gpu.upload(np.asarray(values, np.float32))


def check(gpu, array, expected, dtype, relative=0.0, share=FLOAT32, size=None):
    """Each value may be off by `relative` of itself, plus a `share` of the largest."""
    assert (array.shape, array.dtype) == (expected.shape, dtype)
    found = gpu.download(array)
    assert found.dtype == np.float32
    if size is None:
        size = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(found, expected, rtol=relative, atol=share * size)


def check_activations(gpu, array, expected, **options):
    """Float32 arithmetic, rounded once: half a unit in the last place."""
    check(gpu, array, expected, gpu.real.dtype, gpu.real.epsilon / 2, **options)


def check_floats(gpu, array, expected, **options):
    check(gpu, array, expected, np.float32, **options)
