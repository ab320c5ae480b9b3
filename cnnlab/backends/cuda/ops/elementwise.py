"""Ops on each value, on each channel, or along the last axis (kernels/cuda/ops/)."""

from collections.abc import Sequence
from itertools import accumulate
from math import prod
from typing import Literal

from cnnlab.backends.cuda.runtime import source
from cnnlab.backends.cuda.runtime.device import DeviceArray, Grid
from cnnlab.backends.cuda.runtime.gpu import Gpu, Slices, ceil_div, per_row, per_value
from cnnlab.backends.cuda.runtime.precision import Constants
from cnnlab.backends.types import Function

# ---- On each value, and along the last axis (activation.cu, elementwise.cu and softmax.cu) ----


def fixed_function(function: Function | None) -> Constants:
    """For a kernel whose activation is fixed when it is compiled (fixed_function.cuh)."""
    number = source.type_named("activation", "Function").pack(function or "identity")
    return (("FUNCTION", number.item()),)


def activate(gpu: Gpu, function: Function, x: DeviceArray, slope: float = 0.0) -> DeviceArray:
    y = gpu.empty_real(x.shape)
    grid = _per_pack(gpu, x.size)
    gpu.launch("activation.activate", grid, x, y, slope, x.size, constants=fixed_function(function))
    return y


def activate_backward(
    gpu: Gpu, function: Function, dy: DeviceArray, kept: DeviceArray, slope: float = 0.0
) -> DeviceArray:
    dx = gpu.empty_real(dy.shape)
    grid = _per_pack(gpu, dy.size)
    phi = fixed_function(function)
    gpu.launch("activation.activate_backward", grid, dy, kept, dx, slope, dy.size, constants=phi)
    return dx


def softmax(gpu: Gpu, x: DeviceArray) -> DeviceArray:
    y = gpu.empty_real(x.shape)
    rows = prod(x.shape[:-1])
    gpu.launch("softmax.softmax", per_row(rows), x, y, rows, x.shape[-1])
    return y


def softmax_backward(gpu: Gpu, dy: DeviceArray, y: DeviceArray) -> DeviceArray:
    dx = gpu.empty_real(y.shape)
    rows = prod(y.shape[:-1])
    gpu.launch("softmax.softmax_backward", per_row(rows), dy, y, dx, rows, y.shape[-1])
    return dx


def probabilities(gpu: Gpu, function: Literal["softmax", "sigmoid"], z: DeviceArray) -> DeviceArray:
    y = gpu.empty(z.shape)
    rows = prod(z.shape[:-1])
    gpu.launch(f"softmax.{function}_probabilities", per_row(rows), z, y, rows, z.shape[-1])
    return y


def scale(gpu: Gpu, x: DeviceArray, factor: float) -> DeviceArray:
    y = gpu.empty_real(x.shape)
    gpu.launch("elementwise.scale", _per_pack(gpu, x.size), x, y, factor, x.size)
    return y


def add(gpu: Gpu, a: DeviceArray, b: DeviceArray) -> DeviceArray:
    y = gpu.empty_real(a.shape)
    gpu.launch("elementwise.add", _per_pack(gpu, a.size), a, b, y, a.size)
    return y


def multiply(gpu: Gpu, a: DeviceArray, b: DeviceArray) -> DeviceArray:
    y = gpu.empty_real(a.shape)
    gpu.launch("elementwise.multiply", _per_pack(gpu, a.size), a, b, y, a.size)
    return y


