"""A network with its weights, its loss and its preprocessing, on a backend."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cnnlab import backends
from cnnlab.backends import BackendName, Precision
from cnnlab.backends.base import Array, Backend, Tick
from cnnlab.config import Config, Source, load_config
from cnnlab.data.batches import Samples
from cnnlab.data.normalization import Normalization
from cnnlab.data.preprocessing import Preprocessing, as_inputs
from cnnlab.data.views import Views
from cnnlab.layers.base import Context, Layer, Trace
from cnnlab.layers.chain import backward_all, forward_all
from cnnlab.layers.network import Architecture, Network
from cnnlab.layers.parameters import Parameters, download_all, write_all
from cnnlab.losses import Loss, Tally
from cnnlab.model import fusion, memory, model_file
from cnnlab.model.inference import Batch, infer
from cnnlab.model.model_file import Description, ModelFile
from cnnlab.model.summary import Summary
from cnnlab.model.targets import as_targets, check_outputs, has_accuracy
from cnnlab.support.errors import InputError, OptionError, RunError, under
from cnnlab.support.files import as_path
from cnnlab.support.options import Count, Seed, checked


class Model:
    """Arrays in and out are NumPy, and images are N×H×W×C, on either backend."""

    def __init__(
        self,
        layers: Sequence[Layer],
        input_shape: Sequence[int],
        loss: str | Mapping[str, Any] | Loss = "cross_entropy",
        backend: BackendName = "auto",
        precision: Precision = "fp32",
        seed: int = 0,
    ) -> None:
        shape = [input_shape] if isinstance(input_shape, int) else input_shape
        architecture = Architecture.parse({"input": shape, "layers": layers})
        self._assemble(architecture, checked("loss", Loss, loss), backend, precision, seed)
        self._parameters.initialize(self._seed)

    def _assemble(
        self, architecture: Architecture, loss: Loss, backend: str, precision: str, seed: int
    ) -> None:
        """Everything but the values of the weights."""
        self._network, self._loss = Network(architecture), loss
        self._precision = checked("precision", Precision, precision)
        self._seed: int = checked("seed", Seed, seed)
        self._ops: Backend
        self._ops, self._backend_note = backends.select(
            checked("backend", BackendName, backend), self._precision
        )
        self._preprocessing = Preprocessing()
        self._data: Any = None
        self.classes: list[str] | None = None

        needed = memory.needed_bytes(self._ops, self._network, 1, training=False)
        memory.require(self._ops, needed, "the model", "Use smaller layers or pool more.", "model")
        self._parameters = Parameters(self._network.parameters, self._ops)
        # The loss applies a final softmax or sigmoid by itself, so the body stops short of it.
        layers = self._network.layers
        self._plain_body = layers[:-1] if layers[-1].kind == loss.final else layers
        self._body = fusion.plan(self._plain_body, self._ops, training=True)
        self._inference = fusion.plan(self._plain_body, self._ops, training=False)

    @classmethod
    def from_config(cls, config: Source, overrides: Mapping[str, Any] | None = None) -> "Model":
        """The untrained model of a config: a path, a shipped name or a dict. It reads no data."""
        settings, places = load_config(config, overrides)
        with places.blame():
            return cls._from_settings(settings)

    @classmethod
    def _from_settings(cls, config: Config) -> "Model":
        layers, shape = config.network.layers, config.model.input
        model = cls(layers, shape, config.loss, config.backend, config.precision, config.seed)
        if config.data is not None and isinstance(config.data.normalize, Normalization):
            model._preprocessing.normalization = config.data.normalize
        model._preprocessing.test_augment = config.test_augment
        return model

    @property
    def backend(self) -> str:
        """The one in use: "numpy" or "cuda"."""
        return self._ops.name

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self._network.input_shape

    @property
    def test_augment(self) -> dict[str, Any]:
        """The views that `predict` and `evaluate` average over. Assign options, or None."""
        return self._preprocessing.test_augment.plain()

    @test_augment.setter
    def test_augment(self, options: Mapping[str, Any] | None) -> None:
        with under("test_augment"):
            views = Views.parse(options)
            views.check_shapes(self.input_shape, self._network.output_shape)
        self._preprocessing.test_augment = views

    # ---- Using the model ----

    def predict(self, x: ArrayLike) -> np.ndarray:
        """Probabilities (N, classes), or the outputs themselves for a quadratic loss."""
        x, ops = self._inputs(x), self._ops
        with self._working():
            outputs = (self._loss.finish(ops, batch.outputs) for batch in self._infer(x))
            return np.concatenate([ops.download(y) for y in outputs])

    def evaluate(self, x: ArrayLike, y: ArrayLike) -> dict[str, Any]:
        """{"loss": …, "accuracy": …} over every sample. Regression has an accuracy of None.

        With test-time augmentation there is also "plain_accuracy", the accuracy without it.
        """
        x, y = self._samples(x, y)
        with self._working():
            return self._scores(self._infer(x, y), has_accuracy(y, self._loss))

    def _scores(self, batches: Iterable[Batch], classifying: bool) -> dict[str, Any]:
        tally, plain = Tally(self._loss, self._ops), Tally(self._loss, self._ops)
        for batch in batches:
            tally.add(batch.outputs, batch.targets, 1.0, batch.clock)
            if self._preprocessing.test_augment:
                plain.add(batch.plain_outputs, batch.targets, 1.0, batch.clock)
        loss, accuracy, _ = tally.read()
        scores = {"loss": loss, "accuracy": accuracy if classifying else None}
        if self._preprocessing.test_augment:
            scores["plain_accuracy"] = plain.read()[1] if classifying else None
        return scores

    def forward(self, x: ArrayLike) -> np.ndarray:
        """The last layer's output, in inference mode and without preprocessing."""
        x, layers = self._raw(x), fusion.plan(self._network.layers, self._ops, training=False)
        with self._working():
            batches = infer(self._ops, self._network, layers, Preprocessing(), x, None)
            return np.concatenate([self._ops.download(batch.outputs) for batch in batches])

    def activations(self, x: ArrayLike) -> dict[str, np.ndarray]:
        """Every layer's output by its name, in inference mode and without preprocessing."""
        x, traces = self._raw(x), dict[str, Trace]()
        self._require_batch(len(x))
        with self._working():
            ctx = Context(self._ops, training=False, traces=traces)
            batch = Samples(self._ops, x, None, Preprocessing())
            forward_all(self._network.layers, batch.inputs(len(x), self._ops.clock(Tick())), ctx)
            return {name: self._ops.download(trace.output) for name, trace in traces.items()}

    def gradients(self, x: ArrayLike, y: ArrayLike) -> tuple[float, dict[str, np.ndarray]]:
        """The loss of one batch, and its gradient for each trainable parameter.

        It runs in training mode, without preprocessing, and changes nothing.
        """
        x, ops = self._raw(x), self._ops
        y = self._targets(y, len(x))
        self._require_batch(len(x))
        with self._working():
            batch, weight = Samples(ops, x, y, Preprocessing()), self._loss.weight(len(x))
            for factor in ops.loss_factors:  # only fp16 has more than one
                tally = Tally(self._loss, ops)
                ctx = Context(ops, training=True, clock=ops.clock(Tick()), seed=self._seed)
                inputs = batch.inputs(len(x), ctx.clock)
                self._backpropagate(inputs, batch.y, weight * factor, tally, ctx)
                found = download_all(ops, self._parameters.views(self._parameters.gradients))
                if all(np.isfinite(gradient).all() for gradient in found.values()):
                    break
            for gradient in found.values():
                gradient /= factor
            return tally.read()[0], found

    def trace(self, x: ArrayLike, y: ArrayLike) -> dict[str, Trace]:
        """The pass that `gradients` makes, layer by layer: each one's signal, output and delta."""
        x, ops = self._raw(x), self._ops
        batch = Samples(ops, x, self._targets(y, len(x)), Preprocessing())
        self._require_batch(2 * len(x))  # every gradient is kept too
        with self._working():
            traces: dict[str, Trace] = {}
            ctx = Context(ops, True, ops.clock(Tick()), self._seed, traces=traces)
            z = forward_all(self._plain_body, batch.inputs(len(x), ctx.clock), ctx)
            dz = Tally(self._loss, ops).add(z, batch.y, self._loss.weight(len(x)), ctx.clock)
            backward_all(self._plain_body, dz, ctx, need_dx=True)
            for final in self._network.layers[len(self._plain_body) :]:
                traces[str(final.name)] = Trace(z, self._loss.finish(ops, z), dz)
            return {name: trace.download(ops) for name, trace in traces.items()}

    def summary(self, batch_size: int = 128) -> Summary:
        """Each layer's shape and counts, and the memory they take. Print it for a table."""
        return Summary(self._network, checked("batch_size", Count, batch_size))

    # ---- Its weights ----

    def state_dict(self) -> dict[str, np.ndarray]:
        """A copy of every tensor, by name."""
        return download_all(self._ops, self._parameters.values)

    def load_state_dict(self, tensors: Mapping[str, np.ndarray]) -> None:
        """Replaces every tensor. The names and shapes must be exactly those of `state_dict`."""
        if not isinstance(tensors, Mapping):
            raise InputError("load_state_dict takes a dict of arrays. cnnlab.load opens a file.")
        write_all(self._ops, self._parameters.values, tensors)

    def save(self, path: str | PathLike[str]) -> None:
        """Writes one safetensors file, which is all that `cnnlab.load` needs."""
        model_file.write(as_path(path), self._as_file())

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle is built anew: copied one by one, views would leave their buffer."""
        content = self._as_file()
        arguments = content.description.plain(), content.tensors, self.backend
        return _rebuild, arguments

    def _as_file(self) -> ModelFile:
        outputs = max(math.prod(self._network.output_shape), 2)
        if self.classes is not None and len(self.classes) != outputs:
            raise InputError(f"classes has {len(self.classes)} names for {outputs} classes.")
        description = Description(
            self._network.architecture,
            self._loss,
            self._precision,
            self._seed,
            self.classes,
            self._preprocessing,
            self._data,
        )
        return ModelFile(description, self.state_dict())

    # ---- The passes ----

    def _backpropagate(
        self, x: Array, targets: Array, weight: float, tally: Tally, ctx: Context
    ) -> None:
        """Forward, loss, backward. It leaves every parameter's gradient in the flat buffer."""
        z = forward_all(self._body, x, ctx)
        dz = tally.add(z, targets, weight, ctx.clock)
        backward_all(self._body, dz, ctx, need_dx=False)

    def _infer(
        self, x: np.ndarray, y: np.ndarray | None = None, augmented: bool = True
    ) -> Iterator[Batch]:
        """The outputs that the loss takes, batch by batch."""
        how = self._preprocessing
        if not augmented:
            how = replace(how, test_augment=Views())
        return infer(self._ops, self._network, self._inference, how, x, y)

    @contextmanager
    def _working(self) -> Iterator[None]:
        try:
            with self._ops.working():
                yield
        except MemoryError as error:
            raise RunError(f"out of memory: {error}. {memory.SMALLER_BATCH}") from error

    # ---- Checking what users pass ----

    def _raw(self, x: ArrayLike) -> np.ndarray:
        dtype = self._ops.dtype
        return as_inputs(x, self.input_shape, dtype).astype(dtype, copy=False)

    def _inputs(self, x: ArrayLike, name: str = "x") -> np.ndarray:
        check_outputs(self._network, self._loss)
        x = as_inputs(x, self.input_shape, self._ops.dtype, name)
        self._preprocessing.check_range(x, name)
        return x

    def _targets(self, y: ArrayLike, count: int, name: str = "y") -> np.ndarray:
        check_outputs(self._network, self._loss)
        return as_targets(y, count, self._network, self._loss, self._ops.dtype, name)

    def _samples(
        self, x: ArrayLike, y: ArrayLike, split: str = ""
    ) -> tuple[np.ndarray, np.ndarray]:
        x = self._inputs(x, f"x_{split}" if split else "x")
        return x, self._targets(y, len(x), f"y_{split}" if split else "y")

    def _require_batch(self, count: int, *key: str, extra_copies: int = 0) -> None:
        needed = memory.needed_bytes(self._ops, self._network, count, True, extra_copies)
        with under(*key):
            memory.require(self._ops, needed, f"a batch of {count:,}", memory.SMALLER_BATCH)


