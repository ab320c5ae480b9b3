"""The float32 convolution kernels, tiled and plain, against NumPy in float64."""

import numpy as np
import pytest

from cnnlab.backends.cuda import diagnostics
from cnnlab.backends.cuda.conv.cuda_cores import (
    LARGE,
    SCALAR,
    SMALL,
    TALL,
    TILES,
    CudaCores,
    choose_plan,
)
from cnnlab.backends.cuda.conv.problem import DIRECTIONS, Plan, Problem, Product
from cnnlab.backends.cuda.conv.verification import Plain
from cnnlab.backends.cuda.runtime.gpu import Gpu
from cnnlab.backends.geometry import Geometry, Window
from tests.backends.cuda.conv.reference import check, random_trial, random_window
from tests.simulation.emulator import EmulatedDevice


@pytest.fixture
def gpu(gpu):
    return gpu.gpu


each_tile = pytest.mark.parametrize("tile", TILES, ids=["large", "tall", "small", "scalar"])


@each_tile
@pytest.mark.parametrize("seed", range(12))
def test_random_shapes(gpu, tile, seed):
    rng = np.random.default_rng([seed, TILES.index(tile)])
    trial = random_trial(gpu, random_window(rng, tile.vector))
    check(trial, Plain(gpu))
    check(trial, CudaCores(gpu), Plan(tile, splits=1 + seed % 3))


@each_tile
def test_several_tiles_each_way_with_threads_in_reverse(tile):
    gpu = Gpu(EmulatedDevice(reverse=True))
    g = Window.of(Geometry.of((12, 11), (1, 2), (1, 1), "same"), 1, 132, 136)
    trial = random_trial(gpu, g)
    check(trial, CudaCores(gpu), Plan(tile, splits=2))


def test_more_splits_than_steps(gpu):
    trial = random_trial(gpu, Window.of(Geometry.of((3, 3), (2, 2), (1, 1), "valid"), 2, 4, 4))
    check(trial, CudaCores(gpu), Plan(SMALL, splits=40))


def test_the_plan_of_a_large_gpu():
    gpu = Gpu(EmulatedDevice(multiprocessors=132))
    trial = random_trial(gpu, Window.of(Geometry.of((8, 8), (3, 3), (1, 1), "same"), 4, 32, 32))
    check(trial, CudaCores(gpu), None)
    assert all(
        CudaCores(gpu).plans(Problem(direction, trial.g))[0].splits > 1 for direction in DIRECTIONS
    )


def test_an_array_between_16_byte_boundaries(gpu):
    trial = random_trial(gpu, Window.of(Geometry.of((4, 4), (3, 3), (1, 1), "same"), 1, 4, 4))
    w = gpu.empty((1 + trial.w.size,))[1:].reshape(trial.w.shape)
    gpu.write(w, gpu.download(trial.w))
    check(trial._replace(w=w), CudaCores(gpu), None)


def test_the_selftest_passes(gpu):
    assert 0 < np.max(list(diagnostics.differences(gpu).values())) < 1e-5


@pytest.mark.parametrize(
    ("product", "tile", "is_split"),
    [
        (Product(131072, 64, 576), TALL, False),  # VGG16's second convolution at batch 128
        (Product(64, 576, 131072), SMALL, True),  # its weight gradient
        (Product(32768, 128, 1152), LARGE, False),
        (Product(512, 512, 4608), LARGE, True),  # a 2×2 map
        (Product(512, 4608, 2048), LARGE, True),  # 144 tiles are just over half a wave
        (Product(128, 128, 4), LARGE, False),  # nothing to split
    ],
)
def test_plans_for_132_multiprocessors(product, tile, is_split):
    plan = choose_plan(product, True, 132)
    assert (plan.tile, plan.splits > 1) == (tile, is_split)
    assert choose_plan(product, False, 132).tile == SCALAR
