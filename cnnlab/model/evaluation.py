"""Using a saved model: scoring it on a test set, and classifying image files."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from cnnlab.config import load_config
from cnnlab.data import images
from cnnlab.data.dataset import Split
from cnnlab.data.source import DataSource, labels_of, relabel
from cnnlab.layers.base import show_shape
from cnnlab.losses import BinaryCrossEntropy, Loss, Quadratic
from cnnlab.model import Model, core_of, from_file, model_file
from cnnlab.model.core import ModelCore
from cnnlab.model.inference import Batch
from cnnlab.model.targets import has_accuracy
from cnnlab.support.errors import InputError, OptionError, suggest, under
from cnnlab.support.files import as_path
from cnnlab.support.log import warn
from cnnlab.support.options import Count, checked

FILES_AT_ONCE = 64

PathName = str | PathLike[str]


def load_with_test_set(
    path: str | PathLike[str], overrides: Mapping[str, Any]
) -> tuple[Model, Split]:
    """A model, and the test split of the data that it was trained on or that `overrides` name."""
    for key in overrides:
        if key.split(".")[0] == "test_augment":
            raise InputError(f"{key} has a flag of its own: --test-augment '{{flip: true}}'.")
        if key.split(".")[0] not in ("data", "backend", "precision", "fuse"):
            raise InputError(f"{key} is fixed by the model. Set data, backend, precision or fuse.")
    file = model_file.find(as_path(path))
    content = model_file.read(file)
    saved = {key: content.description.plain()[key] for key in ("model", "data")}
    if saved["data"] and overrides.get("data.name", saved["data"]["name"]) != saved["data"]["name"]:
        saved["data"] = None  # its path and classes belong to the other source
    if saved["data"] and "data.path" in overrides:
        saved["data"] = saved["data"] | {"limit": None}
    config, places = load_config(saved, overrides)
    places[()] = str(file)
    model = from_file(
        file, content, config.backend, config.precision if "precision" in overrides else None
    )
    core_of(model).plan(config.fuse)
    with places.blame(), under("data"):
        if config.data is None:
            raise OptionError("no data set is recorded. Add --set data.name=npz --set data.path=F.")
        return model, _test_split(
            model, config.data, asked_for=bool({"data", "data.path"} & set(overrides))
        )


def _test_split(model: Model, source: DataSource, asked_for: bool) -> Split:
    """With the model's labels. A folder without splits is a test set only if it was asked for."""
    dataset = source.read_test(model.input_shape)
    if dataset.test is None or not (dataset.has_splits or asked_for):
        raise OptionError(
            "there is no test split. Name a folder that holds the classes' folders directly, "
            "with --set data.path=FOLDER."
        )
    limited = [f"data.limit is {source.limit:,}"] if source.limit == len(dataset.test.x) else []
    _tell(dataset.notes + limited)
    return _with_models_labels(dataset.test, dataset.classes, model)


def _with_models_labels(test: Split, names: list[str] | None, model: Model) -> Split:
    """Matches classes by name. A class without one goes by its number."""
    known = class_names(model)
    if names is None:
        labels = labels_of(test)
        if model.classes is None or labels is None or not all(map(str.isdecimal, known)):
            return test
        found = {int(label): str(label) for label in np.unique(labels)}
    elif model.classes is None and len(names) == len(known) and not set(names) & set(known):
        return test  # only their order can tell
    else:
        found = dict(enumerate(names))
    if unknown := [name for name in found.values() if name not in known]:
        raise OptionError(
            f"the model has no class '{unknown[0]}'. {suggest(unknown[0], known)} "
            "To leave classes out, list the others in data.classes."
        )
    return relabel(test, {label: known.index(name) for label, name in found.items()})


def evaluate_folder(model: Model, folder: str | PathLike[str]) -> dict[str, Any]:
    """What `cnnlab evaluate --json` prints, for a folder of classes or for its test/."""
    source = DataSource("folder", str(as_path(folder).resolve()))
    return score(model, _test_split(model, source, asked_for=True))


@dataclass(frozen=True)
class Answers:
    """What a model makes of some samples."""

    x: np.ndarray
    y: np.ndarray  # labels (N,), or target values (N, outputs)
    predictions: np.ndarray  # (N, outputs)
    loss: float
    accuracy: float | None  # None for regression
    labels: np.ndarray | None  # each sample's true class, if each has exactly one
    plain_accuracy: float | None = None  # without test-time augmentation, where that is on

    @property
    def guesses(self) -> np.ndarray:
        return by_class(self.predictions).argmax(axis=1)


def examine(core: ModelCore, samples: Split) -> Answers:
    """`evaluate` and `predict` in a single pass through samples that have been checked."""
    (x, y), found = samples, []

    def noting_predictions() -> Iterator[Batch]:
        for batch in core.infer(x, y):
            found.append(core.predictions(batch))
            yield batch

    with core.working():
        scores = core.scores(noting_predictions(), has_accuracy(y, core.loss))
    labels = None if scores["accuracy"] is None else _labels(y, core.loss)
    return Answers(x, y, np.concatenate(found).reshape(len(x), -1), labels=labels, **scores)


