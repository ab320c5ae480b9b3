"""Checks the tiled convolution kernels against the plain ones, on the device at hand."""

from typing import NamedTuple

import numpy as np

from cnnlab.backends.cuda.array import DeviceArray
from cnnlab.backends.cuda.backend import CudaBackend
from cnnlab.backends.cuda.grids import per_value
from cnnlab.backends.cuda.tiles import TILES, Plan
from cnnlab.backends.cuda.window import Window
from cnnlab.backends.geometry import Geometry

Results = tuple[np.ndarray, np.ndarray, np.ndarray]
"""y, dx and dw"""


class Problem(NamedTuple):
    g: Window
    x: DeviceArray
    w: DeviceArray
    b: DeviceArray
    dy: DeviceArray

    @classmethod
    def random(cls, gpu: CudaBackend, g: Window) -> "Problem":
        rng = np.random.default_rng(0)
        shapes = (g.x_shape, g.w_shape, (g.K,), g.y_shape)
        return cls(g, *(gpu.upload(rng.standard_normal(shape, np.float32)) for shape in shapes))


def tiled_against_plain(backend: CudaBackend) -> float:
    """The largest relative difference, over the three directions and every tile, split or not.

    Rounding alone gives about 1e-6. If a kernel gives NaN, so does this.
    """
    many_cells = Geometry.of((9, 8), (3, 3), (1, 1), "same")
    strided = Geometry.of((5, 4), (3, 2), (2, 2), (1, 0))
    differences: list[float] = []
    for vector, (few, many) in {4: (4, 132), 1: (3, 67)}.items():
        # Between them, the two problems reach past a tile in the rows and columns of each product.
        for g in (Window.of(many_cells, 2, few, many), Window.of(strided, 1, many, few)):
            problem = Problem.random(backend, g)
            expected = plain(backend, problem)
            for plan in (Plan(tile, splits) for tile in TILES for splits in (1, 2)):
                if plan.tile.vector == vector:
                    differences += map(_difference, tiled(backend, problem, plan), expected)
    return float(np.max(differences))


def plain(gpu: CudaBackend, problem: Problem) -> Results:
    g, x, w, b, dy = problem
    y, dx, dw = gpu.empty(g.y_shape), gpu.empty(g.x_shape), gpu.empty(g.w_shape)
    gpu.launch("conv_plain.plain_forward", per_value(y.size), x, w, b, y, g)
    gpu.launch("conv_plain.plain_dx", per_value(dx.size), dy, w, dx, g)
    gpu.launch("conv_plain.plain_dw", per_value(dw.size), dy, x, dw, g)
    return gpu.download(y), gpu.download(dx), gpu.download(dw)


def tiled(gpu: CudaBackend, problem: Problem, plan: Plan | None) -> Results:
    g, x, w, b, dy = problem
    y, dx = gpu.tiled_forward(x, w, b, g, plan), gpu.tiled_dx(dy, w, g, plan)
    dw = gpu.empty(g.w_shape)
    gpu.tiled_dw(dy, x, dw, g, plan)
    return gpu.download(y), gpu.download(dx), gpu.download(dw)


def _difference(found: np.ndarray, expected: np.ndarray) -> float:
    return float(np.abs(found - expected).max() / np.abs(expected).max())
