"""A config's `data` section, and the data set that it describes."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np

from cnnlab.backends.augmentation import Augment
from cnnlab.backends.types import Shape
from cnnlab.data.classes import (
    allow_absent,
    choose_classes,
    composed,
    with_models_names,
)
from cnnlab.data.dataset import Dataset, Split
from cnnlab.data.images.reading import Fit, Fitting, WhiteLevel
from cnnlab.data.preprocessing import Normalization
from cnnlab.data.sources import cifar, folder, masks, mnist, npz, shapes, table
from cnnlab.data.sources.sheet import Columns
from cnnlab.data.splits import fair_order, hold_out, take_in_order
from cnnlab.losses import Loss
from cnnlab.support.errors import InputError, OptionError, worded
from cnnlab.support.options import Count, Flag, Options, Share, Text, checked, rule
from cnnlab.support.randomness import stream_key

Name = Literal[
    "shapes", "cifar10", "cifar100", "mnist", "fashion_mnist", "npz", "folder", "table", "masks"
]
Names = Annotated[Text | list[Text], rule("a column's name, or a list of them")]
FOR_TABLES = ("file_column", "label_column", "images", "tags")


@dataclass
class DataSource(Options):
    name: Name
    path: Text | None = None
    classes: list[Text] | None = None
    validation: Share = 0.0
    limit: Count | None = None
    normalize: Any = field(default=True, metadata={"either": (Flag, Normalization)})
    augment: Augment = field(default_factory=Augment)
    skip_unreadable: Flag = False
    fit: Fit | None = None  # crop, but stretch for masks
    white_level: WhiteLevel | None = None
    targets: Literal["labels", "tags", "values", "masks", "inputs"] | None = None
    file_column: Text | None = None
    label_column: Names | None = None
    images: Text | None = None
    tags: Text | None = None

    @classmethod
    def parse(cls, data: Any) -> Self:
        return cls.from_mapping({"name": data} if isinstance(data, str) else data)

    def check(self) -> None:
        given = isinstance(self.normalize, dict | Normalization)
        self.normalize = checked("normalize", Normalization if given else Flag, self.normalize)
        if self.name == "shapes" and self.path is not None:
            raise OptionError("shapes is generated, so it takes no path.", "path")
        if self.skip_unreadable and not self.reads_files:
            raise OptionError("only a folder's images can be skipped.", "skip_unreadable")
        for key in FOR_TABLES:
            if self.name != "table" and getattr(self, key) is not None:
                raise OptionError("only a table has this.", key)
        self.fit = self.fitting.fit
        if self.targets == "masks" and self.name not in ("shapes", "masks", "npz"):
            raise OptionError(f"{self.name} has no masks.", "targets")
        if self.targets == "inputs" and (self.augment.moves or self.augment.mixes):
            problem = "the targets would not follow. An autoencoder can take cutout and colour."
            raise OptionError(problem, "augment")
        if self.classes is not None and len(self.classes) < 2:
            raise OptionError("a classifier needs at least two classes.", "classes")
        first: dict[str, int] = {}
        for index, name in enumerate(self.classes or []):
            if first.setdefault(composed(name), index) != index:
                raise OptionError(f"'{name}' is listed twice.", "classes", index)

    @property
    def fitting(self) -> Fitting:
        return Fitting(
            self.fit or ("stretch" if self.name == "masks" else "crop"), self.white_level
        )

    @property
    def reads_files(self) -> bool:
        return self.name in ("folder", "table", "masks")

    def suit(self, loss: Loss) -> None:
        """A table's 7, or the 255 in a map, may be a class or a value. Only the loss can tell."""
        if self.name in ("table", "npz") and self.targets is None and not loss.gives_probabilities:
            self.targets = "values"

    def read(self, shape: Shape) -> Dataset:
        """All samples of the chosen classes. Image files are fitted to `shape`."""
        dataset = self.read_source(shape, self.fitting)
        if self.classes is not None:
            dataset = choose_classes(dataset, self.classes)
        if self.targets == "inputs":
            return _as_own_targets(dataset)
        if self.reads_files and dataset.classes and len(dataset.classes) == 1:
            advice = "\nName the folder that holds a folder for each class." * (
                self.name == "folder"
            )
            raise InputError(
                f"{self.path} has only one class, {dataset.classes[0]}, and a classifier needs "
                f"two.{advice}"
            )
        return dataset

    def read_test(
        self, shape: Shape, fitting: Fitting | None = None, known: Sequence[str] = ()
    ) -> Dataset:
        """For scoring a model of the `known` classes: the data, with `test` chosen and limited.

        A folder needs no train/ for this, and may lack some of the chosen classes. If it has no
        splits, all of it is the test set.
        """
        dataset = self.read_source(shape, fitting or self.fitting, testing=known)
        if not dataset.has_splits:
            dataset = replace(dataset, test=dataset.train)
        if self.classes is not None:
            dataset = with_models_names(dataset, self.classes, known)
            if self.name in ("folder", "table"):
                dataset = allow_absent(dataset, self.classes)
            dataset = choose_classes(dataset, self.classes)
        dataset = replace(dataset, test=dataset.test and self._limited(dataset.test))
        return _as_own_targets(dataset) if self.targets == "inputs" else dataset

    def divide(self, dataset: Dataset, seed: int) -> Dataset:
        """Holds out the validation share, and cuts each split down to the limit."""
        train = dataset.train
        validation = dataset.validation
        notes = dataset.notes
        if self.validation and validation is not None:
            notes = [*notes, "val/ is the validation split, so data.validation is not used"]
        elif self.validation:
            train, validation = hold_out(train, self.validation, seed, dataset.classes is not None)
        return replace(
            dataset,
            train=self._limited(train),
            test=dataset.test and self._limited(dataset.test),
            validation=validation and self._limited(validation),
            notes=notes,
        )

    def read_source(
        self, shape: Shape, fitting: Fitting, testing: Sequence[str] | None = None
    ) -> Dataset:
        path = None if self.path is None else Path(self.path)
        if self.name == "shapes":
            return shapes.load(with_masks=self.targets == "masks")
        if self.name == "cifar10":
            return cifar.load(cifar.CIFAR10, path)
        if self.name == "cifar100":
            return cifar.load(cifar.CIFAR100, path)
        if self.name == "mnist":
            return mnist.load(mnist.MNIST, path)
        if self.name == "fashion_mnist":
            return mnist.load(mnist.FASHION_MNIST, path)
        if path is None:
            flag = worded(", or pass --set data.path=PATH", "")
            raise OptionError(f"{self.name} needs a path. Add one{flag}.")
        if self.name == "npz":
            return npz.load(path) if self.targets == "values" else masks.of_arrays(npz.load(path))
        if len(shape) != 3:
            raise OptionError(
                "a folder of images needs a model.input of [height, width, channels]."
            )
        size = shape[0], shape[1], shape[2]
        if self.name == "masks":
            return masks.load(path, size, self.skip_unreadable, fitting, testing is not None)
        if self.name == "table":
            columns = Columns(self.file_column, self.label_column, self.tags, self.targets)
            images = Path(self.images) if self.images else path.parent
            reading = self.skip_unreadable, fitting, testing is not None
            return table.load(path, images, columns, size, *reading)
        return folder.load(path, size, self.skip_unreadable, fitting, self.classes, testing)

    def _limited(self, split: Split) -> Split:
        if self.limit is None or len(split.x) <= self.limit:
            return split
        # Not the first samples, which may all be of one class. Every seed gets the same ones.
        return take_in_order(split, fair_order(split, stream_key(0, "limit"))[: self.limit])


def _as_own_targets(dataset: Dataset) -> Dataset:
    """For an autoencoder. Each sample's target is itself, with bytes divided by 255."""

    def own(split: Split) -> Split:
        unit = np.float32(255 if split.x.dtype == np.uint8 else 1)
        return Split(split.x, np.asarray(split.x) / unit)

    train = dataset.train
    test = dataset.test
    validation = dataset.validation
    splits = own(train), test and own(test), validation and own(validation)
    return Dataset(*splits, notes=dataset.notes, has_splits=dataset.has_splits)
