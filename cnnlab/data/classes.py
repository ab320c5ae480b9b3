"""A data set's classes: their names, a choice among them, and their sizes."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from cnnlab.data.dataset import Dataset, Split
from cnnlab.support.errors import InputError, OptionError, suggest
from cnnlab.support.text import table

MOST_TAGS = 1 << 30  # the samples times the different tags

# ---- Telling when two spellings name the same class ----


def composed(name: str) -> str:
    """Unicode can write é as one character or as e and an accent, and macOS prefers the second."""
    return unicodedata.normalize("NFC", name)


class Labels:
    """Each class's label by its name. `café` matches in either form, and `07` matches `7`."""

    def __init__(self, names: Sequence[str]) -> None:
        self._exact = {name: label for label, name in reversed(list(enumerate(names)))}
        self._alike = {_plain(name): label for name, label in self._exact.items()}

    def get(self, name: str) -> int | None:
        return self._exact.get(name, self._alike.get(_plain(name)))

    def __contains__(self, name: str) -> bool:
        return self.get(name) is not None

    def __getitem__(self, name: str) -> int:
        return self._exact[name] if name in self._exact else self._alike[_plain(name)]


def _plain(name: str) -> str:
    return (name.lstrip("0") or "0") if name.isdecimal() else composed(name)


# ---- From names to targets ----


def numbered(names: set[str]) -> dict[str, int]:
    """Each one's label. They are in sorted order, and numbers go by their size."""
    are_numbers = all(re.fullmatch(r"-?\d{1,20}", name) for name in names)
    ordered = sorted(names, key=(lambda name: (int(name), name)) if are_numbers else None)
    return {name: label for label, name in enumerate(ordered)}


def as_tags(lists: list[set[str]]) -> tuple[np.ndarray, list[str]]:
    """From each sample's tags to bool (N, K), and the K names."""
    place = numbered(set().union(*lists))
    if not 0 < len(lists) * len(place) <= MOST_TAGS:
        problem = f"its rows times its {len(place):,} tags must come to 1 to {MOST_TAGS:,}."
        raise InputError(f"{problem} Check that data.label_column names the column of tags.")
    y = np.zeros((len(lists), len(place)), bool)
    for values, tags in zip(y, lists, strict=True):
        values[[place[tag] for tag in tags]] = True
    return y, list(place)


def notes_on_classes(dataset: Dataset, trains: bool) -> list[str]:
    """On names that may be mistyped."""
    names = dataset.classes or []
    notes = [
        f"'{one}' and '{other}' are taken for two classes"
        for one, other in pairwise(sorted(names, key=str.lower))
        if one.lower() == other.lower()
    ]
    if trains and dataset.train.y.ndim == 1:
        absent = np.setdiff1d(np.arange(len(names)), dataset.train.y)[:5]
        notes += [f"the class '{names[label]}' has no training images" for label in absent]
    return notes


# ---- Choosing classes ----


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
    return y.ndim == 2 and y.shape[1] > 1 and are_ticks(y)


def are_ticks(y: np.ndarray) -> bool:
    """Whether each target is 0, 1, or NaN for a tag that is not known."""
    return bool(((y == 0) | (y == 1) | (y != y)).all())


def with_tags(y: np.ndarray, names: Sequence[str], wanted: Sequence[str]) -> np.ndarray:
    """Tags (N, names) as (N, wanted), for a model that knows all that are in use."""
    place = Labels(wanted)
    found = np.zeros((len(y), len(wanted)), y.dtype)
    for name, column in zip(names, y.T, strict=True):
        if name in place:
            found[:, place[name]] = column
        elif (column > 0).any():
            raise OptionError(
                f"the model has no tag '{name}'. {suggest(name, wanted)} "
                "To leave tags out, list the others in data.classes."
            )
    return found


