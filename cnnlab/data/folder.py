"""Your own pictures, in a folder per class: photos/cat/1.jpg, or photos/train/cat/1.jpg."""

import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from cnnlab import machine
from cnnlab.data import images
from cnnlab.data.dataset import Dataset, Split
from cnnlab.errors import InputError, suggest

SPLITS = ("train", "val", "test")

FilesByClass = dict[str, list[Path]]


def load(path: Path, shape: tuple[int, int, int]) -> Dataset:
    """Decode every image under `path` into memory, as uint8 (N, H, W, C) with int32 labels."""
    splits = {name: _files_by_class(folder) for name, folder in _split_folders(path).items()}
    classes = list(splits["train"])

    files: list[Path] = []
    labels: list[int] = []
    rows = {}  # where each split lies in those two lists
    for split, files_by_class in splits.items():
        start = len(files)
        for name, class_files in files_by_class.items():
            files += class_files
            labels += [_label(name, classes, path / split)] * len(class_files)
        rows[split] = slice(start, len(files))

    images.check_decodable(files, shape)
    _check_memory(len(files), shape, path)
    x, y = _decode_all(files, shape), np.array(labels, np.int32)
    parts = {split: Split(x[where], y[where]) for split, where in rows.items()}
    return Dataset(parts["train"], parts.get("test"), parts.get("val"), classes)


def _split_folders(path: Path) -> dict[str, Path]:
    """The folder of each split that there is. Without splits, everything is for training."""
    names = [folder.name for folder in _subfolders(path)]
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
    if "train" in names and _subfolders(path / "train"):
        return True
    # Near misses, such as Training and validation, must not pass for two classes.
    return bool(names) and all(name.lower().startswith(SPLITS) for name in names)


def _subfolders(folder: Path) -> list[Path]:
    return [entry for entry in images.visible_entries(folder) if entry.is_dir()]


def _files_by_class(folder: Path) -> FilesByClass:
    """The image files of each class in one split, the classes sorted by name."""
    layout = f"Put the images in a folder per class, such as {folder / 'cat' / '1.jpg'}."
    if loose := [entry for entry in images.visible_entries(folder) if images.is_image(entry)]:
        raise InputError(f"{loose[0]} is in no class's folder.\n{layout}")
    files = {entry.name: images.find_images(entry) for entry in _subfolders(folder)}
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


def _check_memory(count: int, shape: tuple[int, int, int], path: Path) -> None:
    needed, limit = count * math.prod(shape), machine.memory_limit()
    if limit is not None and needed > limit:
        raise InputError(
            f"The {count:,} images in {path} would take {needed / 1e6:,.0f} MB at "
            f"{'×'.join(map(str, shape))}, and there are {limit / 1e6:,.0f} MB of memory.\n"
            "Use fewer images or a smaller model.input."
        )


def _decode_all(files: list[Path], shape: tuple[int, int, int]) -> np.ndarray:
    """All the images (N, H, W, C), or one error that names every file that cannot be read."""
    x = np.empty((len(files), *shape), np.uint8)

    def decode(row: int) -> str | None:
        try:
            x[row] = images.read_image(files[row], shape)
        except InputError as error:
            return str(error)
        return None

    # Pillow lets other threads run while it decodes.
    with ThreadPoolExecutor(machine.thread_count()) as pool:
        problems = [problem for problem in pool.map(decode, range(len(files))) if problem]
    if problems:
        heading = f"{len(problems):,} of the {len(files):,} images cannot be read."
        raise InputError("\n".join([heading, *problems]))
    return x
