"""Ops with one number for each channel (kernels/cuda/ops/channels.cu)."""

from cnnlab.backends.cuda.ops.elementwise import multiply
from cnnlab.backends.cuda.runtime.array import DeviceArray
from cnnlab.backends.cuda.runtime.gpu import Gpu
from cnnlab.backends.cuda.runtime.slices import Slices


def scale_channels(gpu: Gpu, x: DeviceArray, w: DeviceArray) -> DeviceArray:
    y, slices = gpu.empty_real(x.shape), Slices(gpu, x, w)
    slices.launch("channels.scale_channels", x, w, y, slices.rows, slices.channels)
    return y


def scale_channels_backward(
    gpu: Gpu, dy: DeviceArray, x: DeviceArray, w: DeviceArray, dw: DeviceArray | None
) -> DeviceArray:
    if dw is None:
        return scale_channels(gpu, dy, w)
    dx, slices = gpu.empty_real(x.shape), Slices(gpu, x, dy, w)
    partial, size = slices.partial_sums(), (slices.rows, slices.channels)
    slices.launch("channels.scale_channels_backward", dy, x, w, dx, partial, *size)
    add_partials(gpu, x, partial, dw, None)
    return dx


def gate(gpu: Gpu, x: DeviceArray, g: DeviceArray) -> DeviceArray:
    if g.shape == x.shape:
        return multiply(gpu, x, g)
    y, slices = gpu.empty_real(x.shape), Slices(gpu, x, g, by_sample=True)
    slices.launch("channels.gate", x, g, y, slices.rows, slices.channels)
    return y


def gate_backward(
    gpu: Gpu, dy: DeviceArray, x: DeviceArray, g: DeviceArray
) -> tuple[DeviceArray, DeviceArray]:
    if g.shape == x.shape:
        return multiply(gpu, dy, g), multiply(gpu, dy, x)
    dx, slices = gpu.empty_real(x.shape), Slices(gpu, x, dy, g, by_sample=True)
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
