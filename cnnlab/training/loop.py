"""The training loop: epochs of steps, validation, and when to stop."""

import math
import time
from typing import Any

import numpy as np

from cnnlab.backends.augmentation import Augment
from cnnlab.backends.types import Tick, Tuning
from cnnlab.config.schema import Training
from cnnlab.data.batches import Samples
from cnnlab.data.dataset import Split
from cnnlab.layers.base import walk
from cnnlab.model import memory
from cnnlab.model.core import ModelCore
from cnnlab.model.targets import has_accuracy
from cnnlab.optim import Optimizer
from cnnlab.optim.schedules import Schedule
from cnnlab.support.cluster import Cluster
from cnnlab.support.errors import InputError, OptionError, RunError, under
from cnnlab.support.options import Text, Whole, checked
from cnnlab.support.randomness import permutation, stream_key
from cnnlab.training import feature_cache
from cnnlab.training.history import History, Row, Unfinished, reason_to_stop
from cnnlab.training.listener import Listener
from cnnlab.training.single_steps import Feeder
from cnnlab.training.step import Step
from cnnlab.training.validation import validate
from cnnlab.training.whitening import whiten

REPORT_SECONDS = 0.2  # reading the score makes a GPU's host wait, so it happens only this often


class Loop:
    """Trains a model on samples that have been checked, and owns the record of how far it is."""

    def __init__(
        self,
        core: ModelCore,
        optimizer: Optimizer,
        schedule: Schedule,
        augment: Augment,
        training: Training,
        shuffle: bool = True,
    ) -> None:
        self.core = core
        self.step = Step(core, optimizer, training)
        self._optimizer = optimizer
        self.schedule = schedule
        self._augment = augment
        self._training = training
        self._shuffle = shuffle
        self.history = History()
        self.steps_done = 0
        self.unfinished: Unfinished | None = None  # during a pause, or after resuming from one
        self.plans: dict[str, str] = {}  # that a GPU has timed for the convolutions
        self.cluster = Cluster()
        self.fingerprints: dict[str, str] = {}  # of a run's data, for its checkpoints
        self.best_checksum: str | None = None  # of the weights that a run keeps as its best
        self.total_epochs: int | None = None  # that the schedule spans, if not just those asked for
        self.stopping = False  # a callback has asked for it
        self._feeder = Feeder(core, augment)
        self.listeners: list[Listener] = []
        self._reported = time.perf_counter()

    def prepare_for(self, targets: np.ndarray, validating: bool) -> None:
        """Fits the loss to the training targets, and refuses settings that cannot work."""
        self.core.fit_loss(targets)
        self.step.use_loss_of(self.core)
        self._check_augment(targets)
        if self._training.patience is not None and not validating:
            problem = "it watches the validation loss, but there is no validation set."
            raise OptionError(problem, "train", "patience")
        if self.schedule.watches_validation and not validating:
            problem = f"{self.schedule.kind} follows the validation loss, but there is no such set."
            raise OptionError(problem, "schedule")
        own = self._own_batch_size(len(targets))
        self.core.require_batch(own, "train", "batch_size", extra_copies=self._extra_copies())

    def run(self, train: Split, epochs: int, validation: Split | None) -> None:
        """Up to that many more epochs. `prepare_for` must have seen the targets."""
        core = self.core
        last = len(self.history) + epochs
        x, y = train
        with under("augment"):
            self._augment.check_shape(core.network.input_shape)
        whiten(core, x)
        self.stopping = False
        span = self.total_epochs or last
        with core.working(once=True):
            began = time.perf_counter()
            fixed = feature_cache.fixed_layers(core, self._augment, len(x))
            if fixed:
                x = self._features(fixed, x)
                validation = validation and Split(self._features(fixed, validation.x), validation.y)
                core = core.part(slice(fixed, None))
            self.step.core = core
            spent = time.perf_counter() - began if fixed else 0
            how = core.preprocessing, self._augment, core.seed, self._streamed(x, y)
            samples = Samples(core.ops, x, y, *how)
            self._tune(samples, epochs)
            while len(self.history) < last:
                self._to_latest()
                row = self._epoch(samples, span, has_accuracy(y, core.loss), spent)
                spent = 0
                self.step.adopt_statistics()
                self._to_average()
                if validation is not None:
                    row |= validate(core, validation, self.cluster)
                self._check_finite(row)
                self.history.append(row)
                for listener in self.listeners:
                    listener.epoch_ends(row)
                self.stopping = any(self.cluster.gather(self.stopping))
                if self.reason_to_stop():
                    break

    def single_step(self, batch: Split, lr: float | None) -> float:
        """Learns from a batch that is not part of any epoch, and returns its loss."""
        core = self.core
        step = self.step
        count = len(batch.y)
        size = self._batch_size(count) if self._training.accumulate > 1 else count
        if self._feeder.is_new(batch):
            with under("augment"):
                self._augment.check_shape(core.network.input_shape)
            self._check_augment(batch.y)
            core.require_batch(size, extra_copies=self._extra_copies())
            whiten(core, batch.x)
        step.core = core
        step.use_loss_of(core)
        with core.working():
            self.steps_done += 1
            rate = self._optimizer.clock_lr if lr is None else lr
            samples, tick = self._feeder.feed(batch, self.steps_done, rate)
            step.meter.reset()
            self._to_latest()
            step.run(samples, tick, count, size)
            self._to_average()
            return step.meter.read()[0]

    def like_it(self, core: ModelCore) -> "Loop":
        """A new loop with the same settings, for another model."""
        return Loop(core, self._optimizer, self.schedule, self._augment, self._training)

    def step_size(self, samples: int) -> int:
        """The samples that one update learns from."""
        return min(self._batch_size(samples) * self._training.accumulate, samples)

    def reason_to_stop(self) -> str | None:
        if self.stopping:
            return "a callback asked for it"
        return reason_to_stop(self.history, self._training.tolerance, self._training.patience)

    def state(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """All that a checkpoint needs beside the model: (what goes into JSON, the tensors)."""
        unfinished = self.unfinished and self.unfinished.plain()
        place = {"steps": self.steps_done, "history": self.history, "unfinished": unfinished}
        best = {"best": self.best_checksum} if self.best_checksum else {}
        place |= {"averaged_steps": self.step.average.steps} if self.step.average else {}
        return self.fingerprints | place | {"plans": self.plans} | best, self.step.state()

    def restore(self, saved: dict[str, Any], tensors: dict[str, np.ndarray]) -> None:
        """The opposite of `state`."""
        for key, now in self.fingerprints.items():
            was = saved.get(key, now)
            if was != now:  # a file of format 1 lacks some of them
                raise InputError(f"the data has changed, from {was} to {now}.")
        self.step.restore(tensors)
        self.steps_done = checked("steps", Whole, saved["steps"])
        self.history = History.parse(saved["history"])
        self.unfinished = checked("unfinished", Unfinished | None, saved.get("unfinished"))
        self.plans = {**saved.get("plans", {})}
        self.best_checksum = checked("best", Text | None, saved.get("best"))
        if self.step.average:
            self.step.average.resume(checked("averaged_steps", Whole, saved["averaged_steps"]))

    def _to_latest(self) -> None:
        """Steps go on from the weights that the last one left."""
        if self.step.average:
            self.step.average.take_out()
        self.core.version += 1

    def _to_average(self) -> None:
        if self.step.average:
            self.step.average.put_in()

    def _check_augment(self, targets: np.ndarray) -> None:
        """A map of values is no mask, and is not known to lie over its image."""
        augment = self._augment
        has_masks = targets.ndim == 3
        if has_masks and augment.mixup:
            raise OptionError("masks cannot be blended. Use cutmix.", "data", "augment", "mixup")
        if has_masks and augment and targets.shape[1:] != self.core.network.input_shape[:2]:
            raise OptionError("masks must be as large as their images.", "data", "augment")
        if len(self.core.network.output_shape) == 3 and not has_masks:
            if augment.mixes:
                raise OptionError("maps of target values cannot be mixed.", "data", "augment")
            if augment.moves and targets.ndim > 1:
                problem = "augmentation moves the images, but not their maps of target values."
                self.core.warn_once("moves", problem)

    def _features(self, layers: int, x: np.ndarray) -> np.ndarray:
        def progress(done: int) -> None:
            for listener in self.listeners:
                listener.computed_features(done, len(x))

        return feature_cache.compute(self.core, layers, x, progress)

    def _tune(self, samples: Samples, epochs: int) -> None:
        def progress(done: int, total: int) -> None:
            for listener in self.listeners:
                listener.tuned(done, total)

        each = 3 * sum(layer.macs() for layer in walk(self.step.core.body))  # three directions
        multiply_adds = each * samples.count * epochs / self.cluster.size
        tuning = Tuning(self.core.tune, multiply_adds, self.plans, progress=progress)
        self.plans = self.plans | self.step.tune(samples, self._batch_size(samples.count), tuning)

    def _epoch(self, samples: Samples, epochs: int, classifying: bool, spent: float) -> Row:
        """Runs an epoch, or what is left of one. `spent` seconds of work before it count as its."""
        epoch = len(self.history)
        batch_size = self._batch_size(samples.count)
        used = samples.count - (samples.count % batch_size if self._training.drop_last else 0)
        positions = range(0, used, batch_size * self._training.accumulate)
        before = self.unfinished or Unfinished()
        self.unfinished = None

        level = self.schedule.level(self.history)
        step = len(positions) - 1

        def factor(step: int) -> float:
            return level * self.schedule.at(epoch * len(positions) + step, len(positions), epochs)

        for listener in self.listeners:
            listener.epoch_begins(epoch + 1, used)
        began = time.perf_counter() - before.seconds - spent
        if self._shuffle:
            key = stream_key(self.core.seed, f"shuffle {epoch}")
            samples.reorder(permutation(key, samples.count))
        own_totals = before.totals[self.cluster.rank :: self.cluster.size]
        self.step.meter.reset(min(before.steps * positions.step, used), own_totals)

        for step, position in enumerate(positions[before.steps :], start=before.steps):
            self.steps_done += 1
            tick = Tick(self.steps_done, epoch, position, self._optimizer.clock_lr * factor(step))
            self.step.run(samples, tick, min(positions.step, used - position), batch_size)
            for listener in self.listeners:
                listener.step_ends()
            if not self._between_steps(step + 1, began, classifying):
                used = self.step.meter.samples
                break

        loss, accuracy, _ = self._report(classifying)
        seconds = time.perf_counter() - began
        return {
            "epoch": epoch + 1,
            "loss": loss,
            "accuracy": accuracy,
            "lr": self._optimizer.lr * factor(step),
            "seconds": seconds,
            "images_per_second": used / seconds,
        }

    def _between_steps(self, steps: int, began: float, classifying: bool) -> bool:
        """Reports and pauses when it is time, and says whether to go on. The ranks take a vote."""
        report = time.perf_counter() - self._reported > REPORT_SECONDS
        pause = any(listener.wants_pause() for listener in self.listeners)
        votes = self.cluster.gather((report, pause, self.stopping))
        report, pause, self.stopping = map(any, zip(*votes, strict=True))
        if report or pause:
            _, _, totals = self._report(classifying)
        if pause:
            self._check_finite({})
            self.unfinished = Unfinished(steps, time.perf_counter() - began, totals)
            self._to_average()
            for listener in self.listeners:
                listener.paused()
            self._to_latest()
            self.unfinished = None
        return not self.stopping

    def _report(self, classifying: bool) -> tuple[float, float | None, list[list[float]]]:
        """The epoch's loss and accuracy so far, and each rank's totals."""
        meter = self.step.meter
        totals = self.cluster.gather(meter.download())
        loss, right, bad_step = meter.read(totals)
        if bad_step:
            with self.cluster.all_or_none():
                raise self._diverged("the loss", bad_step)
        accuracy = right if classifying else None
        for listener in self.listeners:
            listener.progressed(meter.samples, loss, accuracy)
        self._reported = time.perf_counter()
        return loss, accuracy, totals

    def _check_finite(self, row: Row) -> None:
        """The last update comes after the last loss, so it needs a check of its own."""
        ops = self.core.ops
        parameters = self.core.parameters
        with self.cluster.all_or_none():
            if not ops.all_finite([parameters.weights, *parameters.fixed.values()]):
                raise self._diverged("a weight", self.steps_done)
            if not math.isfinite(row.get("validation_loss", 0)):
                raise self._diverged("the validation loss", self.steps_done)

    def _diverged(self, what: str, step: int) -> RunError:
        return RunError(
            f"{what} became NaN or infinite at step {step}, in epoch {len(self.history) + 1}. "
            "Lower the learning rate, add a warm-up, or set train.clip_norm."
        )

    def _batch_size(self, samples: int) -> int:
        size = self._training.batch_size
        return samples if size == "full" else min(size, samples)

    def _own_batch_size(self, samples: int) -> int:
        return len(self.cluster.share(self._batch_size(samples), rank=0))

    def _extra_copies(self) -> int:
        """The buffers as large as the weights that a step needs, beside their gradients."""
        return len(self.step.slots) + (self._training.accumulate > 1) + 2 * bool(self.step.average)

    def _streamed(self, x: np.ndarray, y: np.ndarray) -> int | None:
        """The samples of one step, if the whole set does not fit in the backend's memory."""
        ops = self.core.ops
        network = self.core.network
        own = self._own_batch_size(len(x))
        step = memory.needed_bytes(ops, network, own, True, self._extra_copies())
        fits = memory.fits_easily(ops, step + x.nbytes + y.nbytes)
        return None if fits else self._batch_size(len(x)) * self._training.accumulate
