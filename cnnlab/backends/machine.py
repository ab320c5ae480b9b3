"""Where a backend's arrays live, and how batches get there. The conventions stand in base.py."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from cnnlab.backends.augmentation import Augment
from cnnlab.backends.geometry import Pair
from cnnlab.backends.types import (
    Array,
    Clock,
    Replay,
    Shape,
    Tick,
    Tuning,
)
from cnnlab.support.cluster import Cluster


class Machine(ABC):
    """The hardware and its memory."""

    name: str  # "numpy" or "cuda"
    precision: str  # the one in use, such as "fp32"; never "mixed"
    dtype: np.dtype  # of parameters, their gradients, statistics and targets

    # How many values of a large set to upload at once for inference. Each upload makes a GPU wait.
    slab_values = 1 << 25

    @abstractmethod
    def describe(self) -> str:
        """The hardware in a few words, such as "2 threads" or the GPU's name."""

    @abstractmethod
    def memory_limit(self) -> int | None:
        """The bytes that arrays could take up, or None if the system does not say."""

    def working(self) -> AbstractContextManager[object]:
        """Surrounds a run of ops, for a backend that has something to set up and restore."""
        return nullcontext()

    def release(self) -> None:
        """Gives back any memory that it keeps ready for more work of the same kind."""
        return

    @abstractmethod
    def zeros(self, shape: Shape, dtype: DTypeLike | None = None) -> Array:
        """A new array, of `self.dtype` by default."""

    @abstractmethod
    def upload(self, values: np.ndarray) -> Array:
        """The values, with their dtype, for ops to read. It may share their memory."""

    @abstractmethod
    def download(self, array: Array) -> np.ndarray:
        """A copy as a NumPy array, once all earlier ops have finished."""

    @abstractmethod
    def write(self, array: Array, values: np.ndarray) -> None:
        """Overwrites `array` with values of the same shape, cast to its dtype."""

    @abstractmethod
    def clock(self, tick: Tick) -> Clock:
        """Puts `tick` where ops can read it. It holds until the next call."""

    def advance(self, clock: Clock, samples: int) -> Clock:
        """Moves the clock's position on. Only the clock that is returned holds."""
        return clock._replace(position=clock.position + samples)

    def all_finite(self, arrays: Sequence[Array]) -> bool:
        """Whether these arrays of `self.dtype` hold no NaN and no infinity."""
        return all(np.isfinite(self.download(array)).all() for array in arrays)

    def replayer(self) -> Replay:
        """A way to repeat work. A backend may record the ops of one call, and replay them.

        So work with the same key must ask for the same ops on the same arrays, and must not
        upload, download or write. Its Python code may run any number of times, or not at all.
        """
        return lambda key, work: work()

    def tune(self, work: Callable[[], None], tuning: Tuning) -> dict[str, str]:
        """Chooses how to compute the convolutions of `work`, which has no effect here.

        It returns the choices, in the form that `tuning.known` takes.
        """
        return {}

    def connect(self, cluster: Cluster) -> Callable[[Array], None]:
        """A function that replaces a flat array by its sum over the ranks. All must ask at once."""
        return cluster.add_up

    # ---- For a user's own layer or loss ----

    @property
    def xp(self) -> Any:
        """NumPy, or a library like it whose arrays are in this backend's memory."""
        return np

    def placeholder(self, shape: Shape) -> Array | None:
        """While the backend only notes which ops are asked for, this stands for its result."""
        return None

    def to_xp(self, array: Array) -> Any:
        """As an `xp` array of `self.dtype`. It shares the memory of one that has that type."""
        return array

    def from_xp(self, values: Any) -> Array:
        """Any `xp` array, as activations for the ops."""
        return np.require(values, self.dtype, ["C_CONTIGUOUS", "ALIGNED", "ENSUREARRAY"])

    def running_layer(self, name: str) -> AbstractContextManager[object]:
        """Surrounds the layer's own code, so that a backend can explain the errors it causes."""
        return nullcontext()


class BatchOps(Machine):
    """Gathers each batch from a data set in the machine's memory, and augments it."""

    def stream(self, values: np.ndarray, rows: int) -> Array:
        """Like `upload`, but only to gather from. It may hold just a few times `rows` rows."""
        return self.upload(values)

    def fetch(self, streamed: Array, rows: np.ndarray, position: int) -> None:
        """Brings in the next rows to gather: those in the order from `position` on.

        `position` is a multiple of the rows that `stream` was given.
        """
        return  # the default `stream` has uploaded them all

    @abstractmethod
    def gather_inputs(
        self,
        inputs: Array,
        order: Array,
        count: int,
        clock: Clock,
        scale: Array,
        offset: Array,
        augment: Augment | None,
        key: int = 0,
    ) -> Array:
        """inputs[order[position : position + count]] · scale + offset, augmented with that `key`.

        `inputs` is uint8 or `self.dtype`, images or vectors, and may exceed 2³¹ values. `order`
        is int32. `scale` and `offset` have a value for each index of the last axis.
        """

    @abstractmethod
    def gather_targets(self, targets: Array, order: Array, count: int, clock: Clock) -> Array:
        """targets[order[position : position + count]]: int32 labels (N,) or values (N, …)."""

    @abstractmethod
    def gather_masks(
        self, masks: Array, order: Array, count: int, clock: Clock, augment: Augment, key: int
    ) -> Array:
        """The same for uint8 masks (N, H, W), which move as `gather_inputs` moves their images."""

    @abstractmethod
    def mix(
        self,
        batch: Array,
        order: Array,
        clock: Clock,
        augment: Augment,
        key: int,
        shares: Array,
        size: Pair,
    ) -> Array:
        """Mixup and cutmix for a gathered batch of images, masks or target values (N, K).

        `shares` are those of `augment.mixing_table()`, and `size` is the images'.
        """
