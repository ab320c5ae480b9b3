"""Scoring a saved model on a test set."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from cnnlab.config import Places, load_config
from cnnlab.data.classes import Labels, labels_of, relabel, with_tags
from cnnlab.data.dataset import Split
from cnnlab.data.sources import DataSource
from cnnlab.data.sources.folder import Folder
from cnnlab.formats import sources
from cnnlab.losses import BinaryCrossEntropy, Loss
from cnnlab.model import Model, core_of
from cnnlab.model.core import DIVERGED, ModelCore
from cnnlab.model.inference import Batch
from cnnlab.model.segmentation import Overlap, segment
from cnnlab.model.targets import has_accuracy
from cnnlab.support.errors import InputError, OptionError, RunError, suggest, under
from cnnlab.support.files import as_path
from cnnlab.support.log import warn


def load_with_source(
    path: str | PathLike[str], overrides: Mapping[str, Any], keep_limit: bool = False
) -> tuple[ModelCore, DataSource, Places]:
    """A model, its config's `data` section after `overrides`, and where those keys came from.

    The run's `limit` does not apply to data at another path, unless it is to be kept.
    """
    for key in overrides:
        if key.split(".")[0] == "test_augment":
            raise InputError(f'{key} has a flag of its own: --test-augment "{{flip: true}}".')
        if key.split(".")[0] not in ("data", "backend", "precision", "fuse"):
            raise InputError(f"{key} is fixed by the model. Set data, backend, precision or fuse.")
    file, content = sources.read(path)
    saved = {key: content.description.plain()[key] for key in ("model", "data")}
    if saved["data"] and overrides.get("data.name", saved["data"]["name"]) != saved["data"]["name"]:
        saved["data"] = None  # its path and classes belong to the other source
    if saved["data"] and "data.path" in overrides and not keep_limit:
        saved["data"] = saved["data"] | {"limit": None}
    config, places = load_config(saved, overrides)
    places[()] = str(file)
    core = ModelCore.from_file(
        file, content, config.backend, config.precision if "precision" in overrides else None
    )
    core.plan(config.fuse)
    with places.blame(), under("data"):
        if config.data is None:
            raise OptionError("no data set is recorded. Add --set data.name=npz --set data.path=F.")
    if not core.loss.gives_probabilities:
        config.data.expect("values")
    how = core.preprocessing
    how.images = replace(how.images, **_fitting_asked_for(config.data, overrides))
    return core, config.data, places


def _fitting_asked_for(source: DataSource, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Files are read as the model's were, except as these keys say."""
    section = overrides["data"] if isinstance(overrides.get("data"), Mapping) else {}
    keys = [key for key in ("fit", "white_level") if key in section or f"data.{key}" in overrides]
    return {key: getattr(source, key) for key in keys}


def read_test_split(
    core: ModelCore, source: DataSource, asked_for: bool, numbered: bool = False
) -> Split:
    """With the model's labels. A folder without splits is a test set only if it was asked for."""
    how = core.preprocessing
    if source.reads_files:
        require_pixels(core)
    dataset = source.read_test(core.network.input_shape, how.images, core.names, numbered)
    if dataset.test is None or not (dataset.has_splits or asked_for):
        raise OptionError(
            "there is no test split. Name a folder that holds the classes' folders directly, "
            "with --set data.path=FOLDER."
            if source.name == "folder"
            else "there is no test split. Name other data with --set data.path=PATH."
        )
    limited = [f"data.limit is {source.limit:,}"] if source.limit == len(dataset.test.x) else []
    tell_notes(dataset.notes + limited)
    return with_models_labels(dataset.test, dataset.classes, core)


def with_models_labels(test: Split, names: list[str] | None, core: ModelCore) -> Split:
    """Matches classes by name. A class without one goes by its number."""
    known = core.names
    label_of = Labels(known)
    if test.y.ndim > 2:  # a mask holds the classes' numbers
        return test
    if names is not None and test.y.shape[1:] == (len(names),):  # a column for each
        return test if core.classes is None else Split(test.x, with_tags(test.y, names, known))
    if names is None:
        labels = labels_of(test)
        if core.classes is None or labels is None or not all(map(str.isdecimal, known)):
            return test
        found = {int(label): str(label) for label in np.unique(labels)}
    elif (
        core.classes is None and len(names) == len(known) and not any(n in label_of for n in names)
    ):
        return test  # only their order can tell
    else:
        found = dict(enumerate(names))
    found = {label: name for label, name in found.items() if (test.y == label).any()}
    unknown = [name for name in found.values() if name not in label_of]
    if unknown:
        raise OptionError(
            f"the model has no class '{unknown[0]}'. {suggest(unknown[0], known)} "
            "To leave classes out, list the others in data.classes."
        )
    return relabel(test, {label: label_of[name] for label, name in found.items()})


def evaluate_folder(model: Model, folder: str | PathLike[str]) -> dict[str, Any]:
    """What `cnnlab evaluate --json` prints, for a folder of classes or for its test/.

    cnnlab.evaluate_folder(model, "more_photos")["accuracy"]
    """
    core = core_of(model)
    source = Folder(str(as_path(folder).resolve()))
    return score(core, read_test_split(core, source, asked_for=True))


@dataclass(frozen=True)
class Answers:
    """What a model makes of some samples."""

    x: np.ndarray
    y: np.ndarray  # labels (N,), target values (N, outputs), or masks (N, H, W)
    predictions: np.ndarray  # (N, outputs), or masks
    loss: float
    accuracy: float | None  # None for regression
    labels: np.ndarray | None  # each sample's true class, if each has exactly one
    plain_accuracy: float | None = None  # without test-time augmentation, where that is on
    files: list[Path] | None = None  # each sample's, if they come from a folder
    mean_iou: float | None = None  # of masks

    @property
    def guesses(self) -> np.ndarray:
        return by_class(self.predictions).argmax(axis=1)


