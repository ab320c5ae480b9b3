"""The emulator catches faults planted in the real convolution, under the real backend."""

import numpy as np
import pytest

from cnnlab.backends.cuda import CudaBackend
from cnnlab.backends.cuda.conv.problem import Plan
from cnnlab.backends.cuda.conv.tensor_cores import TALL, TensorCores
from cnnlab.backends.cuda.conv.verification import Trial, window_for
from cnnlab.backends.cuda.runtime.gpu import Gpu
from cnnlab.backends.geometry import Geometry
from tests.simulation.emulator import EmulatedDevice, KernelFault
from tests.simulation.emulator.saboteur import Saboteur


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
        convolve(Saboteur("conv_forward", right, wrong, reverse=reverse))
    assert str(caught.value).startswith("conv_forward, block (")
    assert "\nmatmul.cuh:" in str(caught.value)


def convolve_on_tensor_cores(device):
    gpu = Gpu(device, "bf16")
    trial = Trial.random(gpu, window_for("forward", TALL))
    trial.run(TensorCores(gpu), "forward", Plan(TALL, 1))


@pytest.mark.parametrize(
    ("right", "wrong", "cause"),
    [
        ("wait_for_copies<STAGES - 2>()", "wait_for_copies<STAGES - 1>()", "not been waited for"),
        ("wait_for_copies<0>()", "{}", "not been waited for"),
        ("2>();\n    __syncthreads();", "2>();\n", "race in shared|not been waited|never written"),
        (
            "    char* stages = dynamic_shared();",
            "char* stages = dynamic_shared() + 8;",
            "misaligned",
        ),
    ],
    ids=["waiting_too_little", "last_wait_removed", "barrier_removed", "misaligned"],
)
def test_a_planted_fault_in_the_pipeline_is_caught(right, wrong, cause):
    with pytest.raises(KernelFault, match=cause):
        convolve_on_tensor_cores(Saboteur("mma_forward", right, wrong))


def test_without_the_swizzle_there_are_bank_conflicts():
    device = Saboteur("mma_forward", "(chunk ^ (row & 7))", "chunk", count_conflicts=True)
    convolve_on_tensor_cores(device)
    assert device.bank_conflicts > 1000
