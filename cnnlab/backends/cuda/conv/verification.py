"""Convolution by its definition, and the trial in which a tuned kernel must match that.

The plain kernels (conv_plain.cu) are slow, and simple enough to trust. They also take over where a
tuned kernel fails its trial, or none takes the layer.
"""

from typing import Any, NamedTuple

import numpy as np

from cnnlab.backends.cuda.conv.problem import Direction, Epilogue, Plan, Tiling, suits
from cnnlab.backends.cuda.conv.split_k import MAX_PARTS, Gradients
from cnnlab.backends.cuda.runtime.device import DeviceArray
from cnnlab.backends.cuda.runtime.gpu import Gpu, ceil_div, per_value
from cnnlab.backends.cuda.runtime.precision import FP32, Real
from cnnlab.backends.geometry import Geometry, Window
from cnnlab.backends.types import Shape

Forward = tuple[DeviceArray, DeviceArray | None]
"""y, and its statistics if they were asked for."""


class Plain:
    """It has the three methods of ImplicitGemm. It needs no plan, and leaves nothing for later."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.real = gpu.real

    def forward(self, x: DeviceArray, w: DeviceArray, g: Window, epilogue: Epilogue) -> Forward:
        y = self.gpu.empty(g.y_shape, self.real.dtype)
        self._launch("plain_forward", y.size, x, w, *epilogue.arguments, y, g)
        if not epilogue.statistics:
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


# ---- The trial: a small convolution ----

TRIAL_KERNELS: dict[Direction, tuple[str, ...]] = {
    "forward": ("conv_plain.plain_forward", "conv_plain.plain_statistics", "conv_finish.finish"),
    "dx": ("conv_plain.plain_dx", "conv_finish.finish_gradients"),
    "dw": ("conv_plain.plain_dw", "conv_plain.plain_db", "conv_finish.finish_gradients"),
}
"""Those that a trial needs beside the variant's own."""

_STRIDED = Geometry.of((7, 9), (3, 3), (1, 2), "same")  # padded too, with 35 windows
_TINY = Geometry.of((2, 2), (3, 2), (1, 1), "same")  # each window lacks other taps


def window_for(direction: Direction, tile: Tiling) -> Window:
    """Its product reaches just past a tile each way, and is deep enough to reuse every buffer."""
    extra = 3 if tile.multiple == 1 else tile.multiple
    rows = tile.rows + extra
    columns = tile.columns + extra
    if tile.skipping:
        sizes = {
            "forward": (rows, 56, columns),
            "dx": (rows, columns, 56),
            "dw": (53, columns, rows),
        }
        return Window.of(_TINY, *sizes[direction])
    samples = tile.rows // 35 + 1
    sizes = {
        "forward": (samples, 24 + extra, columns),
        "dx": (samples, columns, 32 + extra),
        "dw": (6, 16 + extra, rows),
    }
    return Window.of(_STRIDED, *sizes[direction])


def general_window_for(direction: Direction, tile: Tiling) -> Window:
    """Dilated, and grouped if the tile takes that. Its two bands then start at different places.

    Its 42 windows a sample reach just past one tile.
    """
    groups = 17 if tile.multiple == 1 else 16
    geometry = Geometry.of((6, 7), (3, 2), (1, 1), "same", (2, 3), groups)
    g = Window.of(geometry, tile.rows // 42 + 1, 6 * groups, 5 * groups)
    return g if suits(tile, direction, g) else g._replace(C=16, K=24, groups=1)


def eighths(gpu: Gpu, shape: Shape, seed: int, real: Real | None = None) -> DeviceArray:
    """Between −2 and 2. Float32 sums of their products are exact in any order, so right kernels
    agree to the last bit even after rounding to 16 bits."""
    some = np.random.default_rng(seed).integers(-16, 17, 100_003) / 8  # a large array repeats them
    array = gpu.empty(shape, (real or gpu.real).dtype)
    flat = array.reshape(-1)
    slab = np.resize((real or gpu.real).encode(some), min(flat.size, 100 * len(some)))
    for start in range(0, flat.size, len(slab)):  # the tuner's are as large as a layer's maps
        gpu.write(flat[start : start + len(slab)], slab[: flat.size - start])
    return array


class Trial(NamedTuple):
    gpu: Gpu
    g: Window
    x: DeviceArray
    w: DeviceArray
    b: DeviceArray
    dy: DeviceArray
    scale: DeviceArray
    has_db: bool = True

    @classmethod
    def random(cls, gpu: Gpu, g: Window) -> "Trial":
        shapes = g.x_shape, g.w_shape, g.y_shape
        x, w, dy = (eighths(gpu, shape, seed) for seed, shape in enumerate(shapes))
        b, scale = (eighths(gpu, (g.K,), seed, FP32) for seed in (3, 4))
        return cls(gpu, g, x, w, b, dy, scale)

    def run(self, kernels: Any, direction: Direction, *plan: Plan) -> list[np.ndarray]:
        """All that `kernels`, Plain or else ImplicitGemm with a plan, compute in one direction."""
        gpu, g, x, w, b, dy, scale, has_db = self
        if direction == "forward":
            # As in inference, where dy has the shortcut's shape, and as before a norm in training.
            y, _ = kernels.forward(x, w, g, Epilogue(scale, b, dy, "relu"), *plan)
            bare, sums = kernels.forward(x, w, g, Epilogue(statistics=True), *plan)
            return [gpu.download(y), gpu.download(bare), *gpu.download(sums).sum(axis=0)]
        later = Gradients()
        if direction == "dx":
            results = [kernels.dx(dy, w, g, later, x, *plan)]  # x has the shape of what is added
        else:
            shapes = [g.w_shape, (g.K,)] if has_db else [g.w_shape]
            results = [gpu.upload(np.full(shape, np.nan, np.float32)) for shape in shapes]
            kernels.dw(dy, x, results[0], results[1] if has_db else None, g, later, *plan)
        later.finish(gpu)
        return [gpu.download(result) for result in results]
