"""Convolution by the plain kernels (conv_plain.cu): slow, and simple enough to trust."""

from typing import Any

import numpy as np

from cnnlab.backends.cuda.runtime.array import DeviceArray
from cnnlab.backends.cuda.runtime.gpu import Gpu
from cnnlab.backends.cuda.runtime.grids import ceil_div, per_value
from cnnlab.backends.cuda.runtime.window import Window

MAX_PARTS = 256  # of a convolution's statistics. Each block of a batch norm reads them all.

Forward = tuple[DeviceArray, DeviceArray | None]
"""y, and its statistics if they were asked for."""


class Plain:
    """It has the three methods of ImplicitGemm. It needs no plan, and leaves nothing for later."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu, self.real = gpu, gpu.real

    def forward(
        self,
        x: DeviceArray,
        w: DeviceArray,
        b: DeviceArray | None,
        g: Window,
        relu: bool,
        statistics: bool,
    ) -> Forward:
        y = self.gpu.empty(g.y_shape, self.real.dtype)
        self._launch("plain_forward", y.size, x, w, b, y, g, relu)
        if not statistics:
            return y, None
        rows = g.N * g.P * g.Q
        parts = min(ceil_div(rows, 32), MAX_PARTS)
        sums = self.gpu.empty((parts, 2, g.K), np.float32)
        self._launch("plain_statistics", parts * g.K, y, sums, rows, g.K, parts)
        return y, sums

    def dx(
        self,
        dy: DeviceArray,
        w: DeviceArray,
        g: Window,
        later: object,
        plus: DeviceArray | None = None,
    ) -> DeviceArray:
        dx = self.gpu.empty(g.x_shape, self.real.dtype)
        self._launch("plain_dx", dx.size, dy, w, plus, dx, g)
        return dx

    def dw(
        self,
        dy: DeviceArray,
        x: DeviceArray,
        dw: DeviceArray,
        db: DeviceArray | None,
        g: Window,
        later: object,
    ) -> None:
        self._launch("plain_dw", dw.size, dy, x, dw, g)
        if db is not None:
            self._launch("plain_db", g.K, dy, db, g.N * g.P * g.Q, g.K)

    def _launch(self, kernel: str, threads: int, *arguments: Any) -> None:
        self.gpu.launch(f"conv_plain.{kernel}", per_value(threads), *arguments)
