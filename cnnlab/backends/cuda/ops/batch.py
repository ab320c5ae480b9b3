"""Batches, gathered and augmented from a data set in the GPU's memory (kernels/ops/batch.cu)."""

from math import prod

import numpy as np

from cnnlab.backends.augmentation import Augment
from cnnlab.backends.cuda.ops.streaming import Streamed
from cnnlab.backends.cuda.runtime import source
from cnnlab.backends.cuda.runtime.array import DeviceArray
from cnnlab.backends.cuda.runtime.gpu import Gpu
from cnnlab.backends.cuda.runtime.grids import BLOCK, WARP, Grid, ceil_div, per_value

STRIP = 4  # cells that a thread takes, as in batch.cu


def stream(gpu: Gpu, values: np.ndarray, rows: int) -> DeviceArray | Streamed:
    """A set that is no larger than its ring would be is simply uploaded."""
    return Streamed(gpu, values, rows) if len(values) > 2 * rows else gpu.upload(values)


def fetch(gpu: Gpu, streamed: DeviceArray | Streamed, rows: np.ndarray, position: int) -> None:
    if isinstance(streamed, Streamed):
        streamed.fetch(rows, position)


def gather_inputs(
    gpu: Gpu,
    inputs: DeviceArray | Streamed,
    order: DeviceArray,
    count: int,
    clock: DeviceArray,
    scale: DeviceArray,
    offset: DeviceArray,
    augment: Augment | None,
    key: int = 0,
) -> DeviceArray:
    inputs, ring = _on_device(inputs)
    batch = gpu.empty_real((count, *inputs.shape[1:]))
    height, width = inputs.shape[1:-1] or (1, 1)
    channels = inputs.shape[-1]
    across = 1 if channels <= 4 else WARP if height * width > 1 else BLOCK
    blocks = ceil_div(ceil_div(height, STRIP) * width, BLOCK // across)
    grid = Grid((count * blocks, 1, 1), (across, BLOCK // across, 1))
    shape = source.struct("batch", "BatchShape", H=height, W=width, C=channels, blocks=blocks)
    how = _as_struct(augment or Augment(), key)
    kernel = "batch.gather_bytes" if inputs.dtype == np.uint8 else "batch.gather_floats"
    gpu.launch(kernel, grid, inputs, ring, order, clock, scale, offset, batch, shape, how)
    return batch


def gather_targets(
    gpu: Gpu, targets: DeviceArray | Streamed, order: DeviceArray, count: int, clock: DeviceArray
) -> DeviceArray:
    targets, ring = _on_device(targets)
    batch = gpu.empty((count, *targets.shape[1:]), targets.dtype)
    kernel = "batch.gather_labels" if targets.dtype == np.int32 else "batch.gather_values"
    grid, width = per_value(batch.size), prod(targets.shape[1:])
    gpu.launch(kernel, grid, targets, ring, order, clock, batch, width, batch.size)
    return batch


def _as_struct(a: Augment, key: int) -> tuple:
    flip = {False: "never", True: "random", "alternate": "alternate"}[a.flip]
    moves = {"shift": a.shift, "reflect": a.fill == "reflect", "cutout": a.cutout}
    return source.struct("batch", "Augment", key=key, flip=flip, **moves, crop=a.crop or 0.0)


def _on_device(data: DeviceArray | Streamed) -> tuple[DeviceArray, int]:
    """The array to read, and its rows if it is a ring, or else 0."""
    return (data.ring, len(data.ring)) if isinstance(data, Streamed) else (data, 0)
