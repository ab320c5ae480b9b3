"""Your own pictures, in a folder per class: photos/cat/1.jpg, or photos/train/cat/1.jpg."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cnnlab.data.classes import Labels, composed
from cnnlab.data.dataset import Dataset, Rows, Split, notes_on_copies
from cnnlab.data.images import cache, listing, reading
from cnnlab.data.images.reading import Fitting
from cnnlab.data.splits import notes_on_layout, split_folders, unwrapped
from cnnlab.support.errors import InputError, suggest

FilesByClass = dict[str, list[Path]]


def load(
    path: Path,
    shape: tuple[int, int, int],
    skip_unreadable: bool = False,
    fitting: Fitting = reading.USUAL,
    chosen: Sequence[str] | None = None,
    testing: Sequence[str] | None = None,
) -> Dataset:
    """The images under `path`, as uint8 (N, H, W, C) that stays on disk, with int32 labels.

    Only the `chosen` classes are read, if some are. `testing` are the classes of a model that is
    to be scored. Nothing need then be there to train on: the test split stands in for that.
    """
    known = [*(chosen or ()), *(testing or ())]
    folders = split_folders(path, known)
    has_splits = "" not in folders
    first = _first_split(folders, path, testing)
    folders[first] = unwrapped(folders[first], known)
    classes = listing.subfolders(folders[first])
    folders = {split: unwrapped(folder, classes) for split, folder in folders.items()}

    everything = listing.find_files(path)
    splits = {split: _files_by_class(folder, everything) for split, folder in folders.items()}
    placed = [file for split in splits.values() for files in split.values() for file in files]
    splits = {split: _images_of(found, chosen) for split, found in splits.items()}
    if testing is None:
        _refuse_empty_classes(splits[first], folders[first])
    files, labels, rows = _in_a_row(splits, classes, folders)
    if not files:  # the chosen classes are not here, which the caller will say
        nothing = Split(np.empty((0, *shape), np.uint8), labels)
        return Dataset(nothing, nothing, None, classes, [], has_splits)

    reading.check_decodable(files, shape)
    pixels, facts = cache.load(path, files, shape, fitting)
    problems = {row: one for row, one in enumerate(facts) if isinstance(one, str)}
    rows = {split: np.setdiff1d(some, list(problems)) for split, some in rows.items()}
    notes = listing.notes_on_others(placed) + reading.report(
        list(problems.values()), len(files), skip_unreadable
    )
    beside = sum(map(listing.is_image, set(everything) - set(placed)))
    if beside:
        notes.append(f"ignored {beside:,} of the images, which lie beside the splits in {path}")

    whole = Split(Rows(pixels, np.arange(len(files)), files).as_array(), labels)
    parts = {split: whole.take(some) for split, some in rows.items()}
    _check_some_are_left(parts, splits[first] if testing is None else {}, folders, classes)
    if testing is None:
        notes += [] if has_splits else notes_on_layout(folders[""], classes)
        notes += _notes_on_absent(parts, first, folders, classes)
    read = {row: one for row, one in enumerate(facts) if not isinstance(one, str)}
    notes += reading.notes_on(list(read.values()))
    digests = {split: [read[row].digest for row in some] for split, some in rows.items()}
    notes += notes_on_copies(digests.get("train", []), digests.get("val"), digests.get("test"))
    return Dataset(parts[first], parts.get("test"), parts.get("val"), classes, notes, has_splits)


def _first_split(folders: dict[str, Path], path: Path, testing: Sequence[str] | None) -> str:
    """The one whose folders say which classes there are."""
    for split in ("", "train", *(() if testing is None else ("test",))):
        if split in folders:
            return split
    raise InputError(f"{path} has no train folder.\nAdd one, with a folder per class in it.")


def _files_by_class(folder: Path, everything: list[Path]) -> FilesByClass:
    """Those of the files that are in one split's folder, by class, sorted by name."""
    advice = f"Put the images in a folder per class, such as {folder / 'cat' / '1.jpg'}."
    files: FilesByClass = {name: [] for name in listing.subfolders(folder)}
    _check_names(list(files), folder)
    depth = len(folder.parts)
    for file in everything:
        if file.parts[:depth] != folder.parts:
            continue
        if file.parts[depth] in files:
            files[file.parts[depth]].append(file)
        elif listing.is_image(file):
            above = "" if files else f" If {folder.name} is one class, name the folder above it."
            raise InputError(f"{file} is in no class's folder.\n{advice}{above}")
    if not files:
        raise InputError(f"{folder} has no classes.\n{advice}")
    return files


def _check_names(names: list[str], folder: Path) -> None:
    first: dict[str, str] = {}
    for name in names:
        if re.search("[\ud800-\udfff]", name):  # how Python holds bytes that are not text
            raise InputError(f"The name of {str(folder / name)!r} is not valid UTF-8.\nRename it.")
        if first.setdefault(composed(name), name) != name:
            raise InputError(
                f"{folder} has two folders called {name}, whose accents are stored in different "
                "ways.\nMerge them."
            )


def _images_of(found: FilesByClass, chosen: Sequence[str] | None) -> FilesByClass:
    wanted = Labels(list(found) if chosen is None else chosen)
    return {
        name: [file for file in files if listing.is_image(file)]
        for name, files in found.items()
        if name in wanted
    }


def _refuse_empty_classes(found: FilesByClass, folder: Path) -> None:
    empty = [str(folder / name) for name in found if not found[name]]
    if empty:
        raise InputError(
            f"There are no images in {', '.join(empty)}.\nAdd some, or remove the folder."
        )


def _in_a_row(
    splits: dict[str, FilesByClass], classes: list[str], folders: dict[str, Path]
) -> tuple[list[Path], np.ndarray, dict[str, np.ndarray]]:
    """All the files, their labels, and where each split lies among them.

    Labels are looked up by name, so that a class missing from one split does not shift the others.
    """
    files: list[Path] = []
    labels: list[int] = []
    rows = {}
    label_of = Labels(classes)
    for split, found in splits.items():
        start = len(files)
        for name in (name for name in found if found[name]):
            if name not in label_of:
                raise InputError(
                    f"The class '{name}' is in {folders[split]}, but not in the train folder.\n"
                    f"Give it training images, or rename it. {suggest(name, classes)}"
                )
            files += found[name]
            labels += [label_of[name]] * len(found[name])
        rows[split] = np.arange(start, len(files))
    return files, np.array(labels, np.int32), rows


def _check_some_are_left(
    parts: dict[str, Split], to_learn: FilesByClass, folders: dict[str, Path], classes: list[str]
) -> None:
    """Skipping must empty neither a class of the training set nor a whole split."""
    first = next(iter(parts))
    left = {classes[label] for label in np.unique(parts[first].y)}
    empty = [folders[first] / name for name in to_learn if name not in left]
    empty += [folders[name] for name, split in parts.items() if len(split.y) == 0]
    if empty:
        raise InputError(
            f"None of the images in {empty[0]} can be read, or it has none of the classes in use.\n"
            "Replace them, or remove the folder."
        )


def _notes_on_absent(
    parts: dict[str, Split], first: str, folders: dict[str, Path], classes: list[str]
) -> list[str]:
    notes = []
    for split, part in parts.items():
        absent = [classes[label] for label in np.setdiff1d(parts[first].y, part.y)]
        if absent:
            names = ", ".join(absent[:5] + ["…"] * (len(absent) > 5))
            notes.append(f"{folders[split]} has no images of {names}, so its scores leave that out")
    return notes
