"""Choosing and naming a data set's classes, and drawing samples with the classes in proportion."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cnnlab.data.dataset import Dataset, Split
from cnnlab.data.names import Labels
from cnnlab.support.errors import OptionError, suggest
from cnnlab.support.randomness import permutation, stream_key


def labels_of(split: Split) -> np.ndarray | None:
    """The split's targets as (N,) whole numbers, or None if they are something else."""
    y = split.y
    if y.size != len(y) or y.dtype.kind not in "biuf" or not (np.abs(y) < 2**31).all():
        return None
    labels = y.reshape(-1).astype(np.int64)
    return labels if (labels == y.reshape(-1)).all() else None


def has_tags(split: Split) -> bool:
    """Whether it has a yes or a no for each of several classes."""
    y = split.y
    return y.ndim == 2 and y.shape[1] > 1 and bool(((y == 0) | (y == 1)).all())


def with_tags(y: np.ndarray, names: Sequence[str], wanted: Sequence[str]) -> np.ndarray:
    """Tags (N, names) as (N, wanted), for a model that knows all that are in use."""
    place = Labels(wanted)
    found = np.zeros((len(y), len(wanted)), y.dtype)
    for name, column in zip(names, y.T, strict=True):
        if name in place:
            found[:, place[name]] = column
        elif column.any():
            raise OptionError(
                f"the model has no tag '{name}'. {suggest(name, wanted)} "
                "To leave tags out, list the others in data.classes."
            )
    return found


def relabel(split: Split, new_labels: dict[int, int]) -> Split:
    """The samples whose label is in `new_labels`, under their new ones."""
    labels = split.y.reshape(-1)
    y = np.full(len(split.y), -1, np.int32)
    for old, new in new_labels.items():
        y[labels == old] = new
    relabelled = Split(split.x, y)
    return relabelled if (y >= 0).all() else relabelled.take(np.flatnonzero(y >= 0))


def with_models_names(dataset: Dataset, chosen: list[str], known: Sequence[str]) -> Dataset:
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
    train = relabel(dataset.train, new)
    test = dataset.test and relabel(dataset.test, new)
    return replace(dataset, train=train, test=test, classes=list(known))


def allow_absent(dataset: Dataset, chosen: list[str]) -> Dataset:
    """Adds the chosen classes that the data lacks, without samples, unless it lacks them all."""
    present = dataset.classes or []
    absent = [name for name in chosen if name not in Labels(present)]
    if absent == chosen:
        return dataset

    def widened(split: Split) -> Split:
        is_tagged = split.y.ndim == 2
        return Split(split.x, np.pad(split.y, [(0, 0), (0, len(absent))])) if is_tagged else split

    train = dataset.train
    test = dataset.test
    validation = dataset.validation
    splits = widened(train), test and widened(test), validation and widened(validation)
    return Dataset(*splits, present + absent, dataset.notes, dataset.has_splits)


def choose_classes(dataset: Dataset, chosen: list[str]) -> Dataset:
    y = dataset.train.y
    if dataset.classes is None and (y.ndim > 2 or (y.ndim == 2 and y.shape[1] == len(chosen))):
        return replace(dataset, classes=chosen)  # names for a mask's values, or for columns
    if y.ndim > 2:
        raise OptionError("the classes of these masks are fixed.", "classes")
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
    position = Labels(list(known))
    old_labels = list(known.values())
    for index, name in enumerate(chosen):
        if name not in position:
            problem = f"the data has no class '{name}'. {suggest(name, known)}"
            raise OptionError(problem, "classes", index)
    new_labels = {old_labels[position[name]]: label for label, name in enumerate(chosen)}

    def kept(split: Split) -> Split:
        return (
            relabel(split, new_labels)
            if y.size == len(y)
            else Split(split.x, split.y[:, [*new_labels]])
        )

    train = dataset.train
    test = dataset.test
    validation = dataset.validation
    test = test and kept(test)
    validation = validation and kept(validation)
    return replace(dataset, train=kept(train), test=test, validation=validation, classes=chosen)


def hold_out(split: Split, share: float, seed: int, are_classes: bool) -> tuple[Split, Split]:
    """The training split, divided into the samples to train on and those to validate on."""
    order = fair_order(split, stream_key(seed, "validation"))
    if are_classes and split.y.size == len(
        split.y
    ):  # each class's last sample stays, or it could not be learned
        _, from_end = np.unique(split.y[order[::-1]], axis=0, return_index=True)
        order = np.delete(order, len(order) - 1 - from_end)
    held = order[: round(share * len(split.x))]
    if not 0 < len(held) < len(split.x):
        problem = f"{share:g} of {len(split.x)} samples leaves one of the two splits empty."
        raise OptionError(problem, "validation")
    return split.take(np.delete(np.arange(len(split.x)), held)), take_in_order(split, held)


def fair_order(split: Split, key: int) -> np.ndarray:
    """A random order in which the first n samples, for any n, have each class in proportion."""
    order = permutation(key, len(split.x))
    labels = labels_of(split)
    if labels is None:
        return order
    _, classes, counts = np.unique(labels[order], return_inverse=True, return_counts=True)
    rank = np.empty(len(order))  # of each sample within its class
    first_of_class = np.repeat(np.cumsum(counts) - counts, counts)
    rank[np.argsort(classes, kind="stable")] = np.arange(len(order)) - first_of_class
    return order[np.argsort((rank + 0.5) / counts[classes], kind="stable")]


def take_in_order(split: Split, rows: np.ndarray) -> Split:
    return split.take(np.sort(rows))
