"""Groups and dilation in the matrix products and the plain kernels, against NumPy in float64."""

from itertools import product

import numpy as np
import pytest

from cnnlab.backends.cuda import CudaBackend, diagnostics
from cnnlab.backends.cuda.conv import tensor_cores, tuned_kernels
from cnnlab.backends.cuda.conv.problem import DIRECTIONS, Plan, Problem, band_of_channels, suits
from cnnlab.backends.cuda.conv.specialized import Stem
from cnnlab.backends.cuda.conv.verification import Plain
from cnnlab.backends.cuda.runtime.gpu import Gpu
from cnnlab.backends.cuda.runtime.verification import TOLERANCE, KernelMismatch
from cnnlab.backends.geometry import Geometry, Window
from cnnlab.backends.types import Tuning
from scripts.benchmarks.launches import Recorder
from tests.backends.cuda.conv.reference import check, random_trial
from tests.devices import open_backend
from tests.simulation.emulator import EmulatedDevice
from tests.simulation.emulator.saboteur import Saboteur


def window(channels, filters, groups, stride=(1, 1), dilation=(1, 1), size=(5, 6), samples=2):
    geometry = Geometry.of(size, (3, 2), stride, "same", dilation, groups)
    return Window.of(geometry, samples, channels, filters)


WINDOWS = {
    "resnext": window(128, 128, 32, stride=(2, 2)),
    "groups_across_tiles": window(72, 120, 3),
    "groups_wider_than_a_tile": window(144, 136, 2, size=(3, 3)),
    "odd_channels": window(69, 115, 23, stride=(1, 3), dilation=(2, 1)),
    "two_filters_a_channel": window(40, 80, 40, dilation=(1, 2)),
    "dilated": window(8, 16, 1, dilation=(2, 3)),
}


@pytest.mark.parametrize("name", WINDOWS)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("device", ["emulator", "gpu"])
def test_every_tile_that_the_tuner_may_try(device, precision, name):
    g, gpu = WINDOWS[name], open_backend(device, precision).gpu
    cores, trial = tuned_kernels(gpu), random_trial(gpu, g)
    check(trial, Plain(gpu))
    for direction in DIRECTIONS:
        tiles = dict.fromkeys(plan.tile for plan in cores.plans(Problem(direction, g)))
        for number, tile in enumerate(tiles):
            check(trial, cores, Plan(tile, 1 + number % 2), directions=[direction])


def test_a_band_holds_the_groups_of_all_its_lines():
    for groups, filters, channels in product([1, 2, 3, 32, 67], [1, 3, 8, 70], [1, 4, 9, 24]):
        g = window(groups * channels, groups * filters, groups)
        band, lines = band_of_channels(g), np.arange(g.K)
        first = lines // filters * channels
        starts = np.minimum(first[lines // 64 * 64] // 8 * 8, band.last_start)
        assert (starts <= first).all() and (first + channels <= starts + band.width).all()
        assert band.last_start + band.width == g.C
    assert band_of_channels(window(1024, 1024, 32)).width == 64


def test_only_dx_with_both_a_stride_and_a_dilation_is_left_to_a_plain_kernel():
    gpu = Gpu(EmulatedDevice(), "bf16")
    check(random_trial(gpu, window(8, 8, 2, stride=(2, 1), dilation=(3, 1))), tuned_kernels(gpu))
    assert [name for name in gpu.device.launches if name.startswith("plain")] == ["plain_dx"]


@pytest.mark.parametrize("change", [{"groups": 2}, {"dilation_w": 2}], ids=str)
def test_the_stem_and_the_skipping_tiles_decline(change):
    gpu, g = Gpu(Recorder(), "bf16"), window(4, 8, 1)
    assert Stem(gpu).takes(g) and not Stem(gpu).takes(g._replace(**change))
    g, cores = window(64, 64, 1, size=(2, 2)), tuned_kernels(gpu)
    for one, skips in (g, True), (g._replace(**change), False):
        assert any(plan.tile.skipping for plan in cores.plans(Problem("dx", one))) == skips
    with pytest.raises(ValueError, match="does not suit"):
        random_trial(gpu, one).run(cores, "dx", Plan(tensor_cores.TALL._replace(skipping=True), 1))


def test_a_tile_must_not_span_two_bands():
    g = WINDOWS["resnext"]
    assert suits(tensor_cores.TALL, "forward", g) and not suits(tensor_cores.TALL, "dw", g)
    assert not any(suits(tensor_cores.LARGE, direction, g) for direction in DIRECTIONS)


def test_the_tuner_keeps_the_options_apart_in_its_keys(monkeypatch):
    ops, plain = CudaBackend(Recorder(), "bf16"), window(8, 8, 1)
    monkeypatch.setattr(ops.device, "versions", lambda: "", raising=False)
    monkeypatch.setattr(ops.tuner, "_race", lambda problem, plans: plans[0])

    def work():
        for g in plain, plain._replace(groups=2), plain._replace(dilation_h=2):
            x, w = ops.gpu.empty_real(g.x_shape), ops.gpu.empty_real(g.w_shape)
            ops.tuner.kernels.forward(x, w, g)

    keys = list(ops.tune(work, Tuning(True, 0, {})))
    assert len(keys) == 3 and keys[0] == "bf16 forward 2 5 6 8 3 2 5 6 8 1 1 1 0 1 1 1"


@pytest.mark.parametrize(
    ("kernel", "right", "wrong"),
    [
        ("band_of_channels", "band_start(band, k) + place", "place"),
        ("conv_dx", "back = v * g.dilation_w", "back = v"),
    ],
)
def test_a_fault_that_only_groups_or_a_dilation_show_is_found(kernel, right, wrong):
    gpu = Gpu(Saboteur(kernel, right, wrong, safety_net=True))
    with pytest.warns(KernelMismatch, match="with dilation or groups") as warned:
        check(random_trial(gpu, window(72, 72, 9, dilation=(1, 2))), tuned_kernels(gpu))
    assert len(warned) == 1
    gpu.device.launches.clear()
    check(random_trial(gpu, window(8, 8, 1)), tuned_kernels(gpu))
    assert not any(name.startswith("plain") for name in gpu.device.launches)


@pytest.mark.parametrize("name", ["emulator-bf16", "gpu-fp32", "gpu-bf16", "gpu-fp16"])
def test_the_selftest_passes(name):
    found = diagnostics.grouped_differences(open_backend(*name.split("-")).gpu)
    assert sum("depthwise" in variant for variant in found) == 18
    assert np.max(list(found.values())) < TOLERANCE / 20
