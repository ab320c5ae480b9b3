"""Dynamic loss scaling, which keeps small gradients from vanishing in fp16.

kernels/ops/loss_scale.cu has the rules. The host only says when they apply.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from cnnlab.backends.cuda.runtime.array import DeviceArray
from cnnlab.backends.cuda.runtime.device import Device
from cnnlab.backends.cuda.runtime.grids import down_columns, whole_columns
from cnnlab.backends.cuda.runtime.memory import MemoryOps
from cnnlab.backends.cuda.runtime.real import FP16


class LossScaleOps(MemoryOps):
    def __init__(self, device: Device, precision: str = "fp32") -> None:
        super().__init__(device, precision)
        self._loss_scale: DeviceArray | None = None  # set during a training step in fp16
        if self.real is FP16:
            # Powers of 2, which change no digit of a gradient.
            self.loss_factors = [2.0**power for power in range(16, -11, -2)]

    def new_loss_scale(self) -> DeviceArray | None:
        """The entries of loss_scale.cuh."""
        if self.real is not FP16:
            return None
        return self.upload(np.array([self.loss_factors[0], 0, 0, 0], np.float32))

    @contextmanager
    def scaling(self, loss_scale: DeviceArray | None) -> Iterator[None]:
        self._loss_scale = loss_scale
        try:
            yield
        finally:
            self._loss_scale = None

    def all_finite(self, arrays: Sequence[DeviceArray]) -> bool:
        """The search for an overflow serves here too, and only its few sums are downloaded."""
        grids = [down_columns(array.size, 1) for array in arrays]
        partial, start = self.empty((sum(grid.blocks[1] for grid in grids),), np.float64), 0
        for array, grid in zip(arrays, grids, strict=True):
            self.launch("loss_scale.find_overflow", grid, array, partial[start:], array.size)
            start += grid.blocks[1]
        return bool(np.isfinite(self.download(partial)).all())

    def _adjust_loss_scale(self, gradients: DeviceArray) -> None:
        """Decides whether the update that comes next is skipped."""
        if self._loss_scale is None:
            return
        grid = down_columns(gradients.size, 1)
        parts = grid.blocks[1]
        partial = self.empty((parts,), np.float64)
        self.launch("loss_scale.find_overflow", grid, gradients, partial, gradients.size)
        grid = whole_columns(parts, 1)
        self.launch("loss_scale.adjust_loss_scale", grid, partial, self._loss_scale, parts)
