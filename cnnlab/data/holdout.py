"""Which samples a model is scored on: never those that it was trained on, nor copies of them.

A model may know by heart what it was trained on. So samples are told apart by their content,
whatever their names and their order.
"""

from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from cnnlab.data.classes import has_tags, labels_of
from cnnlab.data.dataset import Dataset, Rows, Split
from cnnlab.data.images.reading import digest_bytes
from cnnlab.support.errors import OptionError
from cnnlab.support.randomness import permutation, random_bits, stream_key

SplitRule = Literal["content", "position"]
"""What picks the held-out samples, besides the seed. A model keeps the rule that it began with."""

LEAST_VALUES = 64  # shorter vectors, such as the rows of XOR's table, are equal by their nature
CHUNK_VALUES = 1 << 17
ARE_COPIES = "are copies of"  # by which a note on them is known

# ---- Telling samples apart ----


def digests(x: np.ndarray) -> np.ndarray:
    """uint64 (N,), equal for equal samples. Files on disk have theirs already."""
    if isinstance(x, Rows) and x.digests is not None:
        return x.digests[x.rows]
    size = max(CHUNK_VALUES // x[0].size, 1)
    return np.concatenate([_digest(x[start : start + size]) for start in range(0, len(x), size)])


def _digest(x: np.ndarray) -> np.ndarray:
    """Pixels count as their bytes, even if they come as floats up to 1 or up to 255."""
    x = x.reshape(len(x), -1)
    if x.dtype == np.uint8:
        return digest_bytes(x)
    with np.errstate(over="ignore", invalid="ignore"):  # the model refuses such values later
        values = np.add(x, 0, dtype="<f4", order="C")  # adding 0 turns −0 into 0
        unit = np.where(values.max(axis=1, keepdims=True) > 1, 1, 255).astype(np.float32)
        pixels = np.rint(values * unit).astype(np.uint8)
    are_pixels = (pixels / unit == values).all(axis=1)
    found = np.empty(len(x), np.uint64)
    found[are_pixels] = digest_bytes(pixels[are_pixels])
    found[~are_pixels] = digest_bytes(values[~are_pixels].view(np.uint8))
    return found


def _can_be_copies(x: np.ndarray) -> bool:
    return x.ndim > 2 or x[0].size >= LEAST_VALUES


class Seen(NamedTuple):
    """The sorted digests of a run's samples. Its checkpoint keeps them, and no other file does."""

    training: np.ndarray
    validation: np.ndarray  # these picked the model

    @classmethod
    def of(cls, dataset: Dataset) -> "Seen":
        return cls(_known(dataset.train if dataset.has_train else None), _known(dataset.validation))

    def including(self, earlier: "Seen | None") -> "Seen":
        return Seen(*map(np.union1d, self, earlier)) if earlier else self


def _known(split: Split | None) -> np.ndarray:
    if split is None or not _can_be_copies(split.x):
        return np.empty(0, np.uint64)
    return np.unique(digests(split.x))


# ---- Leaving copies out of a score ----


def count_copies(split: Split, known: np.ndarray) -> int:
    return int(are_among(split, known).sum())


def are_among(split: Split, known: np.ndarray) -> np.ndarray:
    return np.isin(digests(split.x), known, kind="sort")  # NumPy 2.0's other kind overflows here


def without(split: Split, known: np.ndarray) -> tuple[Split | None, int]:
    """The samples whose digests are not among the `known`, if any, and how many are."""
    if not len(known):
        return split, 0
    is_copy = are_among(split, known)
    if not is_copy.any():
        return split, 0
    return None if is_copy.all() else split.take(np.flatnonzero(~is_copy)), int(is_copy.sum())


def with_fair_validation(dataset: Dataset, trained: np.ndarray | None = None) -> Dataset:
    """Without copies of its training samples, or of those with the digests `trained`."""
    if dataset.validation is None:
        return dataset
    known = _known(dataset.train) if trained is None else trained
    validation, copies = without(dataset.validation, known)
    return _noting(replace(dataset, validation=validation), "validation", copies, "training")


def with_fair_test(dataset: Dataset, seen: Seen) -> Dataset:
    """Nor may a test hold the validation samples, which picked the model."""
    if dataset.test is None:
        return dataset
    test, trained = without(dataset.test, seen.training)
    test, validated = without(test, seen.validation) if test else (None, 0)
    originals = [
        name for name, count in zip(Seen._fields, (trained, validated), strict=True) if count
    ]
    return _noting(replace(dataset, test=test), "test", trained + validated, " or ".join(originals))


def _noting(dataset: Dataset, name: str, copies: int, originals: str) -> Dataset:
    if not copies:
        return dataset
    left = getattr(dataset, name)
    if left is None:
        note = f"all {copies:,} {name} samples {ARE_COPIES} {originals} samples, so none is scored"
    else:
        note = (
            f"{copies:,} of the {copies + len(left.x):,} {name} samples {ARE_COPIES} {originals} "
            "samples, and are left out of the score"
        )
    counts = dataset.copies | {name: dataset.copies.get(name, 0) + copies}
    return replace(dataset, notes=[*dataset.notes, note], copies=counts)


# ---- Drawing samples, with the classes in proportion ----


def hold_out(
    split: Split, share: float, seed: int, are_classes: bool, rule: SplitRule = "content"
) -> tuple[Split, Split]:
    """The training split, divided into the samples to train on and those to validate on.

    If the targets `are_classes`, each class keeps a training sample.
    """
    draw = _by_content if rule == "content" else _by_position
    is_held = draw(split, share, stream_key(seed, "validation"), are_classes)
    if is_held.all() or not is_held.any():
        problem = f"{share:g} of {len(split.x)} samples leaves one of the two splits empty."
        different = len(_known(split))
        if 0 < different < len(split.x):
            problem += f" Copies stay together, and there are only {different:,} different ones."
        raise OptionError(problem, "validation")
    return split.take(np.flatnonzero(~is_held)), split.take(np.flatnonzero(is_held))


def _by_content(split: Split, share: float, key: int, are_classes: bool) -> np.ndarray:
    """Each different sample draws a lot from its digest, and each class's lowest are held out.

    So copies share their lot, and a new sample displaces at most one or two others.
    """
    labels = classes_of(split, are_classes)
    _, first, original, sizes = np.unique(lots_of(split, key, labels), True, True, True)
    # From here on the different samples are numbered by their lots.
    order = np.arange(len(first))
    stays = sizes > max(share * len(split.x) / 2, np.median(sizes))  # it would swamp the others
    if labels is not None:
        classes = labels[first]
        np.minimum.at(classes, original, labels)  # copies may lie in several classes
        order = _in_proportion(order, classes)
        last = np.zeros(labels.max() + 1, int)
        np.maximum.at(last, labels, original)
        stays[last] = True
    count = max(round(share * len(first)), min(round(share * len(split.x)), 1))
    return np.isin(original, order[~stays[order]][:count])


def lots_of(split: Split, key: int, labels: np.ndarray | None) -> np.ndarray:
    """uint64 (N,): random numbers that only copies share."""
    found = digests(split.x)
    low = found.astype(np.uint32)
    high = (found >> 32).astype(np.uint32)
    if not _can_be_copies(split.x):  # equal ones are counted off, and each draws for itself
        order = np.lexsort([found] if labels is None else [labels, found])
        low[order] += _ranks(found[order]).astype(np.uint32)
    high ^= random_bits(key, low)  # two rounds of a Feistel cipher, which maps no two to one
    low ^= random_bits(key + 1, high)
    return low.astype(np.uint64) << 32 | high


def classes_of(split: Split, are_classes: bool) -> np.ndarray | None:
    """Each sample's class, from 0. Whole numbers that repeat count as classes under any task.

    `load_data` knows no task, and must hold out what a run does.
    """
    labels = labels_of(split)
    if has_tags(split) and (split.y.sum(axis=1) == 1).all():
        labels = split.y.argmax(axis=1)
    if labels is None:
        return None
    values, classes = np.unique(labels, return_inverse=True)
    return classes if are_classes or 2 * len(values) <= len(labels) else None


def _by_position(split: Split, share: float, key: int, are_classes: bool) -> np.ndarray:
    order = _fair_order(split, key)
    if are_classes and split.y.size == len(split.y):  # each class's last sample stays
        _, from_end = np.unique(split.y[order[::-1]], axis=0, return_index=True)
        order = np.delete(order, len(order) - 1 - from_end)
    return np.isin(np.arange(len(split.x)), order[: round(share * len(split.x))])


def limited(split: Split, limit: int | None) -> Split:
    """Not the first samples, which may all be of one class. Every seed gets the same ones."""
    if limit is None or len(split.x) <= limit:
        return split
    return split.take(np.sort(_fair_order(split, stream_key(0, "limit"))[:limit]))


def _fair_order(split: Split, key: int) -> np.ndarray:
    order = permutation(key, len(split.x))
    labels = labels_of(split)
    return order if labels is None else _in_proportion(order, labels)


def _in_proportion(order: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Rearranged so that its first n samples, for any n, have each class in proportion."""
    _, classes, counts = np.unique(labels[order], return_inverse=True, return_counts=True)
    return order[np.argsort((_ranks(classes) + 0.5) / counts[classes], kind="stable")]


def _ranks(values: np.ndarray) -> np.ndarray:
    """How many equal values come before each: [7, 5, 7, 7] gives [0, 0, 1, 2]."""
    order = np.argsort(values, kind="stable")
    ranks = np.empty(len(values), int)
    ranks[order] = np.arange(len(values)) - np.searchsorted(values[order], values[order])
    return ranks
