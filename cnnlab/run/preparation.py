"""From a config to a trainer and its data, with all that could go wrong checked first."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from cnnlab import tasks
from cnnlab.config import Config
from cnnlab.data import scales
from cnnlab.data.dataset import Dataset
from cnnlab.data.holdout import Seen, SplitRule, with_fair_test
from cnnlab.data.images.mask_values import Expected
from cnnlab.data.images.reading import Fitting
from cnnlab.data.preprocessing import Normalization, Preprocessing
from cnnlab.data.sources import DataSource
from cnnlab.formats import migrations, model_file
from cnnlab.formats.model_file import ModelFile
from cnnlab.layers.base import head_index, show_shape
from cnnlab.layers.network import head_of
from cnnlab.model.core import ModelCore
from cnnlab.report.record import notes_to_show
from cnnlab.run import finetuning
from cnnlab.support.cluster import Cluster
from cnnlab.support.errors import InputError, OptionError, under
from cnnlab.training.loop import Loop
from cnnlab.training.whitening import whiten

NewTrainer = Callable[[ModelCore, Config], tuple[Any, Loop]]
"""Makes a config's `cnnlab.Trainer`, which stands above this package, and gives its loop too."""


class Prepared(NamedTuple):
    config: Config
    trainer: Any
    loop: Loop
    dataset: Dataset


class Begun(NamedTuple):
    """What a run settled about its data as it began. It goes on so, and so do all its ranks."""

    split_rule: SplitRule
    split_seed: int
    preprocessing: Preprocessing
    seen: Seen | None

    @classmethod
    def read(cls, checkpoint: Path) -> "Begun":
        content = model_file.read(checkpoint)
        saved = content.description
        return cls(saved.split_rule, saved.holdout_seed, saved.preprocessing, content.seen)

    @classmethod
    def of(cls, core: ModelCore) -> "Begun":
        return cls(core.split_rule, core.split_seed, core.preprocessing, core.seen)


def trainable_source(config: Config) -> DataSource:
    """The config's data, once all that needs no samples has been checked."""
    if config.data is None:
        raise OptionError("'data' is missing, and training needs it. Try data: {name: shapes}.")
    if not config.needs_data:
        config.check_task()
    return config.data


def prepare(
    config: Config, begun: Begun | None, cluster: Cluster, new_trainer: NewTrainer
) -> Prepared:
    """A run that has `begun` brings its own weights and normalisation, so those are left alone."""
    source = trainable_source(config)
    needs_data = config.needs_data
    if not needs_data:  # its memory and its optimizer are checked before a download
        trainer, loop = new_trainer(ModelCore.from_config(config), config)
    weights = config.model.weights
    earlier = None if begun else finetuning.read_earlier(weights)
    fitting = begun.preprocessing.images if begun else None
    if earlier and finetuning.names_same_data(earlier, source):
        fitting = earlier.description.preprocessing.images  # its normalisation suits no other
        migrations.keep_table_reading(source, earlier.description.data)
    source.inherited = fitting or finetuning.fitting_of(weights, earlier)
    if earlier:
        first = finetuning.first_reading(earlier, source)
        source.inherited = replace(source.inherited, first=first)
    source.expected_masks = _expected_masks(config, begun, earlier)
    dataset = _read(config, source, fitting)
    settled = config.for_data(dataset)
    if settled is not config:
        return prepare(settled, begun, cluster, new_trainer)
    config.settle_loss(dataset)
    classes = tasks.count_classes(dataset, config.task, config.network, config.loss)
    if config.model.fits_head:
        finetuning.fit_head(config, classes, dataset)
    if needs_data:
        config.settle_augment(dataset.train.y)
        config.check_task()
        trainer, loop = new_trainer(ModelCore.from_config(config), config)
    loop.cluster = cluster
    core = loop.core
    core.preprocessing.images = source.fitting.for_input(core.network.input_shape)
    if begun:
        core.split_rule = begun.split_rule
        core.split_seed = begun.split_seed
        core.seen = begun.seen
    core.preprocessing.mask_values = dataset.mask_values
    core.preprocessing.mask_colours = dataset.mask_colours

    core.settle_task(dataset.train.y)  # a user's own loss does not say what its outputs are
    if dataset.classes or not dataset.mask_values:  # masks may leave the last outputs unused
        _check_class_count(core, classes)
    try:
        dataset = core.checked_dataset(dataset)
    except InputError as error:
        raise InputError(f"{source.path or source.name}: {error}") from error
    if earlier:
        finetuning.keep_split(earlier, core, source, dataset)
    with under("data"):
        are_classes = core.task_for(dataset.train.y).has_labels
        dataset = source.divide(dataset, core.split_seed, are_classes, core.split_rule)
    dataset = source.with_whole_pictures(dataset)
    loop.prepare_for(dataset.train, dataset.validation is not None)
    loop.check_validation(dataset.validation)
    loop.fingerprints = dataset.fingerprints()
    core.classes = dataset.classes
    core.preprocessing.value_names = dataset.value_names
    core.data = source.plain()

    if not begun:
        notes = scales.notes_on(core.preprocessing.normalization, core.preprocessing.input_range)
        notes += finetuning.notes_on_validation(dataset, core.seen)
        dataset = replace(dataset, notes=dataset.notes + notes)
        core.preprocessing.targets = core.task.target_scale(dataset.train.y)
        inherited = finetuning.start_from(config.model, core) if weights else None
        if source.normalize is True:
            core.preprocessing.normalization = inherited or Normalization.measure(dataset.train.x)
        whiten(core, dataset.train.x)
    core.seen = Seen.of(dataset).including(core.seen)
    loop.notes = notes_to_show(dataset, config)
    return Prepared(config, trainer, loop, with_fair_test(dataset, core.seen))


def _expected_masks(config: Config, begun: Begun | None, earlier: ModelFile | None) -> Expected:
    """Outputs that have been trained keep their values."""
    new_head = config.model.fits_head
    learned = earlier.description.preprocessing if earlier and not new_head else None
    learned = begun.preprocessing if begun else learned
    return tasks.expected_masks(config.task, config.network, config.loss, learned, new_head)


def _read(config: Config, source: DataSource, fitting: Fitting | None) -> Dataset:
    expected = config.network.input_shape
    with under("data"):
        dataset = source.read_for_run(expected, fitting)
    shape = dataset.train.x.shape[1:]
    if shape != expected and not source.fitting.is_tiled:
        problem = f"the model takes {show_shape(expected)}, but each sample of the data is"
        raise OptionError(f"{problem} {show_shape(shape)}.", "model", "input")
    return dataset


def _check_class_count(core: ModelCore, classes: int | None) -> None:
    outputs = core.task.outputs
    if classes not in (None, outputs, core.task.class_count):
        layers = core.network.layers
        index = layers.index(head_of(layers) or layers[head_index(layers)])
        head = layers[index].name
        problem = f"{head} gives {outputs} outputs, but the data has {classes} classes."
        raise OptionError(f"{problem} Make them equal.", "model", "layers", index)
