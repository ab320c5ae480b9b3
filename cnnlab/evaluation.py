"""Using a saved model: scoring it on a test set, and classifying image files."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from cnnlab import model_file
from cnnlab.config import load_config
from cnnlab.data import images
from cnnlab.data.dataset import Split
from cnnlab.data.source import relabel
from cnnlab.errors import InputError, OptionError, under
from cnnlab.layers.base import show_shape
from cnnlab.losses import BinaryCrossEntropy, Loss, Quadratic, Tally
from cnnlab.model import Model, from_file
from cnnlab.targets import has_accuracy

FILES_AT_ONCE = 64


def load_with_test_set(
    path: str | PathLike[str], overrides: Mapping[str, Any]
) -> tuple[Model, Split]:
    """A model, and the test split of the data that it was trained on or that `overrides` name."""
    for key in overrides:
        if key.split(".")[0] not in ("data", "backend", "precision"):
            raise InputError(f"{key} is fixed by the model. Set data, backend or precision.")
    file = model_file.find(Path(path))
    content = model_file.read(file)
    saved = {key: content.description.plain()[key] for key in ("model", "data", "precision")}
    if saved["data"] and overrides.get("data.name", saved["data"]["name"]) != saved["data"]["name"]:
        saved["data"] = None  # its path and classes belong to the other source
    config, places = load_config(saved, overrides)
    places[()] = str(file)
    model = from_file(file, content, config.backend, config.precision)
    with places.blame(), under("data"):
        if config.data is None:
            raise OptionError("no data set is recorded. Add --set data.name=npz --set data.path=F.")
        dataset = config.data.divide(config.data.read(model.input_shape), config.seed)
        if dataset.test is None:
            raise OptionError("there is no test split. Put test images under test/, beside train/.")
        if dataset.classes is None or model.classes is None:
            return model, dataset.test
        if unknown := [name for name in dataset.classes if name not in model.classes]:
            problem = f"the model knows {', '.join(model.classes)}, but not {', '.join(unknown)}."
            raise OptionError(f"{problem} Choose with data.classes.", "classes")
    by_name = {label: model.classes.index(name) for label, name in enumerate(dataset.classes)}
    return model, relabel(dataset.test, by_name)


@dataclass(frozen=True)
class Answers:
    """What a model makes of some samples."""

    x: np.ndarray
    y: np.ndarray  # labels (N,), or target values (N, outputs)
    predictions: np.ndarray  # (N, outputs)
    loss: float
    accuracy: float | None  # None for regression
    labels: np.ndarray | None  # each sample's true class, if each has exactly one

    @property
    def guesses(self) -> np.ndarray:
        return by_class(self.predictions).argmax(axis=1)


def examine(model: Model, split: Split, name: str = "test") -> Answers:
    """`model.evaluate` and `model.predict` in a single pass through the samples."""
    (x, y), ops, batches = model._samples(*split, name), model._ops, []
    with model._working():
        tally = Tally(model._loss, ops)
        for z, targets, clock in model._infer(model._inference, x, y, model._preprocessing):
            batches.append(ops.download(model._loss.finish(ops, z)))
            tally.add(z, targets, 1.0, clock)
        loss, accuracy, _ = tally.read()
    predictions = np.concatenate(batches).reshape(len(x), -1)
    if not has_accuracy(y, model._loss):
        return Answers(x, y, predictions, loss, None, None)
    return Answers(x, y, predictions, loss, accuracy, _labels(y, model._loss))


def _labels(y: np.ndarray, loss: Loss) -> np.ndarray | None:
    if y.ndim == 1:
        return y
    if isinstance(loss, BinaryCrossEntropy) and y.shape[1] > 1:
        return None  # each output is a yes-or-no question of its own
    return by_class(y).argmax(axis=1)


def score(model: Model, test: Split) -> dict[str, Any]:
    """The loss, the accuracy and each class's scores."""
    answers = examine(model, test)
    return {
        "loss": answers.loss,
        "accuracy": answers.accuracy,
        "samples": len(answers.x),
        "classes": class_scores(answers, class_names(model)),
    }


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


def classify_files(model: Model, paths: Sequence[Path], top: int) -> Iterator[dict[str, Any]]:
    """The `top` likeliest classes of each image in those files and folders."""
    if len(model.input_shape) != 3:
        raise InputError(f"the model takes {show_shape(model.input_shape)}, not images.")
    if predicts_values(model):
        raise InputError("the model predicts values, not classes. Call model.predict from Python.")
    names = class_names(model)
    files = [file for path in paths for file in _image_files(path)]
    images.check_decodable(files, model.input_shape)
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
    return x.astype(np.float32) if model._preprocessing.pixels == "0-255" else x


def _image_files(path: Path) -> list[Path]:
    if not path.exists():
        raise InputError(f"{path}: there is no such file or folder.")
    files = images.find_images(path) if path.is_dir() else [path]
    if not files:
        raise InputError(f"{path}: holds no images.")
    return files


def predicts_values(model: Model) -> bool:
    return isinstance(model._loss, Quadratic) and model.classes is None


def by_class(predictions: np.ndarray) -> np.ndarray:
    """(N, classes). A single output is the probability of the second of two classes."""
    p = predictions.reshape(len(predictions), -1)
    return np.hstack([1 - p, p]) if p.shape[1] == 1 else p


def class_names(model: Model) -> list[str]:
    count = max(math.prod(model._network.output_shape), 2)
    return model.classes or [str(label) for label in range(count)]
