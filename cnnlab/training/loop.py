"""The training loop: epochs of steps, validation, and when to stop."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np

from cnnlab.backends.augmentation import Augment
from cnnlab.backends.types import Tick, Tuning
from cnnlab.config.schema import Training
from cnnlab.data import windows
from cnnlab.data.batches import Samples
from cnnlab.data.dataset import Split
from cnnlab.formats.run_folder import OWN_COLUMNS
from cnnlab.layers.base import walk
from cnnlab.model import evaluation, memory
from cnnlab.model.core import ModelCore
from cnnlab.optim import Optimizer
from cnnlab.optim.schedules import Schedule
from cnnlab.support.cluster import Cluster
from cnnlab.support.errors import InputError, OptionError, RunError, under
from cnnlab.support.options import Flag, Whole, checked
from cnnlab.support.randomness import permutation, stream_key
from cnnlab.training import feature_cache
from cnnlab.training.callbacks import Callback
from cnnlab.training.history import History, Row, Unfinished, reason_to_stop, shortfall, watched
from cnnlab.training.step import Feeder, Step
from cnnlab.training.weight_sets import WeightSets
from cnnlab.training.whitening import whiten

REPORT_SECONDS = 0.2  # reading the score makes a GPU's host wait, so it happens only this often


class Loop:
    """What a Trainer is inside. It takes checked samples, and owns the record of how far it is."""

    def __init__(
        self,
        core: ModelCore,
        optimizer: Optimizer,
        schedule: Schedule,
        augment: Augment,
        training: Training,
        shuffle: bool = True,
        keeps_best: bool = False,
    ) -> None:
        self.core = core
        self.schedule = schedule
        self.weights = WeightSets(core, training.average, keeps_best, training.monitor)
        self.step = Step(core, optimizer, training, self.weights)
        self.history = History()
        self.steps_done = 0
        self.unfinished: Unfinished | None = None  # during a pause, or after resuming from one
        self.plans: dict[str, str] = {}  # that a GPU has timed for the convolutions
        self.cluster = Cluster()
        self.fingerprints: dict[str, str] = {}  # of a run's data, for its checkpoints
        self.notes: list[str] = []  # on that data, likewise
        self.total_epochs: int | None = None  # that the schedule spans, if not just those asked for
        self.stopping = False  # a callback has asked for it
        self._optimizer = optimizer
        self._augment = augment
        self._training = training
        self._shuffle = shuffle
        self._feeder = Feeder(core, augment)
        self._callbacks: Sequence[Callback] = []
        self._trainer: Any = None  # what the callbacks are given
        self._reported = time.perf_counter()

    def prepare_for(self, train: Split, validating: bool) -> None:
        """Fits the model to the training set, and refuses settings that cannot work."""
        self.core.fit_to_targets(train.y)
        monitor = self._training.monitor
        task = self.core.task_for(train.y)
        if monitor not in ("loss", *task.score_names):
            names = ", ".join(task.score_names)
            problem = f"{task.name} have no score '{monitor}'. Choose from loss, {names}."
            raise OptionError(problem, "train", "monitor")
        if not validating and (self._training.patience is not None or monitor != "loss"):
            problem = f"it watches the {watched(monitor)}, but there is no validation set."
            raise OptionError(problem, "train", "patience" if monitor == "loss" else "monitor")
        if self.schedule.watches_validation and not validating:
            problem = f"{self.schedule.kind} follows the validation loss, but there is no such set."
            raise OptionError(problem, "schedule")
        train = self._windows_of(train)
        self._check_step(train, self._own_batch_size(len(train.y)), "train", "batch_size")

    def check_validation(self, validation: Split | None) -> None:
        """Refuses one on which what is monitored cannot be worked out."""
        monitor = self._training.monitor
        if validation is None or monitor == "loss":
            return
        task = self.core.task_for(validation.y)
        y = windows.every_target(validation.y)
        if monitor not in task.score_names or not task.can_score(monitor, y):
            problem = (
                f"{monitor} cannot be worked out from the {len(validation.y):,} validation "
                "samples, as their targets are all alike or unknown. Hold out more, or monitor "
                "the loss."
            )
            raise OptionError(problem, "train", "monitor")

    def run(
        self,
        train: Split,
        epochs: int,
        validation: Split | None,
        callbacks: Sequence[Callback] = (),
        trainer: Any = None,
    ) -> None:
        """Up to that many more epochs. `prepare_for` must have seen the training set."""
        last = len(self.history) + epochs
        span = range(self.total_epochs) if self.total_epochs else range(len(self.history), last)
        self.stopping = False
        self.core.preprocessing.learn_range(train.x)
        whiten(self.core, train.x)
        if self.weights.keeps_best or self._training.patience or self.schedule.watches_validation:
            self.weights.watch(train, validation, len(self.history))
        loss_of = partial(shortfall, monitor=self._training.monitor)
        levels = self.schedule.levels(self.history, self.weights.forgotten_epochs, loss_of)
        with self._calling(callbacks, trainer), self.core.working(once=True):
            train, validation, spent = self._cache_features(train, validation)
            samples = self._upload(train)
            self._tune(samples, epochs)
            has_accuracy = "accuracy" in self.core.task_for(train.y).score_names
            while len(self.history) < last:
                with self._stepping():
                    row = self._epoch(samples, span, next(levels), has_accuracy, spent)
                    self.step.adopt_statistics()
                spent = 0
                self._end_epoch(row | self._validate(validation) if validation else row)
                if self.reason_to_stop():
                    break
        self.weights.use_best()

    def single_step(self, batch: Split, lr: float | None) -> float:
        """Learns from a batch that is not part of any epoch, and returns its loss."""
        count = len(batch.y)
        size = self._batch_size(count) if self._training.accumulate > 1 else count
        if self._feeder.is_new(batch):
            self.core.fit_to_targets(batch.y)
            self._check_step(batch, size)
            whiten(self.core, batch.x)
        self.step.learn_for(self.core)
        with self.core.working(), self._stepping():
            self.steps_done += 1
            rate = self._optimizer.clock_lr if lr is None else lr
            samples, tick = self._feeder.feed(batch, self.steps_done, rate)
            self.step.meter.reset()
            self.step.run(samples, tick, count, size)
            return self.step.meter.read()[0]

    def like_it(self, core: ModelCore) -> "Loop":
        """A new loop with the same settings, for another model."""
        return Loop(core, self._optimizer, self.schedule, self._augment, self._training)

    def step_size(self, samples: int) -> int:
        """The samples that one update learns from."""
        return min(self._batch_size(samples) * self._training.accumulate, samples)

    def reason_to_stop(self) -> str | None:
        if self.stopping:
            return "a callback asked for it"
        weights = self.weights
        return reason_to_stop(self.history, weights.best_epoch, self._training, weights.fresh_start)

    def require_idle(self) -> None:
        if self._trainer is not None:
            raise InputError("a callback cannot call fit or step on the trainer that calls it.")

    def state(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """All that a checkpoint needs beside the model: (what goes into JSON, the tensors)."""
        place = {
            "steps": self.steps_done,
            "history": self.history,
            "unfinished": self.unfinished and self.unfinished.plain(),
            "averaged_steps": self.weights.averaged_steps,
            "stopped": self.stopping,
            "plans": self.plans,
        }
        return place, self.step.state()

    def restore(self, saved: dict[str, Any], tensors: dict[str, np.ndarray]) -> None:
        """The opposite of `state`."""
        self.step.restore(tensors)
        self.steps_done = checked("steps", Whole, saved["steps"])
        self.history = History.parse(saved["history"])
        self.unfinished = checked("unfinished", Unfinished | None, saved["unfinished"])
        self.stopping = checked("stopped", Flag, saved["stopped"])
        self.plans = {**saved["plans"]}
        self.weights.resume(checked("averaged_steps", Whole, saved["averaged_steps"]), self.history)

    # ---- Before the first step ----

    def _check_step(self, train: Split, batch_size: int, *key: str) -> None:
        core = self.core
        with under("augment"):
            self._augment.check_shape(core.network.input_shape)
        core.warn_once("moves", core.task_for(train.y).check_augment(self._augment))
        self.step.learn_for(core)
        needed = self.step.needed_bytes(train, self._augment, batch_size)
        core.require_batch(batch_size, *key, needed=needed)

    @contextmanager
    def _calling(self, callbacks: Sequence[Callback], trainer: Any) -> Iterator[None]:
        self._callbacks = callbacks
        self._trainer = trainer
        try:
            with ExitStack() as ending:  # in their order, and each even if another fails
                for callback in reversed(callbacks):
                    ending.callback(callback.after_last_step)
                yield
        finally:
            self._callbacks = []
            self._trainer = None

    def _cache_features(
        self, train: Split, validation: Split | None
    ) -> tuple[Split, Split | None, float]:
        """If the first layers need to run only once: their outputs, and the seconds that took."""
        core = self.core
        fixed = feature_cache.fixed_layers(core, self._augment, len(train.y))
        self.step.learn_for(core.part(slice(fixed, None)) if fixed else core)
        if not fixed:
            return train, validation, 0
        began = time.perf_counter()
        train = feature_cache.compute(core, fixed, train, self._callbacks)
        validation = validation and feature_cache.compute(core, fixed, validation, self._callbacks)
        return train, validation, time.perf_counter() - began

    def _windows_of(self, train: Split) -> Split:
        core = self.core
        return windows.for_training(train, core.preprocessing.images, self._augment, core.seed)

    def _upload(self, train: Split) -> Samples:
        """If the whole set does not fit in the backend's memory, it comes a step at a time."""
        core = self.step.core
        x, y = self._windows_of(train)
        step = self.step.needed_bytes(train, self._augment, self._own_batch_size(len(x)))
        fits = memory.fits_easily(core.ops, step + x.nbytes + y.nbytes)
        stays = fits and x is train.x  # windows are cut anew for each step
        streamed = None if stays else self._batch_size(len(x)) * self._training.accumulate
        return Samples(core.ops, x, y, core.preprocessing, self._augment, core.seed, streamed)

    def _tune(self, samples: Samples, epochs: int) -> None:
        def progress(done: int, total: int) -> None:
            for callback in self._callbacks:
                callback.during_tuning(done, total)

        each = 3 * sum(layer.macs() for layer in walk(self.step.core.body))  # three directions
        multiply_adds = each * samples.count * epochs / self.cluster.size
        tuning = Tuning(self.core.tune, multiply_adds, self.plans, progress=progress)
        self.plans = self.plans | self.step.tune(samples, self._batch_size(samples.count), tuning)

    # ---- An epoch ----

    @contextmanager
    def _stepping(self) -> Iterator[None]:
        self.weights.use_last()
        yield
        self.weights.use_average()

    def _epoch(
        self, samples: Samples, span: range, level: float, has_accuracy: bool, spent: float
    ) -> Row:
        """Runs an epoch, or what is left of one. `spent` seconds of work before it count as its.

        The schedule runs over the epochs of `span`, and is multiplied by `level`.
        """
        epoch = len(self.history)
        batch_size = self._batch_size(samples.count)
        used = samples.count - (samples.count % batch_size if self._training.drop_last else 0)
        positions = range(0, used, batch_size * self._training.accumulate)
        before = self.unfinished or Unfinished()
        self.unfinished = None

        def factor(step: int) -> float:
            done = epoch * len(positions) + step
            return level * self.schedule.at(done, len(positions), span.stop, span.start)

        for callback in self._callbacks:
            callback.during_epoch(epoch + 1, 0, used, {})
        began = time.perf_counter() - before.seconds - spent
        samples.begin_epoch(epoch)
        if self._shuffle:
            key = stream_key(self.core.seed, f"shuffle {epoch}")
            samples.reorder(permutation(key, samples.count))
        own_totals = before.totals[self.cluster.rank :: self.cluster.size]
        self.step.meter.reset(min(before.steps * positions.step, used), own_totals)

        step = len(positions) - 1  # in case a pause came after the last one
        for step, position in enumerate(positions[before.steps :], start=before.steps):
            self.steps_done += 1
            tick = Tick(self.steps_done, epoch, position, self._optimizer.clock_lr * factor(step))
            self.step.run(samples, tick, min(positions.step, used - position), batch_size)
            for callback in self._callbacks:
                callback.after_step(self._trainer)
            report, pause = self._vote()
            if report or pause:
                _, totals = self._report(used, has_accuracy)
            if pause and not self.stopping:
                self._pause(Unfinished(step + 1, time.perf_counter() - began, totals))
            if self.stopping:
                break

        scores, _ = self._report(used, has_accuracy)
        seconds = time.perf_counter() - began
        return {
            "epoch": epoch + 1,
            **scores,
            "lr": self._optimizer.lr * factor(step),
            "seconds": seconds,
            "images_per_second": self.step.meter.samples / seconds,
        }

    def _vote(self) -> tuple[bool, bool]:
        """Whether it is time to report, and to pause. If one rank does that or stops, all must."""
        report = time.perf_counter() - self._reported > REPORT_SECONDS
        pause = any(callback.wants_pause() for callback in self._callbacks)
        votes = self.cluster.gather((report, pause, self.stopping))
        report, pause, self.stopping = map(any, zip(*votes, strict=True))
        return report, pause

    def _report(self, samples: int, has_accuracy: bool) -> tuple[Row, list[list[float]]]:
        """The scores so far of an epoch of that many samples, and each rank's totals."""
        meter = self.step.meter
        totals = self.cluster.gather(meter.download())
        loss, accuracy, bad_step = meter.read(totals)
        if bad_step:
            with self.cluster.all_or_none():
                raise self._diverged("the loss", bad_step)
        scores = {"loss": loss, "accuracy": accuracy if has_accuracy else None}
        for callback in self._callbacks:
            callback.during_epoch(len(self.history) + 1, meter.samples, samples, scores)
        self._reported = time.perf_counter()
        return scores, totals

    def _pause(self, place: Unfinished) -> None:
        self._check_finite({})
        self.unfinished = place
        self.weights.use_average()
        for callback in self._callbacks:
            callback.during_pause()
        self.weights.use_last()
        self.unfinished = None

    def _validate(self, split: Split) -> Row:
        """It also chooses any thresholds, and so gives the scores of the model as it is saved."""
        task = self.core.task_for(split.y)
        loss, card = evaluation.validate(self.step.core, task, split, self.cluster)
        self.core.preprocessing.thresholds = card.choose_thresholds()
        scores = {"loss": loss, "accuracy": None} | card.scores()
        return {f"validation_{name}": score for name, score in scores.items()}

    def _end_epoch(self, row: Row) -> None:
        self._check_finite(row)
        self.history.append(row)
        self.weights.consider(row)
        relied_on = {*OWN_COLUMNS, f"validation_{self._training.monitor}"}
        own = {key: value for key, value in row.items() if key in relied_on}
        for callback in self._callbacks:
            try:
                callback.after_epoch(self._trainer, row)
            finally:
                row.update(own)  # schedules, stopping and resuming rely on these
                row.update({k: v.item() for k, v in row.items() if isinstance(v, np.generic)})
        self.stopping = any(self.cluster.gather(self.stopping))

    def _check_finite(self, row: Row) -> None:
        """The last update comes after the last loss, so it needs a check of its own."""
        parameters = self.core.parameters
        with self.cluster.all_or_none():
            if not self.core.ops.all_finite([parameters.weights, *parameters.fixed.values()]):
                raise self._diverged("a weight", self.steps_done)
            if not math.isfinite(row.get("validation_loss", 0)):
                raise self._diverged("the validation loss", self.steps_done)

    def _diverged(self, what: str, step: int) -> RunError:
        return RunError(
            f"{what} became NaN or infinite at step {step}, in epoch {len(self.history) + 1}. "
            "These weights are lost, so train a new model. Lower the learning rate, add a warm-up, "
            "or set train.clip_norm."
        )

    # ---- Sizes ----

    def _batch_size(self, samples: int) -> int:
        size = self._training.batch_size
        return samples if size == "full" else min(size, samples)

    def _own_batch_size(self, samples: int) -> int:
        return len(self.cluster.share(self._batch_size(samples), rank=0))
