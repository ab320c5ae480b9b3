"""Which of a data set's folders are its splits, and which its classes."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from cnnlab.data.classes import Labels
from cnnlab.data.images.listing import find_images, is_image, subfolders
from cnnlab.support.errors import InputError

SPLITS = {
    "train": re.compile(r"train(ing)?(set|data|dataset|images)?"),
    "val": re.compile(r"(val|valid|validate|validation|dev)(set|data|dataset|images)?"),
    "test": re.compile(r"test(ing|s)?(set|data|dataset|images)?"),
}
FILLERS = {"set", "data", "dataset", "images"}


def split_folders(path: Path, known: Sequence[str] = ()) -> dict[str, Path]:
    """The folder of each split that there is. One that holds the classes directly is under "".

    `known` are names of classes, which are never taken for anything else.
    """
    path = unwrapped(path, known)
    names = subfolders(path)
    if not _are_splits(path, names):
        _refuse_hidden_splits(path, names)
        return {"": path}
    folders: dict[str, Path] = {}
    for name in names:
        split = split_named(name)
        if not find_images(path / name):
            continue
        if split is None:
            raise InputError(
                f"{path / name} holds images, but the splits are train, val and test.\n"
                "Rename it to one of those, or move it away."
            )
        if split in folders:
            raise InputError(
                f"{folders[split]} and {path / name} both look like the {split} split.\n"
                "Merge them, or move one away."
            )
        folders[split] = path / name
    folders = {name: path / name for name in names if name in SPLITS} | folders  # even if empty
    return {split: folders[split] for split in SPLITS if split in folders}


def unwrapped(folder: Path, known: Sequence[str] = ()) -> Path:
    """Steps into a folder's only subfolder, as when photos.zip was unpacked to photos/photos/."""
    while len(subfolders(folder)) == 1:
        inner = folder / subfolders(folder)[0]
        inside = subfolders(inner)
        holds_splits = len(inside) > 1 and all(map(split_named, inside))
        is_split = split_named(inner.name) and not split_named(folder.name) and not holds_splits
        beside = any(is_image(file) for file in folder.iterdir() if not file.name.startswith("."))
        if not inside or inner.name in Labels(known) or beside or is_split:
            break
        folder = inner
    return folder


def notes_on_layout(folder: Path, classes: list[str]) -> list[str]:
    """On the classes of a folder without splits, where they may be meant as splits after all."""
    suspects = [name for name in classes if only_names_a_split(name) and name.lower() != "train"]
    if suspects and len(classes) > 2:
        return [f"{folder / suspects[0]} is taken for a class. If it is a split, move it away"]
    inside = [subfolders(folder / name) for name in classes]
    if len(classes) > 1 and len(inside[0]) > 1 and all(names == inside[0] for names in inside):
        return [
            f"the classes are {', '.join(classes[:3])}, and each holds the same folders, such as "
            f"{inside[0][0]}. If those are the classes, name the outer ones train, val and test"
        ]
    return []


def _words(name: str) -> list[str]:
    """seg_train, Train-Set and trainImages2017 each have the word train."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def split_named(name: str) -> str | None:
    words = _words(name)
    named = [split for split, spelling in SPLITS.items() if any(map(spelling.fullmatch, words))]
    return named[0] if len(named) == 1 else None


def _other_words(name: str) -> set[str]:
    return {word for word in _words(name) if not split_named(word)} - FILLERS


def only_names_a_split(name: str) -> bool:
    return split_named(name) is not None and not _other_words(name)


def _are_splits(path: Path, names: list[str]) -> bool:
    """A name is not enough to tell: beside bus and car, train is a class, as is bullet_train."""
    named = {name: split_named(name) for name in names if split_named(name)}
    nested = [name for name in named if subfolders(path / name)]
    if any(named[name] == "train" and only_names_a_split(name) for name in nested):
        return True
    if len({named[name] for name in nested}) > 1:
        return True
    if len(named) < len(names) or not names:
        return False
    if len(names) == 1:
        return bool(nested) or only_names_a_split(names[0])
    # Such as seg_train and seg_test. They must not pass for two classes, even with no folders in.
    alike = all(_other_words(name) == _other_words(names[0]) for name in names)
    return alike and (len(set(named.values())) > 1 or only_names_a_split(names[0]))


def _refuse_hidden_splits(path: Path, names: list[str]) -> None:
    """Splits beside the classes, or inside them, would be trained on."""
    advice = (
        f"Arrange the images as in {path / 'train' / 'cat' / '1.jpg'}, with val and test alike."
    )
    for name in names:
        inside = subfolders(path / name)
        shared = [other for other in inside if other != name and other in names]
        if len(shared) > 1 or (inside and only_names_a_split(name)):
            raise InputError(f"{path / name} looks like a split, but lies among classes.\n{advice}")
        if len({split_named(one) for one in inside if only_names_a_split(one)}) > 1:
            raise InputError(f"{path / name} looks like a class with splits inside it.\n{advice}")


# ---- Of files that a table lists. One that is missing has no folder. ----


def splits_by_folder(folders: Sequence[Path | None], classes: Sequence[str]) -> list[str]:
    """For each, its outermost part that is named for a split, below those that all share."""
    paths = [folder.parts if folder else () for folder in folders]
    shared = len(os.path.commonprefix(list(filter(None, paths))))  # noqa: RUF071
    names = {name for parts in paths for name in parts[shared:]} - set(classes)
    has_train = "train" in map(split_named, names)  # without seg_train, test_tube is no split
    splits = {name: split_named(name) for name in names if has_train or only_names_a_split(name)}
    return [next(filter(None, map(splits.get, parts[shared:])), "") for parts in paths]


def notes_on_held_out_folder(folders: Sequence[Path | None], table: Path) -> list[str]:
    """For training on files that all lie in a val or test folder: the table's, or one below it."""
    shared = Path(os.path.commonpath(list(filter(None, folders)) or [table]))
    above = table.parent if table.is_dir() else table.parent.parent
    inside = [one for one in (shared, *shared.parents) if one not in (above, *above.parents)]
    name = next((one.name for one in inside if only_names_a_split(one.name)), "train")
    if split_named(name) == "train":
        return []
    return [f"all the images lie under {name}/, but are trained on. Check data.path"]


def furthest(*sources: list[str]) -> list[str]:
    """Of the splits that each row is given, that which lies furthest from training."""
    return [max(one, key=["", *SPLITS].index) for one in zip(*sources, strict=True)]
