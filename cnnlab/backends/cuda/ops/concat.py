"""Joins arrays along their last axis, and cuts them apart again (kernels/cuda/ops/concat.cu)."""

from collections.abc import Sequence
from itertools import accumulate

from cnnlab.backends.cuda.runtime.array import DeviceArray
from cnnlab.backends.cuda.runtime.gpu import Gpu
from cnnlab.backends.cuda.runtime.grids import per_value


def concat(gpu: Gpu, parts: Sequence[DeviceArray]) -> DeviceArray:
    whole = gpu.empty_real((*parts[0].shape[:-1], sum(part.shape[-1] for part in parts)))
    _copy(gpu, "join", parts, whole)
    return whole


def split(gpu: Gpu, x: DeviceArray, widths: Sequence[int]) -> list[DeviceArray]:
    parts = [gpu.empty_real((*x.shape[:-1], width)) for width in widths]
    _copy(gpu, "split", parts, x)
    return parts


def _copy(gpu: Gpu, kernel: str, parts: Sequence[DeviceArray], whole: DeviceArray) -> None:
    """A launch for each part. A thread moves 16 bytes if every row of every array allows it."""
    wide = all(a.shape[-1] % gpu.pack == 0 and a.address % 16 == 0 for a in (whole, *parts))
    starts = accumulate((part.shape[-1] for part in parts[:-1]), initial=0)
    for part, start in zip(parts, starts, strict=True):
        grid = per_value(part.size // gpu.pack if wide else part.size)
        place = part.shape[-1], start, whole.shape[-1]
        gpu.launch(f"concat.{kernel}", grid, part, whole, *place, wide, part.size)
