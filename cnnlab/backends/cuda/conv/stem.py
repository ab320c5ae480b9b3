"""The first convolution on tensor cores, by its own kernels (kernels/cuda/conv/stem.cuh)."""

import numpy as np

from cnnlab.backends.cuda.conv.implicit_gemm import PLAIN_FILES, expect
from cnnlab.backends.cuda.conv.plain import MAX_PARTS, Forward, Plain
from cnnlab.backends.cuda.conv.split_k import Gradients
from cnnlab.backends.cuda.conv.verification import Trial, largest_difference
from cnnlab.backends.cuda.ops.elementwise import activate, fixed_function
from cnnlab.backends.cuda.runtime import verification
from cnnlab.backends.cuda.runtime.array import DeviceArray
from cnnlab.backends.cuda.runtime.gpu import Gpu
from cnnlab.backends.cuda.runtime.grids import Grid, ceil_div
from cnnlab.backends.cuda.runtime.real import FP32
from cnnlab.backends.cuda.runtime.window import Window
from cnnlab.backends.geometry import Geometry
from cnnlab.backends.types import Function

THREADS, FILTERS, TAPS = 128, 64, 32  # of a block, as in stem.cuh and stem_dw.cu
SLICE_BYTES = 2176  # of shared memory for each 16 taps, as in stem_forward.cu

# Padded and strided, with more filters and taps than one block takes, and a short last turn.
_TRIAL = Window.of(Geometry.of((9, 21), (3, 4), (1, 2), "same"), 6, 3, 72)


class Stem:
    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu

    def takes(self, g: Window) -> bool:
        """A few channels in, whole runs of filters out, and a plain window that fits a bit mask."""
        is_small = g.C <= 4 and max(g.R, g.S) <= 15 and g.R * g.S * g.C <= 256
        return self.gpu.real is not FP32 and g.is_plain and is_small and g.K % 8 == 0

    def forward(
        self,
        x: DeviceArray,
        w: DeviceArray,
        b: DeviceArray | None,
        g: Window,
        function: Function | None,
        slope: float,
        statistics: bool,
    ) -> Forward:
        """As ImplicitGemm.forward, but with any activation."""
        expect((x, g.x_shape), (w, g.w_shape), (b, (g.K,)))
        gpu, across = self.gpu, ceil_div(g.K, FILTERS)
        blocks = self._blocks(g, 2 * gpu.multiprocessors // across, turns=1)
        y = gpu.empty_real(g.y_shape)
        sums = gpu.empty((blocks, 2, g.K), np.float32) if statistics else None
        gpu.launch(
            "stem_forward.stem_forward",
            Grid((blocks, across, 1), (THREADS, 1, 1)),
            *(x, w, b, y, sums, slope, g),
            constants=fixed_function(function),
            shared=ceil_div(g.R * g.S * g.C, 16) * SLICE_BYTES,
        )
        return y, sums

    def dw(
        self,
        dy: DeviceArray,
        x: DeviceArray,
        dw: DeviceArray,
        db: DeviceArray | None,
        g: Window,
        later: Gradients,
    ) -> None:
        """As ImplicitGemm.dw. dy must start at a multiple of 16 bytes."""
        expect((dy, g.y_shape), (x, g.x_shape), (dw, g.w_shape), (db, (g.K,)))
        others = ceil_div(g.K, FILTERS), ceil_div(g.R * g.S * g.C + 1, TAPS)  # one tap is db's
        blocks = self._blocks(g, 2 * self.gpu.multiprocessors // (others[0] * others[1]), turns=4)
        grid = Grid((blocks, *others), (THREADS, 1, 1))
        self.gpu.launch("stem_dw.stem_dw", grid, dy, x, *later.split(self.gpu, blocks, dw, db), g)

    def _blocks(self, g: Window, fitting: int, turns: int) -> int:
        """No more than run at once, and few enough that each warp gets that many turns."""
        return max(min(ceil_div(g.N * g.P * g.Q, THREADS * turns), fitting, MAX_PARTS), 1)

    # ---- The safety net ----

    def trusts_forward(self, function: Function | None) -> bool:
        variant = f"stem kernel ({self.gpu.precision} forward, {function or 'no activation'})"
        files = (*PLAIN_FILES, "elementwise")
        return verification.passes(
            self.gpu, variant, lambda: self.forward_difference(function), files
        )

    def trusts_dw(self) -> bool:
        variant = f"stem kernel ({self.gpu.precision} dw)"
        return verification.passes(self.gpu, variant, self.dw_difference, PLAIN_FILES)

    def forward_difference(self, function: Function | None) -> float:
        gpu, g, x, w, b, *_ = Trial.random(self.gpu, _TRIAL)
        found, sums = self.forward(x, w, b, g, function, 0.25, statistics=True)
        z, _ = Plain(gpu).forward(x, w, b, g, False, False)
        y = gpu.download(activate(gpu, function, z, 0.25) if function else z).astype(np.float64)
        assert sums is not None
        expected = [y, y.sum(axis=(0, 1, 2)), np.square(y).sum(axis=(0, 1, 2))]
        return largest_difference([[gpu.download(found), *gpu.download(sums).sum(0)]], expected)

    def dw_difference(self) -> float:
        trial = Trial.random(self.gpu, _TRIAL)
        return largest_difference([trial.run(self, "dw")], trial.run(Plain(self.gpu), "dw"))
