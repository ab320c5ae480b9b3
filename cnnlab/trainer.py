"""The training loop: epochs of steps, validation, and when to stop."""

import math
import time
from collections.abc import Mapping
from typing import Any, Literal, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from cnnlab import memory
from cnnlab.backends.base import Tick
from cnnlab.batches import Samples
from cnnlab.config.schema import Training
from cnnlab.data.augment import Augment
from cnnlab.errors import InputError, OptionError, RunError
from cnnlab.losses import Tally
from cnnlab.model import Model
from cnnlab.optim import Optimizer
from cnnlab.options import Count, Flag, checked
from cnnlab.randomness import permutation, stream_key
from cnnlab.schedules import Schedule
from cnnlab.step import Step
from cnnlab.tables import html_table
from cnnlab.targets import has_accuracy

Row = dict[str, Any]
"""One epoch of the history."""


class History(list[Row]):
    """A dict for each epoch. A notebook shows it as a table."""

    def _repr_html_(self) -> str:
        columns = list(dict.fromkeys(key for row in self for key in row))
        cells = [[_show(row.get(key)) for key in columns] for row in self]
        if len(cells) > 40:
            cells[20:-20] = [["…"] * len(columns)]
        return html_table(columns, cells)


def _show(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


REPORT_SECONDS = 0.2  # reading the score makes a GPU's host wait, so it happens only this often


class Listener:
    """Progress bars and checkpoints follow the loop through these."""

    def epoch_begins(self, epoch: int, samples: int) -> None:
        """`epoch` counts from 1."""

    def progressed(self, samples: int, loss: float, accuracy: float | None) -> None:
        """The epoch's figures so far."""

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
    ) -> None:
        self.model = model
        self.history = History()
        self._optimizer: Optimizer = checked("optimizer", Optimizer, optimizer)
        self._schedule: Schedule = checked("schedule", Schedule, schedule)
        self._augment: Augment = checked("augment", Augment, augment)
        self._shuffle = checked("shuffle", Flag, shuffle)
        self._training = Training(1, batch_size, accumulate, clip_norm, tolerance, patience)
        self._step = Step(model, self._optimizer, self._training)
        self._steps_done = 0
        self._fingerprint = ""  # of a run's data, for its checkpoints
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
        if validation is not None:
            if not isinstance(validation, tuple | list) or len(validation) != 2:
                raise InputError("validation must be a pair of arrays: (x, y).")
            validation = model._samples(*validation, "validation")
        augmentation = self._augment.plan(model.input_shape, model._seed)

        with model._working():
            streamed = self._streamed(x, y)
            samples = Samples(model._ops, x, y, model._preprocessing, augmentation, streamed)
            while len(self.history) < last:
                row = self._epoch(samples, last, has_accuracy(y, model._loss))
                if validation is not None:
                    scores = model.evaluate(*validation)
                    row |= {f"validation_{key}": value for key, value in scores.items()}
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
        epoch, batch_size = len(self.history), self._batch_size(samples.count)
        for listener in self._listeners:
            listener.epoch_begins(epoch + 1, samples.count)
        began = reported = time.perf_counter()
        if self._shuffle:
            key = stream_key(self.model._seed, f"shuffle {epoch}")
            samples.reorder(permutation(key, samples.count))
        self._step.tally.reset()

        positions = range(0, samples.count, batch_size * self._training.accumulate)
        for done, position in enumerate(positions, start=epoch * len(positions)):
            self._steps_done += 1
            lr = self._optimizer.lr * self._schedule.at(done, len(positions), epochs)
            count = min(positions.step, samples.count - position)
            self._step.run(samples, Tick(self._steps_done, epoch, position, lr), count, batch_size)
            if time.perf_counter() - reported > REPORT_SECONDS:
                self._report(classifying)
                reported = time.perf_counter()

        loss, accuracy = self._report(classifying)
        seconds = time.perf_counter() - began
        return {
            "epoch": epoch + 1,
            "loss": loss,
            "accuracy": accuracy,
            "lr": lr,
            "seconds": seconds,
            "images_per_second": samples.count / seconds,
        }

    def _report(self, classifying: bool) -> tuple[float, float | None]:
        loss, right, bad_step = self._step.tally.read()
        if bad_step:
            raise self._diverged("the loss", bad_step)
        accuracy = right if classifying else None
        for listener in self._listeners:
            listener.progressed(self._step.tally.samples, loss, accuracy)
        return loss, accuracy

    def _check_finite(self, row: Row) -> None:
        """The epoch's last update comes after its last loss, so it needs a check of its own."""
        ops, parameters = self.model._ops, self.model._parameters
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

    def _prepare_for(self, y: np.ndarray, validating: bool) -> None:
        """Fits the loss to the training targets, and refuses settings that cannot work."""
        model, samples = self.model, len(y)
        loss = model._loss.fitted(y, math.prod(model._network.output_shape))
        if loss is not model._loss:
            model._loss, self._step.tally = loss, Tally(loss, model._ops)
        if self._training.patience is not None and not validating:
            problem = "it watches the validation loss, but there is no validation set."
            raise OptionError(problem, "train", "patience")
        self.model._require_batch(
            self._batch_size(samples), "train", "batch_size", extra_copies=self._extra_copies()
        )

    def _extra_copies(self) -> int:
        """The buffers as large as the weights that a step needs, beside their gradients."""
        return len(self._step.slots) + (self._training.accumulate > 1)

    def _streamed(self, x: np.ndarray, y: np.ndarray) -> int | None:
        """The samples of one step, if the whole set does not fit in the backend's memory."""
        ops, network, batch_size = self.model._ops, self.model._network, self._batch_size(len(x))
        step = memory.needed_bytes(ops, network, batch_size, True, self._extra_copies())
        fits = memory.fits_easily(ops, step + x.nbytes + y.nbytes)
        return None if fits else batch_size * self._training.accumulate

    def _best_epoch(self) -> int | None:
        """The first epoch with the lowest validation loss."""
        rows = [row for row in self.history if "validation_loss" in row]
        return min(rows, key=lambda row: row["validation_loss"])["epoch"] if rows else None

    def _reason_to_stop(self) -> str | None:
        history, tolerance, patience = (
            self.history,
            self._training.tolerance,
            self._training.patience,
        )
        if tolerance is not None and len(history) > 1:
            change = abs(history[-1]["loss"] - history[-2]["loss"])
            if change < tolerance:
                return f"the loss changed by less than {tolerance:g}"
        if (
            patience is not None
            and (best := self._best_epoch())
            and len(history) - best >= patience
        ):
            return f"the validation loss has not fallen since epoch {best}"
        return None
