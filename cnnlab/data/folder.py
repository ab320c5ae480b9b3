"""Your own pictures, in a folder per class: photos/cat/1.jpg, or photos/train/cat/1.jpg."""

import re
from pathlib import Path

import numpy as np

from cnnlab.data import image_cache, images
from cnnlab.data.dataset import Dataset, Rows, Split
from cnnlab.support.errors import InputError, suggest

SPLITS = ("train", "val", "test")
LIKE_A_SPLIT = re.compile(r"(train|val(id(ation)?)?|test)(ing)?[ _-]?(set|data|images|\d*)", re.I)
MOST_NAMED = 50  # unreadable files in one message

FilesByClass = dict[str, list[Path]]


def load(path: Path, shape: tuple[int, int, int], skip_unreadable: bool = False) -> Dataset:
    """Every image under `path`, as uint8 (N, H, W, C) that stays on disk, with int32 labels."""
    found = images.find_files(path)
    pictures = [file for file in found if images.is_image(file)]
    folders = _split_folders(path)
    splits = {name: _files_by_class(folder, pictures) for name, folder in folders.items()}
    classes = list(splits["train"])

    files: list[Path] = []
    labels: list[int] = []
    rows = {}  # where each split lies in those two lists
    for split, files_by_class in splits.items():
        start = len(files)
        for name, class_files in files_by_class.items():
            files += class_files
            labels += [_label(name, classes, path / split)] * len(class_files)
        rows[split] = np.arange(start, len(files))

    images.check_decodable(files, shape)
    pixels, problems = image_cache.load(path, files, shape)
    notes = images.notes_on_others(found) + _report(problems, len(files), skip_unreadable)
    if beside := len(pictures) - len(files):
        notes.append(f"ignored {beside:,} of the images, which lie beside the splits in {path}")

    whole = Split(Rows(pixels, np.arange(len(files)), files).as_array(), np.array(labels, np.int32))
    parts = {split: whole.take(np.setdiff1d(rows[split], list(problems))) for split in rows}
    _check_some_are_left(parts, folders, classes)
    has_splits = folders["train"] != path
    return Dataset(parts["train"], parts.get("test"), parts.get("val"), classes, notes, has_splits)


def for_testing(path: Path) -> Path:
    """The folder to load when nothing is to be trained: test/ itself, if there is no train/."""
    names = images.subfolders(path)
    only_test = "test" in names and "train" not in names and _has_splits(path, names)
    return path / "test" if only_test else path


def _split_folders(path: Path) -> dict[str, Path]:
    """The folder of each split that there is. Without splits, everything is for training."""
    names = images.subfolders(path)
    if not _has_splits(path, names):
        return {"train": path}
    for name in names:
        if name not in SPLITS and images.find_images(path / name):
            raise InputError(
                f"{path / name} holds images, but the splits are train, val and test.\n"
                "Rename it to one of those, or move it away."
            )
    if "train" not in names:
        raise InputError(f"{path} has no train folder.\nAdd one, with a folder per class in it.")
    return {name: path / name for name in SPLITS if name in names}


def _has_splits(path: Path, names: list[str]) -> bool:
    """The name train is not enough to tell: beside bus and car, it is a class."""
    if "train" in names and images.subfolders(path / "train"):
        return True
    # Near misses, such as Training and validation, must not pass for two classes.
    return bool(names) and all(LIKE_A_SPLIT.fullmatch(name) for name in names)


def _files_by_class(folder: Path, pictures: list[Path]) -> FilesByClass:
    """Those of the pictures that are in one split's folder, by class, sorted by name."""
    layout = f"Put the images in a folder per class, such as {folder / 'cat' / '1.jpg'}."
    files: FilesByClass = {name: [] for name in images.subfolders(folder)}
    for name in files:
        if re.search("[\ud800-\udfff]", name):  # how Python holds bytes that are not text
            raise InputError(f"The name of {str(folder / name)!r} is not valid UTF-8.\nRename it.")
    depth = len(folder.parts)
    for file in pictures:
        if file.parts[:depth] == folder.parts:
            if file.parts[depth] not in files:
                raise InputError(f"{file} is in no class's folder.\n{layout}")
            files[file.parts[depth]].append(file)
    if not files:
        raise InputError(f"{folder} has no classes.\n{layout}")
    if empty := [str(folder / name) for name in files if not files[name]]:
        raise InputError(
            f"There are no images in {', '.join(empty)}.\nAdd some, or remove the folder."
        )
    return files


def _label(name: str, classes: list[str], split_folder: Path) -> int:
    """Looked up by name, so that a class missing from one split does not shift the others."""
    if name not in classes:
        raise InputError(
            f"The class '{name}' is in {split_folder}, but not in the train folder.\n"
            f"Give it training images, or rename it. {suggest(name, classes)}"
        )
    return classes.index(name)


def _report(problems: dict[int, str], total: int, skip_unreadable: bool) -> list[str]:
    """Names the unreadable files: in notes if they are to be skipped, and otherwise in an error."""
    if not problems:
        return []
    lines = list(problems.values())
    if len(lines) > MOST_NAMED:
        lines[MOST_NAMED:] = [f"… and {len(lines) - MOST_NAMED:,} more."]
    share = f"{len(problems):,} of the {total:,} images"
    if skip_unreadable:
        return [f"skipped {share}:", *(f"  {line}" for line in lines)]
    advice = "To go on without them, add --set data.skip_unreadable=true."
    raise InputError("\n".join([f"{share} cannot be read.", *lines, advice]))


def _check_some_are_left(
    parts: dict[str, Split], folders: dict[str, Path], classes: list[str]
) -> None:
    """Skipping must empty neither a class of the training set nor a whole split."""
    trained = set(parts["train"].y.tolist())
    empty = [folders["train"] / name for label, name in enumerate(classes) if label not in trained]
    empty += [folders[name] for name, split in parts.items() if len(split.y) == 0]
    if empty:
        raise InputError(
            f"None of the images in {empty[0]} can be read.\nReplace them, or remove the folder."
        )