def examine(core: ModelCore, samples: Split) -> Answers:
    """`evaluate` and `predict` in a single pass through samples that have been checked."""
    x, y = samples
    found = []
    if y.ndim == 3:
        masks, scores = segment(core, x, y)
        return Answers(x, y, masks, labels=None, files=samples.files, **scores)

    def noting_predictions() -> Iterator[Batch]:
        for batch in core.infer(x, y):
            found.append(core.predictions(batch))
            yield batch

    with core.working():
        scores = core.scores(noting_predictions(), has_accuracy(y, core.loss))
    labels = labels_in(y, core.loss)
    predictions = np.concatenate(found).reshape(len(x), -1)
    y = y.reshape(len(y), -1) if y.ndim == 4 else y
    return Answers(x, y, predictions, labels=labels, files=samples.files, **scores)


def labels_in(y: np.ndarray, loss: Loss) -> np.ndarray | None:
    """Each sample's class, if the checked targets give each exactly one."""
    if not has_accuracy(y, loss) or y.ndim == 3:
        return None
    if y.ndim == 1:
        return y
    if isinstance(loss, BinaryCrossEntropy) and y.shape[1] > 1:
        return None  # each output is a yes-or-no question of its own
    return by_class(y).argmax(axis=1)


def checked_for(core: ModelCore, samples: Split, split: str = "") -> Split:
    x = as_trained(core, samples.x) if samples.files else samples.x
    return core.checked_samples(x, samples.y, split)


def score(core: ModelCore, test: Split, split: str = "test") -> dict[str, Any]:
    """The loss, the accuracy, each class's scores, and the files that were taken for another."""
    names = core.names
    answers = examine(core, checked_for(core, test, split))
    if not np.isfinite(answers.loss):
        raise RunError(DIVERGED)
    scores = {"loss": answers.loss, "accuracy": answers.accuracy, "samples": len(answers.x)}
    if answers.plain_accuracy is not None:
        scores["plain_accuracy"] = answers.plain_accuracy
    if answers.y.ndim == 3:
        scores["mean_iou"] = answers.mean_iou
    mistakes = []
    files = test.files
    if files and answers.labels is not None:
        for file, label, p in zip(
            files, answers.labels, by_class(answers.predictions), strict=True
        ):
            guess = p.argmax()
            if guess != label:
                taken = {"predicted": names[guess], "probability": float(p[guess])}
                mistakes.append({"file": str(file), "class": names[label], **taken})
    return {**scores, "classes": class_scores(answers, names), "misclassified": mistakes}


def class_scores(answers: Answers, names: Sequence[str]) -> list[dict[str, Any]]:
    """For each class (regression has none):

    precision   of the samples taken for this class, the share that belong to it
    recall      of the samples that belong to it, the share taken for it
    f1          their harmonic mean

    A class without samples has None for the last two. In masks each pixel is a sample, and there
    is also the iou.
    """
    if answers.accuracy is None:
        return []
    if answers.y.ndim == 3:
        overlap = Overlap.of(answers.y, answers.predictions, len(names))
        rows = zip(_shares(names, overlap), overlap.ious(), strict=True)
        return [row | {"iou": iou} for row, iou in rows]
    if answers.labels is None:
        is_taken = answers.predictions > 0.5
        belongs = answers.y > 0.5
    else:
        every = np.arange(len(names))
        is_taken = answers.guesses[:, None] == every
        belongs = answers.labels[:, None] == every
    return _shares(
        names, Overlap(*(m.sum(axis=0) for m in (is_taken & belongs, is_taken, belongs)))
    )


def _shares(names: Sequence[str], overlap: Overlap) -> list[dict[str, Any]]:
    counts = (some.tolist() for some in overlap)
    return [
        {
            "class": name,
            "precision": right / max(taken, 1),
            "recall": right / belong if belong else None,
            "f1": 2 * right / (taken + belong) if belong else None,
            "samples": belong,
        }
        for name, right, taken, belong in zip(names, *counts, strict=True)
    ]


def require_pixels(core: ModelCore) -> None:
    """Refuses image files for a model that learned on a scale which no file can be put on."""
    how = core.preprocessing
    if how.pixels != "other":
        return
    # An earlier release kept no range, and said "other" for a single pixel of 1.0001.
    stated = how.input_range is None and how.normalization
    if stated and all(0 < m < 1 for m in stated.mean) and max(stated.std) < min(stated.mean) + 0.1:
        return
    scale = "from {:g} to {:g}".format(*how.input_range) if how.input_range else "not pixels"
    raise InputError(
        f"the model was trained on floats that were {scale}, so it cannot take image files. Scale "
        "the images in the same way and call model.predict, or train on uint8."
    )


def as_trained(core: ModelCore, pixels: np.ndarray) -> np.ndarray:
    """Decoded files, on the scale of the model's training images."""
    how = core.preprocessing
    return np.asarray(pixels, np.float32) if how.pixels == "0-255" else pixels


def tell_notes(notes: list[str]) -> None:
    for note in notes:
        warn(f"note: {note}")


def predicts_values(core: ModelCore) -> bool:
    return not core.loss.gives_probabilities and core.classes is None


def predicts_tags(core: ModelCore) -> bool:
    """Whether it learned from samples that may each be in several named classes."""
    return (core.data or {}).get("targets") == "tags"


def by_class(predictions: np.ndarray) -> np.ndarray:
    """(N, classes). A single output is the probability of the second of two classes."""
    p = predictions.reshape(len(predictions), -1)
    return np.hstack([1 - p, p]) if p.shape[1] == 1 else p
