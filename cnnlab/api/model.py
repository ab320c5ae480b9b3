"""`Model`, and the functions that open one or use it on files. The work is done in model/."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from cnnlab import tasks
from cnnlab.api.history import Health
from cnnlab.backends import BackendName, Precision, Tune
from cnnlab.config import Source, load_config
from cnnlab.data.preprocessing import Normalization
from cnnlab.data.sources.folder import Folder
from cnnlab.formats import model_file, run_folder
from cnnlab.formats.model_file import ModelFile
from cnnlab.layers.base import Layer, walk
from cnnlab.layers.network import Architecture, Network
from cnnlab.losses import Loss
from cnnlab.model import _rebuild, attribution, evaluation, inspection, prediction, saved_data
from cnnlab.model.core import DIVERGED, ModelCore
from cnnlab.model.health import some_samples
from cnnlab.model.summary import Outline, Summary
from cnnlab.support.errors import InputError, under
from cnnlab.support.files import as_path, write_atomically
from cnnlab.support.log import warn
from cnnlab.support.options import Count, checked, copied
from cnnlab.tasks import TaskName

MEAN = "targets/mean"  # no layer's name has a slash
STD = "targets/std"
OneLoss = str | Mapping[str, Any] | Loss


class Model:
    """A network with its weights. Arrays in and out are NumPy, and images are N×H×W×C.

    model = cnnlab.Model([L.Conv(16), L.ReLU(), L.Flatten(), L.Dense(10)], (32, 32, 3))
    cnnlab.Trainer(model, "adam").fit(x, y, epochs=5)
    probabilities = model.predict(x)

    Without a `loss`, it is the task's usual one, or else cross-entropy. A list is a sum.
    With `fuse=False` every layer runs its own `forward` and `backward`, which is slower.
    `tune` says whether a GPU times its convolutions' plans before it trains.
    """

    def __init__(
        self,
        layers: Sequence[Layer],
        input_shape: Sequence[int],
        loss: OneLoss | Sequence[OneLoss] | None = None,
        backend: BackendName = "auto",
        precision: Precision = "fp32",
        seed: int = 0,
        *,
        fuse: bool = True,
        tune: bool | Literal["auto"] = "auto",
        task: TaskName = "auto",
    ) -> None:
        task = checked("task", TaskName, task)
        shape = [input_shape] if isinstance(input_shape, int) else input_shape
        architecture = Architecture.parse({"input": shape, "layers": layers})
        network = Network(architecture)
        with under("loss"):
            chosen = tasks.choose_loss(loss, task, network)
        self._core = ModelCore(architecture, chosen, backend, precision, seed, fuse)
        self._core.state_task(task)
        self._core.tune = checked("tune", Tune, tune)
        self._core.parameters.initialize(self._core.seed)

    @classmethod
    def from_config(cls, config: Source, overrides: Mapping[str, Any] | None = None) -> "Model":
        """The untrained model of a config: a path, a shipped name or a dict. It reads no data.

        model = cnnlab.Model.from_config("cnn4", {"seed": 1})
        """
        c, places = load_config(config, overrides)
        with places.blame():
            return front_of(ModelCore.from_config(c))

    @property
    def backend(self) -> str:
        """The one in use: "numpy" or "cuda"."""
        return self._core.ops.name

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self._core.network.input_shape

    @property
    def layers(self) -> list[Layer]:
        """Copies of the layers, each with its `name` and `output_shape`, but without weights."""
        return Network(self._core.network.architecture).layers

    @property
    def task(self) -> str:
        """classes, tags, masks or values. It is "auto" until you or training settle it."""
        return self._core.task_name

    @task.setter
    def task(self, name: TaskName) -> None:
        self._core.state_task(name)

    @property
    def classes(self) -> list[str] | None:
        """The classes' names, if they are known. Assign a list, or None."""
        return self._core.classes

    @classes.setter
    def classes(self, names: list[str] | None) -> None:
        self._core.classes = names

    @property
    def thresholds(self) -> list[float] | None:
        """For tags: each is given where model.predict(x) > model.thresholds. Otherwise None.

        Training chooses each for its F1 on the validation split, and without one it is ½.
        Assign a number for each tag, or one for all.
        """
        return self._core.task.thresholds

    @thresholds.setter
    def thresholds(self, values: ArrayLike | None) -> None:
        self._core.task.set_thresholds(values, "thresholds")

    @property
    def test_augment(self) -> dict[str, Any]:
        """The views that `predict` and `evaluate` average over. Assign options, or None."""
        return self._core.preprocessing.test_augment.plain()

    @test_augment.setter
    def test_augment(self, options: Mapping[str, Any] | None) -> None:
        self._core.set_test_augment(options)

    # ---- Using the model ----

    def predict(self, x: ArrayLike) -> np.ndarray:
        """Probabilities (N, classes), or the outputs themselves for a quadratic loss.

        labels = model.predict(x).argmax(axis=1)
        """
        return prediction.predict_arrays(self._core, x)

    def evaluate(self, x: ArrayLike, y: ArrayLike) -> dict[str, Any]:
        """The "loss" and the task's scores by name. One that cannot be worked out is None.

        model.evaluate(x, y)["accuracy"]

        classes   accuracy, balanced_accuracy, f1, auc
        tags      average_precision, auc, f1, accuracy
        masks     mean_iou, dice, accuracy
        values    r2, mae, rmse, and an accuracy of None

        With test-time augmentation there is also "plain_accuracy", the accuracy without it.
        """
        samples = self._core.checked_samples(x, y)
        scores = evaluation.examine(self._core, samples, only_scores=True).scores
        if not np.isfinite(scores["loss"]):
            warn(f"warning: {DIVERGED}")
        return scores

    def preprocess(self, x: ArrayLike) -> np.ndarray:
        """What `predict` feeds the first layer, as in model.activations(model.preprocess(x))."""
        return inspection.outputs_of(self._core, [], x, self.input_shape)

    def embed(self, x: ArrayLike, layer: str | None = None) -> np.ndarray:
        """What the last dense layer is given for each sample, or a named layer's output.

        features = model.embed(x)

        It preprocesses as `predict` does, and works a batch at a time.
        """
        return inspection.embed(self._core, x, layer)

    def forward(self, x: ArrayLike) -> np.ndarray:
        """The last layer's output, in inference mode.

        scores = model.forward(x)

        Here and in `activations`, `gradients` and `trace`, uint8 is preprocessed as for `predict`.
        Floats are taken as they are, so give those as model.preprocess(x).
        """
        return inspection.forward(self._core, x)

    def activations(self, x: ArrayLike) -> dict[str, np.ndarray]:
        """Every layer's output by its name, in inference mode.

        maps = model.activations(x)["conv1"]
        """
        return inspection.activations(self._core, x)

    def gradients(self, x: ArrayLike, y: ArrayLike) -> tuple[float, dict[str, np.ndarray]]:
        """The loss of one batch, and its gradient for each trainable parameter.

        loss, gradients = model.gradients(x, y)

        It runs in training mode, and changes nothing. So it always draws the same dropout mask.
        To train in a loop of your own, call `Trainer.step`.
        """
        return inspection.gradients(self._core, x, y)

    def trace(
        self,
        x: ArrayLike,
        y: ArrayLike | None = None,
        *,
        training: bool = True,
        output_gradient: ArrayLike | None = None,
    ) -> inspection.Traces:
        """The pass that `gradients` makes, layer by layer: each one's signal, output and delta.

        model.trace(x, y)["conv1"].delta

        With `training=False` the layers run as in `predict`. In place of y and the loss, an
        `output_gradient` may give the gradient of what `forward` returns. Print it for a table.
        """
        return inspection.trace(self._core, x, y, output_gradient, training)

    def saliency(self, x: ArrayLike, target: int | str | ArrayLike | None = None) -> np.ndarray:
        """N×H×W: how steeply a class's score changes with each pixel. x is as for `predict`.

        maps = model.saliency(x, "cat")

        The `target` is a class's number or name, or one for each sample. By default it is the
        predicted class.
        """
        return attribution.saliency(self._core, x, target)

    def gradcam(
        self, x: ArrayLike, target: int | str | ArrayLike | None = None, layer: str | None = None
    ) -> np.ndarray:
        """N×H×W: where a layer's feature maps speak for a class. x and target are as in `saliency`.

        maps = model.gradcam(x, layer="relu2")

        By default the `layer` is the last whose maps are at least 4×4.
        """
        return attribution.grad_cam(self._core, x, target, layer)

    def health(self, x: ArrayLike, y: ArrayLike) -> Health:
        """Each layer's activations, dead units and gradient norm, and notes on what is wrong.

        print(model.health(x, y))

        It takes samples as `evaluate` does, and looks at up to 512 of them in training mode.
        """
        return Health(self._core, some_samples(self._core, x, y))

    def draw(self) -> Any:
        """The network as a matplotlib Figure, as in model.draw().savefig("network.pdf")."""
        from cnnlab.report.diagram import draw_network

        return draw_network(self._core.network)

    def summary(self, batch_size: int = 128) -> Summary:
        """Each layer's shape and counts, and the memory they take. Print it for a table.

        print(model.summary())
        """
        return Summary(self._core.network, checked("batch_size", Count, batch_size))

    # ---- Its weights ----

    def state_dict(self) -> dict[str, np.ndarray]:
        """A copy of every tensor, by name.

        filters = model.state_dict()["conv1.weight"]

        If a run has standardised the targets, "targets/mean" and "targets/std" hold their scale.
        """
        scale = self._core.preprocessing.targets
        if scale is None:
            return self._core.weights()
        return self._core.weights() | {MEAN: np.array(scale.mean), STD: np.array(scale.std)}

    def load_state_dict(self, tensors: Mapping[str, np.ndarray]) -> None:
        """Replaces every tensor. The names and shapes must be exactly those of `state_dict`.

        model.load_state_dict(other.state_dict())

        A scale of the targets comes with the weights. Without one, the model keeps its own.
        The tags' thresholds suit only the weights that they were chosen for, so they return to ½.
        """
        if not isinstance(tensors, Mapping):
            raise InputError("load_state_dict takes a dict of arrays. cnnlab.load opens a file.")
        weights = dict(tensors)
        scale = None
        if MEAN in weights and STD in weights:
            with under("targets"):
                scale = Normalization(*(np.ravel(weights.pop(key)).tolist() for key in (MEAN, STD)))
                scale.check_channels(self._core.network.output_shape[-1])
        before = self._core.weights() if self._core.preprocessing.thresholds else {}
        self._core.load_weights(weights)
        if not all(np.array_equal(was, weights[name]) for name, was in before.items()):
            self.thresholds = None
        if scale and self._core.task.can_scale_targets():  # probabilities have no scale
            self._core.preprocessing.targets = scale
        self._core.version += 1

    def save(self, path: str | PathLike[str]) -> None:
        """Writes one safetensors file, which is all that `cnnlab.load` needs.

        model.save("model.safetensors")
        """
        run_folder.protect(as_path(path), [model_file.BEST, model_file.LAST])  # it needs both
        model_file.write(as_path(path), self._core.state())

    def export(
        self, path: str | PathLike[str], *, format: Literal["onnx", "timm"] = "onnx"
    ) -> None:
        """Writes an ONNX file that gives what `predict` gives, or a folder that timm opens.

        model.export("model.onnx")

        With format="timm" the model must have one of the zoo's architectures.
        """
        from cnnlab.interop import export, timm_folder

        if checked("format", Literal["onnx", "timm"], format) == "timm":
            timm_folder.write(as_path(path), self._core.state())
            return
        output = export.choose_output(str(as_path(path)), ".onnx")
        export.protect_others(output)
        content, _ = export.as_onnx(export.exportable(Path("the model"), self._core.state()))
        write_atomically(output, content)

    def report(
        self,
        x: ArrayLike,
        y: ArrayLike,
        path: str | PathLike[str] = "report.html",
        history: Sequence[dict[str, Any]] | None = None,
    ) -> None:
        """Writes a page on how it does with these samples: model.report(x, y, "report.html")."""
        from cnnlab.report.page import write_model_report

        write_model_report(self._core, x, y, as_path(path), history)

    def __repr__(self) -> str:
        return repr(Outline(self._core.network, self._core.loss.kind))

    def _repr_html_(self) -> str:
        return Outline(self._core.network, self._core.loss.kind).html()

    def __copy__(self) -> "Model":
        """It is built anew: copied one by one, views would leave their buffer."""
        core = self._core
        content = core.state()
        content.description = copied(content.description)
        return _built(content, self.backend, core.fuse, core.tune)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Model":
        return self.__copy__()

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle names each layer by its kind, as a model file does."""
        core = self._core
        for part in (*walk(core.network.layers), core.loss):
            if part.is_superseded():
                raise InputError(
                    f"{part.kind} has been defined anew since this model was built, so a pickle "
                    "would open with other code. Use copy.deepcopy to keep the old code, or "
                    "model.save and cnnlab.load to take the new."
                )
        content = self._core.state()
        saved = content.description.for_sharing(), content.tensors
        return _rebuild, (*saved, self.backend, core.fuse, core.tune, model_file.FORMAT_VERSION)


def core_of(model: Model) -> ModelCore:
    """For cnnlab's own code. A model shows its users only what will stay in later releases."""
    return model._core  # noqa: SLF001


