"""Using a saved model: scoring it on a test set, and classifying image files."""

import math
from collections.abc import Iterator, Mapping, Sequence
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
from cnnlab.losses import Quadratic
from cnnlab.model import Model, from_file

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


def score(model: Model, test: Split) -> dict[str, Any]:
    """The loss and accuracy, and for each class:

    precision   of the samples taken for this class, the share that belong to it
    recall      of the samples that belong to it, the share taken for it
    f1          their harmonic mean
    """
    x, y = model._samples(*test, "test")
    scores = {**model.evaluate(x, y), "samples": len(x), "classes": []}
    if y.ndim == 1:
        guesses = _class_probabilities(model, x).argmax(axis=1)
        for label, name in enumerate(_class_names(model)):
            taken, belong = int((guesses == label).sum()), int((y == label).sum())
            right = int(((guesses == label) & (y == label)).sum())
            precision, recall = right / max(taken, 1), right / max(belong, 1)
            f1 = 2 * right / max(taken + belong, 1)
            row = {"precision": precision, "recall": recall, "f1": f1, "samples": belong}
            scores["classes"].append({"class": name, **row})
    return scores


def classify_files(model: Model, paths: Sequence[Path], top: int) -> Iterator[dict[str, Any]]:
    """The `top` likeliest classes of each image in those files and folders."""
    if len(model.input_shape) != 3:
        raise InputError(f"the model takes {show_shape(model.input_shape)}, not images.")
    if isinstance(model._loss, Quadratic) and model.classes is None:
        raise InputError("the model predicts values, not classes. Call model.predict from Python.")
    height, width, channels = model.input_shape
    shape, names = (height, width, channels), _class_names(model)
    files = [file for path in paths for file in _image_files(path)]
    images.check_decodable(files, shape)
    for start in range(0, len(files), FILES_AT_ONCE):
        some = files[start : start + FILES_AT_ONCE]
        x = np.stack([images.read_image(file, shape) for file in some])
        if model._preprocessing.pixels == "0-255":
            x = x.astype(np.float32)
        for file, p in zip(some, _class_probabilities(model, x), strict=True):
            likeliest = np.argsort(-p, kind="stable")[:top]
            guesses = [{"class": names[k], "probability": float(p[k])} for k in likeliest]
            yield {"file": str(file), "predictions": guesses}


def _image_files(path: Path) -> list[Path]:
    if not path.exists():
        raise InputError(f"{path}: there is no such file or folder.")
    files = images.find_images(path) if path.is_dir() else [path]
    if not files:
        raise InputError(f"{path}: holds no images.")
    return files


def _class_probabilities(model: Model, x: np.ndarray) -> np.ndarray:
    """(N, classes). A single output is the probability of the second of two classes."""
    p = model.predict(x).reshape(len(x), -1)
    return np.hstack([1 - p, p]) if p.shape[1] == 1 else p


def _class_names(model: Model) -> list[str]:
    count = max(math.prod(model._network.output_shape), 2)
    return model.classes or [str(label) for label in range(count)]
