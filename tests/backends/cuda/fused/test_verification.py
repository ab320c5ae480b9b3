"""A fused block is checked once before its first use, and replaced by the plain ops if wrong."""

from contextlib import nullcontext

import pytest

from cnnlab.backends.cuda import CudaBackend, diagnostics
from cnnlab.backends.cuda.fused import verification
from cnnlab.backends.cuda.fused.verification import Kind, Variant
from cnnlab.backends.cuda.runtime import source
from cnnlab.backends.cuda.runtime.verification import TOLERANCE, KernelMismatch
from cnnlab.backends.layer_ops import PlainBlock
from cnnlab.support.errors import RunError
from cnnlab.support.files import shipped_folder
from tests.backends.cuda.fused.block_reference import Case, compare
from tests.backends.cuda.small_run import images, outcome, trainer
from tests.devices import open_backend
from tests.simulation.emulator import EmulatedDevice
from tests.simulation.emulator.saboteur import Saboteur

NORM = Case((2, 6, 6, 8))
NORM_POOL = NORM._replace(pool=((2, 2), (2, 2)))
POOL = NORM_POOL._replace(norm=False, bias=True)
POOL_NORM = NORM_POOL._replace(pool_first=True)
RESIDUAL = NORM._replace(residual=True)
FOLDED = RESIDUAL._replace(training=False, bias=True)

# One in every kernel: (a block that runs it, right, wrong)
FAULTS = {
    "pool_forward": (POOL, "best.y[j] > 0.0f", "best.y[j] >= 0.0f"),
    "pool_backward": (POOL, "winners, pixel, c, g));", "winners, pixel & ~1, c, g));"),
    "distance_sums": (NORM, "load(x + my_start(", "load(x + channels + my_start("),
    "norm_forward": (NORM, "v * unbiased", "v"),
    "norm_pool_forward": (NORM_POOL, "(winning_x + i, best.x)", "(winning_x + i, best.y)"),
    "norm_gradient_sums": (NORM, "sums = gradient_sums<PHI>", "sums = gradient_sums<IDENTITY>"),
    "norm_backward": (
        NORM,
        "gamma, beta, eps, slope, pixels,",
        "nullptr, beta, eps, slope, pixels,",
    ),
    "norm_pool_backward": (NORM_POOL, "g.N * g.H * g.W, g.C", "g.N * g.H * g.W - 1, g.C"),
    "pool_and_sum": (POOL_NORM, "best_of(u, 0, c,", "best_of(u, 1, c,"),
    "pool_norm_backward": (POOL_NORM, "load(dy + window * g.C + c)", "load(dy + window * g.C)"),
    "norm_add_forward": (RESIDUAL, "+ other[j]", "+ other[0]"),
    "norm_add_gradient_sums": (RESIDUAL, "(RELU, kept[j]", "(RELU, kept[0]"),
    "fold_norm": (FOLDED, "(b ? b[c] : 0.0f)", "0.0f"),
}


@pytest.mark.parametrize("kernel", FAULTS)
def test_a_wrong_kernel_warns_once_and_the_results_stay_right(kernel):
    case, right, wrong = FAULTS[kernel]
    device = Saboteur(kernel, right, wrong, safety_net=True)
    with pytest.warns(KernelMismatch, match=r"fused kernel \(fp32 .* WRONG ANSWERS") as warned:
        compare(CudaBackend(device), case)
    assert len(warned) == 1
    device.launches.clear()
    compare(CudaBackend(device), case, seed=1)
    left = {"norm_add_forward"} if case is FOLDED else set()  # it has passed a trial of its own
    assert set(device.launches) & set(FAULTS) == left


def test_the_trial_reaches_the_upper_bend_of_relu6():
    device = Saboteur("norm_forward", "x > 6.0f ? 6.0f : x", "x", safety_net=True)
    with pytest.warns(KernelMismatch, match=r"batch norm \+ relu6"):
        compare(CudaBackend(device), NORM._replace(function="relu6"))


def test_a_16_bit_run_goes_on_with_the_plain_ops_in_its_graph(monkeypatch):
    histories = []
    for wrong in "best.x", "best.y":
        device = Saboteur("norm_pool_forward", "+ i, best.x", f"+ i, {wrong}", safety_net=True)
        monkeypatch.setattr("cnnlab.backends.cuda.open_gpu", lambda p, d=device: CudaBackend(d, p))
        training = trainer("cuda", "fp16")
        with pytest.warns(KernelMismatch) if histories else nullcontext():
            training.fit(*images(16), epochs=2)
        histories.append([row["loss"] for row in outcome(training)[0]])
        assert device.replays == 7
    assert histories[1] == pytest.approx(histories[0], rel=0.01)
    assert "normalize_backward" in device.launches[-30:]


def test_a_right_block_is_checked_once_on_a_device():
    device = EmulatedDevice(safety_net=True)
    compare(CudaBackend(device), NORM)
    assert device.launches.count("norm_forward") == 4 + 1  # the trial has four modes
    compare(CudaBackend(device), NORM)
    assert device.launches.count("norm_forward") == 4 + 2


def test_if_the_plain_ops_are_wrong_too_the_run_stops():
    class Everywhere(EmulatedDevice):
        def compile(self, source, names):
            return super().compile(source.replace("expf(", "exp2f("), names)

    with pytest.raises(RunError, match="and so do the plain ops"):
        compare(CudaBackend(Everywhere(safety_net=True)), NORM._replace(function="sigmoid"))


@pytest.mark.parametrize("case", [NORM, NORM_POOL, POOL, POOL_NORM, RESIDUAL])
@pytest.mark.parametrize("change", [{}, {"frozen": True}, {"training": False}, {"bias": True}])
def test_the_plain_block_equals_the_reference(monkeypatch, case, change):
    gpu = open_backend("emulator")
    monkeypatch.setattr(gpu, "fuse", lambda block: PlainBlock(gpu, block))
    compare(gpu, case._replace(**change))


@pytest.mark.parametrize("device", ["emulator", "gpu"])
@pytest.mark.parametrize(
    ("precision", "variant"),
    [
        ("fp32", Variant(Kind.NORM, "tanh", pool=True, wide=False)),
        ("bf16", Variant(Kind.NORM, "relu", pool=True, overlapping=True)),
        ("fp16", Variant(Kind.AFFINE, "relu", pool=True, overlapping=True)),
        ("fp32", Variant(Kind.AFFINE, None, pool=True)),
        ("bf16", Variant(Kind.NORM, "gelu", pool=True)),
        ("bf16", Variant(Kind.POOL_NORM, "gelu")),
        ("bf16", Variant(Kind.NORM, None, pool=True, wide=False)),
        ("fp16", Variant(Kind.NORM, "leaky_relu", pool=True)),
        ("fp16", Variant(Kind.NORM, "sigmoid", pool=True, wide=False)),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_right_kernels_pass_with_a_wide_margin(device, precision, variant):
    gpu = open_backend(device, precision)
    assert verification.fused_difference(gpu.gpu, variant) < TOLERANCE / 20


def test_the_doctor_runs_every_fused_kernel():
    gpu = open_backend("emulator", "bf16")
    assert max(diagnostics.block_differences(gpu.gpu).values()) < TOLERANCE / 20
    files = [file.stem for file in shipped_folder("kernels").glob("cuda/fused/*.cu")]
    kernels = {kernel for file in files for kernel in source.signatures(file)}
    assert kernels == set(FAULTS) <= set(gpu.device.launches)
