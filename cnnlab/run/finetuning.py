"""Starting a run from a model that was trained on something else."""

import json
from pathlib import Path

import numpy as np

from cnnlab import tasks
from cnnlab.config import Config
from cnnlab.config.schema import head_of
from cnnlab.data.classes import Labels
from cnnlab.data.dataset import Dataset
from cnnlab.data.holdout import Seen, count_copies
from cnnlab.data.images.reading import Fitting
from cnnlab.data.preprocessing import Normalization
from cnnlab.data.sources import DataSource
from cnnlab.formats import hub, pytorch, sources
from cnnlab.formats.model_file import ModelFile
from cnnlab.layers import Sigmoid, Softmax
from cnnlab.layers.base import Layer
from cnnlab.losses import BinaryCrossEntropy
from cnnlab.model.core import ModelCore
from cnnlab.support.errors import InputError, OptionError
from cnnlab.support.log import warn


def fit_head(config: Config, classes: int | None, y: np.ndarray) -> None:
    """Gives the config's last dense layer an output for each class, or else for each column of y.

    It also gives the network an end that suits the loss.
    """
    outputs = classes or tasks.count_columns(y, config.loss)
    head = head_of(config.model.layers)
    layers = config.model.layers
    assert head is not None  # ModelSection.check has seen to that
    is_binary = isinstance(config.loss, BinaryCrossEntropy)
    end = layers[-1].kind if layers[-1].built_in else ""
    if end in ("softmax", "sigmoid") and config.loss.final not in (None, end):
        layers[-1] = Sigmoid() if is_binary else Softmax()
    elif not config.loss.final and classes is None and _is_out_of_reach(y, end):
        del layers[-1]
    if outputs and not (is_binary and (head.units, outputs) == (1, 2)):
        head.units = outputs
    config.check()


def _is_out_of_reach(values: np.ndarray, end: str) -> bool:
    """Whether a last layer of that kind could never give these targets."""
    if end == "softmax" and not np.allclose(values.reshape(len(values), -1).sum(axis=1), 1, 0.01):
        return True
    return end in ("softmax", "sigmoid") and (values.min() < 0 or values.max() > 1)


def read_earlier(weights: str | None) -> ModelFile | None:
    """The model that `model.weights` names, if it is one of cnnlab's own."""
    if not weights or hub.is_source(weights):
        return None
    try:
        return sources.read(Path(weights))[1]
    except InputError as error:
        raise OptionError(str(error), "model", "weights") from error


def fitting_of(weights: str | None, earlier: ModelFile | None) -> Fitting:
    """How images were read for the weights that a run starts from."""
    if earlier:
        return earlier.description.preprocessing.images
    try:
        config = hub.fetch_config(weights) if weights else None
        return (config and hub.fitting(config)) or Fitting()
    except InputError as error:
        raise OptionError(str(error), "model", "weights") from error


def names_same_data(earlier: ModelFile, source: DataSource) -> bool:
    """An imported model names its config's data too, but has met no inputs."""
    saved = earlier.description
    was = saved.data or {}
    is_trained = bool(earlier.training or saved.preprocessing.input_range)
    return is_trained and (was.get("name"), was.get("path")) == (source.name, source.path)


def keep_split(earlier: ModelFile, core: ModelCore, source: DataSource, dataset: Dataset) -> None:
    """On the data that the weights learned from, a run holds out what was held out from them."""
    core.seen = earlier.seen  # these weights may know them by heart
    is_known = earlier.seen and count_copies(dataset.train, earlier.seen.training)
    if is_known or names_same_data(earlier, source):
        core.split_rule = earlier.description.split_rule
        core.split_seed = earlier.description.holdout_seed


def notes_on_validation(dataset: Dataset, earlier: Seen | None) -> list[str]:
    """The first weights may have learned from too much of the data to leave a split unseen."""
    if not (earlier and dataset.validation):
        return []
    known = count_copies(dataset.validation, earlier.training)
    share = f"{known:,} of the {len(dataset.validation.x):,} validation samples"
    return [f"model.weights was trained on {share}, which flatters their score"] if known else []


def start_from(source: str, core: ModelCore, new_head: bool) -> Normalization | None:
    """Loads the weights, and returns the normalisation that they were trained with, if known."""
    head = head_of(core.network.layers) if new_head else None
    try:
        if not hub.is_source(source):
            return _load_own(Path(source), core, head)
        pretrained = pytorch.read(source, core.network, without=head)
        core.load_weights(core.weights() | pretrained.tensors)
        if not head:
            _check_classes(pretrained.classes, core, source)
            core.preprocessing.targets = None  # PyTorch's outputs are the values themselves
        return pretrained.normalization and _rescaled(pretrained.normalization, "0-1", core)
    except InputError as error:
        raise OptionError(str(error), "model", "weights") from error


def _load_own(path: Path, core: ModelCore, head: Layer | None) -> Normalization | None:
    _, content = sources.read(path)
    tensors = content.tensors
    prefix = head and f"{head.name}."
    if prefix:
        fresh = {name: t for name, t in core.weights().items() if name.startswith(prefix)}
        tensors = {name: t for name, t in tensors.items() if not name.startswith(prefix)} | fresh
    try:
        core.load_weights(tensors)
    except InputError as error:
        hint = "" if head else " For other classes, set model.new_head to true."
        raise InputError(f"{path}: {error}{hint}") from error
    if not head:
        _check_classes(content.description.classes, core, path)
    was = content.description.preprocessing
    gave_values = not content.description.loss.gives_probabilities
    if not head and gave_values and core.task.can_scale_targets():  # a kept head keeps its scale
        core.preprocessing.targets = was.targets
    return _rescaled(was.normalization or Normalization([0], [1]), was.pixels, core)


def _check_classes(theirs: list[str] | None, core: ModelCore, path: str | Path) -> None:
    """With the old head, each output must keep its class. A class without a name is a number."""
    numbers = [str(label) for label in range(core.task.class_count)]
    theirs = theirs or numbers
    ours = core.classes or numbers
    was = Labels(theirs)
    moved = [name for label, name in enumerate(ours) if was.get(name) not in (None, label)]
    if moved and all(name in was for name in ours):
        in_order = json.dumps(sorted(ours, key=was.__getitem__), ensure_ascii=False)
        raise InputError(
            f"{path}: has the same classes in another order. Set data.classes to {in_order}."
        )
    if moved:
        warn(
            f"note: '{moved[0]}' has another output in {path}, so the model must unlearn that. "
            "Order data.classes to match, or set model.new_head to true"
        )


def _rescaled(
    normalization: Normalization, pixels: str | None, core: ModelCore
) -> Normalization | None:
    """A normalisation for those pixels, made to suit the range of the model's own.

    None if only one of the two is a range of pixels. The data's own mean and deviation then bring
    it closest to what the weights have learned from.
    """
    ranges = pixels, core.preprocessing.pixels
    if ranges.count("other") == 1:
        return None
    factor = 255 if ranges == ("0-1", "0-255") else 1 / 255 if ranges == ("0-255", "0-1") else 1
    mean = normalization.mean
    std = normalization.std
    return Normalization([factor * value for value in mean], [factor * value for value in std])
