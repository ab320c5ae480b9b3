"""`Trainer`, as users call it. It checks what it is given, and training/ does the work."""

import math
from collections.abc import Iterable, Mapping
from copy import deepcopy
from numbers import Real
from typing import Any, Literal, NoReturn

from numpy.typing import ArrayLike

from cnnlab.api.history import History, RateSearch
from cnnlab.api.model import Model, core_of
from cnnlab.backends.augmentation import Augment
from cnnlab.config.schema import Training
from cnnlab.data import windows
from cnnlab.data.dataset import Dataset, Split
from cnnlab.data.holdout import hold_out, with_fair_validation
from cnnlab.losses.base import parts_of
from cnnlab.model.core import ModelCore
from cnnlab.optim import Optimizer
from cnnlab.optim.schedules import Constant, Schedule
from cnnlab.support.errors import InputError, RunError
from cnnlab.support.log import is_watched
from cnnlab.support.options import Count, Flag, NonNegative, Share, checked
from cnnlab.tasks.scores import Monitor
from cnnlab.training import rate_search
from cnnlab.training.callbacks import AnyCallback, as_callbacks
from cnnlab.training.history import watched
from cnnlab.training.loop import Loop
from cnnlab.training.progress import TuningProgress, progress_of


class Trainer:
    """Trains a model in place. Most keyword arguments are the config keys of the same names.

    trainer = cnnlab.Trainer(model, "adam", schedule="cosine", total_epochs=10, keep_best=True)
    history = trainer.fit(x, y, epochs=10, validation=0.1)

    total_epochs   what the schedule spans, however many calls of `fit` they take; else each call
    monitor        the validation "loss", or a score: it drives `keep_best`, `patience` and plateau
    keep_best      `fit` ends with the best epoch's weights; `patience` or a `monitor` implies it
    average        the model is a moving average of the weights, with this decay
    progress       a line for each epoch, or a notebook's live display; by default only if watched
    """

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
        total_epochs: int | None = None,
        keep_best: bool | None = None,
        average: float | None = None,
        progress: bool | None = None,
        monitor: Monitor = "loss",
    ) -> None:
        if not isinstance(model, Model):
            raise InputError("model must be a cnnlab.Model.")
        self.model = model
        steps = batch_size, accumulate, clip_norm, tolerance, patience, drop_last, average
        wants_best = patience is not None or monitor != "loss"
        self._loop = Loop(
            core_of(model),
            checked("optimizer", Optimizer, optimizer),
            checked("schedule", Schedule, schedule),
            checked("augment", Augment, augment),
            Training(1, *steps, monitor),
            checked("shuffle", Flag, shuffle),
            wants_best if keep_best is None else checked("keep_best", Flag, keep_best),
        )
        self._loop.total_epochs = checked("total_epochs", Count | None, total_epochs)
        self._progress = checked("progress", Flag | None, progress)
        _warn_of_second_softmax(core_of(model))
        how = core_of(model).preprocessing
        self._learns_range = how.input_range is None and how.pixels is None

    @property
    def history(self) -> History:
        """A dict for every epoch so far."""
        return History(self._loop.history)

    @history.setter
    def history(self, rows: History) -> None:
        self._loop.history = History(rows)

    @property
    def steps(self) -> int:
        """The updates so far."""
        return self._loop.steps_done

    @property
    def loss(self) -> float | None:
        """The mean loss of the current epoch so far. Reading it makes a GPU's host wait."""
        meter = self._loop.step.meter
        return meter.read()[0] if meter.samples else None

    def fit(
        self,
        x: ArrayLike,
        y: ArrayLike,
        epochs: int = 1,
        validation: tuple[ArrayLike, ArrayLike] | float | None = None,
        *,
        callbacks: Iterable[AnyCallback] = (),
    ) -> History:
        """Trains for up to `epochs` more epochs, and returns the history: a dict for every epoch.

        history = trainer.fit(x, y, epochs=5, validation=0.1, callbacks=[log])

        `validation` is a pair (x, y), or the share of the samples to hold out. A callback is a
        `cnnlab.Callback`, or a function of (trainer, row) that is called after each epoch.
        """
        loop = self._loop
        loop.require_idle()
        epochs = checked("epochs", Count, epochs)
        self._check_length(epochs)
        train, held_out = self._samples(x, y, validation)
        everyone = as_callbacks(callbacks)
        if self._progress or (self._progress is None and is_watched()):
            last = loop.total_epochs or len(loop.history) + epochs
            everyone.append(progress_of(loop, last))
        elif self._progress is None:
            everyone.append(TuningProgress())
        loop.run(train, epochs, held_out, everyone, self)
        return History(dict(row) for row in loop.history)

    def step(self, x: ArrayLike, y: ArrayLike, *, lr: float | None = None) -> float:
        """One whole training step on this batch, for a loop of your own. It returns the loss.

        for start in range(0, len(x), 32):
            loss = trainer.step(x[start : start + 32], y[start : start + 32])

        The rate is `lr`, or else the optimizer's. A schedule needs epochs, so with one, give `lr`.
        """
        loop = self._loop
        lr = checked("lr", NonNegative | None, lr)
        loop.require_idle()
        if lr is None and loop.schedule != Constant():
            raise InputError(
                f"step cannot follow the {loop.schedule.kind} schedule, as it knows no epochs. "
                "Give it lr, or make a Trainer without a schedule."
            )
        if self._learns_range:  # the first batch may have been a quiet one
            loop.core.preprocessing.widen_range(loop.core.as_inputs(x))
        batch = loop.core.checked_samples(loop.core.as_inputs(x), y)  # a step draws no tiles
        weights = [getattr(part, "class_weights", None) for part in parts_of(loop.core.loss)]
        if any(str(some) == "balanced" for some in weights):
            raise InputError("one batch cannot balance the classes. List the class_weights.")
        loss = loop.single_step(batch, lr)
        if not math.isfinite(loss):
            raise RunError(
                f"the loss became NaN or infinite at step {self.steps}. "
                "Train a new model, with a lower lr."
            )
        return loss

    def find_lr(self, x: ArrayLike, y: ArrayLike) -> RateSearch:
        """Trains a copy of the model for up to 120 steps, at ever higher rates.

        search = trainer.find_lr(x, y)
        search.suggestion, search.plot()
        """
        samples = self._loop.core.checked_samples(x, y)
        trial = self._loop.like_it(core_of(deepcopy(self.model)))
        trial.core.fit_to_targets(samples.y)
        samples = windows.for_scoring(samples, trial.core.preprocessing.images)
        size = trial.step_size(len(samples.y))
        return RateSearch(*rate_search.search(trial.single_step, samples, size, trial.core.seed))

    def stop(self) -> None:
        """For a callback: `fit` ends now. An epoch that is under way still gets its row."""
        self._loop.stopping = True

    def __reduce__(self) -> NoReturn:
        raise InputError("a Trainer cannot be copied. Copy its model, or resume a run's folder.")

    def _check_length(self, epochs: int) -> None:
        loop = self._loop
        done = len(loop.history)
        if loop.total_epochs and done + epochs > loop.total_epochs:
            raise InputError(
                f"{done} epochs are done, and {epochs} more would pass total_epochs="
                f"{loop.total_epochs}. Ask for fewer, or make a new Trainer."
            )

    def _samples(self, x: ArrayLike, y: ArrayLike, validation: Any) -> tuple[Split, Split | None]:
        core = self._loop.core
        held_out = None
        train = core.checked_samples(x, y)
        if isinstance(validation, Real):
            share = checked("validation", Share, validation)
            if share:
                are_classes = core.task_for(train.y).has_labels
                train, held_out = hold_out(
                    train, share, core.split_seed, are_classes, core.split_rule
                )
            validation = None
        elif not (
            validation is None or (isinstance(validation, tuple | list) and len(validation) == 2)
        ):
            raise InputError("validation must be a pair of arrays, (x, y), or a share such as 0.1.")
        validating = validation is not None or held_out is not None
        if self._loop.weights.keeps_best and not validating:
            problem = f"keep_best and patience watch the {watched(self._loop.weights.monitor)}"
            raise InputError(f"{problem}, so give fit a validation.")
        self._loop.prepare_for(train, validating)
        core.preprocessing.learn_range(train.x)
        if validation is not None:
            held_out = core.checked_samples(validation[0], validation[1], "validation")
            held_out = self._without_copies(train, held_out)
        self._loop.check_validation(held_out)
        return train, held_out

    def _without_copies(self, train: Split, validation: Split) -> Split:
        """A pair that holds nothing but training samples was given on purpose, and stays whole."""
        fair = with_fair_validation(Dataset(train, None, validation))
        if fair.validation is None:
            return validation
        self._loop.core.warn_once("copies", "".join(fair.notes))
        return fair.validation


def _warn_of_second_softmax(core: ModelCore) -> None:
    """The loss takes the place of a built-in softmax or sigmoid, but not of a user's own."""
    last = core.network.layers[-1]
    final = core.loss.final
    if final and not last.built_in and final in last.kind and "log" not in last.kind:
        problem = f"{core.loss.kind} applies a {final} itself, so {last.name} would be a second."
        core.warn_once("twice", f"{problem} Leave it out, or use a loss of your own.")


def loop_of(trainer: Trainer) -> Loop:
    """For cnnlab's own code. A trainer shows its users only what will stay in later releases."""
    return trainer._loop  # noqa: SLF001
