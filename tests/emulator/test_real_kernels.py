"""The emulator catches faults planted in the real convolution, under the real backend."""

import numpy as np
import pytest

from cnnlab.backends.cuda import CudaBackend
from cnnlab.backends.geometry import Geometry
from tests.emulator import EmulatedDevice, KernelFault


class Saboteur(EmulatedDevice):
    """Changes a piece of the tiled matrix product before compiling it."""

    def __init__(self, right, wrong, **options):
        super().__init__(**options)
        self.right, self.wrong = right, wrong

    def compile(self, source, names):
        if "conv_forward" in names:
            assert self.right in source, "the kernel has changed: plant this fault anew"
            source = source.replace(self.right, self.wrong)
        return super().compile(source, names)


def convolve(device):
    """The 75 pixels end part-way through a tile, and the depth takes several steps."""
    backend, rng = CudaBackend(device), np.random.default_rng(0)
    x, w = (rng.standard_normal(shape, np.float32) for shape in [(3, 5, 5, 4), (8, 3, 3, 4)])
    geometry = Geometry.of((5, 5), (3, 3), (1, 1), "same")
    return backend.download(backend.conv(backend.upload(x), backend.upload(w), None, geometry))


def test_untouched_it_gives_the_same_bits_in_any_order(device):
    y = convolve(device)
    assert np.isfinite(y).all()
    np.testing.assert_array_equal(y, convolve(EmulatedDevice(reverse=not device.reverse)))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    ("right", "wrong", "cause"),
    [
        ("row >= rows", "row > rows", "out-of-bounds write"),
        ("min(first + my_line(i), last)", "first + my_line(i)", "out-of-bounds read"),
        ("__syncthreads();", "", "race in shared memory|never written"),
        ("buffer ^= 1", "buffer = 0", "race in shared memory"),
    ],
    ids=["one_row_too_many", "reading_past_the_edge", "barrier_removed", "one_buffer"],
)
def test_a_planted_fault_is_caught(right, wrong, cause, reverse):
    with pytest.raises(KernelFault, match=cause) as caught:
        convolve(Saboteur(right, wrong, reverse=reverse))
    assert str(caught.value).startswith("conv_forward, block (")
    assert "\nmatmul.cuh:" in str(caught.value)
