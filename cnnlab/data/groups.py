"""Groups, such as a patient's scans or a video's frames, and the folds of a cross-validation.

A model can recognise a patient without recognising the disease, so no group is ever on two sides.
A group's name may be a person's: errors show it, but notes do not, as a report is passed on.
"""

import hashlib
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cnnlab.data.classes import composed
from cnnlab.data.dataset import Dataset, Split
from cnnlab.data.holdout import are_among, classes_of, digests, lots_of
from cnnlab.data.images.listing import first_of
from cnnlab.support.errors import InputError, OptionError
from cnnlab.support.randomness import stream_key

FOLDS_KEY = stream_key(0, "folds")  # every seed gets the same folds, so any runs can be combined

# ---- Each sample's group ----


def named_by(pattern: str, files: Sequence[Path], folder: Path) -> list[str]:
    """What the pattern finds in each name or, if it has a slash, in the path under `folder`.

    With parentheses, only what they capture counts. A file that has no match gets "".
    """
    search = re.compile(composed(pattern)).search
    found = []
    for file in files:
        text = Path(os.path.relpath(file, folder)).as_posix() if "/" in pattern else file.name
        match = search(composed(text))
        found.append("/".join(filter(None, match.groups() or [match[0]])) if match else "")
    return found


def spelled_alike(groups: Sequence[str]) -> list[str]:
    """P07, p07 and p7 are one patient, whom two people typed or a spreadsheet rewrote."""
    first: dict[str, str] = {}
    spelling = {
        name: first.setdefault(re.sub(r"(?<!\d)0+(?=\d)", "", name.casefold()), name)
        for name in sorted(set(groups))
    }
    return [spelling[name] for name in groups]


def require_matches(pattern: str, splits: Iterable[Split], groups: Sequence[str]) -> None:
    samples = [pair for split in splits for pair in zip(split.rows, split.files or (), strict=True)]
    strays = [str(file) for row, file in samples if not groups[row]]
    if strays:
        raise OptionError(
            f"'{pattern}' finds no group for {len(strays):,} of the {len(samples):,} images:\n"
            f"{first_of(strays, 5)}\n"
            "Change it, or rename them. It is matched against a file's name or, if it has a /, "
            "against its path: ([^/]+)/[^/]+$ takes the folder that the file is in.",
            "group_pattern",
        )


def require_apart(splits: Mapping[str, Split], groups: Sequence[str]) -> None:
    """Refuses given splits that share a group."""
    places: dict[str, dict[str, Path]] = {}
    for name, split in splits.items():
        for row, file in zip(split.rows, split.files or (), strict=True):
            places.setdefault(groups[row], {}).setdefault(name, file)
    shared = [group for group, found in places.items() if len(found) > 1]
    if not shared:
        return
    where = " and in ".join(f"{name} ({file})" for name, file in places[shared[0]].items())
    lines = [f"The group '{shared[0]}' is in {where}."]
    if len(shared) > 1:
        lines.append(f"{len(shared):,} groups are in several splits: {first_of(shared, 10)}.")
    advice = "Move all of a group into one split, or do without splits and set data.validation."
    raise InputError("\n".join([*lines, advice]))


def without_trained_groups(dataset: Dataset, trained: np.ndarray) -> Dataset:
    """For data that has changed since a model learned the samples with the digests `trained`."""
    held = dataset.validation
    if not (held and dataset.groups):
        return dataset
    known: set[str] = set()
    for split in (dataset.train, held):
        rows = np.array(split.rows)[are_among(split, trained)]
        known.update(dataset.groups[row] for row in rows)
    kept = np.flatnonzero([dataset.groups[row] not in known for row in held.rows])
    if len(kept) == len(held.x):
        return dataset
    count = f"{len(held.x) - len(kept):,} of the {len(held.x):,} validation samples"
    if not len(kept):
        raise OptionError(
            f"the data has changed, and {count} are now of groups that were trained on."
        )
    note = f"{count} are of groups that were trained on, and are left out of the score"
    return replace(dataset, validation=held.take(kept), notes=[*dataset.notes, note])


class Units(NamedTuple):
    """What is never divided: a group, with any others that hold a copy of one of its images."""

    of_sample: np.ndarray  # (N,). They are numbered from 0, in an order that their names draw.
    joined: int  # by how many they are fewer than the groups

    @classmethod
    def of(cls, dataset: Dataset, key: int) -> "Units":
        names = [dataset.groups[row] for row in dataset.train.rows]
        in_order = sorted(set(names), key=lambda name: _lot(name, key))
        numbers = {name: number for number, name in enumerate(in_order)}
        groups = np.array([numbers[name] for name in names])
        _, first, original = np.unique(digests(dataset.train.x), True, True)
        of_original = groups[first[original]]
        links = np.column_stack([groups, of_original])[groups != of_original]
        leaders, unit = np.unique(_leaders(len(numbers), links), return_inverse=True)
        return cls(unit[groups], len(numbers) - len(leaders))

    @property
    def number(self) -> int:
        return int(self.of_sample.max()) + 1

    def __str__(self) -> str:
        text = "1 group" if self.number == 1 else f"{self.number:,} groups"
        before = f" ({self.number + self.joined:,}, of which those with an image in common are one)"
        return text + before if self.joined else text