def product(gpu: Gpu, x: DeviceArray, group: int) -> DeviceArray:
    y = gpu.empty_real((*x.shape[:-1], x.shape[-1] // group))
    gpu.launch("elementwise.product", per_value(y.size), x, y, group, y.size)
    return y


def product_backward(gpu: Gpu, dy: DeviceArray, x: DeviceArray, group: int) -> DeviceArray:
    dx = gpu.empty_real(x.shape)
    gpu.launch("elementwise.product_backward", per_value(x.size), dy, x, dx, group, x.size)
    return dx


def dropout(
    gpu: Gpu, x: DeviceArray, rate: float, key: int, clock: DeviceArray, whole_samples: bool = False
) -> DeviceArray:
    y = gpu.empty_real(x.shape)
    grid = _per_pack(gpu, x.size)
    threshold = int(rate * 2**32)
    gain = 1 / (1 - rate)
    width = prod(x.shape[1:])
    settings = key, threshold, gain, whole_samples, width
    gpu.launch("elementwise.dropout", grid, x, y, clock, *settings, x.size)
    return y


def _per_pack(gpu: Gpu, count: int) -> Grid:
    """A thread for each 16 bytes (packs.cuh)."""
    return per_value(ceil_div(count, gpu.pack))


# ---- With one number for each channel (channels.cu) ----


def scale_channels(gpu: Gpu, x: DeviceArray, w: DeviceArray) -> DeviceArray:
    y = gpu.empty_real(x.shape)
    slices = Slices(gpu, x, w)
    slices.launch("channels.scale_channels", x, w, y, slices.rows, slices.channels)
    return y


def scale_channels_backward(
    gpu: Gpu, dy: DeviceArray, x: DeviceArray, w: DeviceArray, dw: DeviceArray | None
) -> DeviceArray:
    if dw is None:
        return scale_channels(gpu, dy, w)
    dx = gpu.empty_real(x.shape)
    slices = Slices(gpu, x, dy, w)
    partial = slices.partial_sums()
    size = (slices.rows, slices.channels)
    slices.launch("channels.scale_channels_backward", dy, x, w, dx, partial, *size)
    add_partials(gpu, x, partial, dw, None)
    return dx


def gate(gpu: Gpu, x: DeviceArray, g: DeviceArray) -> DeviceArray:
    if g.shape == x.shape:
        return multiply(gpu, x, g)
    y = gpu.empty_real(x.shape)
    slices = Slices(gpu, x, g, by_sample=True)
    slices.launch("channels.gate", x, g, y, slices.rows, slices.channels)
    return y


def gate_backward(
    gpu: Gpu, dy: DeviceArray, x: DeviceArray, g: DeviceArray
) -> tuple[DeviceArray, DeviceArray]:
    if g.shape == x.shape:
        return multiply(gpu, dy, g), multiply(gpu, dy, x)
    dx = gpu.empty_real(x.shape)
    slices = Slices(gpu, x, dy, g, by_sample=True)
    partial = slices.partial_sums()
    slices.launch("channels.gate_backward", dy, x, g, dx, partial, slices.rows, slices.channels)
    return dx, _sample_totals(gpu, slices, partial, len(x), 1.0)


def average(gpu: Gpu, x: DeviceArray) -> DeviceArray:
    """The mean of each sample's map: x (N, H, W, C) gives (N, C)."""
    slices = Slices(gpu, x, by_sample=True)
    partial = slices.partial_sums()
    slices.launch("channels.map_sums", x, partial, slices.rows, slices.channels)
    return _sample_totals(gpu, slices, partial, len(x), 1 / slices.rows)


def average_backward(gpu: Gpu, dy: DeviceArray, height: int, width: int) -> DeviceArray:
    dx = gpu.empty_real((len(dy), height, width, dy.shape[-1]))
    slices = Slices(gpu, dx, dy, by_sample=True)
    slices.launch("channels.average_backward", dy, dx, slices.rows, slices.channels)
    return dx


def add_partials(
    gpu: Gpu,
    x: DeviceArray,
    partial: DeviceArray,
    first: DeviceArray | None,
    second: DeviceArray | None,
) -> None:
    """Finishes the two sums over x in `partial` (parts, 2, C), as the gradients of parameters."""
    slices = Slices(gpu, x, alone=True)
    slices.launch("channels.add_partials", partial, len(partial), first, second, slices.channels)


def _sample_totals(
    gpu: Gpu, summed: Slices, partial: DeviceArray, samples: int, factor: float
) -> DeviceArray:
    totals = gpu.empty_real((samples, summed.channels))
    slices = Slices(gpu, totals, alone=True, by_sample=True)
    slices.launch("channels.sample_totals", partial, summed.parts, totals, factor, slices.channels)
    return totals


# ---- Joining arrays along their last axis, and cutting them apart again (concat.cu) ----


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
