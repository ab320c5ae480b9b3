"""A small convolution on which a tuned kernel can be compared with the plain one."""

from typing import Any, Literal, NamedTuple

import numpy as np

from cnnlab.backends.cuda.conv.tiles import Plan, Tiling
from cnnlab.backends.cuda.runtime.array import DeviceArray
from cnnlab.backends.cuda.runtime.gpu import Gpu
from cnnlab.backends.cuda.runtime.real import FP32, Real
from cnnlab.backends.cuda.runtime.window import Window
from cnnlab.backends.geometry import Geometry

Direction = Literal["forward", "dx", "dw"]
DIRECTIONS: tuple[Direction, ...] = ("forward", "dx", "dw")

_GEOMETRY = Geometry.of((7, 9), (3, 3), (1, 2), "same")  # padded and strided, with 35 windows


def window_for(direction: Direction, tile: Tiling) -> Window:
    """Its product reaches just past a tile each way, and is deep enough to reuse every buffer."""
    extra = 3 if tile.multiple == 1 else tile.multiple
    samples = tile.rows // 35 + 1
    if direction == "forward":
        return Window.of(_GEOMETRY, samples, 24 + extra, tile.columns + extra)
    if direction == "dx":
        return Window.of(_GEOMETRY, samples, tile.columns + extra, 32 + extra)
    return Window.of(_GEOMETRY, 6, 16 + extra, tile.rows + extra)


class Trial(NamedTuple):
    gpu: Gpu
    real: Real
    g: Window
    x: DeviceArray
    w: DeviceArray
    b: DeviceArray
    dy: DeviceArray

    @classmethod
    def random(cls, gpu: Gpu, real: Real, g: Window) -> "Trial":
        """Eighths between −2 and 2. Float32 sums of their products are exact in any order, so
        right kernels agree to the last bit even after rounding to 16 bits."""
        rng = np.random.default_rng(0)
        arrays = [(real, g.x_shape), (real, g.w_shape), (FP32, (g.K,)), (real, g.y_shape)]
        values = (kind.encode(rng.integers(-16, 17, shape) / 8) for kind, shape in arrays)
        return cls(gpu, real, g, *map(gpu.upload, values))

    def floats(self, array: DeviceArray) -> np.ndarray:
        """The values as float32, also where the trial's format is not the backend's own."""
        values = self.gpu.download(array)
        return values if values.dtype == np.float32 else self.real.decode(values)

    def run(self, kernels: Any, direction: Direction, *plan: Plan) -> list[np.ndarray]:
        """All that `kernels`, Plain or else ImplicitGemm with a plan, compute in one direction."""
        gpu, _, g, x, w, b, dy = self
        if direction == "forward":
            y, sums = kernels.forward(x, w, b, g, True, True, *plan)
            bare, _ = kernels.forward(x, w, None, g, False, False, *plan)
            return [self.floats(y), self.floats(bare), *gpu.download(sums).sum(axis=0)]
        if direction == "dx":
            return [self.floats(kernels.dx(dy, w, g, *plan))]
        dw, db = (gpu.upload(np.full(shape, np.nan, np.float32)) for shape in (g.w_shape, g.K))
        kernels.dw(dy, x, dw, db, g, *plan)
        return [gpu.download(dw), gpu.download(db)]
