"""A convolution with groups, as the matrix products take it (kernels/cuda/conv/band.cuh)."""

from functools import lru_cache
from typing import NamedTuple

from cnnlab.backends.cuda.runtime.array import DeviceArray
from cnnlab.backends.cuda.runtime.gpu import Gpu
from cnnlab.backends.cuda.runtime.grids import ceil_div, per_value
from cnnlab.backends.cuda.runtime.window import Window

LINES, MULTIPLE = 64, 8  # as in band.cuh


class Band(NamedTuple):
    """See band.cuh."""

    width: int
    group_lines: int
    group_width: int
    last_start: int


def of_channels(g: Window) -> Band:
    """What a tile of filters sees, in forward and dw."""
    return _band(g.K, g.C, g.groups)


def of_filters(g: Window) -> Band:
    """What a tile of channels is seen by, in dx."""
    return _band(g.C, g.K, g.groups)


@lru_cache(maxsize=1024)
def _band(lines: int, across: int, groups: int) -> Band:
    """All tiles get the width that the neediest must have."""
    group_lines, group_width = lines // groups, across // groups

    def needed(first: int) -> int:
        start = first // group_lines * group_width // MULTIPLE * MULTIPLE
        return ceil_div(first + LINES, group_lines) * group_width - start

    widest = max(map(needed, range(0, lines, LINES)))
    width = min(ceil_div(widest, MULTIPLE) * MULTIPLE, across)
    return Band(width, group_lines, group_width, across - width)


def forward_weights(gpu: Gpu, w: DeviceArray, g: Window) -> DeviceArray:
    if g.groups == 1:
        return w
    banded = gpu.empty_real((g.K, g.R, g.S, of_channels(g).width))
    gpu.launch("banded.band_of_channels", per_value(banded.size), w, banded, g, of_channels(g))
    return banded


def dx_weights(gpu: Gpu, w: DeviceArray, g: Window) -> DeviceArray:
    if g.groups == 1:
        return w
    banded = gpu.empty_real((of_filters(g).width, g.R, g.S, g.C))
    gpu.launch("banded.band_of_filters", per_value(banded.size), w, banded, g, of_filters(g))
    return banded


def room_for_dw(gpu: Gpu, g: Window) -> DeviceArray:
    return gpu.empty((g.K, g.R, g.S, of_channels(g).width))


def keep_own(gpu: Gpu, banded: DeviceArray, dw: DeviceArray, g: Window) -> None:
    """Copies the gradients of the real weights from `banded` to dw."""
    gpu.launch("banded.out_of_band", per_value(dw.size), banded, dw, g, of_channels(g))
