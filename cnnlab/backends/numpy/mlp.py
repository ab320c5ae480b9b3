"""Two 1×1 convolutions around an activation, as in ConvNeXt, a chunk of pixels at a time.

The wide values between them are still in the cache when the second needs them, and their gradient
is never stored. A factor s for each channel folds into the second: s (W h + b) = s W h + s b.
"""

from typing import Any

import numpy as np

from cnnlab.backends.block import Affine, AffineBlock, Fused, MlpBlock
from cnnlab.backends.numpy import pointwise, scratch
from cnnlab.backends.numpy.channels import along, channel_sums, in_each_row, in_runs, long_rows
from cnnlab.backends.numpy.tail import Tail
from cnnlab.backends.numpy.threads import each_chunk, sum_chunks


def takes(block: MlpBlock) -> bool:
    return all(
        one.geometry and pointwise.takes(one.geometry) for one in (block.first, block.second)
    )


class FusedMlp(Fused):
    """1×1 convolution → activation → 1×1 convolution → (channel scale)"""

    def __init__(self, block: MlpBlock) -> None:
        self.block, self.first, self.second = block, block.first, block.second
        self.start = AffineBlock(block.first, function=block.function, slope=block.slope)

    def forward(self, x: np.ndarray, training: bool, learning: bool) -> tuple[np.ndarray, Any]:
        runs, (w, b) = in_runs(x), self._scaled()
        first, second = (pointwise.Pointwise(one, runs.shape[2]) for one in (self.first.w, w))
        first.prepare(backward=False)
        second.prepare(backward=False)
        hidden = (*runs.shape[:3], len(self.first.w))
        tail = Tail(self.start, hidden, x.dtype, self.first.b, training)
        y = scratch.empty((*runs.shape[:3], len(w)), x.dtype)
        biases = along(long_rows(y[:1]), b)

        def work(some: slice) -> None:
            first.forward(runs[some], h := tail.room_for_z(some))
            tail.forward(h, some)
            second.forward(h, y[some])
            in_each_row(np.add, y[some], biases, out=y[some])

        each_chunk(work, len(runs), first.images_at_once)
        return y.reshape(*x.shape[:3], len(w)), (runs, tail, first, second)

    def backward(self, dy: np.ndarray, saved: Any, need_dx: bool) -> np.ndarray | None:
        (x, tail, first, second), deltas = saved, in_runs(dy)
        dx = scratch.empty_like(x) if need_dx else None
        first.prepare(backward=True)
        second.prepare(backward=True)
        second_learns = self.second.dw is not None or self.block.dscale is not None

        def work(some: slice) -> np.ndarray:
            h = tail.y[some]
            dw2 = second.backward(deltas[some], h, dh := scratch.empty_like(h), second_learns)
            tail.times_slopes(dh, some, out=dh)
            some_dx = None if dx is None else dx[some]
            dw1 = first.backward(dh, x[some], some_dx, self.first.dw is not None)
            terms = channel_sums(dh), channel_sums(deltas[some]), dw1, dw2
            return np.concatenate(terms, axis=None, dtype=dy.dtype)

        sizes = (
            len(self.first.w),
            len(self.second.w),
            np.size(self.first.w) * (self.first.dw is not None),
        )
        total = sum_chunks(work, len(x), first.images_at_once)
        db1, db2, dw1, dw2 = np.split(total, np.cumsum(sizes))
        _write(self.first, dw1, db1)
        if second_learns:
            self._unscale(dw2.reshape(len(db2), -1), db2)
        return None if dx is None else dx.reshape(*dy.shape[:3], -1)

    def _scaled(self) -> tuple[np.ndarray, np.ndarray]:
        """The second layer's weights and bias, with any scale folded in."""
        w, b, scale = self.second.w, self.second.b, self.block.scale
        b = np.zeros(len(w), w.dtype) if b is None else b
        return (w, b) if scale is None else (w * scale[:, None, None, None], b * scale)

    def _unscale(self, dw: np.ndarray, db: np.ndarray) -> None:
        """From the gradients of s W and s b, writes those of s, W and b."""
        second, scale, dscale = self.second, self.block.scale, self.block.dscale
        if dscale is not None:
            dscale[...] = np.vecdot(dw, second.w.reshape(dw.shape))
            dscale += 0 if second.b is None else db * second.b
        _write(second, *((dw, db) if scale is None else (dw * scale[:, None], db * scale)))


def _write(affine: Affine, dw: np.ndarray, db: np.ndarray) -> None:
    for place, values in (affine.dw, dw), (affine.db, db):
        if place is not None:
            place[...] = values.reshape(place.shape)
