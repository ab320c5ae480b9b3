"""The stem's own kernels against NumPy in float64."""

import numpy as np
import pytest

from cnnlab.backends.block import Activation, Affine, Block
from cnnlab.backends.cuda import CudaBackend
from cnnlab.backends.cuda.conv.problem import Epilogue
from cnnlab.backends.cuda.conv.specialized import Stem
from cnnlab.backends.cuda.runtime.verification import TOLERANCE, KernelMismatch
from cnnlab.backends.geometry import Geometry
from tests import oracle
from tests.backends.cuda.conv.reference import (
    by_numpy,
    close,
    random_trial,
    random_window,
    truncation,
)
from tests.backends.cuda.conv.test_tensor_cores import EMULATED, open_cores, window
from tests.simulation.emulator import EmulatedDevice
from tests.simulation.emulator.saboteur import Saboteur

STEMS = {
    "2x2": window(32, 3, 24, 2, padding="valid", samples=2),
    "3x3": window(32, 3, 64, 3, samples=3),
    "7x7_stride_2": window(45, 3, 64, 7, 2, (3, 3), samples=2),
    "grey": window(28, 1, 32, 5, samples=1),
    "the_most_taps": window(9, 4, 136, 8, samples=1),
    "the_widest_window": window(16, 1, 8, 15, samples=1),
    "db_has_a_block_of_its_own": window(6, 2, 8, 4, samples=1),
}


@pytest.fixture(params=[*EMULATED, "gpu-bf16", "gpu-fp16"])
def stem(request):
    return Stem(open_cores(request.param).gpu)


def check(stem, g):
    assert stem.takes(g)
    gpu, trial = stem.gpu, random_trial(stem.gpu, g)
    y, _, dw, db = by_numpy(trial)
    drift = truncation(gpu.real, g.R * g.S * g.C)
    found, sums = map(
        gpu.download, stem.forward(trial.x, trial.w, g, Epilogue(b=trial.b, statistics=True))
    )
    close(found, y, gpu.real, drift)
    close(sums.sum(0)[0], found.sum(axis=(0, 1, 2), dtype=float))
    close(sums.sum(0)[1], np.square(found, dtype=float).sum(axis=(0, 1, 2)))
    found, _ = stem.forward(trial.x, trial.w, g, Epilogue(trial.scale, function="relu"))
    scaled = gpu.download(trial.scale) * (y - gpu.download(trial.b))
    close(gpu.download(found), np.maximum(scaled, 0), gpu.real, drift)
    for found, expected in zip(trial.run(stem, "dw"), (dw, db), strict=True):
        close(found, expected, drift=truncation(gpu.real, g.N * g.P * g.Q))


@pytest.mark.parametrize("name", STEMS)
def test_the_usual_stems_and_the_limits(stem, name):
    check(stem, STEMS[name])


def test_random_shapes(stem):
    for seed in range(12):
        rng = np.random.default_rng(seed)
        check(stem, random_window(rng, 8)._replace(C=int(rng.integers(1, 5))))


@pytest.mark.parametrize("name", ["sm_90-bf16", "sm_75-fp16"])
def test_several_turns_with_threads_in_reverse_and_no_bank_conflicts(name):
    gpu = open_cores(name, reverse=True, count_conflicts=True).gpu
    gpu.multiprocessors = 1
    g, stem = window(20, 3, 64, 3, samples=3), Stem(gpu)
    trial = random_trial(gpu, g)
    stem.forward(trial.x, trial.w, g, Epilogue(b=trial.b, statistics=True))
    trial.run(stem, "dw")
    assert gpu.device.bank_conflicts == 0
    check(stem, g)


def test_it_takes_only_what_it_lists(stem):
    g = STEMS["3x3"]
    for change in {"C": 5}, {"K": 10}, {"R": 16, "S": 1}, {"R": 10, "S": 9}:
        assert not stem.takes(g._replace(**change))


@pytest.mark.parametrize("function", [None, *oracle.ACTIVATIONS])
def test_its_trials_pass(function):
    stem = Stem(open_cores("sm_90-bf16").gpu)
    assert stem.forward_difference(function) <= TOLERANCE / 20 >= stem.dw_difference()


def check_block(ops, function):
    """The activation is part of the stem's kernel, and backward has all that it needs."""
    gpu, g = ops.gpu, window(6, 3, 8, 3, samples=2)
    trial, dw, db = random_trial(gpu, g), gpu.zeros(g.w_shape), gpu.zeros((g.K,))
    w = gpu.upload(gpu.download(trial.w))
    affine = Affine(w, trial.b, dw, db, Geometry.of((6, 6), (3, 3), (1, 1), "same"))
    fused = ops.fuse(Block((affine, Activation(function, slope=0.1))))
    y, saved = fused.forward(trial.x, True, True)
    dx = fused.backward(trial.dy, saved, True).dx
    z = gpu.real.decode(gpu.real.encode(by_numpy(trial)[0])).astype(float)
    expected, dz = oracle.activation(function, z, gpu.download(trial.dy), 0.1)
    gradients = by_numpy(trial._replace(dy=gpu.upload(dz.astype(np.float32))))[1:]
    for found, wanted in zip((y, dx, dw, db), (expected, *gradients), strict=True):
        atol = 2 * gpu.real.epsilon * np.abs(wanted).max()
        np.testing.assert_allclose(gpu.download(found), wanted, rtol=0, atol=atol)


@pytest.mark.parametrize("function", ["relu", "gelu", "leaky_relu", "tanh"])
def test_a_stem_with_its_activation(function):
    check_block(ops := CudaBackend(EmulatedDevice(), "fp16"), function)
    assert "activate" not in ops.device.launches and "stem_dw" in ops.device.launches


@pytest.mark.parametrize(
    ("kernel", "right", "wrong"),
    [
        ("stem_forward", "b.z, b.w)", "b.w, b.z)"),
        ("stem_forward", "scales[half][j]", "scales[0][j]"),
        ("stem_dw", "? ONES : 0", "? 0 : 0"),
    ],
)
def test_a_wrong_kernel_warns_and_the_general_ones_take_over(kernel, right, wrong):
    ops = CudaBackend(device := Saboteur(kernel, right, wrong, safety_net=True), "fp16")
    with pytest.warns(KernelMismatch, match="stem kernel"):
        check_block(ops, "gelu")
    device.launches.clear()
    check_block(ops, "gelu")
    assert kernel not in device.launches
