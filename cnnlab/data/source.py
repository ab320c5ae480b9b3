"""A config's `data` section, and the data set that it describes."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from cnnlab.backends.augmentation import Augment
from cnnlab.backends.types import Shape
from cnnlab.data import cifar, folder, mnist, npz, shapes
from cnnlab.data.dataset import Dataset, Split
from cnnlab.data.images import Fit, Fitting, WhiteLevel
from cnnlab.data.names import Labels, composed
from cnnlab.data.normalization import Normalization
from cnnlab.support.errors import InputError, OptionError, suggest, worded
from cnnlab.support.options import Count, Flag, Options, Share, Text, checked
from cnnlab.support.randomness import permutation, stream_key


@dataclass
class DataSource(Options):
    name: Literal["shapes", "cifar10", "cifar100", "mnist", "fashion_mnist", "npz", "folder"]
    path: Text | None = None
    classes: list[Text] | None = None
    validation: Share = 0.0
    limit: Count | None = None
    normalize: Any = field(default=True, metadata={"either": (Flag, Normalization)})
    augment: Augment = field(default_factory=Augment)
    skip_unreadable: Flag = False
    fit: Fit = "crop"
    white_level: WhiteLevel | None = None

    @classmethod
    def parse(cls, data: Any) -> Self:
        return cls.from_mapping({"name": data} if isinstance(data, str) else data)

    def check(self) -> None:
        given = isinstance(self.normalize, dict | Normalization)
        self.normalize = checked("normalize", Normalization if given else Flag, self.normalize)
        if self.name == "shapes" and self.path is not None:
            raise OptionError("shapes is generated, so it takes no path.", "path")
        if self.skip_unreadable and self.name != "folder":
            raise OptionError("only a folder's images can be skipped.", "skip_unreadable")
        if self.classes is not None and len(self.classes) < 2:
            raise OptionError("a classifier needs at least two classes.", "classes")
        first: dict[str, int] = {}
        for index, name in enumerate(self.classes or []):
            if first.setdefault(composed(name), index) != index:
                raise OptionError(f"'{name}' is listed twice.", "classes", index)

    @property
    def fitting(self) -> Fitting:
        return Fitting(self.fit, self.white_level)

    def read(self, shape: Shape) -> Dataset:
        """All samples of the chosen classes. Image files are fitted to `shape`."""
        dataset = self.read_source(shape, self.fitting)
        if self.classes is not None:
            return _choose_classes(dataset, self.classes)
        if self.name == "folder" and dataset.classes and len(dataset.classes) == 1:
            raise InputError(
                f"{self.path} has only one class, {dataset.classes[0]}, and a classifier needs "
                "two.\nName the folder that holds a folder for each class."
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
            dataset = _with_models_names(dataset, self.classes, known)
            if self.name == "folder":
                dataset = _allow_absent(dataset, self.classes)
            dataset = _choose_classes(dataset, self.classes)
        return replace(dataset, test=dataset.test and self._limited(dataset.test))

    def divide(self, dataset: Dataset, seed: int) -> Dataset:
        """Holds out the validation share, and cuts each split down to the limit."""
        train, validation, notes = dataset.train, dataset.validation, dataset.notes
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
            return shapes.load()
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
            return npz.load(path)
        if len(shape) != 3:
            raise OptionError(
                "a folder of images needs a model.input of [height, width, channels]."
            )
        size = shape[0], shape[1], shape[2]
        return folder.load(path, size, self.skip_unreadable, fitting, self.classes, testing)

    def _limited(self, split: Split) -> Split:
        if self.limit is None or len(split.x) <= self.limit:
            return split
        # Not the first samples, which may all be of one class. Every seed gets the same ones.
        return _take(split, _fair_order(split, stream_key(0, "limit"))[: self.limit])


def labels_of(split: Split) -> np.ndarray | None:
    """The split's targets as (N,) whole numbers, or None if they are something else."""
    y = split.y
    if y.size != len(y) or y.dtype.kind not in "biuf" or not (np.abs(y) < 2**31).all():
        return None
    labels = y.reshape(-1).astype(np.int64)
    return labels if (labels == y.reshape(-1)).all() else None


