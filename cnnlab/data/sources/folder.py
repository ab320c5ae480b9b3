"""Your own pictures, in a folder per class: photos/cat/1.jpg, or photos/train/cat/1.jpg."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cnnlab.data.classes import Labels, composed
from cnnlab.data.dataset import Dataset, Split
from cnnlab.data.images import cache, listing
from cnnlab.data.sources.base import ImageFiles, Request
from cnnlab.data.splits import notes_on_layout, split_folders, unwrapped
from cnnlab.support.errors import InputError, suggest

Folders = dict[str, Path]  # each split's. One that holds the classes directly is under ""


class Sample(NamedTuple):
    file: Path
    split: str
    label: int


class Folder(ImageFiles, kind="folder"):
    """Your own pictures, in a folder for each class."""

    one_class_advice = "\nName the folder that holds a folder for each class."

    def load(self, request: Request) -> Dataset:
        """Images are uint8 (N, H, W, C) and labels int32. Only the chosen classes are read."""
        folders, classes = self._layout(request)
        samples, notes = self._samples(folders, classes)
        chosen = Labels(() if request.testing else self.classes or classes)
        to_learn = {label: name for label, name in enumerate(classes) if name in chosen}
        empty = _without_images(to_learn, samples, folders)
        if empty:
            raise InputError(
                f"There are no images in {', '.join(empty)}.\nAdd some, or remove the folder."
            )
        y = np.array([one.label for one in samples], np.int32)
        if not samples:  # the chosen classes are not here, which the caller will say
            nothing = Split(np.empty((0, *request.shape), np.uint8), y)
            return Dataset(nothing, nothing, None, classes, [], "" not in folders)

        files = [one.file for one in samples]
        images = cache.load(self.location, files, request.shape, request.fitting)
        notes += self.report(images.problems, len(files))
        left = [samples[row] for row in images.facts]
        _check_some_are_left(to_learn, left, folders)
        if "" in folders and not request.testing:
            notes += notes_on_layout(folders[""], classes)
        notes += _notes_on_absent(to_learn, left, folders)
        dataset = self.assemble(images, y, [one.split for one in samples], request.testing, notes)
        return replace(dataset, classes=classes)

    def _layout(self, request: Request) -> tuple[Folders, list[str]]:
        """The splits, and the classes: those of train, or else of the split to test on."""
        known = [*(self.classes or ()), *request.known]
        folders = split_folders(self.location, known)
        for first in ("", "train", "test") if request.testing else ("", "train"):
            if first in folders:
                folders[first] = unwrapped(folders[first], known)
                classes = listing.subfolders(folders[first])
                return {split: unwrapped(folders[split], classes) for split in folders}, classes
        raise InputError(
            f"{self.path} has no train folder.\nAdd one, with a folder per class in it."
        )

    def _samples(self, folders: Folders, classes: list[str]) -> tuple[list[Sample], list[str]]:
        """The images of the chosen classes, and notes on the files that are ignored.

        Labels are looked up by name, so that a class missing from one split shifts no others.
        """
        everything = listing.find_files(self.location)
        label_of = Labels(classes)
        chosen = Labels(self.classes or ())
        samples = []
        placed = []
        for split, folder in folders.items():
            for name, files in _files_by_class(folder, everything).items():
                placed += files
                images = list(filter(listing.is_image, files))
                if not images or (self.classes and name not in chosen):
                    continue
                if name not in label_of:
                    raise InputError(
                        f"The class '{name}' is in {folder}, but not in the train folder.\n"
                        f"Give it training images, or rename it. {suggest(name, classes)}"
                    )
                samples += [Sample(file, split, label_of[name]) for file in images]
        notes = listing.notes_on_others(placed)
        beside = sum(map(listing.is_image, set(everything) - set(placed)))
        if beside:
            notes.append(
                f"ignored {beside:,} of the images, which lie beside the splits in {self.path}"
            )
        return samples, notes


def _files_by_class(folder: Path, everything: list[Path]) -> dict[str, list[Path]]:
    """Those of the files that are in one split's folder, by class, sorted by name."""
    advice = f"Put the images in a folder per class, such as {folder / 'cat' / '1.jpg'}."
    files: dict[str, list[Path]] = {name: [] for name in listing.subfolders(folder)}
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


def _absent(classes: dict[int, str], samples: list[Sample], split: str) -> list[str]:
    present = {one.label for one in samples if one.split == split}
    return [name for label, name in classes.items() if label not in present]


def _without_images(to_learn: dict[int, str], samples: list[Sample], folders: Folders) -> list[str]:
    """The folders of the classes that have nothing to train on."""
    train = next(iter(folders))
    return [str(folders[train] / name) for name in _absent(to_learn, samples, train)]


def _check_some_are_left(to_learn: dict[int, str], left: list[Sample], folders: Folders) -> None:
    """Skipping must empty neither a class of the training set nor a whole split."""
    splits = {one.split for one in left}
    empty = _without_images(to_learn, left, folders)
    empty += [str(folders[split]) for split in folders if split not in splits]
    if empty:
        raise InputError(
            f"None of the images in {empty[0]} can be read, or it has none of the classes in use.\n"
            "Replace them, or remove the folder."
        )


def _notes_on_absent(
    to_learn: dict[int, str], left: list[Sample], folders: Folders
) -> Iterator[str]:
    for split, folder in folders.items():
        absent = _absent(to_learn, left, split)
        if absent:
            names = listing.first_of(absent, 5)
            yield f"{folder} has no images of {names}, so its scores leave that out"