def _lot(name: str, key: int) -> bytes:
    return hashlib.sha256(f"{key} {name}".encode(errors="surrogatepass")).digest()


def _leaders(count: int, links: np.ndarray) -> list[int]:
    """For each number below `count`, the lowest one that a chain of links (L, 2) leads to."""
    above = list(range(count))

    def top(number: int) -> int:
        while above[number] != number:
            above[number] = above[above[number]]  # which halves the way for the next search
            number = above[number]
        return number

    for link in links.tolist():
        low, high = sorted(map(top, link))
        above[high] = low
    return [top(number) for number in range(count)]


# ---- What is to stay in proportion ----


def _traits(split: Split, are_classes: bool) -> tuple[np.ndarray, np.ndarray]:
    """Pairs (sample, trait). A trait is a class, having a tag, or lacking one that is common.

    Masks and values have a single one, which all samples share.
    """
    y = split.y
    samples = np.arange(len(y))
    labels = classes_of(split, are_classes) if y.ndim <= 2 else None
    if labels is not None:
        return samples, labels
    if y.ndim != 2 or not np.isin(y[~np.isnan(y)], (-1, 0, 1)).all():  # a tag may be unknown
        return samples, np.zeros(len(y), int)
    has = y == 1
    is_common = has.mean(axis=0) > 0.1  # else any samples lack it, which need not be counted
    tagged, traits = np.nonzero(np.column_stack([np.ones(len(y), bool), has, y[:, is_common] == 0]))
    return tagged, np.unique(traits, return_inverse=True)[1]