def relabel(split: Split, new_labels: dict[int, int]) -> Split:
    """The samples whose label is in `new_labels`, under their new ones."""
    labels, y = split.y.reshape(-1), np.full(len(split.y), -1, np.int32)
    for old, new in new_labels.items():
        y[labels == old] = new
    relabelled = Split(split.x, y)
    return relabelled if (y >= 0).all() else relabelled.take(np.flatnonzero(y >= 0))


def _with_models_names(dataset: Dataset, chosen: list[str], known: Sequence[str]) -> Dataset:
    """Where `data.classes` gave names to a file's bare labels in training, they have them again."""
    labels = [labels_of(split) for split in (dataset.train, dataset.test) if split]
    named = any(name in Labels(known) and not name.isdecimal() for name in chosen)
    if dataset.classes is not None or not named or any(some is None for some in labels):
        return dataset
    values = np.unique(np.concatenate(labels)).tolist()  # type: ignore[arg-type]
    if len(values) != len(known):
        if values[0] != 0 or values[-1] >= len(known):  # do they count from 0, or from 1?
            return dataset
        values = list(range(len(known)))
    new = {value: label for label, value in enumerate(values)}
    train, test = relabel(dataset.train, new), dataset.test and relabel(dataset.test, new)
    return replace(dataset, train=train, test=test, classes=list(known))


def _allow_absent(dataset: Dataset, chosen: list[str]) -> Dataset:
    """Adds the chosen classes that the data lacks, without samples, unless it lacks them all."""
    present = dataset.classes or []
    absent = [name for name in chosen if name not in Labels(present)]
    return dataset if absent == chosen else replace(dataset, classes=present + absent)


def _choose_classes(dataset: Dataset, chosen: list[str]) -> Dataset:
    if dataset.classes is not None:
        known = {name: label for label, name in enumerate(dataset.classes)}
    elif (labels := labels_of(dataset.train)) is not None:
        known = {str(label): int(label) for label in np.unique(labels)}
        if not any(name in known for name in chosen) and len(chosen) == len(known):
            known = dict(zip(chosen, known.values(), strict=True))  # names for unnamed labels
            if dataset.test and len(stray := np.setdiff1d(dataset.test.y, labels)):
                problem = f"the test labels include {stray[0]:g}, which no training sample has."
                raise OptionError(problem, "classes")
    else:
        raise OptionError("the data's targets are not class labels.", "classes")
    position, old_labels = Labels(list(known)), list(known.values())
    for index, name in enumerate(chosen):
        if name not in position:
            problem = f"the data has no class '{name}'. {suggest(name, known)}"
            raise OptionError(problem, "classes", index)
    new_labels = {old_labels[position[name]]: label for label, name in enumerate(chosen)}
    return replace(
        dataset,
        train=relabel(dataset.train, new_labels),
        test=dataset.test and relabel(dataset.test, new_labels),
        validation=dataset.validation and relabel(dataset.validation, new_labels),
        classes=chosen,
    )


def hold_out(split: Split, share: float, seed: int, are_classes: bool) -> tuple[Split, Split]:
    """The training split, divided into the samples to train on and those to validate on."""
    order = _fair_order(split, stream_key(seed, "validation"))
    if are_classes:  # each class's last sample stays, or it could not be learned
        _, from_end = np.unique(split.y[order[::-1]], axis=0, return_index=True)
        order = np.delete(order, len(order) - 1 - from_end)
    held = order[: round(share * len(split.x))]
    if not 0 < len(held) < len(split.x):
        problem = f"{share:g} of {len(split.x)} samples leaves one of the two splits empty."
        raise OptionError(problem, "validation")
    return split.take(np.delete(np.arange(len(split.x)), held)), _take(split, held)


def _fair_order(split: Split, key: int) -> np.ndarray:
    """A random order in which the first n samples, for any n, have each class in proportion."""
    order, labels = permutation(key, len(split.x)), labels_of(split)
    if labels is None:
        return order
    _, classes, counts = np.unique(labels[order], return_inverse=True, return_counts=True)
    rank = np.empty(len(order))  # of each sample within its class
    first_of_class = np.repeat(np.cumsum(counts) - counts, counts)
    rank[np.argsort(classes, kind="stable")] = np.arange(len(order)) - first_of_class
    return order[np.argsort((rank + 0.5) / counts[classes], kind="stable")]


def _take(split: Split, rows: np.ndarray) -> Split:
    return split.take(np.sort(rows))
