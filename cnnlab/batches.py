"""Samples in the backend's memory, and the batches drawn from them."""

import numpy as np

from cnnlab.backends.base import Array, Augmentation, Backend, Clock
from cnnlab.preprocessing import Preprocessing


class Samples:
    """Images stay uint8 here. Only a batch is turned into floats, as it is drawn."""

    def __init__(
        self,
        ops: Backend,
        x: np.ndarray,
        y: np.ndarray | None,
        preprocessing: Preprocessing,
        augmentation: Augmentation | None = None,
    ) -> None:
        self.ops, self.count, self.augmentation = ops, len(x), augmentation
        self.x = ops.upload(x)
        self.y = None if y is None else ops.upload(y)
        self.scale, self.offset = (
            ops.upload(values.astype(ops.dtype)) for values in preprocessing.scale_and_offset(x)
        )
        self.order = ops.upload(np.arange(len(x), dtype=np.int32))

    def reorder(self, order: np.ndarray) -> None:
        self.ops.write(self.order, order)

    def inputs(self, count: int, clock: Clock) -> Array:
        """The `count` samples from the clock's position in the order."""
        return self.ops.gather_inputs(
            self.x, self.order, count, clock, self.scale, self.offset, self.augmentation
        )

    def targets(self, count: int, clock: Clock) -> Array:
        return self.ops.gather_targets(self.y, self.order, count, clock)
