"""The three products of convolution in 16 bits, on tensor cores. See docs/tensor-cores.md."""

from typing import Any

import numpy as np

from cnnlab.backends.cuda.conv.implicit_gemm import ImplicitGemm, PhaseSize, product_of
from cnnlab.backends.cuda.conv.mma_tiles import CHUNK, Card, MmaTile, ranked_plans, tiles_for
from cnnlab.backends.cuda.conv.plain import MAX_PARTS, Forward
from cnnlab.backends.cuda.conv.tiles import Plan
from cnnlab.backends.cuda.conv.trial import Direction
from cnnlab.backends.cuda.runtime.array import DeviceArray
from cnnlab.backends.cuda.runtime.gpu import Gpu
from cnnlab.backends.cuda.runtime.grids import BLOCK, Grid, ceil_div, per_value
from cnnlab.backends.cuda.runtime.real import BF16, FP16, Real
from cnnlab.backends.cuda.runtime.window import Window

FIRST_CAPABILITY = {BF16: (8, 0), FP16: (7, 5)}
"""The oldest card whose tensor cores these kernels can use, for each format."""

_RUN = 8  # as in epilogue.cuh


class TensorCores(ImplicitGemm):
    def __init__(self, gpu: Gpu, real: Real) -> None:
        device = gpu.device
        if real not in FIRST_CAPABILITY or device.capability < FIRST_CAPABILITY[real]:
            raise ValueError(f"the {device.name} has no tensor cores for {real.name}")
        super().__init__(gpu, real)
        self._card = Card(device.capability, device.multiprocessors, device.shared_limit)

    def tiles(self, direction: Direction) -> tuple[MmaTile, ...]:
        return tiles_for(direction, self._card)

    def plans(self, direction: Direction, g: Window, aligned: bool = True) -> tuple[Plan, ...]:
        narrow = _narrow_matrices(direction, g) if aligned else (True, True)
        return ranked_plans(direction, product_of(direction, g), *narrow, self._card)

    def plan(self, direction: Direction, g: Window, aligned: bool = True) -> Plan:
        return self.plans(direction, g, aligned)[0]

    def _forward(
        self,
        x: DeviceArray,
        w: DeviceArray,
        b: DeviceArray | None,
        g: Window,
        relu: bool,
        statistics: bool,
        plan: Plan,
    ) -> Forward:
        y = self.gpu.empty(g.y_shape, self.real.dtype)
        if plan.splits > 1:
            partials = self._floats(plan.splits, y.size)
            self._multiply("forward", plan, g, x, w, None, y, None, partials, g, False)
            return y, self._finish(partials, y, b, relu, statistics)
        parts = ceil_div(g.N * g.P * g.Q, plan.tile.rows)
        sums = self._floats(parts, 2, g.K) if statistics else None
        self._multiply("forward", plan, g, x, w, b, y, sums, None, g, relu)
        if sums is not None and (parts > MAX_PARTS or self._on_trial):
            sums = self._fold(sums)
        return y, sums

    def _dx(self, dy: DeviceArray, w: DeviceArray, g: Window, plan: Plan) -> DeviceArray:
        dx = self.gpu.empty(g.x_shape, self.real.dtype)
        partials = self._floats(plan.splits, dx.size) if plan.splits > 1 else None
        self._multiply("dx", plan, g, dy, w, dx, partials, g, PhaseSize.of(g))
        if partials is not None:
            self._finish(partials, dx)
        return dx

    def _dw(
        self,
        dy: DeviceArray,
        x: DeviceArray,
        dw: DeviceArray,
        db: DeviceArray | None,
        g: Window,
        plan: Plan,
    ) -> None:
        if plan.splits == 1:
            self._multiply("dw", plan, g, dy, x, dw, db, g)
            return
        dw_partials = self._floats(plan.splits, dw.size)
        db_partials = None if db is None else self._floats(plan.splits, g.K)
        self._multiply("dw", plan, g, dy, x, dw_partials, db_partials, g)

        down = min(1 << (ceil_div(plan.splits, 4) - 1).bit_length(), 64)  # 4 partials a thread
        across = BLOCK // down
        dw_blocks = ceil_div(dw.size, across * _RUN)
        db_blocks = 0 if db is None else ceil_div(g.K, across * _RUN)
        self.gpu.launch(
            "conv_finish.finish_gradients",
            Grid((dw_blocks + db_blocks, 1, 1), (across, down, 1)),
            *(dw_partials, dw, dw.size, db_partials, db, g.K, plan.splits, dw_blocks),
            constants=self.real.constants,
        )

    def _multiply(self, direction: Direction, plan: Plan, g: Window, *arguments: Any) -> None:
        """The first two arguments are the tensors of A and B."""
        tile = plan.tile
        if not isinstance(tile, MmaTile):
            raise TypeError(f"expected a plan for tensor cores, got {plan}")
        narrow = (tile.narrow_a, tile.narrow_b)
        needed = _narrow_matrices(direction, g)
        for array, gathers, must in zip(arguments[:2], narrow, needed, strict=True):
            if not gathers and (must or array.address % 16):
                raise ValueError(
                    f"the tile {tile.name} cannot read {array.shape} in 16-byte chunks"
                )
        self.gpu.launch(
            f"mma_{direction}.mma_{direction}",
            plan.grid(product_of(direction, g)),
            *arguments,
            constants=(*self.real.constants, *tile.constants),
            shared=tile.shared,
        )

    def _fold(self, sums: DeviceArray) -> DeviceArray:
        """Fewer parts. Only a convolution so large that it dwarfs this launch needs it."""
        folded = self._floats(min(MAX_PARTS, len(sums)) // 2, *sums.shape[1:])
        self.gpu.launch(
            "conv_finish.fold",
            per_value(folded.size),
            *(sums, folded, sums.size, folded.size),
            constants=self.real.constants,
        )
        return folded

    def _floats(self, *shape: int) -> DeviceArray:
        return self.gpu.empty(shape, np.float32)


def _narrow_matrices(direction: Direction, g: Window) -> tuple[bool, bool]:
    """Whether the channels of A's tensor, and of B's, do not come in whole chunks."""
    a = g.C if direction == "forward" else g.K
    return a % CHUNK != 0, g.C % CHUNK != 0
