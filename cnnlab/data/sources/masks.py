"""Pictures with a class for each pixel: photos/images/1.jpg goes with photos/masks/1.png."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np

from cnnlab.data.classes import composed
from cnnlab.data.dataset import Dataset
from cnnlab.data.images import cache, decoding, listing, mask_files, reading
from cnnlab.data.images.cache import Decoded
from cnnlab.data.images.mask_files import Box
from cnnlab.data.images.reading import Fitting
from cnnlab.data.sources.base import ImageFiles, Request
from cnnlab.data.splits import split_named, unwrapped
from cnnlab.support import machine
from cnnlab.support.errors import InputError

Pairs = list[tuple[Path, Path]]  # each image and its mask


class Masks(ImageFiles, kind="masks"):
    """Your own pictures, with a class for each pixel."""

    default_fit = "stretch"
    offers = ("masks",)

    def load(self, request: Request) -> Dataset:
        """The masks are in memory, as uint8 (N, H, W)."""
        found = {split: _pairs(*folders) for split, folders in _folders(self.location).items()}
        pairs = [pair for some in found.values() for pair in some]
        files = [image for image, _ in pairs]
        images = cache.load(self.location, files, request.shape, request.fitting)
        y, boxes, held = _read_masks(pairs, images, request.fitting)
        notes = self.report(images.problems, len(pairs))
        values = _class_numbers(held)
        if not values:
            for row, box in boxes.items():
                y[row][box] = y[row][box] > 0
        splits = [split for split, some in found.items() for _ in some]
        return replace(self.assemble(images, y, splits, request.testing, notes), mask_values=values)


def _read_masks(
    pairs: Pairs, images: Decoded, fitting: Fitting
) -> tuple[np.ndarray, dict[int, Box], dict[Path, list[int]]]:
    """The fitted masks, the part of each that is not padding, and the values in each file.

    An image whose mask cannot be read joins the unreadable ones.
    """
    y = np.empty(images.x.shape[:3], np.uint8)
    boxes = {}
    held: dict[Path, list[int]] = {file: [] for _, file in pairs}

    def read(row: int) -> None:
        image, file = pairs[row]
        try:
            mask = mask_files.read(file, decoding.upright_size(image))
        except InputError as error:
            images.problems[row] = str(error)
            del images.facts[row]
            return
        y[row], boxes[row] = mask_files.fitted(mask, y.shape[1:], fitting)
        if mask.dtype != bool:  # single bits suit a set of 0 and 1 as well as one of 0 and 255
            held[file] = np.flatnonzero(np.bincount(mask.ravel())).tolist()

    with decoding.session(), ThreadPoolExecutor(machine.thread_count()) as pool:
        list(pool.map(read, list(images.facts)))
    return y, boxes, held


def _class_numbers(held: dict[Path, list[int]]) -> dict[int, Path]:
    """Each value with the first file that holds it, or none if the masks are black and white."""
    values = {value: file for file in reversed(held) for value in held[file]}
    greys = values.keys() - {0, 255}
    if greys and 2 * sum(some in ([0, 255], [255]) for some in held.values()) >= len(held):
        raise InputError(
            f"Most masks hold only 0 and 255, but {values[min(greys)]} holds {min(greys)}. So 255 "
            "may be a class, or mean no label. Save them all alike."
        )
    return values if greys else {}


def _folders(path: Path) -> dict[str, tuple[Path, Path]]:
    """The images' and the masks' folder of each split. Without splits they are under ""."""
    path = unwrapped(path)
    both = _images_and_masks(path)
    if not both:
        return {split: _required(folder) for split, folder in (_splits(path) or {"": path}).items()}
    named = [split_named(name) for name in listing.subfolders(both[0])]
    if not named or (None in named and len(set(named)) < 3):  # beside bus, train is no split
        return {"": both}
    of_images = _splits(both[0])  # as in images/train and masks/train
    of_masks = _splits(both[1])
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
    for file in listing.find_images(folder) if found else []:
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
    for file in listing.find_images(folder):
        stem = composed(file.relative_to(folder).with_suffix("").as_posix())
        if found.setdefault(stem, file) != file:
            raise InputError(f"{found[stem]} and {file} have the same name. Remove or rename one.")
    return found
