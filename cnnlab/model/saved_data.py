"""The data of a saved model: that of its run, or other data, with the model's own labels."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cnnlab import tasks
from cnnlab.config import HEADER, Places, load_config
from cnnlab.config.reader import read_file
from cnnlab.data.classes import Labels, labels_of, relabel, with_tags
from cnnlab.data.dataset import Dataset, Split
from cnnlab.data.sources import DataSource
from cnnlab.formats import model_file, run_folder, sources
from cnnlab.model.core import ModelCore
from cnnlab.support.errors import InputError, OptionError, suggest, under
from cnnlab.support.files import as_path
from cnnlab.support.log import tell_notes, warn


class Chosen(NamedTuple):
    core: ModelCore
    samples: Split  # with the model's labels
    origins: list[str] | list[int]  # each one's file, or its index in the array that it came from


def load_with_split(path: str | PathLike[str], overrides: Mapping[str, Any], split: str) -> Chosen:
    """A model, and "train", "validation" or "test" of its own data or of that in `overrides`."""
    core, source, places = load_with_source(path, overrides, keep_limit=split != "test")
    with places.blame(), under("data"):
        if split == "test":
            samples = read_test_split(core, source, bool({"data", "data.path"} & set(overrides)))
        else:
            samples = _as_divided(core, source, split, as_path(path))
    files = samples.files
    if files:
        return Chosen(core, samples, [str(file) for file in files])
    return Chosen(core, Split(np.asarray(samples.x), samples.y), samples.rows)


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
    saved["data"] = saved["data"] and _with_paths(saved["data"], file, overrides)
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
    config.data.expect(tasks.wanted_targets(core.task_name, core.loss))
    if config.data.reads_files:
        core.require_pixels()
    how = core.preprocessing
    how.images = replace(how.images, **_fitting_asked_for(config.data, overrides))
    return core, config.data, places


def _with_paths(data: dict[str, Any], file: Path, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A model's file withholds its data's paths. The run that it lies in knows them."""
    withheld = [key for key, value in data.items() if value == model_file.WITHHELD]
    known = _paths_of_run(file, data["name"]) if withheld else {}
    if "path" in withheld and "path" not in known and not {"data", "data.path"} & set(overrides):
        raise InputError(
            f"{file}: a model's file does not say where its data is. Add --set data.path=PATH, "
            "or name the run's folder."
        )
    return data | {key: known.get(key) for key in withheld}


def _paths_of_run(file: Path, source_name: str) -> dict[str, str]:
    """Those in the config or else the checkpoint, if `file` is the best model of a run."""
    best = file if file.name == model_file.BEST else file.resolve()
    if best.name != model_file.BEST:
        return {}
    config = best.with_name(run_folder.CONFIG)
    source = None
    with suppress(InputError):
        if config.is_file() and read_file(config).startswith(HEADER):  # not a user's own
            source = load_config(config)[0].data
    last = best.with_name(model_file.LAST)
    if source is None and last.is_file():
        data = model_file.read(last).description.data
        source = data and DataSource.parse(data)
    return source.paths() if source and source.name == source_name else {}


def _fitting_asked_for(source: DataSource, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Files are read as the model's were, except as these keys say."""
    section = overrides["data"] if isinstance(overrides.get("data"), Mapping) else {}
    keys = [key for key in ("fit", "white_level") if key in section or f"data.{key}" in overrides]
    return {key: getattr(source, key) for key in keys}


def read_test_split(core: ModelCore, source: DataSource, asked_for: bool) -> Split:
    """With the model's labels. A folder without splits is a test set only if it was asked for."""
    how = core.preprocessing
    dataset = source.read_test(core.network.input_shape, how.images, core.task.names, numbered=True)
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
    known = core.task.names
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


def _as_divided(core: ModelCore, source: DataSource, split: str, path: Path) -> Split:
    """The seed and the labels decide which samples are held out, so the run's come out again."""
    how = core.preprocessing.images
    source = replace(source, fit=how.fit, white_level=how.white_level)
    dataset = source.read(core.network.input_shape, numbered=True)
    is_drawn = source.validation and dataset.validation is None
    dataset = source.divide(dataset, core.seed, core.task.has_labels)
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
    if not last.is_file():
        return False
    return bool(run_folder.change_of_data(model_file.read(last), dataset.fingerprints()))
