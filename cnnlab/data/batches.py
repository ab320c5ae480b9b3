"""Samples in the backend's memory, and the batches drawn from them."""

import numpy as np

from cnnlab.backends.augmentation import NO_AUGMENT, Augment
from cnnlab.backends.base import Backend
from cnnlab.backends.types import Array, Clock
from cnnlab.data.dataset import Rows
from cnnlab.data.preprocessing import Preprocessing
from cnnlab.data.windows import RandomWindows
from cnnlab.support.randomness import stream_key


class Samples:
    """Images stay uint8 here. Only a batch is turned into floats, as it is drawn.

    With `streamed`, the samples of one step, the set stays on the host and is fetched step by step.
    """

    def __init__(
        self,
        ops: Backend,
        x: np.ndarray,
        y: np.ndarray | None,
        preprocessing: Preprocessing,
        augment: Augment | None = None,
        seed: int = 0,
        streamed: int | None = None,
    ) -> None:
        self.ops = ops
        self.count = len(x)
        self.streamed = streamed
        self.augment = augment or NO_AUGMENT
        self.key = stream_key(seed, "augment") if augment else 0
        self.shares = ops.upload(self.augment.mixing_table()) if self.augment.mixes else None
        self.size = x.shape[1:3]
        self.has_masks = y is not None and y.ndim == 3
        self._on_disk: list[Rows] = []  # what each step will read from there
        self._windows = x if isinstance(x, RandomWindows) else None
        self.x = self._place(x)
        self.y = None if y is None else self._place(y)
        self.scale, self.offset = (
            ops.upload(values.astype(ops.dtype)) for values in preprocessing.scale_and_offset(x)
        )
        self._host_order = np.arange(len(x), dtype=np.int32)
        self.order = ops.upload(self._host_order)

    def _place(self, values: np.ndarray) -> Array:
        values = Rows.if_on_disk(values)
        ops = self.ops
        placed = ops.stream(values, self.streamed) if self.streamed else ops.upload(values)
        if isinstance(values, Rows) and (self.streamed or placed is values):
            self._on_disk.append(values)
        return placed

    def refill(self, x: np.ndarray, preprocessing: Preprocessing) -> None:
        """Other inputs in the first rows of the same memory, where a GPU's graph will find them."""
        self.ops.write(self.x[: len(x)], x)
        scale, offset = preprocessing.scale_and_offset(x)
        self.ops.write(self.scale, scale)
        self.ops.write(self.offset, offset)

    def reorder(self, order: np.ndarray) -> None:
        self._host_order = order
        self.ops.write(self.order, order)

    def begin_epoch(self, epoch: int) -> None:
        if self._windows is not None:
            self._windows.draw(epoch)

    def fetch(self, position: int, count: int) -> None:
        """Makes sure that the backend has the `count` samples from that position in the order."""
        if self.streamed:
            rows = self._host_order[position : position + count]
            self.ops.fetch(self.x, rows, position)
            if self.y is not None:
                self.ops.fetch(self.y, rows, position)
        for values in self._on_disk:  # the disk reads the next step's while this one is computed
            values.ask_for(self._host_order[position + count : position + 2 * count])

    def inputs(self, count: int, clock: Clock) -> Array:
        """The `count` samples from the clock's position in the order."""
        x = self.ops.gather_inputs(
            self.x, self.order, count, clock, self.scale, self.offset, self.augment, self.key
        )
        return self._mixed(x, clock)

    def targets(self, count: int, clock: Clock, outputs: int) -> Array:
        """Labels can only be mixed as one-hot rows, of that many `outputs`."""
        if self.has_masks:
            y = self.ops.gather_masks(self.y, self.order, count, clock, self.augment, self.key)
        else:
            y = self.ops.gather_targets(self.y, self.order, count, clock)
            y = self.ops.target_values(y, outputs) if self.augment.mixes else y
        return self._mixed(y, clock)

    def _mixed(self, batch: Array, clock: Clock) -> Array:
        if self.shares is None:
            return batch
        height, width = self.size
        how = self.augment, self.key, self.shares, (height, width)
        return self.ops.mix(batch, self.order, clock, *how)
