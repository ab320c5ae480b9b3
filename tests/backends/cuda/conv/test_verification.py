"""A tuned kernel is checked once before its first use, and replaced by the plain one if wrong."""

import numpy as np
import pytest

from cnnlab.backends.cuda import diagnostics
from cnnlab.backends.cuda.conv.cuda_cores import CudaCores
from cnnlab.backends.cuda.conv.tensor_cores import TensorCores
from cnnlab.backends.cuda.runtime.gpu import Gpu
from cnnlab.backends.cuda.runtime.precision import BF16, FP32
from cnnlab.backends.cuda.runtime.verification import TOLERANCE, KernelMismatch
from cnnlab.backends.geometry import Geometry, Window
from tests.backends.cuda.conv.reference import check, random_trial
from tests.simulation.emulator import EmulatedDevice
from tests.simulation.emulator.saboteur import Saboteur

G = Window.of(Geometry.of((5, 5), (3, 3), (1, 1), "same"), 2, 8, 8)
FAULTS = {
    "statistics": (BF16, "mma_forward", "squares[j] += stored * stored", "squares[j] += stored"),
    "scale": (BF16, "mma_forward", "fmaf(scales[j],", "fmaf(scales[0],"),
    "shortcut": (BF16, "mma_forward", "+= others[i][j]", "+= others[0][j]"),
    "nan": (BF16, "mma_dx", "pair[0], pair[1]", "pair[0], __uint_as_float(~0u)"),
    "bias_gradient": (BF16, "mma_dw", "0x3F803F80", "0x3F800000"),
    "float32": (FP32, "conv_forward", "+= a[i] * b[j]", "+= a[i] * b[j ^ 1]"),
    "float32_shortcut": (FP32, "conv_forward", "+= other[v]", "+= other[0]"),
}


def cores_on(device, real):
    gpu = Gpu(device, real.name)
    return CudaCores(gpu) if real == FP32 else TensorCores(gpu)


def check_all(device, real):
    cores = cores_on(device, real)
    check(random_trial(cores.gpu, G), cores)


@pytest.mark.parametrize("real", [FP32, BF16], ids=["fp32", "bf16"])
def test_a_right_kernel_is_checked_once_on_a_device(real):
    device = EmulatedDevice(safety_net=True)
    for _ in range(2):
        check_all(device, real)
        plain = [device.launches.count(f"plain_{name}") for name in ("forward", "dx", "dw")]
        assert plain == [2, 1, 1]  # forward is tried with its epilogue and without


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_kernel_warns_once_and_is_never_used_again(fault):
    real, kernel, right, wrong = FAULTS[fault]
    device = Saboteur(kernel, right, wrong, safety_net=True)
    with pytest.warns(KernelMismatch, match="WRONG ANSWERS on the emulator") as warned:
        check_all(device, real)
    assert len(warned) == 1
    device.launches.clear()
    check_all(device, real)
    tuned = {name for name in device.launches if name.startswith(("mma_", "conv_"))}
    assert len(tuned) == 2
    assert kernel not in tuned


def test_a_fault_in_a_second_pass_is_found_too():
    for kernel, right, wrong in [
        ("fold", "folded[i] = sum", "folded[i] = values[i]"),
        ("finish", "splits, 0, 1)", "splits, 0, 2)"),
    ]:
        cores = cores_on(Saboteur(kernel, right, wrong), BF16)
        assert not cores.difference("forward", cores.tiles("forward")[0]) <= TOLERANCE, kernel


def test_under_the_tests_a_mismatch_is_an_error():
    real, *fault = FAULTS["statistics"]
    with pytest.raises(KernelMismatch):
        check_all(Saboteur(*fault, safety_net=True), real)


@pytest.mark.parametrize("error", [0.01, np.nan])
def test_the_selftest_notices_one_wrong_variant(monkeypatch, error):
    def difference(self, direction, tile):
        return error if (direction, tile.name) == ("dx", "128x64") else 0.0

    monkeypatch.setattr(TensorCores, "difference", difference)
    found = diagnostics.differences(Gpu(EmulatedDevice(), "bf16"))
    assert [name for name in found if not found[name] <= TOLERANCE] == ["bf16 dx 128x64"]
    assert np.max(list(found.values())) == pytest.approx(error, nan_ok=True)
