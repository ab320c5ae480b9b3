"""Starting a run from a model that was trained on something else."""

import json
from pathlib import Path
from statistics import fmean

import numpy as np

from cnnlab import tasks
from cnnlab.config import Config
from cnnlab.config.schema import ModelSection
from cnnlab.data.classes import Labels
from cnnlab.data.dataset import Dataset
from cnnlab.data.holdout import Seen, count_copies
from cnnlab.data.images.reading import FirstReading, Fitting
from cnnlab.data.preprocessing import Normalization
from cnnlab.data.sources import DataSource
from cnnlab.formats import hub, pytorch, sources
from cnnlab.formats.model_file import ModelFile
from cnnlab.layers import Conv, Dense, Sigmoid, Softmax
from cnnlab.layers.base import Layer, walk
from cnnlab.layers.network import Architecture, Network, head_of
from cnnlab.model.core import ModelCore
from cnnlab.model.saved_data import paths_of_run
from cnnlab.support.errors import InputError, OptionError
from cnnlab.support.log import warn
from cnnlab.zoo import unet


def fit_head(config: Config, classes: int | None, dataset: Dataset) -> None:
    """Gives the config's head an output for each class, or else for each tag or value.

    It also gives the network an end that suits the loss.
    """
    y = dataset.train.y
    outputs = classes or tasks.count_outputs(dataset, config.network, config.loss)
    head = head_of(config.model.layers)
    layers = config.model.layers
    assert head is not None  # ModelSection.check has seen to that
    is_binary = config.loss.final == "sigmoid"
    end = layers[-1].kind if layers[-1].built_in else ""
    if end in ("softmax", "sigmoid") and config.loss.final not in (None, end):
        layers[-1] = Sigmoid() if is_binary else Softmax()
    elif not config.loss.final and classes is None and _is_out_of_reach(np.asarray(y), end):
        del layers[-1]
    option = "units" if isinstance(head, Dense) else "filters"
    if outputs and not (is_binary and (getattr(head, option), outputs) == (1, 2)):
        setattr(head, option, outputs)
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
        file, content = sources.read(Path(weights))
    except InputError as error:
        raise OptionError(str(error), "model", "weights") from error
    data = content.description.data
    content.description.data = data and data | paths_of_run(file, data["name"])
    return content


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


def first_reading(earlier: ModelFile, source: DataSource) -> FirstReading | None:
    """How the weights' own run read its images, if this run may meet the same ones."""
    was = earlier.description.preprocessing.images
    shape = list(earlier.description.model.input)
    may_meet = source.reads_files and (earlier.seen or names_same_data(earlier, source))
    if not may_meet or shape[2:] not in ([1], [3]):
        return None
    return was.first or FirstReading(shape, was)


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


def start_from(model: ModelSection, core: ModelCore) -> Normalization | None:
    """Loads the weights, and returns the normalisation that they were trained with, if known."""
    source = str(model.weights)
    head = head_of(core.network.layers) if model.fits_head else None
    try:
        classifier = _classifier(source, model) if head and len(head.output_shape) == 3 else None
        if classifier:
            return _load_encoder(source, classifier, core)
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


def _classifier(source: str, model: ModelSection) -> Network | None:
    """The network that the weights are for, unless that gives a map too."""
    stated = sources.architecture(source, download=True)
    network = Network(Architecture.parse(stated)) if stated else model.bare()
    return network if len(network.output_shape) == 1 else None


def _load_encoder(source: str, classifier: Network, core: ModelCore) -> Normalization | None:
    """A classifier's weights for a network that gives a map. Its other layers start afresh."""
    if hub.is_source(source):
        found = pytorch.read(source, classifier, without=head_of(classifier.layers))
        tensors = found.tensors
        was = found.normalization and _rescaled(found.normalization, "0-1", core)
    else:
        content = sources.read(Path(source))[1]
        tensors = content.tensors
        was = _normalization_of(content, core)
    names = [one.name for layer in walk(unet.encoder(classifier)) for one in layer.parameters]
    taken = _for_grey({name: tensors[name] for name in names}, core)
    try:
        core.load_weights(core.weights() | taken)
    except InputError as error:
        hint = "The encoder's layers must have the classifier's names and shapes."
        raise InputError(f"{source}: {error} {hint}") from error
    return was


def _for_grey(tensors: dict[str, np.ndarray], core: ModelCore) -> dict[str, np.ndarray]:
    """A grey pixel is one whose red, green and blue are alike, so their three weights add up."""
    added = {}
    for layer in walk(core.network.layers):
        if isinstance(layer, Conv) and layer.input_shape[-1] == core.network.input_shape[-1] == 1:
            colour = tensors.get(layer.w.name)
            if colour is not None and colour.shape[-1] == 3:
                added[layer.w.name] = colour.sum(axis=-1, keepdims=True)
    return tensors | added


def _load_own(path: Path, core: ModelCore, head: Layer | None) -> Normalization | None:
    _, content = sources.read(path)
    tensors = _for_grey(content.tensors, core)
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
    return _normalization_of(content, core)


def _normalization_of(content: ModelFile, core: ModelCore) -> Normalization | None:
    was = content.description.preprocessing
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
    if core.network.input_shape[-1] == 1:  # grey, where the weights may have seen colours
        mean = [fmean(mean)]
        std = [fmean(std)]
    return Normalization([factor * value for value in mean], [factor * value for value in std])
