"""The loss, its gradient and the running totals (kernels/ops/loss.cu)."""

import numpy as np

from cnnlab.backends.cuda.runtime.array import DeviceArray
from cnnlab.backends.cuda.runtime.gpu import Gpu
from cnnlab.backends.cuda.runtime.grids import BLOCK, all_rows, per_row, per_value
from cnnlab.backends.types import LossKind

ONE_BLOCK_OUTPUTS = 1 << 14
"""Up to 16 outputs a thread. Beyond that, using the whole GPU is worth a second launch."""


def loss(
    gpu: Gpu,
    kind: LossKind,
    outputs: DeviceArray,
    targets: DeviceArray,
    scale: float,
    totals: DeviceArray,
    clock: DeviceArray,
    smoothing: float = 0.0,
    class_weights: DeviceArray | None = None,
    loss_scale: DeviceArray | None = None,
) -> DeviceArray:
    samples, classes = outputs.shape
    labels, values = (targets, None) if targets.ndim == 1 else (None, targets)
    gradient = gpu.empty_real(outputs.shape)
    if outputs.size <= ONE_BLOCK_OUTPUTS:
        grid, scores = all_rows(samples, classes), None
    else:
        grid = per_row(samples)
        scores = gpu.empty((grid.blocks[0], 2), np.float64)

    arrays = (outputs, labels, values, class_weights, gradient, scores, totals, clock)
    settings = (loss_scale, scale, smoothing, samples, classes)
    gpu.launch("loss.loss", grid, kind, *arrays, *settings)
    if scores is not None:
        gpu.launch("loss.add_to_totals", per_value(BLOCK), scores, totals, clock, len(scores))
    return gradient
