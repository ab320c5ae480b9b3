"""Batches that a user hands over one at a time, in a loop of their own."""

import numpy as np

from cnnlab.backends.augmentation import Augment
from cnnlab.backends.types import Tick
from cnnlab.data.batches import Samples
from cnnlab.data.dataset import Split
from cnnlab.model.core import ModelCore

MOST_SHAPES = 4  # of batches whose memory is kept
EPOCH_SAMPLES = 1 << 20


class Feeder:
    """Copies each batch into the same memory, so that a GPU can replay its step as a graph.

    Dropout draws its masks from the epoch and from a sample's position in it. So the batches are
    numbered as one long epoch, and get the masks that an unshuffled `fit` would give them.
    """

    def __init__(self, core: ModelCore, augment: Augment) -> None:
        self._core = core
        self._augment = augment
        self._held: dict[object, Samples] = {}
        self._seen = 0

    def is_new(self, batch: Split) -> bool:
        return _shape_of(batch) not in self._held

    def feed(self, batch: Split, step: int, lr: float) -> tuple[Samples, Tick]:
        x, y = batch
        core = self._core
        count = len(batch.y)
        if self.is_new(batch):
            if len(self._held) == MOST_SHAPES:
                del self._held[next(iter(self._held))]
            blank = np.zeros(x.shape, x.dtype), np.zeros_like(y)
            samples = Samples(core.ops, *blank, core.preprocessing, self._augment, core.seed)
            samples.order = core.ops.zeros((EPOCH_SAMPLES + count,), np.int32)
            self._held[_shape_of(batch)] = samples
        samples = self._held[_shape_of(batch)]
        # Augmentation draws from the epoch and the sample's row, and the rows here never change.
        epoch, position = (step, 0) if self._augment else divmod(self._seen, EPOCH_SAMPLES)
        self._seen += count
        core.ops.write(samples.x, np.asarray(x))
        core.ops.write(samples.y, y)
        core.ops.write(samples.order[position : position + count], np.arange(count, dtype=np.int32))
        return samples, Tick(step, epoch, position, lr)


def _shape_of(batch: Split) -> object:
    return batch.x.shape, batch.x.dtype, batch.y.shape, batch.y.dtype
