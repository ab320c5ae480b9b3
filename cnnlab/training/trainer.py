"""The training loop: epochs of steps, validation, and when to stop."""

import math
import time
from collections.abc import Mapping
from typing import Any, Literal, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from cnnlab.backends.base import Tick
from cnnlab.config.schema import Training
from cnnlab.data.augment import Augment
from cnnlab.data.batches import Samples
from cnnlab.data.dataset import Split
from cnnlab.losses import Tally
from cnnlab.model import Model, memory
from cnnlab.model.targets import has_accuracy
from cnnlab.optim import Optimizer
from cnnlab.optim.schedules import Schedule
from cnnlab.support.cluster import Cluster
from cnnlab.support.errors import InputError, OptionError, RunError
from cnnlab.support.options import Count, Flag, checked
from cnnlab.support.randomness import permutation, stream_key
from cnnlab.training.history import History, Row, Unfinished, reason_to_stop
from cnnlab.training.step import Step
from cnnlab.training.validation import validate
from cnnlab.training.whitening import whiten

REPORT_SECONDS = 0.2  # reading the score makes a GPU's host wait, so it happens only this often


class Listener:
    """Progress bars and checkpoints follow the loop through these."""

    def epoch_begins(self, epoch: int, samples: int) -> None:
        """`epoch` counts from 1."""

    def progressed(self, samples: int, loss: float, accuracy: float | None) -> None:
        """The epoch's figures so far."""

    def wants_pause(self) -> bool:
        """Asked after each step. If any listener on any rank says yes, all hear `paused`."""
        return False

    def paused(self) -> None:
        """The trainer stands between two steps, and can be saved."""

    def epoch_ends(self, row: Row) -> None:
        """The row is in the history already."""

    def close(self) -> None:
        """The run is over, finished or not."""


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
        self.history = History()
        self._optimizer: Optimizer = checked("optimizer", Optimizer, optimizer)
        self._schedule: Schedule = checked("schedule", Schedule, schedule)
        self._augment: Augment = checked("augment", Augment, augment)
        self._shuffle = checked("shuffle", Flag, shuffle)
        self._training = Training(
            1, batch_size, accumulate, clip_norm, tolerance, patience, drop_last
        )
        self._step = Step(model, self._optimizer, self._training)
        self._steps_done = 0
        self._unfinished: Unfinished | None = None  # during a pause, or after resuming from one
        self._cluster = Cluster()
        self._reported = time.perf_counter()
        self._fingerprints: dict[str, str] = {}  # of a run's data, for its checkpoints
        self._listeners: list[Listener] = []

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
        last = len(self.history) + checked("epochs", Count, epochs)
        model = self.model
        x, y = model._samples(x, y)
        self._prepare_for(y, validation is not None)
        model._preprocessing.learn_range(x)
        held_out = None
        if validation is not None:
            if not isinstance(validation, tuple | list) or len(validation) != 2:
                raise InputError("validation must be a pair of arrays: (x, y).")
            held_out = Split(*model._samples(*validation, "validation"))
        augmentation = self._augment.plan(model.input_shape, model._seed)
        whiten(model, x)

        with model._working():
            streamed = self._streamed(x, y)
            samples = Samples(model._ops, x, y, model._preprocessing, augmentation, streamed)
            while len(self.history) < last:
                row = self._epoch(samples, last, has_accuracy(y, model._loss))
                self._step.adopt_statistics()
                if held_out is not None:
                    row |= validate(model, held_out, self._cluster)
                self._check_finite(row)
                self.history.append(row)
                for listener in self._listeners:
                    listener.epoch_ends(row)
                if self._reason_to_stop():
                    break
        return History(dict(row) for row in self.history)

    def __reduce__(self) -> NoReturn:
        raise InputError("a Trainer cannot be copied. Copy its model, or resume a run's folder.")

    def _epoch(self, samples: Samples, epochs: int, classifying: bool) -> Row:
        """Runs an epoch, or what is left of one."""
        epoch, batch_size = len(self.history), self._batch_size(samples.count)
        used = samples.count - (samples.count % batch_size if self._training.drop_last else 0)
        positions = range(0, used, batch_size * self._training.accumulate)
        before, self._unfinished = self._unfinished or Unfinished(), None

        def rate(step: int) -> float:
            done = epoch * len(positions) + step
            return self._optimizer.lr * self._schedule.at(done, len(positions), epochs)

        for listener in self._listeners:
            listener.epoch_begins(epoch + 1, used)
        began = time.perf_counter() - before.seconds
        if self._shuffle:
            key = stream_key(self.model._seed, f"shuffle {epoch}")
            samples.reorder(permutation(key, samples.count))
        own_totals = before.totals[self._cluster.rank :: self._cluster.size]
        self._step.tally.reset(min(before.steps * positions.step, used), own_totals)

        for step, position in enumerate(positions[before.steps :], start=before.steps):
            self._steps_done += 1
            tick = Tick(self._steps_done, epoch, position, rate(step))
            self._step.run(samples, tick, min(positions.step, used - position), batch_size)
            self._between_steps(step + 1, began, classifying)

        loss, accuracy, _ = self._report(classifying)
        seconds = time.perf_counter() - began
        return {
            "epoch": epoch + 1,
            "loss": loss,
            "accuracy": accuracy,
            "lr": rate(len(positions) - 1),
            "seconds": seconds,
            "images_per_second": used / seconds,
        }

    def _between_steps(self, steps: int, began: float, classifying: bool) -> None:
        """Reports and pauses when it is time. Ranks have different clocks, so they take a vote."""
        report = time.perf_counter() - self._reported > REPORT_SECONDS
        pause = any(listener.wants_pause() for listener in self._listeners)
        report, pause = map(any, zip(*self._cluster.gather((report, pause)), strict=True))
        if report or pause:
            _, _, totals = self._report(classifying)
        if pause:
            self._check_finite({})
            self._unfinished = Unfinished(steps, time.perf_counter() - began, totals)
            for listener in self._listeners:
                listener.paused()
            self._unfinished = None

    def _report(self, classifying: bool) -> tuple[float, float | None, list[list[float]]]:
        """The epoch's loss and accuracy so far, and each rank's totals."""
        tally = self._step.tally
        totals = self._cluster.gather(tally.download())
        loss, right, bad_step = tally.read(totals)
        if bad_step:
            with self._cluster.all_or_none():
                raise self._diverged("the loss", bad_step)
        accuracy = right if classifying else None
        for listener in self._listeners:
            listener.progressed(tally.samples, loss, accuracy)
        self._reported = time.perf_counter()
        return loss, accuracy, totals

    def _check_finite(self, row: Row) -> None:
        """The last update comes after the last loss, so it needs a check of its own."""
        ops, parameters = self.model._ops, self.model._parameters
        with self._cluster.all_or_none():
            if not ops.all_finite([parameters.weights, *parameters.fixed.values()]):
                raise self._diverged("a weight", self._steps_done)
            if not math.isfinite(row.get("validation_loss", 0)):
                raise self._diverged("the validation loss", self._steps_done)

    def _diverged(self, what: str, step: int) -> RunError:
        return RunError(
            f"{what} became NaN or infinite at step {step}, in epoch {len(self.history) + 1}. "
            "Lower the learning rate, add a warm-up, or set train.clip_norm."
        )

    def _batch_size(self, samples: int) -> int:
        size = self._training.batch_size
        return samples if size == "full" else min(size, samples)

    def _own_batch_size(self, samples: int) -> int:
        return len(self._cluster.share(self._batch_size(samples), rank=0))

    def _prepare_for(self, y: np.ndarray, validating: bool) -> None:
        """Fits the loss to the training targets, and refuses settings that cannot work."""
        model, samples = self.model, len(y)
        loss = model._loss.fitted(y, math.prod(model._network.output_shape))
        if loss is not model._loss:
            model._loss, self._step.tally = loss, Tally(loss, model._ops)
        if self._training.patience is not None and not validating:
            problem = "it watches the validation loss, but there is no validation set."
            raise OptionError(problem, "train", "patience")
        own = self._own_batch_size(samples)
        self.model._require_batch(own, "train", "batch_size", extra_copies=self._extra_copies())

    def _extra_copies(self) -> int:
        """The buffers as large as the weights that a step needs, beside their gradients."""
        return len(self._step.slots) + (self._training.accumulate > 1)

    def _streamed(self, x: np.ndarray, y: np.ndarray) -> int | None:
        """The samples of one step, if the whole set does not fit in the backend's memory."""
        ops, network, own = self.model._ops, self.model._network, self._own_batch_size(len(x))
        step = memory.needed_bytes(ops, network, own, True, self._extra_copies())
        fits = memory.fits_easily(ops, step + x.nbytes + y.nbytes)
        return None if fits else self._batch_size(len(x)) * self._training.accumulate

    def _reason_to_stop(self) -> str | None:
        return reason_to_stop(self.history, self._training.tolerance, self._training.patience)
