"""What a Model is inside: a network, its weights, its loss and its preprocessing, on a backend.

`Model` is the front that users call. The rest of cnnlab works with this object.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from cnnlab import backends, tasks
from cnnlab.backends import BackendName, Precision, Tune
from cnnlab.backends.types import Array, Shape
from cnnlab.config import Config
from cnnlab.data import scales, windows
from cnnlab.data.dataset import Dataset, Split
from cnnlab.data.holdout import Seen, SplitRule
from cnnlab.data.images.mask_values import Expected
from cnnlab.data.preprocessing import Normalization, Preprocessing, as_inputs, as_numbers
from cnnlab.data.views import Views
from cnnlab.formats import model_file, sources
from cnnlab.formats.model_file import Description, ModelFile
from cnnlab.layers.base import Context, Layer
from cnnlab.layers.chain import backward_all, forward_all
from cnnlab.layers.network import Architecture, Network
from cnnlab.layers.parameters import Parameters, download_all, write_all
from cnnlab.losses import CrossEntropy, Loss, LossMeter
from cnnlab.model import fusion, memory
from cnnlab.model.inference import Batch, Recording, infer
from cnnlab.support.errors import InputError, OptionError, RunError, under
from cnnlab.support.log import warn
from cnnlab.support.options import Flag, Seed, checked
from cnnlab.tasks import Task, TaskName

DIVERGED = (
    "the model gives NaN or infinite outputs, so its answers and scores mean nothing. "
    "If its training diverged, train a new one with a lower learning rate."
)


class ModelCore:
    """Its weights are 0 until `parameters.initialize` or `restore` fills them."""

    def __init__(
        self,
        architecture: Architecture,
        loss: Loss,
        backend: str,
        precision: str,
        seed: int,
        fuse: bool = True,
    ) -> None:
        self.network = Network(architecture)
        self.loss = loss
        self.precision = checked("precision", Precision, precision)  # as asked for, maybe "mixed"
        self.seed: int = checked("seed", Seed, seed)
        self._backend, self._why_no_faster = backends.select(
            checked("backend", BackendName, backend), self.precision
        )
        self.ops = self._backend
        self.tune: Tune = "auto"
        self.preprocessing = Preprocessing()
        self.classes: list[str] | None = None
        self.task_name: str = "auto"  # until it is stated, or training settles it
        self.task_is_stated = False
        self.data: Any = None  # the `data` section of the config that trained it, if one did
        self.split_rule: SplitRule = "content"
        self.split_seed = self.seed  # or that of the run that this one goes on from
        self.seen: Seen | None = None  # known only to a run, and to a model from its folder
        self.version = 0  # goes up whenever a user or a trainer may have changed the weights
        self._warned: set[str] = set()

        needed = memory.needed_bytes(self.ops, self.network, 1, training=False)
        memory.require(self.ops, needed, "the model", "Use smaller layers or windows.", "model")
        self.parameters = Parameters(self.network.parameters, self.ops)
        # The loss applies a final softmax or sigmoid by itself, so the body stops short of it.
        layers = self.network.layers
        self.body = layers[:-1] if layers[-1].is_built_in(loss.final) else layers
        self.plan(checked("fuse", Flag, fuse))

    @classmethod
    def new(
        cls,
        layers: Sequence[Layer],
        input_shape: Shape,
        backend: str,
        precision: str,
        fuse: bool = True,
    ) -> "ModelCore":
        """An untrained classifier."""
        architecture = Architecture.parse({"input": input_shape, "layers": layers})
        core = cls(architecture, CrossEntropy(), backend, precision, 0, fuse)
        core.parameters.initialize(core.seed)
        return core

    @classmethod
    def from_config(cls, config: Config) -> "ModelCore":
        """Untrained, and with the settings that need no data."""
        architecture = config.network.architecture
        core = cls(architecture, config.loss, config.backend, config.precision, config.seed)
        core.parameters.initialize(core.seed)
        core.configure(config)
        return core

    @classmethod
    def load(
        cls, path: str | PathLike[str], backend: str = "auto", precision: str | None = None
    ) -> "ModelCore":
        return cls.from_file(*sources.read(path), backend, precision)

    @classmethod
    def from_file(
        cls, file: Path, content: ModelFile, backend: str, precision: str | None
    ) -> "ModelCore":
        saved = content.description
        if precision is None:  # a model from a GPU must open on a laptop, which has no 16-bit types
            precision = "mixed" if saved.precision in ("bf16", "fp16") else saved.precision
            precision = "fp32" if (precision, backend) == ("fp64", "cuda") else precision
        try:
            core = cls(saved.model, saved.loss, backend, precision, saved.seed)
        except OptionError as error:
            if error.key != ("model",):  # the backend and the precision are the caller's
                raise
            raise InputError(f"{file}: {error}") from error
        core.classes = saved.classes
        core.data = saved.data
        core.split_rule = saved.split_rule
        core.split_seed = saved.holdout_seed
        core.seen = content.seen
        core.task_name = saved.task
        core.task_is_stated = saved.task_is_stated
        with model_file.reading(file):
            core.restore(content)
        return core

    def plan(self, fuse: bool) -> None:
        """Chooses what runs: fused blocks where the backend has them, or the layers themselves."""
        self.fuse = fuse
        self.ops = self._backend if fuse else self._backend.unfused()
        self.training_plan = fusion.plan(self.body, self.ops, training=True, fuse=fuse)
        self.inference_plan = fusion.plan(self.body, self.ops, training=False, fuse=fuse)
        self._kept: list[Recording] = []  # a GPU's graphs of the inference plan

    @property
    def backend_note(self) -> str:
        """What does the arithmetic, and why nothing faster does."""
        return self.ops.note() + self._why_no_faster

    def part(self, layers: slice) -> "ModelCore":
        """Some of the layers as a model, which shares the weights. Only the first preprocesses."""
        part = copy(self)
        part.body = self.body[layers]
        if layers.start:
            part.preprocessing = Preprocessing(targets=self.preprocessing.targets)
        part.plan(self.fuse)
        return part

    def configure(self, config: Config) -> None:
        """Takes the settings of a config that need no data."""
        if config.data is not None and isinstance(config.data.normalize, Normalization):
            self.preprocessing.normalization = config.data.normalize
        if config.data is not None:
            self.preprocessing.images = config.data.fitting
        self.preprocessing.test_augment = config.test_augment
        self.tune = config.tune
        self.state_task(config.task)
        if config.fuse != self.fuse:
            self.plan(config.fuse)

    def set_test_augment(self, options: Any) -> None:
        with under("test_augment"):
            views = Views.parse(options)
            views.check_shapes(self.network.input_shape, self.network.output_shape)
        self.preprocessing.test_augment = views

    # ---- Its task ----

    def state_task(self, name: str) -> None:
        """A stated task takes all targets as its own. `auto` goes by those that it is given."""
        self.task_name = checked("task", TaskName, name)
        self.task_is_stated = self.task_name != "auto"

    @property
    def task(self) -> Task:
        return tasks.named(
            self.task_name, self.network, self.loss, self.classes, self.preprocessing
        )

    def task_for(self, y: np.ndarray) -> Task:
        """The task that checks and scores these targets."""
        return self._task_of(y).judge_of(y)

    def _task_of(self, y: np.ndarray) -> Task:
        if self.task_is_stated:
            return self.task
        return tasks.of_targets(y, self.task)

    @property
    def expected_masks(self) -> Expected:
        return tasks.expected_masks(self.task_name, self.network, self.loss, self.preprocessing)

    def settle_task(self, y: np.ndarray) -> None:
        self.task_name = self._task_of(y).name

    def fit_to_targets(self, y: np.ndarray) -> None:
        """Settles the task, and any option of the loss that depends on the training set."""
        self.settle_task(y)
        self.task_for(y).notice(y)
        self.loss = self.loss.fitted(windows.every_target(y), self.task.outputs)

    # ---- Its state ----

    def weights(self) -> dict[str, np.ndarray]:
        return download_all(self.ops, self.parameters.values)

    def load_weights(self, tensors: Mapping[str, np.ndarray]) -> None:
        write_all(self.ops, self.parameters.values, tensors)

    def state(self) -> ModelFile:
        with under("classes"):
            self.network.check_names(self.classes)
        settings = (self.precision, self.seed, self.classes, copy(self.preprocessing), self.data)
        task = cast(TaskName, self.task_name), self.task_is_stated
        description = Description(self.network.architecture, self.loss, *settings, *task)
        description.split_rule = self.split_rule
        description.split_seed = None if self.split_seed == self.seed else self.split_seed
        return ModelFile(description, self.weights())

    def restore(self, content: ModelFile) -> None:
        """Takes all that a model of this architecture has learned: weights and preprocessing."""
        self.load_weights(content.tensors)
        self.preprocessing = content.description.preprocessing
        self.set_test_augment(self.preprocessing.test_augment.plain())  # which checks it
        thresholds = self.preprocessing.thresholds
        if thresholds is not None and len(thresholds) != self.task.outputs:
            raise InputError(f"it has {len(thresholds)} thresholds for {self.task.outputs} tags.")

    # ---- Checking what users pass. All code below this object takes checked arrays. ----

    def as_inputs(self, x: ArrayLike, name: str = "x") -> np.ndarray:
        return as_inputs(x, self.network.input_shape, self.ops.dtype, name)

    def as_whole_images(self, x: ArrayLike, name: str = "x") -> np.ndarray:
        """For tiles: with the input's channels, but of any height and width."""
        x = as_numbers(x, name)
        shape = self.network.input_shape
        size = x.shape[1:3] if x.ndim >= 3 else shape[:2]
        return as_inputs(x, (*size, shape[2]), self.ops.dtype, name)

    def checked_inputs(self, x: ArrayLike, name: str = "x") -> np.ndarray:
        self.task.check_model()
        x = self.as_inputs(x, name)
        how = self.preprocessing
        self.warn_once("scale", scales.check(x, name, how.pixels, how.input_range))
        return x

    def checked_targets(self, values: ArrayLike, count: int, name: str = "y") -> np.ndarray:
        self.task.check_model()
        y = as_numbers(values, name)
        if len(y) != count:
            raise InputError(f"{name} has {len(y)} targets for {count} samples.")
        return self.task_for(y).targets(y, self.ops.dtype, name)

    def checked_samples(self, x: ArrayLike, y: ArrayLike, split: str = "") -> Split:
        suffix = f"_{split}" if split else ""
        if self.preprocessing.images.is_tiled and np.shape(x)[1:3] != self.network.input_shape[:2]:
            x, y = self._with_wholes(x, y, suffix)
        x = self.checked_inputs(x, f"x{suffix}")
        return Split(x, self.checked_targets(y, len(x), f"y{suffix}"))

    def _with_wholes(self, x: ArrayLike, y: ArrayLike, suffix: str) -> Split:
        """Arrays of another size than the input's, as files are given for tiles."""
        x = self.as_whole_images(x, f"x{suffix}")
        y = self.checked_targets(y, len(x), f"y{suffix}")
        if x.dtype != np.uint8 or y.shape != x.shape[:3]:
            raise InputError(
                f"tiles need uint8 images and masks of their size, but x{suffix} is {x.dtype} "
                f"{x.shape} and y{suffix} is {y.shape}."
            )
        return windows.of_arrays(x, y, self.network.input_shape)

    def require_pixels(self) -> None:
        """Refuses image files if it learned on a scale which no file can be put on."""
        how = self.preprocessing
        if how.pixels == "other" or (how.pixels == "0-255" and how.images.is_tiled):
            scale = (
                "from {:g} to {:g}".format(*how.input_range) if how.input_range else "not pixels"
            )
            raise InputError(
                f"the model was trained on floats that were {scale}, so it cannot take image "
                "files. Scale the images in the same way and call model.predict, or train on uint8."
            )

    def from_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Decoded files, on the scale of the training images."""
        return np.asarray(pixels, np.float32) if self.preprocessing.pixels == "0-255" else pixels

    def as_trained(self, samples: Split) -> np.ndarray:
        return self.from_pixels(samples.x) if samples.files else samples.x

    def warn_once(self, subject: str, text: str) -> None:
        if text and subject not in self._warned:
            self._warned.add(subject)
            warn(f"warning: {text}")

    def checked_dataset(self, dataset: Dataset) -> Dataset:
        """The training set comes first, as it tells on what scale the others' pixels must be."""
        train = self.checked_samples(*dataset.train, "train")
        self.preprocessing.learn_range(train.x)
        self.task_for(train.y).notice(train.y)
        test = dataset.test and self.checked_samples(*dataset.test, "test")
        validation = dataset.validation and self.checked_samples(*dataset.validation, "validation")
        return replace(dataset, train=train, test=test, validation=validation)

    def require_batch(self, count: int, *key: str, needed: int | None = None) -> None:
        """By default the batch needs room for every layer's maps at once."""
        needed = needed or memory.needed_bytes(self.ops, self.network, count, training=True)
        with under(*key):
            memory.require(self.ops, needed, f"a batch of {count:,}", memory.SMALLER_BATCH)

    # ---- The passes. Call them inside `working()`. ----

    @contextmanager
    def working(self, once: bool = False) -> Iterator[None]:
        """After work that is done only `once`, the backend keeps no memory ready for more."""
        if once:  # a fit may tune the convolutions, which the graphs would not follow
            self._kept = []
        try:
            with self.ops.working():
                yield
        except MemoryError as error:
            raise RunError(f"out of memory: {error}. {memory.SMALLER_BATCH}") from error
        finally:
            if once:
                self._kept = []
                self.ops.release()

    def meter(self, loss_scale: Array | None = None) -> LossMeter:
        outputs = self.network.output_shape
        ends_in_final = self.network.layers[-1].is_built_in(self.loss.final)
        units = self.preprocessing.targets
        return LossMeter(self.loss, self.ops, outputs, loss_scale, units, ends_in_final)

    def backpropagate(
        self, x: Array, targets: Array, weight: float, meter: LossMeter, ctx: Context
    ) -> None:
        """Forward, loss, backward. It leaves every parameter's gradient in the flat buffer."""
        ctx.need_dx = False
        z = forward_all(self.training_plan, x, ctx)
        dz = meter.add(z, targets, weight, ctx.clock)
        backward_all(self.training_plan, dz, ctx, need_dx=False)

    def infer(
        self, x: np.ndarray, y: np.ndarray | None = None, augmented: bool = True
    ) -> Iterator[Batch]:
        """The outputs that the loss takes, batch by batch."""
        how = self.preprocessing
        if not augmented:
            how = replace(how, test_augment=Views())
        kept = self._kept if self.ops.records and self.network.capturable else None
        return infer(self.ops, self.network, self.inference_plan, how, x, y, kept)

    def predictions(self, outputs: Array) -> np.ndarray:
        finished = self.ops.download(self.loss.finish(self.ops, outputs))
        return self.preprocessing.in_units(finished)

    def predict(self, x: ArrayLike) -> np.ndarray:
        x = self.checked_inputs(x)
        with self.working():
            predictions = np.concatenate([self.predictions(one.outputs) for one in self.infer(x)])
        if not np.isfinite(predictions).all():
            warn(f"warning: {DIVERGED}")
        return predictions
