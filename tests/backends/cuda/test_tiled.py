"""The tiled convolution kernels against the plain ones, and both against NumPy in float64."""

import numpy as np
import pytest

from cnnlab.backends.cuda import CudaBackend, selftest
from cnnlab.backends.cuda.selftest import Problem
from cnnlab.backends.cuda.tiles import LARGE, SCALAR, SMALL, TALL, TILES, Plan, Product, choose_plan
from cnnlab.backends.cuda.window import Window
from cnnlab.backends.geometry import Geometry
from tests.emulator import EmulatedDevice

each_tile = pytest.mark.parametrize("tile", TILES, ids=["large", "tall", "small", "scalar"])


def by_numpy(gpu, problem):
    """(y, dx, dw) from the definition, a tap at a time."""
    g = problem.g
    x, w, b, dy = (gpu.download(array).astype(np.float64) for array in problem[1:])
    ends = (g.P * g.stride_h + g.R, g.Q * g.stride_w + g.S)
    padded = np.pad(x, [(0, 0), (g.top, ends[0]), (g.left, ends[1]), (0, 0)])
    y, dx, dw = np.zeros(g.y_shape) + b, np.zeros_like(padded), np.zeros_like(w)
    for r, s in np.ndindex(g.R, g.S):
        rows = slice(r, r + g.P * g.stride_h, g.stride_h)
        columns = slice(s, s + g.Q * g.stride_w, g.stride_w)
        y += padded[:, rows, columns] @ w[:, r, s].T
        dx[:, rows, columns] += dy @ w[:, r, s]
        dw[:, r, s] = np.einsum("npqk,npqc->kc", dy, padded[:, rows, columns])
    return y, dx[:, g.top : g.top + g.H, g.left : g.left + g.W], dw


def check(found, expected):
    for name, a, b in zip(("y", "dx", "dw"), found, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=1e-5 * np.abs(b).max(), err_msg=name)


def random_window(rng, multiple):
    """Odd sizes, non-square kernels, strides past the kernel, and padding past it too."""

    def pair(low, high):
        return tuple(rng.integers(low, high + 1, 2).tolist())

    while True:
        padding = [pair(0, 3), "same", "valid", "full"][rng.integers(4)]
        geometry = Geometry.of(pair(1, 9), pair(1, 4), pair(1, 3), padding)
        if min(geometry.output) > 0:
            channels, filters = (multiple * count for count in pair(1, 6))
            return Window.of(geometry, int(rng.integers(1, 4)), channels, filters)


@each_tile
@pytest.mark.parametrize("seed", range(12))
def test_random_shapes(gpu, tile, seed):
    rng = np.random.default_rng([seed, TILES.index(tile)])
    problem = Problem.random(gpu, random_window(rng, tile.vector))
    expected = by_numpy(gpu, problem)
    check(selftest.plain(gpu, problem), expected)
    check(selftest.tiled(gpu, problem, Plan(tile, splits=1 + seed % 3)), expected)


@each_tile
def test_several_tiles_each_way_with_threads_in_reverse(tile):
    gpu = CudaBackend(EmulatedDevice(reverse=True))
    g = Window.of(Geometry.of((12, 11), (1, 2), (1, 1), "same"), 1, 132, 136)
    problem = Problem.random(gpu, g)
    check(selftest.tiled(gpu, problem, Plan(tile, splits=2)), by_numpy(gpu, problem))


def test_more_splits_than_steps(gpu):
    problem = Problem.random(gpu, Window.of(Geometry.of((3, 3), (2, 2), (1, 1), "valid"), 2, 4, 4))
    check(selftest.tiled(gpu, problem, Plan(SMALL, splits=40)), by_numpy(gpu, problem))


def test_the_plan_of_a_large_gpu():
    gpu = CudaBackend(EmulatedDevice(multiprocessors=132))
    problem = Problem.random(gpu, Window.of(Geometry.of((8, 8), (3, 3), (1, 1), "same"), 4, 32, 32))
    check(selftest.tiled(gpu, problem, None), by_numpy(gpu, problem))
    assert gpu.device.launches.count("column_sums") == 3


def test_an_array_between_16_byte_boundaries(gpu):
    problem = Problem.random(gpu, Window.of(Geometry.of((4, 4), (3, 3), (1, 1), "same"), 1, 4, 4))
    w = gpu.empty((1 + problem.w.size,))[1:].reshape(problem.w.shape)
    gpu.write(w, gpu.download(problem.w))
    check(selftest.tiled(gpu, problem._replace(w=w), None), by_numpy(gpu, problem))


def test_the_selftest_passes(gpu):
    assert 0 < selftest.tiled_against_plain(gpu) < 1e-5


@pytest.mark.parametrize("error", [0.01, np.nan])
def test_the_selftest_notices_one_wrong_variant(monkeypatch, error):
    def plain(gpu, problem):
        return np.ones(3), np.ones(3), np.ones(3)

    def tiled(gpu, problem, plan):
        return np.ones(3), np.ones(3) + (error if plan == Plan(TALL, 2) else 0), np.ones(3)

    monkeypatch.setattr(selftest, "plain", plain)
    monkeypatch.setattr(selftest, "tiled", tiled)
    found = selftest.tiled_against_plain(CudaBackend(EmulatedDevice()))
    assert found == pytest.approx(error, nan_ok=True)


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