def front_of(core: ModelCore) -> Model:
    model = Model.__new__(Model)  # __init__ would make a core of its own
    model._core = core  # noqa: SLF001
    return model


def load(
    path: str | PathLike[str], backend: BackendName = "auto", precision: Precision | None = None
) -> Model:
    """A saved model: a file, or a run's folder (its best model if it has one, else its last).

    model = cnnlab.load("runs/cnn4")
    model = cnnlab.load("hf:timm/resnet18.a1_in1k")  # pretrained, from the Hugging Face Hub
    """
    return front_of(ModelCore.load(path, backend, precision))


def predict_files(
    model: Model,
    paths: str | PathLike[str] | Iterable[str | PathLike[str]],
    top: int = 1,
    *,
    output: str | PathLike[str] | None = None,
    overlay: bool = False,
) -> Iterator[dict[str, Any]]:
    """The `top` likeliest classes of each image in those files and folders, one image at a time.

    for result in cnnlab.predict_files(model, "photos", top=2):
        print(result["file"], result["predictions"])

    A model of tags gives at least all its "tags", and one of values gives "values". One of masks
    writes each "mask" to the folder `output`, and with `overlay` lays it over its photo too.

    It goes on past files that cannot be read. After the last image, an error names them.
    """
    return prediction.predict_images(core_of(model), paths, top, output, overlay)


def evaluate_folder(model: Model, folder: str | PathLike[str]) -> dict[str, Any]:
    """What `cnnlab evaluate --json` prints, for a folder of classes or for its test/.

    cnnlab.evaluate_folder(model, "more_photos")["accuracy"]
    """
    core = core_of(model)
    core.require_pixels()
    source = Folder(str(as_path(folder).resolve()))
    samples, copies = saved_data.read_test_split(core, source, asked_for=True)
    return evaluation.as_json(evaluation.score(core, samples), copies)


def unpickle(
    description: Any,
    tensors: dict[str, np.ndarray],
    backend: str,
    fuse: bool = True,
    tune: Tune = "auto",
    version: int = 3,
) -> Model:
    """From what `Model.__reduce__` gave. Pickles up to format 3 do not say their version."""
    content = ModelFile(model_file.parse_description(description, version), tensors)
    return _built(content, backend, fuse, tune)


def _built(content: ModelFile, backend: str, fuse: bool, tune: Tune) -> Model:
    core = ModelCore.from_file(Path("the copy"), content, backend, content.description.precision)
    core.plan(fuse)
    core.tune = tune
    return front_of(core)
