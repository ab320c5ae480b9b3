"""Convolution on tensor cores against NumPy in float64."""

import numpy as np
import pytest

from cnnlab import layers
from cnnlab.backends.cuda import diagnostics
from cnnlab.backends.cuda.conv import tensor_cores
from cnnlab.backends.cuda.conv.problem import DIRECTIONS, Epilogue, Plan, Problem, product_of
from cnnlab.backends.cuda.conv.tensor_cores import Card, TensorCores
from cnnlab.backends.cuda.conv.tuning import Tuner
from cnnlab.backends.cuda.conv.verification import Plain, window_for
from cnnlab.backends.cuda.runtime.gpu import Gpu
from cnnlab.backends.cuda.runtime.verification import TOLERANCE
from cnnlab.backends.geometry import Geometry, Window
from cnnlab.config import load_config
from cnnlab.layers.base import walk
from cnnlab.support.files import shipped_configs
from scripts.benchmarks.launches import tensor_products
from tests.backends.cuda.conv.reference import check, random_trial, random_window
from tests.devices import open_backend
from tests.simulation import stand_in
from tests.simulation.emulator import EmulatedDevice
from tests.simulation.emulator.device import SHARED_LIMITS

EMULATED = ["sm_90-bf16", "sm_89-fp16", "sm_75-fp16"]
each_direction = pytest.mark.parametrize("direction", DIRECTIONS)


def open_cores(name, **options):
    card, precision = name.split("-")
    if card != "gpu":
        capability = divmod(int(card.removeprefix("sm_")), 10)
        device = EmulatedDevice(capability=capability, multiprocessors=132, **options)
        return TensorCores(Gpu(device, precision))
    return TensorCores(open_backend("gpu", precision).gpu)


@pytest.fixture(params=[*EMULATED, "gpu-bf16", "gpu-fp16"])
def cores(request):
    return open_cores(request.param)


def window(size, channels, filters, kernel=1, stride=1, padding="same", samples=128):
    geometry = Geometry.of((size, size), (kernel, kernel), (stride, stride), padding)
    return Window.of(geometry, samples, channels, filters)


def check_plan(cores, g, direction, plan):
    trial = random_trial(cores.gpu, g)._replace(has_db=not plan.tile.skipping)
    check(trial, cores, plan, directions=[direction])


@each_direction
def test_every_variant_on_random_shapes(cores, direction):
    for number, tile in enumerate(cores.tiles(direction)):
        for seed in range(3 if tile.skipping else 6):  # they are slow to emulate
            rng = np.random.default_rng([seed, number, DIRECTIONS.index(direction)])
            g = random_window(rng, tile.multiple, 1 if tile.skipping else 3)
            if tile.narrow_b:
                g = g._replace(C=int(rng.integers(1, 20)))
            check_plan(cores, g, direction, Plan(tile, splits=1 + seed % 3))


@each_direction
@pytest.mark.parametrize("name", EMULATED)
def test_several_tiles_with_threads_in_reverse_and_no_bank_conflicts(name, direction):
    cores = open_cores(name, reverse=True, count_conflicts=True)
    for tile in cores.tiles(direction):
        check_plan(cores, window_for(direction, tile), direction, Plan(tile, 1))
        assert cores.gpu.device.bank_conflicts == 0, tile.name


@pytest.mark.parametrize("name", ["sm_75-fp16", "gpu-bf16", "gpu-fp16"])
def test_the_selftest_passes(name):
    cores = open_cores(name)
    assert np.max(list(diagnostics.differences(cores.gpu).values())) <= TOLERANCE


def test_the_plain_kernels(cores):
    g = random_window(np.random.default_rng(0), 1)
    check(random_trial(cores.gpu, g), Plain(cores.gpu))


# ---- The layers of real networks ----


def layers_of(name):
    config, _ = load_config(name)
    samples = config.train.batch_size
    for layer in walk(config.network.layers):
        if isinstance(layer, layers.Conv):
            yield Window.of(layer.geometry, samples, layer.input_shape[-1], layer.filters)
        elif isinstance(layer, layers.Dense):
            yield window(1, layer.input_shape[0], layer.units, samples=samples)


NAMED_LAYERS = [
    # ResNet-18's strided layers and shortcuts, and its stem for ImageNet
    *(window(32 >> i, 64 << i, 128 << i, 3, 2, (1, 1)) for i in range(3)),
    *(window(32 >> i, 64 << i, 128 << i, 1, 2, (0, 0)) for i in range(3)),
    window(224, 3, 64, 7, 2, (3, 3)),
    # A whitening stem, and the odd maps that follow it
    window(32, 3, 24, 2, padding="valid", samples=1024),
    *(window(*sizes, 3, samples=1024) for sizes in [(31, 24, 64), (15, 64, 64), (15, 64, 256)]),
    *(window(size, 256, 256, 3, samples=1024) for size in (7, 3)),
    window(1, 256, 10, samples=1024),
]
LAYERS = sorted({*NAMED_LAYERS, *(g for name in shipped_configs() for g in layers_of(name))})


def shrunk(g, skipping):
    """A like problem that the emulator can afford: fewer samples, and no huge map or depth."""
    # A skipping tile holds one pixel of many samples, so the emulator pays for a tile per pixel.
    if (3 if skipping else 32) < g.H:
        cut = (g.H - (3 if skipping else 28)) // g.stride_h
        size, output = g.H - cut * g.stride_h, g.P - cut
        g = g._replace(H=size, W=size, P=output, Q=output)
    most = 40 if g.H > 16 else 72 if skipping else 136 if g.H > 1 else 264
    return g._replace(N=2 if g.H < 8 else 1, C=min(g.C, most), K=min(g.K, most))