class Tally:
    """How many samples of each trait the units hold. Most units hold few of the traits."""

    def __init__(self, units: Units, split: Split, are_classes: bool) -> None:
        samples, traits = _traits(split, are_classes)
        self.totals = np.bincount(traits)
        self.sizes = np.bincount(units.of_sample)
        width = len(self.totals)
        pairs, counts = np.unique(units.of_sample[samples] * width + traits, return_counts=True)
        starts = np.searchsorted(pairs // width, np.arange(1, units.number))
        self.holders = np.bincount(pairs % width)  # how many units have each trait
        self.traits = np.split(pairs % width, starts)  # of each unit
        self.shares = np.split(counts / self.totals[pairs % width], starts)  # of those traits


# ---- Holding out a share ----


def with_groups_held_out(dataset: Dataset, share: float, seed: int, are_classes: bool) -> Dataset:
    units = Units.of(dataset, stream_key(seed, "validation"))
    tally = Tally(units, dataset.train, are_classes)
    is_held = _first_that_fit(tally, share)
    if not is_held.any():  # each unit is the last to have some trait
        has_classes = are_classes and classes_of(dataset.train, True) is not None
        if has_classes or units.number == 1:
            problem = f"none of the data's {units} can be held out, as training needs each class."
            raise OptionError(f"{problem} Add groups, or set data.validation to 0.", "validation")
        is_held[tally.sizes.argmin()] = True
    note = f"the validation split is {is_held.sum():,} of the {units}"
    return _divided(dataset, is_held[units.of_sample], note)


def _first_that_fit(tally: Tally, share: float) -> np.ndarray:
    """Which units to hold out. They are tried in the order of their lots, so new ones move few.

    With h a trait's share that is held out so far, a unit's share s of it changes (h − share)²
    by s · (2 (h − share) + s).
    """
    is_held = np.zeros(len(tally.sizes), bool)
    held = np.zeros(len(tally.totals))
    left = tally.holders.copy()
    missing = share * tally.sizes.sum()

    def hold(order: np.ndarray, is_wanted: Callable[[int], bool]) -> None:
        nonlocal missing
        for unit in order[~is_held[order]].tolist():
            traits = tally.traits[unit]
            if is_wanted(unit) and left[traits].min() > 1:  # training keeps every trait
                is_held[unit] = True
                held[traits] += tally.shares[unit]
                left[traits] -= 1
                missing -= tally.sizes[unit]

    def improves_proportions(unit: int) -> bool:
        own = tally.shares[unit]
        return bool(own @ (2 * (held[tally.traits[unit]] - share) + own) < 0)

    def fills_a_gap(unit: int) -> bool:
        """A trait of which a unit is due, or a second class, without which there is no AUC."""
        traits = tally.traits[unit]
        due = share * tally.holders[traits[held[traits] == 0]]
        return len(due) > 0 and bool(due.max() >= 1 or np.count_nonzero(held) < 2)

    by_lot = np.arange(len(tally.sizes))
    hold(by_lot, improves_proportions)
    hold(np.argsort(np.log2(tally.sizes).astype(int), kind="stable"), fills_a_gap)  # small first
    hold(by_lot, lambda unit: tally.sizes[unit] < 2 * missing)
    return is_held


# ---- Folds ----


def with_fold_held_out(dataset: Dataset, fold: int, folds: int, are_classes: bool) -> Dataset:
    """Each sample is in exactly one of the `folds`, and `fold` becomes the validation split."""
    split = dataset.train
    note = f"the validation split is fold {fold} of 0 to {folds - 1}"
    if dataset.groups:
        units = Units.of(dataset, FOLDS_KEY)
        _require_enough(units.number, folds, str(units))
        is_held = _largest_first(Tally(units, split, are_classes), folds) == fold
        note += f", which has {is_held.sum():,} of the {units}"
        return _divided(dataset, is_held[units.of_sample], note)
    strata = _rarest_traits(split, are_classes)
    lots = lots_of(split, FOLDS_KEY, strata)
    _, first, original = np.unique(lots, True, True)
    _require_enough(len(first), folds, f"{len(first):,} different samples")
    of_originals = strata[first]
    np.minimum.at(of_originals, original, strata)  # copies may lie in several classes
    return _divided(dataset, _dealt(of_originals, folds)[original] == fold, note)


def _require_enough(count: int, folds: int, units: str) -> None:
    if count < folds:
        advice = f"Set it to at most {count:,}." if count > 1 else "Add more."
        raise OptionError(f"{folds:,} are too many, as the data has {units}. {advice}", "folds")


def _largest_first(tally: Tally, folds: int) -> np.ndarray:
    """Each unit's fold: the one that has least of its traits so far, or else the smallest.

    That adds least to the sum of the squares of the folds' shares, which even folds minimise.
    """
    held = np.zeros((folds, len(tally.totals)))
    sizes = np.zeros(folds)
    chosen = np.empty(len(tally.sizes), int)
    for unit in np.argsort([-shares.max() for shares in tally.shares], kind="stable").tolist():
        traits = tally.traits[unit]
        overlaps = (held[:, traits] * tally.shares[unit]).sum(axis=1)
        chosen[unit] = np.lexsort([sizes, overlaps])[0]
        held[chosen[unit], traits] += tally.shares[unit]
        sizes[chosen[unit]] += tally.sizes[unit]
    return chosen


def _rarest_traits(split: Split, are_classes: bool) -> np.ndarray:
    """(N,): each sample's class, or its rarest tag, which chance would spread most unevenly."""
    samples, traits = _traits(split, are_classes)
    order = np.lexsort([traits, np.bincount(traits)[traits], samples])
    return traits[order[np.searchsorted(samples[order], np.arange(len(split.y)))]]


def _dealt(strata: np.ndarray, folds: int) -> np.ndarray:
    """Each one's fold. A fold gets as many of each stratum as if they were dealt like cards.

    But it gets neighbours, so that a new sample moves only those at the borders.
    """
    order = np.argsort(strata, kind="stable")
    dealt = np.arange(len(order)) % folds
    chosen = np.empty(len(order), int)
    chosen[order] = dealt[np.lexsort([dealt, strata[order]])]
    return chosen


def _divided(dataset: Dataset, is_held: np.ndarray, note: str) -> Dataset:
    train = dataset.train.take(np.flatnonzero(~is_held))
    validation = dataset.train.take(np.flatnonzero(is_held))
    notes = [*dataset.notes, note]
    names = dataset.classes
    if names and train.y.ndim <= 2:
        trained = _present(train, len(names))
        scored = _present(validation, len(names))
        gaps = {
            "the validation split has no {}, so its scores leave that out": trained & ~scored,
            "only the validation split has {}, so the model cannot learn that": scored & ~trained,
        }
        for text, is_gap in gaps.items():
            if is_gap.any():
                notes.append(text.format(first_of([names[k] for k in np.flatnonzero(is_gap)], 5)))
    return replace(dataset, train=train, validation=validation, notes=notes)


def _present(split: Split, count: int) -> np.ndarray:
    """bool (count,): whether any sample has each class or tag."""
    if split.y.shape[1:] == (count,):
        return np.asarray((split.y > 0.5).any(axis=0))
    return np.isin(np.arange(count), split.y)
