"""Clipping and the optimizers (kernels/cuda/ops/update.cu). One launch updates all segments."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from cnnlab.backends.cuda.conv.tensor_cores import CHUNK, SMALL, Card, fitted
from cnnlab.backends.cuda.runtime import source, verification
from cnnlab.backends.cuda.runtime.device import DeviceArray, Grid
from cnnlab.backends.cuda.runtime.gpu import BLOCK, Gpu, ceil_div, down_columns, per_four
from cnnlab.backends.cuda.runtime.precision import FP32
from cnnlab.backends.cuda.runtime.verification import largest_difference
from cnnlab.backends.types import NEWTON_SCHULZ, Matrix, MuonOptions, Segment


def clip(
    gpu: Gpu, gradients: DeviceArray, max_norm: float, loss_scale: DeviceArray | None = None
) -> None:
    count = gradients.size
    grid = down_columns(gradients.size, 1)
    partial = gpu.empty((grid.blocks[1],), np.float64)
    gpu.launch("update.sum_of_squares", grid, gradients, partial, count)
    gpu.launch("update.clip", grid, gradients, partial, loss_scale, max_norm, count)


def sgd(
    gpu: Gpu,
    weights: DeviceArray,
    gradients: DeviceArray,
    velocity: DeviceArray | None,
    segments: Sequence[Segment],
    clock: DeviceArray,
    momentum: float,
    nesterov: bool,
    loss_scale: DeviceArray | None = None,
) -> None:
    arrays = weights, gradients, velocity
    _update(gpu, "sgd", arrays, segments, clock, loss_scale, momentum, nesterov)


def adam(
    gpu: Gpu,
    weights: DeviceArray,
    gradients: DeviceArray,
    mean: DeviceArray,
    square: DeviceArray,
    segments: Sequence[Segment],
    clock: DeviceArray,
    betas: tuple[float, float],
    eps: float,
    decoupled: bool,
    loss_scale: DeviceArray | None = None,
) -> None:
    settings = (1 - betas[0], 1 - betas[1], eps, decoupled)
    _update(gpu, "adam", (weights, gradients, mean, square), segments, clock, loss_scale, *settings)


def rmsprop(
    gpu: Gpu,
    weights: DeviceArray,
    gradients: DeviceArray,
    square: DeviceArray,
    velocity: DeviceArray | None,
    segments: Sequence[Segment],
    clock: DeviceArray,
    alpha: float,
    eps: float,
    momentum: float,
    loss_scale: DeviceArray | None = None,
) -> None:
    arrays = weights, gradients, square, velocity
    _update(gpu, "rmsprop", arrays, segments, clock, loss_scale, 1 - alpha, eps, momentum)


def _update(
    gpu: Gpu,
    optimizer: str,
    arrays: tuple[Any, ...],
    segments: Sequence[Segment],
    clock: DeviceArray,
    loss_scale: DeviceArray | None,
    *settings: Any,
) -> None:
    """`arrays` are the weights, their gradients, and then the optimizer's running averages."""
    if not segments:
        return
    weights, gradients, *averages = arrays
    table = gpu.table("update", "Segment", tuple(sorted(segments)))
    gpu.launch(
        f"update.{optimizer}",
        per_four(weights.size),
        *(weights, gpu.mirror_of(weights), gradients, *averages),
        *(table, len(table), clock, loss_scale, *settings, weights.size),
    )


# ---- Muon (kernels/cuda/ops/muon.cu). Each launch takes all the matrices at once. ----

SIDE = 16  # as in muon.cu
_MOST_PARTS = 128  # blocks that share a matrix; at most BLOCK


