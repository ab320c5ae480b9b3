"""One split of a saved model's data, with each sample's place in its source."""

from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cnnlab.data.dataset import Dataset, Split
from cnnlab.data.sources import DataSource
from cnnlab.formats import model_file
from cnnlab.model.core import ModelCore
from cnnlab.model.evaluation import (
    load_with_source,
    read_test_split,
    require_pixels,
    tell_notes,
    with_models_labels,
)
from cnnlab.support.errors import OptionError, under
from cnnlab.support.files import as_path
from cnnlab.support.log import warn


class Chosen(NamedTuple):
    core: ModelCore
    samples: Split  # with the model's labels
    origins: list[str] | list[int]  # each one's file, or its index in the array that it came from


def load_with_split(path: str | PathLike[str], overrides: Mapping[str, Any], split: str) -> Chosen:
    """A model, and "train", "validation" or "test" of its own data or of that in `overrides`."""
    core, source, places = load_with_source(path, overrides, keep_limit=split != "test")
    with places.blame(), under("data"):
        if split == "test":
            samples = read_test_split(
                core, source, bool({"data", "data.path"} & set(overrides)), numbered=True
            )
        else:
            samples = _as_divided(core, source, split, as_path(path))
    files = samples.files
    if files:
        return Chosen(core, samples, [str(file) for file in files])
    return Chosen(core, Split(np.asarray(samples.x), samples.y), samples.rows)


def _as_divided(core: ModelCore, source: DataSource, split: str, path: Path) -> Split:
    """The seed and the labels decide which samples are held out, so the run's come out again."""
    if source.reads_files:
        require_pixels(core)
    how = core.preprocessing.images
    source = replace(source, fit=how.fit, white_level=how.white_level)
    dataset = source.read(core.network.input_shape, numbered=True)
    is_drawn = source.validation and dataset.validation is None
    dataset = source.divide(dataset, core.seed, dataset.classes is not None)
    samples = dataset.train if split == "train" else dataset.validation
    if samples is None:
        raise OptionError("there is no validation split, as the run held no samples out.")
    tell_notes(dataset.notes)
    if is_drawn and _has_changed(dataset, path):
        warn(
            "warning: the data is not what the run had, so other samples are held out now. "
            "The model may have learned from some of the validation split."
        )
    return with_models_labels(samples, dataset.classes, core)


def _has_changed(dataset: Dataset, path: Path) -> bool:
    """Only a run's checkpoint can tell."""
    last = path.with_name(model_file.LAST) if path.name == model_file.BEST else path
    last = last / model_file.LAST if last.is_dir() else last
    saved = (model_file.read(last).training or {}) if last.is_file() else {}
    return any(saved.get(key, now) != now for key, now in dataset.fingerprints().items())
