"""Depthwise convolution, in which filter c sees only channel c, straight from its definition.

No sum runs over channels, so there is no matrix product to make. np.einsum multiplies and adds in
one pass, over a view of the windows that copies nothing.

Nothing is padded either. Along each axis the outputs are sorted into spans that use the same taps,
and each pair of spans is one einsum. With 3 taps and 6 cells there are three spans:

    output   0      1 2 3 4    5
    taps     1 2    0 1 2      0 1
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from cnnlab.backends.geometry import Geometry
from cnnlab.backends.numpy import scratch
from cnnlab.backends.numpy.threads import per_chunk
from cnnlab.backends.numpy.windows import copy_runs

MANY_CHANNELS = 256  # with fewer, a loop over one pixel's channels is too short to be fast


def takes(w: np.ndarray, geometry: Geometry) -> bool:
    """One filter for each channel, with any kernel, stride, padding and dilation."""
    return geometry.has_only("groups", "dilation") and geometry.groups == len(w) > 1 == w.shape[3]


class Span(NamedTuple):
    """Through the jth of the `taps`, the ith of the `cells` sees first + i · step + j · apart."""

    cells: slice
    taps: slice
    first: int
    step: int
    apart: int


class Depthwise:
    """A Convolution (conv.py)."""

    def __init__(self, w: np.ndarray, geometry: Geometry) -> None:
        self.w, self.geometry = w, geometry
        self.images_at_once = per_chunk(math.prod(geometry.input) * len(w))

    def prepare(self, backward: bool) -> None:
        """The filters as (R, S, C), and repeated for each column of a map: (R, S, width · C)."""
        self.taps = self.w[..., 0].transpose(1, 2, 0).copy()
        if len(self.w) < MANY_CHANNELS:
            width = (self.geometry.input if backward else self.geometry.output)[1]
            self.taps = np.tile(self.taps, width)

    def forward(self, x: np.ndarray, y: np.ndarray) -> None:
        self._weighted_sums(x, y, backward=False)

    def backward(
        self, dy: np.ndarray, x: np.ndarray, dx: np.ndarray | None, need_dw: bool
    ) -> np.ndarray:
        """dw[r, s, c] = Σ windows[r, s, c] · dy[c], over the images and the outputs."""
        if dx is not None:
            self._weighted_sums(dy, dx, backward=True)
        dw = np.zeros((*self.geometry.kernel, len(self.w)), dy.dtype)
        for rows, columns in self._spans(backward=False) if need_dw else []:
            deltas, place = dy[:, rows.cells, columns.cells], dw[rows.taps, columns.taps]
            seen = _windows(x, rows, columns, deltas.shape, place.shape)
            if self._by_rows(columns) and place.size:
                sums = np.einsum("nhrsj,nhj->rsj", _joined(seen), _joined(deltas))
                place += sums.reshape(seen.shape[2:]).sum(axis=2)
            else:
                place += np.einsum("nhrswc,nhwc->rsc", seen, deltas)
        return dw

    def finish(self, total: np.ndarray, dw: np.ndarray) -> None:
        dw[..., 0] = total.transpose(2, 0, 1)

    def _weighted_sums(self, source: np.ndarray, target: np.ndarray, backward: bool) -> None:
        """target[c] = Σ windows of source[r, s, c] · w[r, s, c], over r and s."""
        for rows, columns in self._spans(backward):
            cells, taps = target[:, rows.cells, columns.cells], self.taps[rows.taps, columns.taps]
            seen = _windows(source, rows, columns, cells.shape, taps.shape)
            if not self._by_rows(columns):
                np.einsum("nhrswc,rsc->nhwc", seen, taps[..., : len(self.w)], out=cells)
                continue
            # With a stride, the cells of dx that use the same taps lie apart.
            out = cells if columns.cells.step == 1 else scratch.empty_like(cells)
            taps = taps[..., : math.prod(cells.shape[2:])]
            np.einsum("nhrsj,rsj->nhj", _joined(seen), taps, out=_joined(out))
            if out is not cells:
                copy_runs(cells, out)

    def _by_rows(self, columns: Span) -> bool:
        """Whether to let einsum's inner loop run along a row. What a tap sees must lie together."""
        return len(self.w) < MANY_CHANNELS and columns.step == 1

    def _spans(self, backward: bool) -> Iterator[tuple[Span, Span]]:
        rows, columns = (_spans(self.geometry, axis, backward) for axis in (0, 1))
        return itertools.product(rows, columns)


@lru_cache(maxsize=256)
def _spans(g: Geometry, axis: int, backward: bool) -> list[Span]:
    """The spans of y's cells, which see x. Or with `backward` those of dx's, which see dy."""
    sees: list[dict[int, int]] = [{} for _ in range((g.input if backward else g.output)[axis])]
    for p, tap in np.ndindex(g.output[axis], g.kernel[axis]):
        h = p * g.stride[axis] - g.padding[axis] + tap * g.dilation[axis]
        if 0 <= h < g.input[axis]:
            sees[h if backward else p][tap] = p if backward else h
    with_taps = defaultdict(list)
    for cell, seen in enumerate(sees):
        with_taps[tuple(sorted(seen)) or cell].append(cell)
    return [_span(cells, sees) for cells in with_taps.values()]


def _span(cells: list[int], sees: list[dict[int, int]]) -> Span:
    """These cells use the same taps. Cell i sees sees[i][tap], and all are evenly spaced."""
    if not (taps := sorted(sees[cells[0]])):
        return Span(_as_slice(cells), slice(0), 0, 0, 0)  # an empty sum, which is 0
    by_cell, by_tap = [sees[i][taps[0]] for i in cells], [sees[cells[0]][tap] for tap in taps]
    return Span(_as_slice(cells), _as_slice(taps), by_cell[0], _gap(by_cell), _gap(by_tap))


def _as_slice(numbers: list[int]) -> slice:
    return slice(numbers[0], numbers[-1] + 1, _gap(numbers))


def _gap(numbers: list[int]) -> int:
    return numbers[1] - numbers[0] if len(numbers) > 1 else 1


def _windows(
    maps: np.ndarray, rows: Span, columns: Span, cells: tuple[int, ...], taps: tuple[int, ...]
) -> np.ndarray:
    """A view (N, height, R, S, width, C) of what cells (N, height, width, C) see by taps (R, S)."""
    image, row, column, channel = maps.strides
    down, across = (
        (rows.step * row, rows.apart * row),
        (columns.apart * column, columns.step * column),
    )
    shape, start = (*cells[:2], *taps[:2], *cells[2:]), rows.first * row + columns.first * column
    return np.ndarray(shape, maps.dtype, maps, start, (image, *down, *across, channel))


def _joined(maps: np.ndarray) -> np.ndarray:
    """A view (…, width · C) of (…, width, C)."""
    return maps.reshape(*maps.shape[:-2], maps.shape[-2] * maps.shape[-1])