def _labels(y: np.ndarray, loss: Loss) -> np.ndarray | None:
    if y.ndim == 1:
        return y
    if isinstance(loss, BinaryCrossEntropy) and y.shape[1] > 1:
        return None  # each output is a yes-or-no question of its own
    return by_class(y).argmax(axis=1)


def score(model: Model, test: Split) -> dict[str, Any]:
    """The loss, the accuracy, each class's scores, and the files that were taken for another."""
    core, names = core_of(model), class_names(model)
    answers = examine(core, core.checked_samples(*test, "test"))
    scores = {"loss": answers.loss, "accuracy": answers.accuracy, "samples": len(answers.x)}
    if answers.plain_accuracy is not None:
        scores["plain_accuracy"] = answers.plain_accuracy
    mistakes = []
    if (files := test.files) and answers.labels is not None:
        for file, label, p in zip(
            files, answers.labels, by_class(answers.predictions), strict=True
        ):
            if (guess := p.argmax()) != label:
                taken = {"predicted": names[guess], "probability": float(p[guess])}
                mistakes.append({"file": str(file), "class": names[label], **taken})
    return {**scores, "classes": class_scores(answers, names), "misclassified": mistakes}


def class_scores(answers: Answers, names: Sequence[str]) -> list[dict[str, Any]]:
    """For each class (regression has none):

    precision   of the samples taken for this class, the share that belong to it
    recall      of the samples that belong to it, the share taken for it
    f1          their harmonic mean
    """
    if answers.accuracy is None:
        return []
    if answers.labels is None:
        is_taken, belongs = answers.predictions > 0.5, answers.y > 0.5
    else:
        every = np.arange(len(names))
        is_taken, belongs = answers.guesses[:, None] == every, answers.labels[:, None] == every
    counts = (mask.sum(axis=0).tolist() for mask in (is_taken & belongs, is_taken, belongs))
    return [
        {
            "class": name,
            "precision": right / max(taken, 1),
            "recall": right / max(belong, 1),
            "f1": 2 * right / max(taken + belong, 1),
            "samples": belong,
        }
        for name, right, taken, belong in zip(names, *counts, strict=True)
    ]


def predict_files(
    model: Model, paths: PathName | Iterable[PathName], top: int = 1
) -> Iterator[dict[str, Any]]:
    """The `top` likeliest classes of each image in those files and folders, one image at a time."""
    top = checked("top", Count, top)
    if len(model.input_shape) != 3:
        raise InputError(f"the model takes {show_shape(model.input_shape)}, not images.")
    if predicts_values(model):
        raise InputError("the model predicts values, not classes. Call model.predict from Python.")
    listed = [paths] if isinstance(paths, str | PathLike) else paths
    files = [file for path in listed for file in _image_files(as_path(path))]
    images.check_decodable(files, model.input_shape)
    return _predictions(model, files, top)


def _predictions(model: Model, files: list[Path], top: int) -> Iterator[dict[str, Any]]:
    names = class_names(model)
    for start in range(0, len(files), FILES_AT_ONCE):
        some = files[start : start + FILES_AT_ONCE]
        for file, p in zip(some, by_class(model.predict(read_inputs(model, some))), strict=True):
            likeliest = np.argsort(-p, kind="stable")[:top]
            guesses = [{"class": names[k], "probability": float(p[k])} for k in likeliest]
            yield {"file": str(file), "predictions": guesses}


def read_inputs(model: Model, files: Sequence[Path]) -> np.ndarray:
    """Image files as a batch, with the size and the range of the model's training images."""
    height, width, channels = model.input_shape
    x = np.stack([images.read_image(file, (height, width, channels)) for file in files])
    return x.astype(np.float32) if core_of(model).preprocessing.pixels == "0-255" else x


def _image_files(path: Path) -> list[Path]:
    if not path.exists():
        raise InputError(f"{path}: there is no such file or folder.")
    if not path.is_dir():
        return [path]
    files = images.find_files(path)
    _tell(images.notes_on_others(files))
    if not (files := [file for file in files if images.is_image(file)]):
        raise InputError(f"{path}: holds no images.")
    return files


def _tell(notes: list[str]) -> None:
    for note in notes:
        warn(f"note: {note}")


def predicts_values(model: Model) -> bool:
    return isinstance(core_of(model).loss, Quadratic) and model.classes is None


def by_class(predictions: np.ndarray) -> np.ndarray:
    """(N, classes). A single output is the probability of the second of two classes."""
    p = predictions.reshape(len(predictions), -1)
    return np.hstack([1 - p, p]) if p.shape[1] == 1 else p


def class_names(model: Model) -> list[str]:
    return model.classes or [str(label) for label in range(core_of(model).network.class_count)]
