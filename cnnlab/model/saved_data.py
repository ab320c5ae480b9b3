"""The data of a saved model: that of its run, or other data, with the model's own labels."""

from collections.abc import Mapping
from contextlib import suppress
from copy import copy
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
from cnnlab.data.groups import without_trained_groups
from cnnlab.data.holdout import Seen, with_fair_test, with_fair_validation
from cnnlab.data.sources import DataSource
from cnnlab.data.splits import split_named
from cnnlab.formats import model_file, run_folder, sources
from cnnlab.model.core import ModelCore
from cnnlab.support.errors import InputError, OptionError, suggest, under
from cnnlab.support.files import as_path
from cnnlab.support.log import tell_notes, warn


class Chosen(NamedTuple):
    core: ModelCore
    samples: Split  # with the model's labels
    origins: list[str] | list[int]  # each one's file, or its index in the array that it came from
    copies: int  # of what the model learned from, which are left out


def load_with_split(path: str | PathLike[str], overrides: Mapping[str, Any], split: str) -> Chosen:
    """A model, and "train", "validation" or "test" of its own data or of that in `overrides`."""
    core, source, places = load_with_source(path, overrides, keep_limit=split != "test")
    with places.blame(), under("data"):
        if split == "test":
            is_other = bool({"data", "data.path"} & set(overrides))
            last = _checkpoint_of(as_path(path))
            has_run = last.name == model_file.LAST and last.is_file()
            samples, copies = read_test_split(core, source, is_other, has_run)
        else:
            samples, copies = _as_divided(core, source, split, as_path(path))
    files = samples.files
    if files:
        return Chosen(core, samples, [str(file) for file in files], copies)
    return Chosen(core, Split(np.asarray(samples.x), samples.y), samples.rows, copies)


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
    if saved["data"] and "data.path" in overrides and saved["data"]["name"] == "table":
        is_same = str(as_path(str(overrides["data.path"])).resolve()) == saved["data"].get("path")
        if not is_same:  # another table's 1.jpg is another image
            saved["data"] = saved["data"] | {"images": None}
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
    config.data.expected_masks = core.expected_masks
    how.images = replace(how.images, **_fitting_asked_for(config.data, overrides))
    return core, config.data, places


def _with_paths(data: dict[str, Any], file: Path, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A model's file withholds its data's paths. The run that it lies in knows them."""
    withheld = [key for key, value in data.items() if value == model_file.WITHHELD]
    known = paths_of_run(file, data["name"]) if withheld else {}
    if "path" in withheld and "path" not in known and not {"data", "data.path"} & set(overrides):
        raise InputError(
            f"{file}: a model's file does not say where its data is. Add --set data.path=PATH, "
            "or name the run's folder."
        )
    if "group_pattern" in withheld:  # without one, other samples would silently be held out
        known.setdefault("group_pattern", model_file.WITHHELD)
    return data | {key: known.get(key) for key in withheld}


def paths_of_run(file: Path, source_name: str) -> dict[str, str]:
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
    return source.private() if source and source.name == source_name else {}


def _fitting_asked_for(source: DataSource, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Files are read as the model's were, except as these keys say."""
    section = overrides["data"] if isinstance(overrides.get("data"), Mapping) else {}
    keys = [key for key in ("fit", "white_level") if key in section or f"data.{key}" in overrides]
    return {key: getattr(source, key) for key in keys}


def read_test_split(
    core: ModelCore, source: DataSource, asked_for: bool, has_run: bool = False
) -> tuple[Split, int]:
    """With the model's labels, and the number of copies that are left out of it.

    A folder without splits is a test set only if it was asked for.
    """
    how = core.preprocessing
    dataset = source.read_test(core.network.input_shape, how.images, core.task.names, numbered=True)
    if dataset.test is None or not (dataset.has_splits or asked_for):
        other = (
            "a folder that holds the classes' folders directly, with --set data.path=FOLDER"
            if source.name == "folder"
            else "other data with --set data.path=PATH"
        )
        raise OptionError(
            f"there is no test split. Name {other}, or score the run's own with --split validation."
        )
    is_trained = has_run or how.input_range is not None  # unlike a model that was only imported
    if is_trained and core.seen is None and not dataset.has_splits:
        _require_other_path(core, source)
    limited = [f"data.limit is {source.limit:,}"] if source.limit == len(dataset.test.x) else []
    fair = with_fair_test(dataset, _seen(core, source, dataset, asked_for))
    if fair.test is None and asked_for and core.seen is None:
        # Nothing says that the model learned from this data, and an npz file must have an x_train.
        fair = replace(dataset, notes=[*dataset.notes, "the test split copies the training split"])
    if fair.test is None:
        raise OptionError(
            f"{fair.notes[-1]}. Name other data, or score the run's own with --split train."
        )
    tell_notes(fair.notes + limited)
    return with_models_labels(fair.test, fair.classes, core), fair.copies.get("test", 0)


def _require_other_path(core: ModelCore, source: DataSource) -> None:
    """Without digests, only its path can tell the data that a model learned from."""
    own = (core.data or {}).get("path")
    path = source.location
    if own and (path == Path(own) or (path.parent, split_named(path.name)) == (Path(own), "train")):
        raise OptionError(
            f"the model was trained on {path}. Name other data, or score the run's own with "
            "--split train or --split validation."
        )


def _seen(core: ModelCore, source: DataSource, dataset: Dataset, is_other: bool) -> Seen:
    """What the model learned from. Without a checkpoint, that is the data's own training split."""
    if core.seen and not dataset.has_splits:  # it may be the run's val/, named to be scored
        return core.seen._replace(validation=core.seen.validation[:0])
    if core.seen is None and dataset.has_train and source.limit and not is_other:
        dataset = source.divide(dataset, core.split_seed, core.task.has_labels, core.split_rule)
    return core.seen or Seen.of(dataset)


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


def _as_divided(core: ModelCore, source: DataSource, split: str, path: Path) -> tuple[Split, int]:
    """The run's rule, with its seed and its samples, holds out the same ones again."""
    how = core.preprocessing.images
    source = copy(source)
    source.inherited = how
    source.fit = how.fit
    source.white_level = how.white_level
    source.inherited = how
    dataset = source.read(core.network.input_shape, numbered=True)
    is_drawn = (source.validation or source.folds) and dataset.validation is None
    dataset = source.divide(dataset, core.split_seed, core.task.has_labels, core.split_rule)
    if split == "validation" and _has_changed(dataset, path):
        if core.seen:
            dataset = without_trained_groups(dataset, core.seen.training)
            dataset = with_fair_validation(dataset, core.seen.training)
        elif is_drawn:
            warn(
                "warning: the data is not what the run had, so other samples are held out now. "
                "The model may have learned from some of the validation split."
            )
    samples = dataset.train if split == "train" else dataset.validation
    tell_notes(dataset.notes)
    if samples is None:
        why = "only copies of training samples" if dataset.copies else "no samples"
        raise OptionError(f"there is no validation split, as the run held {why} out.")
    return with_models_labels(samples, dataset.classes, core), dataset.copies.get(split, 0)


def _has_changed(dataset: Dataset, path: Path) -> bool:
    """Only a run's checkpoint can tell."""
    last = _checkpoint_of(path)
    if not last.is_file():
        return False
    return bool(run_folder.change_of_data(model_file.read(last), dataset.fingerprints()))


def _checkpoint_of(path: Path) -> Path:
    """Where that of a run's folder or of its best model would lie. Any other file stands for it."""
    last = path.with_name(model_file.LAST) if path.name == model_file.BEST else path
    return last / model_file.LAST if last.is_dir() else last