def load(
    path: str | PathLike[str], backend: BackendName = "auto", precision: Precision | None = None
) -> Model:
    """A saved model: a file, or a run's folder (its best model if it has one, else its last)."""
    file = model_file.find(as_path(path))
    return from_file(file, model_file.read(file), backend, precision)


def _rebuild(description: Any, tensors: dict[str, np.ndarray], backend: str) -> Model:
    content = ModelFile(Description.parse(description), tensors)
    return from_file(Path("the copy"), content, backend, content.description.precision)


def from_file(file: Path, content: ModelFile, backend: str, precision: str | None) -> Model:
    saved = content.description
    if precision is None:  # a model from a GPU must open on a laptop, which has no 16-bit types
        precision = "mixed" if saved.precision in ("bf16", "fp16") else saved.precision
        precision = "fp32" if (precision, backend) == ("fp64", "cuda") else precision
    model = Model.__new__(Model)  # not __init__, whose random weights would only be replaced
    try:
        model._assemble(saved.model, saved.loss, backend, precision, saved.seed)
    except OptionError as error:
        if error.key != ("model",):  # the backend and the precision are the caller's
            raise
        raise InputError(f"{file}: {error}") from error
    model.classes, model._data = saved.classes, saved.data
    model._preprocessing = saved.preprocessing
    with model_file.reading(file):
        model.test_augment = saved.preprocessing.test_augment.plain()  # which checks it
        model.load_state_dict(content.tensors)
    return model