def muon(
    gpu: Gpu,
    weights: DeviceArray,
    gradients: DeviceArray,
    velocity: DeviceArray,
    matrices: Sequence[Matrix],
    clock: DeviceArray,
    options: MuonOptions,
    loss_scale: DeviceArray | None = None,
) -> None:
    if not matrices:
        return
    batch = Matrices(gpu, matrices)
    parts = min(ceil_div(max(m.rows * m.columns for m in matrices), 8 * BLOCK), _MOST_PARTS)
    grid = Grid((len(matrices), parts, 1), (1, BLOCK, 1))
    squares = gpu.empty((len(matrices), 2, parts), np.float64)
    x = gpu.empty_real((batch.x_size,))
    settings = batch.table, loss_scale, options.momentum, options.nesterov
    gpu.launch("muon.muon_velocity", grid, weights, gradients, velocity, squares, *settings)
    gpu.launch("muon.muon_start", grid, gradients, velocity, squares, x, *settings)

    variant = f"Newton-Schulz kernel ({gpu.precision})"
    tuned = gpu.real is not FP32 and verification.passes(
        gpu, variant, partial(newton_schulz_difference, gpu), []
    )
    for _ in range(options.steps):
        x = batch.newton_schulz(x, NEWTON_SCHULZ, tuned)[-1]

    arrays = weights, gpu.mirror_of(weights), squares, x, batch.table, clock, loss_scale
    gpu.launch("muon.muon_update", grid, *arrays, options.renormalize)


class Matrices:
    """Lays out the matrices as matrices.cuh says, and multiplies them."""

    def __init__(self, gpu: Gpu, matrices: Sequence[Matrix]) -> None:
        self.gpu = gpu
        self.x_size = 0
        self.square_size = 0
        self.shapes = []
        rows = []
        for m in matrices:
            height, width = (ceil_div(n, CHUNK) * CHUNK for n in sorted([m.rows, m.columns]))
            place = {"x_start": self.x_size, "square_start": self.square_size}
            rows.append(
                source.struct("muon", "Matrix", **m._asdict(), height=height, width=width, **place)
            )
            self.shapes.append((height, width))
            self.x_size += height * width
            self.square_size += height * height
        self.table = gpu.table("muon", "Matrix", tuple(rows))

    def newton_schulz(
        self, x: DeviceArray, factors: tuple[float, float, float], tuned: bool
    ) -> list[DeviceArray]:
        """One step: A = X Xᵀ, B = b A + c A Aᵀ, and the new X = a X + B X. A is symmetric."""
        a, b, c = factors
        squares = [(height, height) for height, _ in self.shapes]
        A, B = (self.gpu.empty_real((self.square_size,)) for _ in range(2))
        new_x = self.gpu.empty_real(x.shape)
        self._launch("times_transpose", tuned, squares, x, A, self.table, False, 0.0, 1.0)
        self._launch("times_transpose", tuned, squares, A, B, self.table, True, b, c)
        self._launch("times_x", tuned, self.shapes, B, x, new_x, self.table, a)
        return [A, B, new_x]

    def _launch(
        self, kernel: str, tuned: bool, results: list[tuple[int, int]], *arguments: Any
    ) -> None:
        tile = fitted(SMALL, Card.of(self.gpu.device))  # small, so that many blocks share the work
        side, threads = (tile.rows, (tile.threads, 1, 1)) if tuned else (SIDE, (SIDE, SIDE, 1))
        tiles = max(ceil_div(rows, side) * ceil_div(columns, side) for rows, columns in results)
        grid = Grid((tiles, len(results), 1), threads)
        if tuned:
            options: dict[str, Any] = {"constants": tile.constants, "shared": tile.shared}
            self.gpu.launch(f"mma_muon.{kernel}", grid, *arguments, **options)
        else:
            self.gpu.launch(f"muon.{kernel}", grid, *arguments)


def newton_schulz_difference(gpu: Gpu) -> float:
    """The safety net's trial. X is −1, 0 or 1, which keeps all sums exact in any order."""
    batch = Matrices(gpu, [Matrix(0, 72, 200, 1, 0), Matrix(0, 24, 8, 1, 0)])
    x = gpu.upload(gpu.real.encode(np.random.default_rng(0).integers(-1, 2, batch.x_size)))
    found, expected = (
        [gpu.download(array) for array in batch.newton_schulz(x, (2, -0.5, 1 / 256), tuned)]
        for tuned in (True, False)
    )
    return largest_difference([found], expected)
