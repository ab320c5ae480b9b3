"""Adds up the partials of a split-K product (conv_finish.cu)."""

from dataclasses import dataclass
from math import prod

import numpy as np

from cnnlab.backends.cuda.conv.problem import Epilogue
from cnnlab.backends.cuda.runtime import source
from cnnlab.backends.cuda.runtime.device import DeviceArray, Grid
from cnnlab.backends.cuda.runtime.gpu import BLOCK, Gpu, ceil_div, per_value

MAX_PARTS = 256  # of a convolution's statistics. Each block of a batch norm reads them all.
_RUN = 8  # as in epilogue.cuh

Unfinished = tuple[DeviceArray, DeviceArray] | tuple[None, None]
"""The partials (splits, size) of a result, and that result."""


def finish_forward(
    gpu: Gpu, partials: DeviceArray, y: DeviceArray, epilogue: Epilogue
) -> DeviceArray | None:
    """Adds up the partials into y through the epilogue, and returns the statistics."""
    rows = prod(y.shape[:-1])
    columns = y.shape[-1]
    parts = min(ceil_div(rows, 32), MAX_PARTS)
    sums = gpu.empty((parts, 2, columns), np.float32) if epilogue.statistics else None
    grid = Grid((ceil_div(columns, 64), parts, 1), (BLOCK, 1, 1))
    size = len(partials), rows, columns
    gpu.launch("conv_finish.finish", grid, partials, *epilogue.arguments, y, sums, *size)
    return sums


def fold(gpu: Gpu, sums: DeviceArray) -> DeviceArray:
    """Statistics in fewer parts. Only a convolution that dwarfs this launch has too many."""
    folded = gpu.empty((min(MAX_PARTS, len(sums)) // 2, *sums.shape[1:]), np.float32)
    gpu.launch("conv_finish.fold", per_value(folded.size), sums, folded, sums.size, folded.size)
    return folded


@dataclass
class Gradients:
    """Those of one layer that were split. One launch finishes them all."""

    dw: Unfinished = (None, None)
    db: Unfinished = (None, None)
    dx: Unfinished = (None, None)
    plus: DeviceArray | None = None  # to add to dx

    def split(
        self, gpu: Gpu, splits: int, dw: DeviceArray, db: DeviceArray | None
    ) -> tuple[DeviceArray, DeviceArray | None]:
        """Room for the partials of dw and db, which a kernel must then fill."""
        of_dw = gpu.empty((splits, dw.size))
        self.dw = (of_dw, dw)
        if db is None:
            return of_dw, None
        of_db = gpu.empty((splits, db.size))
        self.db = (of_db, db)
        return of_dw, of_db

    def finish(self, gpu: Gpu) -> None:
        arguments = []
        blocks = 0
        for partials, result in self.dw, self.db, self.dx:
            splits, size = (0, 0) if partials is None else partials.shape
            # About 4 partials for each thread. dx is large enough to fill the chip with one team.
            teams = min(1 << (ceil_div(splits, 4) - 1).bit_length(), 64)
            teams = 1 if partials is self.dx[0] else teams
            mine = ceil_div(size, BLOCK // teams * _RUN)
            fields = {"size": size, "splits": splits, "teams": teams, "blocks": mine}
            arguments += [partials, result, source.struct("conv_finish", "Total", **fields)]
            blocks += mine
        if blocks:
            grid = Grid((blocks, 1, 1), (BLOCK, 1, 1))
            gpu.launch("conv_finish.finish_gradients", grid, *arguments, self.plus)