@pytest.mark.parametrize("name", [*EMULATED, "gpu-bf16", "gpu-fp16"])
@pytest.mark.parametrize("g", LAYERS, ids=lambda g: "-".join(map(str, g[:5] + g[8:10])))
def test_each_layer_with_the_plan_of_its_real_size(name, g):
    """Hardware gets the true map and channels. A stand-in is the emulator, and cannot afford them.

    The emulator's two fp16 cards share the directions.
    """
    cores = open_cores(name)
    is_emulated = name in EMULATED or stand_in.is_active()
    turn = LAYERS.index(g) + EMULATED.index(name) if name in EMULATED[1:] else None
    for direction in DIRECTIONS if turn is None else [DIRECTIONS[turn % 3]]:
        plan = cores.plans(Problem(direction, g))[0]
        small = shrunk(g, plan.tile.skipping) if is_emulated else g._replace(N=2)
        if is_emulated:  # at most one block is left with no depth
            steps = -(-product_of(direction, small, plan.tile.skipping).depth // tensor_cores.STEP)
            plan = plan._replace(splits=min(plan.splits, steps + 1))
        check_plan(cores, small, direction, plan)


CARDS = [(capability, 132, limit) for capability, limit in SHARED_LIMITS.items()]
CARDS += [((7, 5), 40, 64 * 1024), ((8, 6), 28, 99 * 1024, True), ((8, 9), 128, 99 * 1024, True)]


@pytest.mark.parametrize("card", [Card(*facts) for facts in CARDS], ids=str)
def test_every_plan_fits_its_card_with_at_least_8_warps(card):
    """test_nvrtc.py shows that the registers allow as many blocks as the tile's launch bounds."""
    for g, direction in ((g, direction) for g in LAYERS for direction in DIRECTIONS):
        for tile, splits in tensor_cores.ranked_plans(Problem(direction, g), card):
            blocks = min(tile.resident, card.blocks_that_fit(tile.shared))
            assert tile.shared <= card.shared_limit and blocks * tile.threads >= 8 * 32
            product = product_of(direction, g, tile.skipping)
            assert splits * product.rows * product.columns * product.phases < 2**31


@each_direction
def test_a_tile_that_skips_padding_multiplies_less(direction):
    """A 3×3 window on a 2×2 map has four real taps. The benchmark's count must be the true one."""
    cores, g, counts = open_cores("sm_90-bf16"), window(2, 64, 64, 3, samples=128), []
    g = g._replace(C=128) if direction == "dw" else g
    oblong = tensor_cores.FLAT if direction == "dw" else tensor_cores.TALL
    for plan in Plan(oblong, 1), Plan(oblong._replace(skipping=True), 1), Plan(oblong, 5):
        cores.gpu.device.tensor_products = 0
        Tuner(cores).runner(Problem(direction, g))(plan)
        counts.append(cores.gpu.device.tensor_products)
        assert counts[-1] == tensor_products(direction, g, plan)
    assert 9 * counts[1] == 4 * counts[0]


# ---- Corners ----


def test_hundreds_of_partials(cores):
    g = window(16, 3, 8, 3, samples=1)
    check_plan(cores, g, "dw", cores.plans(Problem("dw", g))[0]._replace(splits=300))


def test_a_large_batch_has_few_parts_of_statistics(monkeypatch):
    monkeypatch.setattr("cnnlab.backends.cuda.conv.tensor_cores.MAX_PARTS", 4)
    cores, g = open_cores("sm_90-bf16"), window(8, 8, 8, samples=9)
    check_plan(cores, g, "forward", Plan(tensor_cores.TALL, 1))
    assert "fold" in cores.gpu.device.launches


def test_arrays_between_16_byte_boundaries(cores):
    def shifted(array):
        moved = cores.gpu.empty((array.size + 1,), array.dtype)[1:].reshape(array.shape)
        cores.gpu.write(moved, cores.gpu.download(array))
        return moved

    trial = random_trial(cores.gpu, window(4, 8, 8, 3, samples=2))
    trial = trial._replace(
        **{name: shifted(getattr(trial, name)) for name in ("x", "w", "b", "dy")}
    )
    check(trial, cores)
    with pytest.raises(ValueError, match="16-byte chunks"):
        trial.run(cores, "dx", cores.plans(Problem("dx", trial.g))[0])


@pytest.mark.parametrize("splits", [1, 2])
def test_nan_travels_through_relu_and_no_further(cores, splits):
    gpu, real, g = cores.gpu, cores.real, window(1, 8, 8, samples=3)
    x = np.ones(g.x_shape)
    x[1, ..., 5] = np.nan
    x, w = (gpu.upload(real.encode(values)) for values in (x, -np.ones(g.w_shape)))
    plan = cores.plans(Problem("forward", g))[0]._replace(splits=splits)
    y, partial = cores.forward(x, w, g, Epilogue(function="relu", statistics=True), plan)
    np.testing.assert_array_equal(gpu.download(y)[:, 0, 0, 2], [0, np.nan, 0])
    assert np.isnan(gpu.download(partial)).all()


def test_an_empty_batch_has_zero_gradients(cores):
    trial = random_trial(cores.gpu, window(4, 8, 8, 3, samples=0))
    assert trial.run(cores, "dx")[0].shape == (0, 4, 4, 8)
    assert not any(gradient.any() for gradient in trial.run(cores, "dw"))
