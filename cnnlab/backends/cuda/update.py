"""Clipping and the optimizers (kernels/update.cu). An update is one launch a segment."""

from collections.abc import Sequence

import numpy as np

from cnnlab.backends.base import Segment
from cnnlab.backends.cuda.array import DeviceArray
from cnnlab.backends.cuda.grids import down_columns, per_four
from cnnlab.backends.cuda.memory import MemoryOps


class UpdateOps(MemoryOps):
    def clip(self, gradients: DeviceArray, max_norm: float) -> None:
        grid = down_columns(gradients.size, 1)
        partial = self.empty((grid.blocks[1],), np.float64)
        self.launch("update.sum_of_squares", grid, gradients, partial, gradients.size)
        self.launch("update.clip", grid, gradients, partial, max_norm, gradients.size)

    def sgd(
        self,
        weights: DeviceArray,
        gradients: DeviceArray,
        velocity: DeviceArray | None,
        segments: Sequence[Segment],
        clock: DeviceArray,
        momentum: float,
        nesterov: bool,
    ) -> None:
        for start, stop, lr_factor, decay in segments:
            w, g = weights[start:stop], gradients[start:stop]
            v = None if velocity is None else velocity[start:stop]
            settings = (lr_factor, decay, momentum, nesterov)
            self.launch("update.sgd", per_four(w.size), w, g, v, clock, *settings, w.size)

    def adam(
        self,
        weights: DeviceArray,
        gradients: DeviceArray,
        mean: DeviceArray,
        square: DeviceArray,
        segments: Sequence[Segment],
        clock: DeviceArray,
        betas: tuple[float, float],
        eps: float,
        decoupled: bool,
    ) -> None:
        for start, stop, lr_factor, decay in segments:
            w, g, m, v = (buffer[start:stop] for buffer in (weights, gradients, mean, square))
            settings = (lr_factor, decay, 1 - betas[0], 1 - betas[1], eps, decoupled)
            self.launch("update.adam", per_four(w.size), w, g, m, v, clock, *settings, w.size)
