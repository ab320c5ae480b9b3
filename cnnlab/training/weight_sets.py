"""The three sets of weights that training has, and which of them the model holds.

last      what the newest step left, and what the next one goes on from
average   with `train.average`, a moving average of those. Between steps it is the model.
best      the model after the epoch with the best validation loss, or other `train.monitor`

Each step moves the weights by a noisy gradient. Their average keeps the progress and loses much of
the noise. With the decay d, after step t:

    a ← d a + (1 − d) w          the model is a / (1 − dᵗ)

As in Adam, the division undoes the start at 0. Batch norm's statistics are averaged too.
"""

import math

import numpy as np

from cnnlab.backends.types import Array
from cnnlab.data.dataset import Dataset, Split
from cnnlab.layers.base import walk
from cnnlab.model.core import ModelCore
from cnnlab.training.history import Row, shortfall

Arrays = dict[str, Array]


class WeightSets:
    """The tags' thresholds suit only the weights that they were chosen for, and go with those."""

    def __init__(
        self, core: ModelCore, decay: float | None, keeps_best: bool, monitor: str
    ) -> None:
        self._core = core
        self._version = core.version  # another means that someone else has changed the weights

        self.decay = decay
        self.averaged_steps = 0
        self._moving = _moving_arrays(core) if decay is not None else {}
        self._sums = {name: core.ops.zeros(one.shape) for name, one in self._moving.items()}
        self._last = {name: core.ops.zeros(one.shape) for name, one in self._moving.items()}
        self._holds_average = False  # and the last weights wait in `_last`

        self.keeps_best = keeps_best
        self.best: dict[str, np.ndarray] | None = None
        self.best_thresholds: list[float] | None = None
        self.monitor = monitor
        self.best_epoch: int | None = None
        self.forgotten_epochs = 0
        self.fresh_start = 0  # the epochs before it do not count against patience
        self._least_shortfall = math.inf
        self._training: object = None
        self._validation: object = None
        self._replaced: dict[str, np.ndarray] | None = None  # by the best, while the model has that

    # ---- Which set the model holds ----

    def use_last(self) -> None:
        """Before steps. If the model has been given other weights, they start a new average."""
        if self._version == self._core.version:
            if self._replaced:
                self._core.load_weights(self._replaced)
            if self._holds_average:
                self._blend(self._moving, 0, self._last, 1)
        elif self.averaged_steps:
            self._blend(self._sums, 0, self._moving, 0)
            self.averaged_steps = 0
        self._replaced = None
        self._holds_average = False
        self._core.preprocessing.thresholds = None
        self._core.version += 1
        self._version = self._core.version

    def use_average(self) -> None:
        """After steps."""
        self._version = self._core.version
        if self.decay is not None and self.averaged_steps and not self._holds_average:
            self._blend(self._last, 0, self._moving, 1)
            self._blend(self._moving, 0, self._sums, 1 / (1 - self.decay**self.averaged_steps))
            self._holds_average = True

    def use_best(self) -> None:
        if self.best and not self._replaced:
            self._replaced = self._core.weights()
            self._core.load_weights(self.best)
            self._core.preprocessing.thresholds = self.best_thresholds
            self._version = self._core.version

    # ---- The average ----

    def add_to_average(self) -> None:
        """The backend's part of a step. The caller counts it in `averaged_steps`."""
        if self.decay is not None:
            self._blend(self._sums, self.decay, self._moving, 1 - self.decay)

    def averaged_statistics(self) -> Arrays:
        return {f"average/{name}": array for name, array in self._sums.items() if name}

    def _blend(self, targets: Arrays, keep: float, sources: Arrays, take: float) -> None:
        for name, target in targets.items():
            self._core.ops.blend(target, keep, sources[name], take)

    # ---- The best ----

    def watch(self, train: Split, validation: Split | None, epochs: int) -> None:
        """Scores on other samples cannot be compared, so then it forgets the `epochs` so far.

        With other training samples or weights the best still stands, but they get time to beat it.
        """
        training = Dataset(train, None).fingerprints()
        if self._training not in (None, training) or self._version != self._core.version:
            self.fresh_start = epochs
        self._training = training
        samples = Dataset(validation, None).fingerprints() if validation else "none"
        if self._validation not in (None, samples):
            self.forgotten_epochs = epochs
            self.best = None
            self.best_epoch = None
            self._least_shortfall = math.inf
        self._validation = samples

    def consider(self, row: Row) -> None:
        """The model holds the weights that were scored in this row."""
        if self._is_new_best(row) and self.keeps_best:
            self.best = self._core.weights()
            self.best_thresholds = self._core.preprocessing.thresholds

    def _is_new_best(self, row: Row) -> bool:
        is_best = shortfall(row, self.monitor) < self._least_shortfall
        if is_best:
            self._least_shortfall = shortfall(row, self.monitor)
            self.best_epoch = row["epoch"]
        return is_best

    # ---- In a checkpoint ----

    def arrays(self) -> Arrays:
        """Beside the model's own, by their names there. The best has a file to itself."""
        named: Arrays = {}
        for kind, arrays in (("average", self._sums), ("latest", self._last)):
            for name, array in arrays.items():
                parts = {name: array} if name else self._core.parameters.views(array)
                named |= {f"{kind}/{part}": values for part, values in parts.items()}
        return named

    def resume(self, averaged_steps: int, history: list[Row]) -> None:
        """After `arrays` and the model have been filled."""
        self.averaged_steps = averaged_steps
        self._holds_average = self.decay is not None and averaged_steps > 0
        for row in history:
            self._is_new_best(row)


def _moving_arrays(core: ModelCore) -> Arrays:
    """All that steps change: the trainable weights as one array, named "", and each statistic."""
    learning = (one for one in walk(core.network.layers) if getattr(one, "trainable", True))
    names = [p.name for layer in learning for p in layer.parameters if p.statistic]
    statistics = {name: core.parameters.values[name].reshape(-1) for name in names}
    return {"": core.parameters.weights, **statistics}
