"""Batches, gathered and augmented from a data set in the GPU's memory (batch.cu and augment.cu)."""

from math import prod

import numpy as np

from cnnlab.backends.augmentation import NO_AUGMENT, Augment
from cnnlab.backends.cuda.runtime import source
from cnnlab.backends.cuda.runtime.device import DeviceArray, Grid
from cnnlab.backends.cuda.runtime.gpu import BLOCK, WARP, Gpu, ceil_div, per_value
from cnnlab.backends.cuda.runtime.precision import Constants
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


def stream(gpu: Gpu, values: np.ndarray, rows: int) -> DeviceArray | Streamed:
    """An array no larger than its ring would be is simply uploaded. A stand-in may change."""
    is_small = isinstance(values, np.ndarray) and len(values) <= 2 * rows
    return gpu.upload(values) if is_small else Streamed(gpu, values, rows)


def fetch(gpu: Gpu, streamed: DeviceArray | Streamed, rows: np.ndarray, position: int) -> None:
    if isinstance(streamed, Streamed):
        streamed.fetch(rows, position)


# ---- Gathering, augmenting and mixing ----

STRIP = 4  # cells that a thread takes, as in batch.cu
TILE = 32  # pixels down and across that a block takes, as in augment.cu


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
        inputs = _after_first_pass(
            gpu, inputs, ring, order, count, clock, scale, offset, augment, key
        )
        ring = count
    kernel = "batch.gather_bytes" if inputs.dtype == np.uint8 else "batch.gather_floats"
    gpu.launch(kernel, grid, inputs, ring, order, clock, scale, offset, batch, shape, how)
    return batch


def _after_first_pass(
    gpu: Gpu,
    inputs: DeviceArray,
    ring: int,
    order: DeviceArray,
    count: int,
    clock: DeviceArray,
    scale: DeviceArray,
    offset: DeviceArray,
    augment: Augment,
    key: int,
) -> DeviceArray:
    """The batch's images as floats with their new colours, flipped vertically and rotated."""
    height, width, channels = inputs.shape[1:]
    pixels = "bytes" if inputs.dtype == np.uint8 else "floats"
    summing = _across_samples(count, height * width)
    shape = _shape_of(height, width, channels, blocks=summing.blocks[1])
    samples = inputs, ring, order, clock
    greys = None
    if augment.contrast:
        greys = gpu.empty(summing.blocks[:2])
        gpu.launch(f"augment.greys_of_{pixels}", summing, *samples, greys, shape)
    changed = gpu.empty((count, *inputs.shape[1:]))
    gpu.launch(
        f"augment.first_pass_of_{pixels}",
        _over_tiles(count, height, width),
        *(*samples, greys, scale, offset, changed),
        *(shape, _as_struct(augment, key), _first_pass(augment)),
        constants=_rotating(augment),
    )
    return changed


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
    grid = _over_tiles(*batch.shape)
    how = _shape_of(*masks.shape[1:]), _as_struct(augment, key), _first_pass(augment)
    arrays = masks, ring, order, clock, batch
    crop = bool(augment.crop), augment.crop or 0.0
    gpu.launch("augment.gather_masks", grid, *arrays, *how, *crop, constants=_rotating(augment))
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
    grid = _across_samples(len(batch), prod(batch.shape[1:]))
    kernel = {4: "augment.mix_images", 3: "augment.mix_masks", 2: "augment.mix_values"}[batch.ndim]
    mixing = "cutmix" if augment.cutmix else "mixup"
    if augment.cutmix and augment.mixup:
        mixing = "either"
    how = _shape_of(*size, batch.shape[-1]), _as_struct(augment, key), mixing
    gpu.launch(kernel, grid, batch, mixed, order, clock, shares, *how, prod(batch.shape[1:]))
    return mixed


def _over_tiles(count: int, height: int, width: int) -> Grid:
    """A block for each tile of each sample."""
    return Grid((count, ceil_div(height, TILE), ceil_div(width, TILE)), (BLOCK, 1, 1))


def _across_samples(count: int, each: int) -> Grid:
    """Up to BLOCK blocks take turns at a sample's values, with 8 or more for a thread."""
    return Grid((count, min(ceil_div(each, 8 * BLOCK), BLOCK), 1), (BLOCK, 1, 1))


def _rotating(a: Augment) -> Constants:
    return (("ROTATING", 1),) if a.rotate else ()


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
