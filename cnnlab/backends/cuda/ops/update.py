"""Clipping and the optimizers (kernels/ops/update.cu). An update is one launch for all segments."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cnnlab.backends.base import Segment
from cnnlab.backends.cuda.ops.loss_scale import LossScaleOps
from cnnlab.backends.cuda.runtime import source
from cnnlab.backends.cuda.runtime.array import DeviceArray
from cnnlab.backends.cuda.runtime.device import Device
from cnnlab.backends.cuda.runtime.grids import ONE_THREAD, down_columns, per_four


class UpdateOps(LossScaleOps):
    def __init__(self, device: Device, precision: str = "fp32") -> None:
        super().__init__(device, precision)
        self._tables: dict[tuple[Segment, ...], DeviceArray] = {}

    def clip(self, gradients: DeviceArray, max_norm: float) -> None:
        count, grid = gradients.size, down_columns(gradients.size, 1)
        partial = self.empty((grid.blocks[1],), np.float64)
        self.launch("update.sum_of_squares", grid, gradients, partial, count)
        self.launch("update.clip", grid, gradients, partial, self._loss_scale, max_norm, count)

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
        self._update("sgd", weights, gradients, [velocity], segments, clock, momentum, nesterov)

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
        settings = (1 - betas[0], 1 - betas[1], eps, decoupled)
        self._update("adam", weights, gradients, [mean, square], segments, clock, *settings)

    def _update(
        self,
        optimizer: str,
        weights: DeviceArray,
        gradients: DeviceArray,
        averages: Sequence[DeviceArray | None],
        segments: Sequence[Segment],
        clock: DeviceArray,
        *settings: Any,
    ) -> None:
        if not segments:
            return
        table = self._table(tuple(segments))
        self._adjust_loss_scale(gradients)
        self.launch(
            f"update.{optimizer}",
            per_four(weights.size),
            *(weights, self.mirror_of(weights), gradients, *averages),
            *(table, len(table), clock, self._loss_scale, *settings, weights.size),
        )

    def _table(self, segments: tuple[Segment, ...]) -> DeviceArray:
        """The segments in order, in the GPU's memory. They are put there at a run's first step."""
        if segments not in self._tables:
            table = self.empty((len(segments),), source.type_named("update", "Segment").dtype)
            for index, segment in enumerate(sorted(segments)):
                self.launch("update.set_segment", ONE_THREAD, table, index, segment)
            if self.launch.rehearsing:  # it was not filled
                return table
            self._tables[segments] = table
        return self._tables[segments]
