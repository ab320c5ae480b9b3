"""`train.average`: a moving average of the weights, which is then the model that users see.

Each step moves the weights by a noisy gradient. Their average keeps the progress and loses much of
the noise. With the decay d, after step t:

    a ← d a + (1 − d) w          the model is a / (1 − dᵗ)

As in Adam, the division undoes the start at 0. Batch norm's statistics are averaged too.
"""

from cnnlab.backends.types import Array
from cnnlab.layers.base import walk
from cnnlab.model.core import ModelCore


class Average:
    """Between epochs the model holds the average, and the weights that training moves wait here."""

    def __init__(self, core: ModelCore, decay: float) -> None:
        self._core = core
        self._ops = core.ops
        self._decay = decay
        learning = (one for one in walk(core.network.layers) if getattr(one, "trainable", True))
        names = [p.name for layer in learning for p in layer.parameters if p.statistic]
        self._model = {"": core.parameters.weights}
        self._model |= {name: core.parameters.values[name].reshape(-1) for name in names}
        self._sums, self._waiting = (
            {name: self._ops.zeros(array.shape) for name, array in self._model.items()}
            for _ in range(2)
        )
        self.steps = 0
        self._version: int | None = None  # the model's, while it holds the average

    def add(self) -> None:
        """The backend's part of a step. The caller counts it in `steps`."""
        self._blend(self._sums, self._decay, self._model, 1 - self._decay)

    def put_in(self) -> None:
        if self._version is None and self.steps:
            self._blend(self._waiting, 0, self._model, 1)
            self._blend(self._model, 0, self._sums, 1 / (1 - self._decay**self.steps))
            self._version = self._core.version

    def take_out(self) -> None:
        """If the model has been given other weights meanwhile, it starts afresh from those."""
        if self._version == self._core.version:
            self._blend(self._model, 0, self._waiting, 1)
        elif self._version is not None:
            self._blend(self._sums, 0, self._model, 0)
            self.steps = 0
        self._version = None

    def resume(self, steps: int) -> None:
        """After `arrays` and the model have been filled from a checkpoint."""
        self.steps = steps
        self._version = self._core.version if steps else None

    def statistics(self) -> dict[str, Array]:
        return {f"average/{name}": array for name, array in self._sums.items() if name}

    def arrays(self) -> dict[str, Array]:
        """By their names in a checkpoint."""
        views = self._core.parameters.views
        return {
            f"{kind}/{name}": array
            for kind, arrays in (("average", self._sums), ("latest", self._waiting))
            for name, array in (views(arrays[""]) | arrays).items()
            if name
        }

    def _blend(
        self, targets: dict[str, Array], keep: float, sources: dict[str, Array], take: float
    ) -> None:
        for name, target in targets.items():
            self._ops.blend(target, keep, sources[name], take)
