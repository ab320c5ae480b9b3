"""The loss, its gradient and the running totals (kernels/loss.cu)."""

import numpy as np

from cnnlab.backends.base import LossKind
from cnnlab.backends.cuda.array import DeviceArray
from cnnlab.backends.cuda.grids import per_row, whole_columns
from cnnlab.backends.cuda.memory import MemoryOps


class LossOps(MemoryOps):
    def loss(
        self,
        kind: LossKind,
        outputs: DeviceArray,
        targets: DeviceArray,
        scale: float,
        totals: DeviceArray,
        clock: DeviceArray,
        smoothing: float = 0.0,
        class_weights: DeviceArray | None = None,
    ) -> DeviceArray:
        samples, classes = outputs.shape
        labels, values = (targets, None) if targets.ndim == 1 else (None, targets)
        gradient, scores = self.empty(outputs.shape), self.empty((samples, 2), np.float64)
        arrays = (outputs, labels, values, class_weights, gradient, scores)
        grid = per_row(samples)
        self.launch("loss.loss", grid, kind, *arrays, scale, smoothing, samples, classes)
        self.launch("loss.add_to_totals", whole_columns(samples, 1), scores, totals, clock, samples)
        return gradient