def with_unknown_tags(
    y: np.ndarray, names: list[str], known: Sequence[str]
) -> tuple[np.ndarray, list[str]]:
    """Where each tag has a column, the data says nothing of a model's tag that has none."""
    present = Labels(names)
    absent = [name for name in known if name not in present]
    if len(absent) in (0, len(known)):
        return y, names
    return np.hstack([y, np.full((len(y), len(absent)), np.nan, np.float32)]), names + absent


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
    return replace(dataset.map(lambda split: relabel(split, new)), classes=list(known))


def allow_absent(dataset: Dataset, chosen: list[str]) -> Dataset:
    """Adds the chosen classes that the data lacks, without samples, unless it lacks them all."""
    present = dataset.classes or []
    absent = [name for name in chosen if name not in Labels(present)]
    if absent == chosen:
        return dataset

    def widened(split: Split) -> Split:
        is_tagged = split.y.ndim == 2
        return Split(split.x, np.pad(split.y, [(0, 0), (0, len(absent))])) if is_tagged else split

    return replace(dataset.map(widened), classes=present + absent)


def choose_classes(dataset: Dataset, chosen: list[str]) -> Dataset:
    y = dataset.train.y
    if dataset.classes is None and (y.ndim > 2 or y.shape[1:] == (len(chosen),)):
        return replace(dataset, classes=chosen)  # names for a mask's values, or for columns
    if y.ndim > 2:
        raise OptionError("the classes of these masks are fixed.", "classes")
    names, labels = _classes_of(dataset, chosen)
    position = Labels(names)
    for index, name in enumerate(chosen):
        if name not in position:
            problem = f"the data has no class '{name}'. {suggest(name, names)}"
            raise OptionError(problem, "classes", index)
    new = {labels[position[name]]: label for label, name in enumerate(chosen)}

    def kept(split: Split) -> Split:
        return relabel(split, new) if y.size == len(y) else Split(split.x, split.y[:, list(new)])

    return replace(dataset.map(kept), classes=chosen)


def _classes_of(dataset: Dataset, chosen: list[str]) -> tuple[list[str], Sequence[int]]:
    """Their names and labels. Bare labels go by their numbers, unless `chosen` names them all."""
    if dataset.classes is not None:
        return dataset.classes, range(len(dataset.classes))
    found = labels_of(dataset.train)
    if found is None:
        raise OptionError("the data's targets are not class labels.", "classes")
    labels = np.unique(found).tolist()
    numbers = list(map(str, labels))
    if len(chosen) != len(labels) or set(chosen) & set(numbers):
        return numbers, labels
    strays = np.setdiff1d(dataset.test.y if dataset.test else [], labels)
    if len(strays):
        problem = f"the test labels include {strays[0]:g}, which no training sample has."
        raise OptionError(problem, "classes")
    return chosen, labels


# ---- How many samples each class has in each split ----


MOST_ROWS = 20


def class_table(dataset: Dataset) -> str:
    """Empty if the data names no classes. Of very many, it lists the largest and the smallest."""
    names = dataset.classes
    if names is None or dataset.train.y.ndim > 2:
        return ""
    every = {"training": dataset.train, "validation": dataset.validation, "test": dataset.test}
    splits = {title: split for title, split in every.items() if split is not None}
    counts = np.column_stack([_count(split, len(names)) for split in splits.values()])

    rows = list(zip(names, counts, strict=True))
    if len(rows) > MOST_ROWS:
        rows.sort(key=lambda row: -row[1][0])
        middle = slice(MOST_ROWS // 2, 1 - MOST_ROWS // 2)
        hidden = [numbers for _, numbers in rows[middle]]
        rows[middle] = [(f"({len(hidden):,} more)", np.sum(hidden, axis=0))]
    rows.append(("(all)", np.array([len(split.y) for split in splits.values()])))
    cells = [[name, *(f"{number:,}" for number in numbers)] for name, numbers in rows]
    return table(["class", *splits], cells)


def _count(split: Split, classes: int) -> np.ndarray:
    """Labels may stand in a column. Rows of several values say yes or no to each class."""
    y = split.y.reshape(len(split.y), -1)
    return (
        np.bincount(y[:, 0].astype(int), minlength=classes) if y.shape[1] == 1 else (y > 0.5).sum(0)
    )
