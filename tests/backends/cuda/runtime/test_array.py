"""A DeviceArray's views lie where NumPy's would."""

import numpy as np
import pytest

from cnnlab.backends.cuda.runtime.device import DeviceArray

MODEL = np.zeros((5, 4, 3), np.float32)
ARRAY = DeviceArray(MODEL.ctypes.data, MODEL.shape, MODEL.dtype, owner=object())


@pytest.mark.parametrize("sizes", [(60,), (-1,), (5, -1), ((-1, 3),), ([2, -1, 3],)])
def test_reshape(sizes):
    view = ARRAY.reshape(*sizes)
    assert view.shape == MODEL.reshape(*sizes).shape
    assert (view.address, view.owner) == (ARRAY.address, ARRAY.owner)


@pytest.mark.parametrize("sizes", [(61,), (7, -1), (-1, -1), (0, -1), (-6, -10), (-1, -2)])
def test_reshape_refuses_another_size(sizes):
    with pytest.raises(ValueError, match="cannot reshape"):
        ARRAY.reshape(*sizes)


@pytest.mark.parametrize("rows", [np.s_[:], np.s_[1:3], np.s_[-2:], np.s_[3:99]])
def test_slice(rows):
    view = ARRAY[rows]
    assert (view.address, view.shape) == (MODEL[rows].ctypes.data, MODEL[rows].shape)
    assert view.owner is ARRAY.owner


def test_a_backward_slice_is_empty():
    assert ARRAY[3:1].shape == (0, 4, 3)


@pytest.mark.parametrize("rows", [0, np.s_[::2], np.s_[:, 1]])
def test_other_indices_are_refused(rows):
    with pytest.raises(TypeError, match="start:stop"):
        ARRAY[rows]
