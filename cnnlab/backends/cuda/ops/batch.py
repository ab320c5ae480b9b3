"""Batches, gathered and augmented from a data set in the GPU's memory (batch.cu and augment.cu)."""

from math import prod

import numpy as np

from cnnlab.backends.augmentation import NO_AUGMENT, Augment
from cnnlab.backends.cuda.runtime import source
from cnnlab.backends.cuda.runtime.device import DeviceArray, Grid
from cnnlab.backends.cuda.runtime.gpu import BLOCK, WARP, Gpu, ceil_div, per_value
from cnnlab.backends.geometry import Pair

# ---- A data set that stays on the host, and passes through the GPU a step's rows at a time ----


class Streamed:
    """The sample at position p of the epoch's order lies in row p % len(ring) of the ring.

    The ring has two halves. While the GPU computes with one, the other is being filled.
    """

    def __init__(self, gpu: Gpu, values: np.ndarray, rows: int) -> None:
        self.device = gpu.device
        self.rows = rows
        self.values = values  # never copied whole: it may be a file that is larger than memory
        self.ring = gpu.empty((2 * rows, *values.shape[1:]), values.dtype)
        pinned = self.device.allocate_pinned(self.ring.nbytes)
        self._pinned = pinned.view(values.dtype).reshape(self.ring.shape)
        # For each half: when the GPU is done with its rows, and when their copy has arrived.
        self._used = [self.device.mark()] * 2
        self._arrived = [self.device.mark()] * 2
        self._half = 0  # the one that was filled last

    def fetch(self, rows: np.ndarray, position: int) -> None:
        """Sends values[rows], which stand in the order from `position` on."""
        if position % self.rows or len(rows) > self.rows:
            raise ValueError(f"{len(rows)} rows at {position} are not one step of {self.rows}")
        self._used[self._half] = self.device.mark()
        half = self._half = position // self.rows % 2
        place = slice(half * self.rows, half * self.rows + len(rows))

        self._arrived[half].synchronize()  # until then the last copy may still read `_pinned`
        self._pinned[place] = self.values[rows]
        self._arrived[half] = self.device.copy_in_beside(
            self.ring[place].address, self._pinned[place], after=self._used[half]
        )


STRIP = 4  # cells that a thread takes, as in batch.cu


def stream(gpu: Gpu, values: np.ndarray, rows: int) -> DeviceArray | Streamed:
    """A set that is no larger than its ring would be is simply uploaded."""
    return Streamed(gpu, values, rows) if len(values) > 2 * rows else gpu.upload(values)


def fetch(gpu: Gpu, streamed: DeviceArray | Streamed, rows: np.ndarray, position: int) -> None:
    if isinstance(streamed, Streamed):
        streamed.fetch(rows, position)


# ---- Gathering, augmenting and mixing ----


def gather_inputs(
    gpu: Gpu,
    inputs: DeviceArray | Streamed,
    order: DeviceArray,
    count: int,
    clock: DeviceArray,
    scale: DeviceArray,
    offset: DeviceArray,
    augment: Augment | None,
    key: int = 0,
) -> DeviceArray:
    inputs, ring = _on_device(inputs)
    batch = gpu.empty_real((count, *inputs.shape[1:]))
    height, width = inputs.shape[1:-1] or (1, 1)
    channels = inputs.shape[-1]
    if channels <= 4:
        across = 1
    elif height * width > 1:
        across = WARP
    else:
        across = BLOCK
    blocks = ceil_div(ceil_div(height, STRIP) * width, BLOCK // across)
    grid = Grid((count * blocks, 1, 1), (across, BLOCK // across, 1))
    shape = _shape_of(height, width, channels, blocks)
    how = _as_struct(augment or NO_AUGMENT, key)
    if augment and augment.has_first_pass:
        kernel = f"augment.first_pass_of_{'bytes' if inputs.dtype == np.uint8 else 'floats'}"
        changed = gpu.empty(batch.shape)
        first = _first_pass(augment)
        arrays = inputs, ring, order, clock, scale, offset, changed
        gpu.launch(kernel, per_value(count * BLOCK), *arrays, shape, how, first)
        inputs = changed
        ring = count
    kernel = "batch.gather_bytes" if inputs.dtype == np.uint8 else "batch.gather_floats"
    gpu.launch(kernel, grid, inputs, ring, order, clock, scale, offset, batch, shape, how)
    return batch


def gather_targets(
    gpu: Gpu, targets: DeviceArray | Streamed, order: DeviceArray, count: int, clock: DeviceArray
) -> DeviceArray:
    targets, ring = _on_device(targets)
    batch = gpu.empty((count, *targets.shape[1:]), targets.dtype)
    kernel = "batch.gather_labels" if targets.dtype == np.int32 else "batch.gather_values"
    grid = per_value(batch.size)
    width = prod(targets.shape[1:])
    gpu.launch(kernel, grid, targets, ring, order, clock, batch, width, batch.size)
    return batch


def gather_masks(
    gpu: Gpu,
    masks: DeviceArray | Streamed,
    order: DeviceArray,
    count: int,
    clock: DeviceArray,
    augment: Augment,
    key: int,
) -> DeviceArray:
    masks, ring = _on_device(masks)
    batch = gpu.empty((count, *masks.shape[1:]), np.uint8)
    grid = per_value(count * BLOCK)
    how = _shape_of(*masks.shape[1:]), _as_struct(augment, key), _first_pass(augment)
    arrays = masks, ring, order, clock, batch
    gpu.launch("augment.gather_masks", grid, *arrays, *how, augment.crop or 0.0)
    return batch


def mix(
    gpu: Gpu,
    batch: DeviceArray,
    order: DeviceArray,
    clock: DeviceArray,
    augment: Augment,
    key: int,
    shares: DeviceArray,
    size: Pair,
) -> DeviceArray:
    mixed = gpu.empty(batch.shape, batch.dtype)
    grid = per_value(len(batch) * BLOCK)
    kernel = {4: "augment.mix_images", 3: "augment.mix_masks", 2: "augment.mix_values"}[batch.ndim]
    mixing = "cutmix" if augment.cutmix else "mixup"
    if augment.cutmix and augment.mixup:
        mixing = "either"
    how = _shape_of(*size, batch.shape[-1]), _as_struct(augment, key), mixing
    gpu.launch(kernel, grid, batch, mixed, order, clock, shares, *how, prod(batch.shape[1:]))
    return mixed


def _shape_of(height: int, width: int, channels: int = 1, blocks: int = 1) -> tuple:
    return source.struct("batch", "BatchShape", H=height, W=width, C=channels, blocks=blocks)


def _first_pass(a: Augment) -> tuple:
    colours = {"brightness": a.brightness, "contrast": a.contrast, "saturation": a.saturation}
    turn = {"flip_vertical": a.flip_vertical, "rotate": a.rotate / 180}
    return source.struct("augment", "FirstPass", **turn, **colours)


def _as_struct(a: Augment, key: int) -> tuple:
    flip = {False: "never", True: "random", "alternate": "alternate"}[a.flip]
    moves = {"shift": a.shift, "reflect": a.fill == "reflect", "cutout": a.cutout}
    return source.struct("batch", "Augment", key=key, flip=flip, **moves, crop=a.crop or 0.0)


def _on_device(data: DeviceArray | Streamed) -> tuple[DeviceArray, int]:
    """The array to read, and its rows if it is a ring, or else 0."""
    return (data.ring, len(data.ring)) if isinstance(data, Streamed) else (data, 0)
