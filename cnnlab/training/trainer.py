"""`Trainer`, as users call it. It checks what it is given, and loop.py does the work."""

from collections.abc import Mapping
from typing import Any, Literal, NoReturn

from numpy.typing import ArrayLike

from cnnlab.backends.augmentation import Augment
from cnnlab.config.schema import Training
from cnnlab.model import Model, core_of
from cnnlab.optim import Optimizer
from cnnlab.optim.schedules import Schedule
from cnnlab.support.errors import InputError
from cnnlab.support.options import Count, Flag, checked
from cnnlab.training.history import History
from cnnlab.training.loop import Loop
from cnnlab.training.progress import TuningProgress


class Trainer:
    """Trains a model in place. The keyword arguments are the config keys of the same names."""

    def __init__(
        self,
        model: Model,
        optimizer: Optimizer | str | Mapping[str, Any],
        batch_size: int | Literal["full"] = 128,
        shuffle: bool = True,
        *,
        schedule: Schedule | str | Mapping[str, Any] = "constant",
        augment: Augment | Mapping[str, Any] | None = None,
        accumulate: int = 1,
        clip_norm: float | None = None,
        tolerance: float | None = None,
        patience: int | None = None,
        drop_last: bool = False,
    ) -> None:
        self.model = model
        self._loop = Loop(
            core_of(model),
            checked("optimizer", Optimizer, optimizer),
            checked("schedule", Schedule, schedule),
            checked("augment", Augment, augment),
            Training(1, batch_size, accumulate, clip_norm, tolerance, patience, drop_last),
            checked("shuffle", Flag, shuffle),
        )
        self._loop.listeners.append(TuningProgress())

    @property
    def history(self) -> History:
        """A dict for every epoch so far."""
        return self._loop.history

    @history.setter
    def history(self, rows: History) -> None:
        self._loop.history = rows

    def fit(
        self,
        x: ArrayLike,
        y: ArrayLike,
        epochs: int = 1,
        validation: tuple[ArrayLike, ArrayLike] | None = None,
    ) -> History:
        """Trains for up to `epochs` more epochs, and returns the history: a dict for every epoch.

        The schedule spans all the epochs so far, those of earlier calls too.
        """
        core, epochs = self._loop.core, checked("epochs", Count, epochs)
        train, held_out = core.checked_samples(x, y), None
        self._loop.prepare_for(train.y, validation is not None)
        core.preprocessing.learn_range(train.x)
        if validation is not None:
            if not isinstance(validation, tuple | list) or len(validation) != 2:
                raise InputError("validation must be a pair of arrays: (x, y).")
            held_out = core.checked_samples(*validation, "validation")
        self._loop.run(train, epochs, held_out)
        return History(dict(row) for row in self.history)

    def __reduce__(self) -> NoReturn:
        raise InputError("a Trainer cannot be copied. Copy its model, or resume a run's folder.")
