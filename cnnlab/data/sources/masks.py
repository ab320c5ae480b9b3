"""Pictures with a class for each pixel: photos/images/1.jpg goes with photos/masks/1.png."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np

from cnnlab.backends.types import IGNORED
from cnnlab.data.classes import composed
from cnnlab.data.dataset import Dataset, Split
from cnnlab.data.images import decoding, listing, mask_files, reading
from cnnlab.data.images.cache import Decoded
from cnnlab.data.images.reading import Fitting, ImageShape
from cnnlab.data.splits import split_named, unwrapped
from cnnlab.support import machine
from cnnlab.support.errors import InputError

Pairs = list[tuple[Path, Path]]  # each image and its mask


def load(
    path: Path, shape: ImageShape, skip_unreadable: bool, fitting: Fitting, testing: bool
) -> Dataset:
    """The images stay on disk. The masks are in memory, as uint8 (N, H, W)."""
    found = {split: _pairs(*folders) for split, folders in _folders(path).items()}
    pairs = [pair for some in found.values() for pair in some]
    decoded = Decoded.of(path, [image for image, _ in pairs], shape, fitting)
    y = np.empty((len(pairs), *shape[:2]), np.uint8)
    boxes = [mask_files.WHOLE] * len(pairs)

    def read(row: int) -> list[int]:
        try:
            if not isinstance(decoded.facts[row], str):
                mask = mask_files.read(pairs[row][1], decoding.upright_size(pairs[row][0]))
                y[row], boxes[row] = mask_files.fitted(mask, shape[:2], fitting)
                # A file of single bits suits a set of 0 and 1 as well as one of 0 and 255.
                return (
                    [] if mask.dtype == bool else np.flatnonzero(np.bincount(mask.ravel())).tolist()
                )
        except InputError as error:
            decoded.facts[row] = str(error)
        return []

    with decoding.session(), ThreadPoolExecutor(machine.thread_count()) as pool:
        held = dict(
            zip((mask for _, mask in pairs), pool.map(read, range(len(pairs))), strict=True)
        )
    notes = reading.report(decoded.problems(), len(pairs), skip_unreadable)
    values = {value: file for file in reversed(held) for value in held[file]}
    if values.keys() <= {0, 255}:  # black and white
        for mask, box in zip(y, boxes, strict=True):
            mask[box] = mask[box] > 0
        values = {}
    elif 2 * sum(some in ([0, 255], [255]) for some in held.values()) >= len(held):
        odd = min(values.keys() - {0, 255})
        raise InputError(
            f"Most masks hold only 0 and 255, but {values[odd]} holds {odd}. So 255 may be a "
            "class, or mean no label. Save them all alike."
        )
    dataset = decoded.dataset(y, [split for split, some in found.items() for _ in some], testing)
    return replace(dataset, notes=notes + dataset.notes, mask_values=values)


def of_arrays(dataset: Dataset) -> Dataset:
    """An npz file's masks are two classes too, if they are black and white."""
    train = dataset.train
    test = dataset.test
    is_map = train.y.shape[1:] == train.x.shape[1:3] and train.y.ndim == 3
    is_map |= train.y.shape[1:] == (*train.x.shape[1:3], 1) and train.y.ndim == 4
    if not (test and is_map and train.y.dtype.kind in "iuf"):
        return dataset
    if not all(np.isin(split.y, (0, IGNORED)).all() for split in (train, test)):
        return dataset
    return replace(dataset, train=Split(train.x, train.y > 0), test=Split(test.x, test.y > 0))


def _folders(path: Path) -> dict[str, tuple[Path, Path]]:
    """The images' and the masks' folder of each split. Without splits they are under ""."""
    path = unwrapped(path)
    both = _images_and_masks(path)
    if not both:
        return {split: _required(folder) for split, folder in (_splits(path) or {"": path}).items()}
    named = [split_named(name) for name in listing.subfolders(both[0])]
    if not named or (None in named and len(set(named)) < 3):  # beside bus, train is no split
        return {"": both}
    of_images, of_masks = map(_splits, both)  # as in images/train and masks/train
    return {
        split: (folder, of_masks.get(split, both[1] / folder.name))
        for split, folder in of_images.items()
    }


def _required(folder: Path) -> tuple[Path, Path]:
    both = _images_and_masks(folder)
    if not both:
        raise InputError(f"{folder} needs the folders images and masks. Add them, or move it away.")
    return both


def _images_and_masks(folder: Path) -> tuple[Path, Path] | None:
    inside = {name.lower(): folder / name for name in listing.subfolders(folder)}
    return (inside["images"], inside["masks"]) if {"images", "masks"} <= inside.keys() else None


def _splits(folder: Path) -> dict[str, Path]:
    """If there are any, images beside them would be left out without a word."""
    found: dict[str, Path] = {}
    for name in listing.subfolders(folder):
        split = split_named(name)
        if split:
            if split in found:
                raise InputError(f"{found[split]} and {folder / name} are both the {split} split.")
            found[split] = folder / name
    inside = {place.name for place in found.values()}
    for file in filter(listing.is_image, listing.find_files(folder) if found else []):
        if file.relative_to(folder).parts[0] not in inside:
            raise InputError(f"{file} is not in train, val or test. Move it into one, or away.")
    return found


def _pairs(of_images: Path, of_masks: Path) -> Pairs:
    pictures = _by_stem(of_images)
    masks = _by_stem(of_masks)
    for stem in masks.keys() - pictures.keys():  # 1_mask.png, as many tools write
        bare = re.sub(r"(?i)[_ .-]mask$", "", stem)
        if bare not in masks:
            masks[bare] = masks.pop(stem)
    problems = [f"{pictures[stem]} has no mask." for stem in pictures if stem not in masks]
    problems += [f"{masks[stem]} has no image." for stem in masks if stem not in pictures]
    if problems or not pictures:
        advice = f"Give each image in {of_images} a mask of the same name in {of_masks}."
        raise InputError("\n".join([*reading.first_few(problems), advice]))
    return [(picture, masks[stem]) for stem, picture in pictures.items()]


def _by_stem(folder: Path) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for file in filter(listing.is_image, listing.find_files(folder)):
        stem = composed(file.relative_to(folder).with_suffix("").as_posix())
        if found.setdefault(stem, file) != file:
            raise InputError(f"{found[stem]} and {file} have the same name. Remove or rename one.")
    return found
