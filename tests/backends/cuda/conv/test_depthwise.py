"""The depthwise kernels against NumPy in float64."""

from itertools import product

import numpy as np
import pytest

from cnnlab.backends.cuda import CudaBackend
from cnnlab.backends.cuda.conv.specialized import SIZES, STRIDES, Depthwise
from cnnlab.backends.cuda.runtime.gpu import Gpu
from cnnlab.backends.cuda.runtime.verification import KernelMismatch
from cnnlab.backends.geometry import Geometry, Window
from scripts.benchmarks.launches import Recorder
from tests.backends.cuda.conv.reference import by_numpy, check, close, random_trial
from tests.devices import open_backend
from tests.simulation.emulator import EmulatedDevice
from tests.simulation.emulator.saboteur import Saboteur

SHAPES = list(product(SIZES, STRIDES))

# Each is compiled by itself, so the emulator gets each shape and each precision, but not each pair.
VARIANTS = [
    ("gpu", precision, *shape) for precision in ("fp32", "bf16", "fp16") for shape in SHAPES
]
VARIANTS += [("emulator", "bf16", *shape) for shape in SHAPES]
VARIANTS += [("emulator", "fp32", 3, 1), ("emulator", "fp16", 3, 1)]


def geometry_of(size, stride, channels, cells=(9, 11), padding="same"):
    return Geometry.of(cells, (size, size), (stride, stride), padding, groups=channels)


def window(geometry, samples=2):
    return Window.of(geometry, samples, geometry.groups, geometry.groups)


def random_window(rng, size, stride):
    """Maps smaller than the filter too, and padding past it."""
    while True:
        cells, padding = (tuple(rng.integers(*span, 2).tolist()) for span in [(1, 20), (0, 5)])
        padding = [padding, "same", "valid"][rng.integers(3)]
        geometry = geometry_of(size, stride, 4 * int(rng.integers(1, 12)), cells, padding)
        if min(geometry.output) > 0:
            return window(geometry, int(rng.integers(1, 4)))


@pytest.mark.parametrize(("device", "precision", "size", "stride"), VARIANTS)
def test_random_shapes(device, precision, size, stride):
    gpu, rng = open_backend(device, precision).gpu, np.random.default_rng([size, stride])
    for most_parts in 1, 2, 3, 256:
        check(random_trial(gpu, random_window(rng, size, stride)), Depthwise(gpu, most_parts))


@pytest.mark.parametrize(("size", "stride"), SHAPES)
def test_threads_in_reverse_give_the_same_bits_with_no_bank_conflicts(size, stride):
    g, results = window(geometry_of(size, stride, 32)), []
    for reverse in False, True:
        gpu = Gpu(EmulatedDevice(reverse=reverse, count_conflicts=reverse), "bf16")
        trial = random_trial(gpu, g)
        results.append([trial.run(Depthwise(gpu), one) for one in ("forward", "dx", "dw")])
        assert gpu.device.bank_conflicts == 0
    np.testing.assert_equal(*results)


def test_an_empty_batch_has_zero_gradients(gpu):
    trial = random_trial(gpu.gpu, window(geometry_of(3, 1, 8), samples=0))
    assert trial.run(Depthwise(gpu.gpu), "dx")[0].shape == (0, 9, 11, 8)
    assert not any(gradient.any() for gradient in trial.run(Depthwise(gpu.gpu), "dw"))


def test_it_takes_only_what_it_lists():
    kernels, g = Depthwise(gpu := Gpu(Recorder())), window(geometry_of(3, 1, 8))
    assert kernels.takes(g, gpu.empty((8,)), None) and not kernels.takes(g, gpu.empty((8,))[1:])
    for change in [
        *({"K": 16}, {"groups": 4}, {"C": 6, "K": 6, "groups": 6}, {"dilation_h": 2}),
        *({"R": 5}, {"R": 9, "S": 9}, {"stride_w": 2}, {"stride_h": 3, "stride_w": 3}),
    ]:
        assert not kernels.takes(g._replace(**change)), change


def check_layer(ops):
    geometry = geometry_of(3, 1, 8)
    trial = random_trial(ops.gpu, g := window(geometry))
    dw, db = ops.zeros(g.w_shape), ops.zeros((g.K,))
    y = ops.conv(trial.x, trial.w, trial.b, geometry)
    dx = ops.conv_backward(trial.dy, trial.x, trial.w, geometry, dw, db, True)
    for found, expected in zip((y, dx, dw, db), by_numpy(trial), strict=True):
        close(ops.download(found), expected)


@pytest.mark.parametrize(
    ("direction", "right", "wrong"),
    [
        ("forward", "fmaf(scales[j],", "fmaf(scales[0],"),
        ("dx", "dy, first - EARLIER", "dy, first - EARLIER + 1"),
        ("dw", "number += gridDim.y * TEAMS", "number += gridDim.y * DOWN"),
    ],
)
def test_a_wrong_kernel_warns_once_and_the_plain_one_takes_over(direction, right, wrong):
    ops = CudaBackend(Saboteur(f"depthwise_{direction}", right, wrong, safety_net=True))
    with pytest.warns(KernelMismatch, match=f"fp32 {direction} depthwise 3x3 stride 1") as warned:
        check_layer(ops)
    assert len(warned) == 1
    ops.device.launches.clear()
    check_layer(ops)
    tuned = [name for name in ops.device.launches if name.startswith("depthwise")]
    assert len(tuned) == 2 and f"plain_{direction}" in ops.device.launches
