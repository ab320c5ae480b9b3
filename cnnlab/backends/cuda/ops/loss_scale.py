"""Dynamic loss scaling, which keeps small gradients from vanishing in fp16.

kernels/cuda/ops/loss_scale.cu has the rules. The host only says when they apply.
"""

from collections.abc import Sequence

import numpy as np

from cnnlab.backends.cuda.runtime.array import DeviceArray
from cnnlab.backends.cuda.runtime.gpu import Gpu
from cnnlab.backends.cuda.runtime.grids import down_columns, whole_columns
from cnnlab.backends.cuda.runtime.real import FP16

FACTORS = [2.0**power for power in range(16, -11, -2)]
"""Powers of 2, which change no digit of a gradient."""


def new_loss_scale(gpu: Gpu) -> DeviceArray | None:
    """The entries of loss_scale.cuh."""
    return gpu.upload(np.array([FACTORS[0], 0, 0, 0], np.float32)) if gpu.real is FP16 else None


def adjust_loss_scale(gpu: Gpu, loss_scale: DeviceArray, gradients: DeviceArray) -> None:
    """Decides whether the update that comes next is skipped."""
    partial = _find_overflow(gpu, [gradients])
    grid = whole_columns(partial.size, 1)
    gpu.launch("loss_scale.adjust_loss_scale", grid, partial, loss_scale, partial.size)


def all_finite(gpu: Gpu, arrays: Sequence[DeviceArray]) -> bool:
    """The search for an overflow serves here too, and only its few sums are downloaded."""
    return bool(np.isfinite(gpu.download(_find_overflow(gpu, arrays))).all())


def _find_overflow(gpu: Gpu, arrays: Sequence[DeviceArray]) -> DeviceArray:
    """A few sums, which are all finite only if every value is."""
    grids = [down_columns(array.size, 1) for array in arrays]
    partial, start = gpu.empty((sum(grid.blocks[1] for grid in grids),), np.float64), 0
    for array, grid in zip(arrays, grids, strict=True):
        gpu.launch("loss_scale.find_overflow", grid, array, partial[start:], array.size)
        start += grid.blocks[1]
    return partial
