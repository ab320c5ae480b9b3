"""`keep_best`: a Trainer's `fit` ends with the weights of the lowest validation loss."""

import math

import numpy as np

from cnnlab.data.dataset import Dataset, Split
from cnnlab.model.core import ModelCore
from cnnlab.training.history import Row
from cnnlab.training.listener import Listener


class KeepBest(Listener):
    """Further training goes on from the last weights, to which the optimizer's averages belong."""

    def __init__(self, core: ModelCore) -> None:
        self._core = core
        self._lowest = math.inf
        self._samples: dict[str, str] | None = None
        self._best: dict[str, np.ndarray] = {}
        self._last: dict[str, np.ndarray] = {}  # while the model has the best in their place

    def watch(self, validation: Split | None) -> None:
        """Losses on other samples cannot be compared, so with those it starts again."""
        samples = validation and Dataset(validation, None).fingerprints()
        if samples != self._samples:
            self._samples = samples
            self._lowest = math.inf
            self._best = {}

    def epoch_ends(self, row: Row) -> None:
        if row["validation_loss"] < self._lowest:
            self._lowest, self._best = row["validation_loss"], self._core.weights()

    def put_best(self) -> None:
        if self._best:
            self._last = self._core.weights()
            self._core.load_weights(self._best)

    def put_last(self) -> None:
        """Unless the user has loaded other weights meanwhile."""
        last = self._last
        self._last = {}
        if last and all(np.array_equal(t, self._best[n]) for n, t in self._core.weights().items()):
            self._core.load_weights(last)
