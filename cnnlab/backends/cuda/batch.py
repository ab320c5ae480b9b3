"""Batches, gathered and augmented from a data set in the GPU's memory (kernels/batch.cu)."""

from math import prod
from typing import NamedTuple

import numpy as np

from cnnlab.backends.base import Augmentation
from cnnlab.backends.cuda.array import DeviceArray
from cnnlab.backends.cuda.grids import per_value
from cnnlab.backends.cuda.memory import MemoryOps


class BatchShape(NamedTuple):
    N: int
    H: int
    W: int
    C: int


class Changes(NamedTuple):
    """An Augmentation as batch.cu takes it."""

    key: int
    flip: str
    shift: int
    reflect: bool
    cutout: int


class BatchOps(MemoryOps):
    def gather_inputs(
        self,
        inputs: DeviceArray,
        order: DeviceArray,
        count: int,
        clock: DeviceArray,
        scale: DeviceArray,
        offset: DeviceArray,
        augmentation: Augmentation | None,
    ) -> DeviceArray:
        batch = self.empty_real((count, *inputs.shape[1:]))
        height, width = inputs.shape[1:-1] or (1, 1)
        shape = BatchShape(count, height, width, inputs.shape[-1])
        a = augmentation or Augmentation(key=0)
        flip = {False: "never", True: "random", "alternate": "alternate"}[a.flip]
        changes = Changes(a.key, flip, a.shift, a.reflect, a.cutout)
        kernel = "batch.gather_bytes" if inputs.dtype == np.uint8 else "batch.gather_floats"
        grid = per_value(batch.size)
        self.launch(kernel, grid, inputs, order, clock, scale, offset, batch, shape, changes)
        return batch

    def gather_targets(
        self, targets: DeviceArray, order: DeviceArray, count: int, clock: DeviceArray
    ) -> DeviceArray:
        batch = self.empty((count, *targets.shape[1:]), targets.dtype)
        kernel = "batch.gather_labels" if targets.dtype == np.int32 else "batch.gather_values"
        width = prod(targets.shape[1:])
        self.launch(kernel, per_value(batch.size), targets, order, clock, batch, width, batch.size)
        return batch
