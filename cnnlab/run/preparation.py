"""From a config to a training loop and its data, with all that could go wrong checked first."""

import math
from dataclasses import replace

from cnnlab.backends.types import IGNORED
from cnnlab.config import Config
from cnnlab.data import scales
from cnnlab.data.classes import has_tags, labels_of
from cnnlab.data.dataset import Dataset
from cnnlab.data.preprocessing import Normalization
from cnnlab.data.sources import DataSource
from cnnlab.layers.base import head_index, show_shape
from cnnlab.losses import BinaryCrossEntropy, ForClasses
from cnnlab.model.core import ModelCore
from cnnlab.model.targets import check_outputs, past_the_classes
from cnnlab.run import finetuning
from cnnlab.support.cluster import Cluster
from cnnlab.support.errors import InputError, OptionError, under
from cnnlab.training.loop import Loop
from cnnlab.training.whitening import whiten


def prepare(config: Config, from_checkpoint: bool, cluster: Cluster) -> tuple[Loop, Dataset]:
    """A checkpoint brings its own weights and normalisation, so those are then left alone."""
    source = config.data
    if source is None:
        raise OptionError("'data' is missing, and training needs it. Try data: {name: shapes}.")
    if not config.model.new_head:  # what needs no data is checked before a download
        loop = _loop(config, source)
    dataset = _read(config, source)
    classes = _class_count(config, dataset)
    if config.model.new_head:
        y = dataset.train.y
        if classes is not None:
            finetuning.fit_head(config, classes)
        elif y.ndim == 2 or y.dtype.kind == "f":  # an output for each tag or value
            finetuning.fit_head(config, y[0].size, y)
        loop = _loop(config, source)
    core = loop.core
    loop.cluster = cluster
    _check_class_count(core, classes)
    _check_masks(core, dataset)
    is_tagged = dataset.classes is not None and has_tags(dataset.train)
    try:
        dataset = core.checked_dataset(dataset)
    except InputError as error:
        raise InputError(f"{source.path or source.name}: {error}") from error
    with under("data"):
        dataset = source.divide(dataset, config.seed, dataset.classes is not None)
    loop.prepare_for(dataset.train.y, dataset.validation is not None)
    loop.fingerprints = dataset.fingerprints()
    core.classes = dataset.classes
    core.data = source.plain()
    if is_tagged and isinstance(core.loss, BinaryCrossEntropy):
        core.data["targets"] = "tags"
    if not from_checkpoint:
        notes = scales.notes_on(core.preprocessing.normalization, core.preprocessing.input_range)
        dataset = replace(dataset, notes=dataset.notes + notes)
        weights = config.model.weights
        new_head = config.model.new_head
        inherited = finetuning.start_from(weights, core, new_head) if weights else None
        if source.normalize is True:
            core.preprocessing.normalization = inherited or Normalization.measure(dataset.train.x)
        whiten(core, dataset.train.x)
    return loop, dataset


def _loop(config: Config, source: DataSource) -> Loop:
    check_outputs(config.network, config.loss)
    settings = config.loss, config.backend, config.precision, config.seed
    core = ModelCore(config.network.architecture, *settings)
    core.configure(config)
    core.parameters.initialize(core.seed)
    return Loop(core, config.optimizer, config.schedule, source.augment, config.train)


def _read(config: Config, source: DataSource) -> Dataset:
    expected = config.network.input_shape
    with under("data"):
        dataset = source.read(expected)
    shape = dataset.train.x.shape[1:]
    if shape != expected:
        problem = f"the model takes {show_shape(expected)}, but each sample of the data is"
        raise OptionError(f"{problem} {show_shape(shape)}.", "model", "input")
    return dataset


def _class_count(config: Config, dataset: Dataset) -> int | None:
    """None where the targets are not labels from 0; if that is a mistake, their check says so."""
    if dataset.classes is not None:
        return len(dataset.classes)
    if config.data and (config.data.name, config.data.targets) == ("table", "values"):
        return None
    if not config.loss.gives_probabilities and math.prod(config.network.output_shape) == 1:
        return None
    splits = [split for split in (dataset.train, dataset.test) if split is not None]
    labels = [found for split in splits if (found := labels_of(split)) is not None]
    if len(labels) < len(splits) or min(some.min() for some in labels) != 0:
        return None
    return max(int(some.max()) for some in labels) + 1


def _check_class_count(core: ModelCore, classes: int | None) -> None:
    outputs = core.outputs
    layers = core.network.layers
    if classes not in (None, outputs) and (classes, outputs) != (2, 1):
        index = head_index(layers)
        problem = (
            f"{layers[index].name} gives {outputs} outputs, but the data has {classes} classes."
        )
        raise OptionError(f"{problem} Make them equal.", "model", "layers", index)


def _check_masks(core: ModelCore, dataset: Dataset) -> None:
    """At their own size, as a stray pixel may be lost when a mask is scaled down."""
    if core.segments and isinstance(core.loss, ForClasses):
        for value, file in sorted(dataset.mask_values.items()):
            if value >= core.class_count and value not in (core.loss.ignore, IGNORED):
                raise InputError(past_the_classes(f"The mask {file}", value, core.class_count))
