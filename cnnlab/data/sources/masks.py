"""Pictures with a class for each pixel: photos/images/1.jpg goes with photos/masks/1.png."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from cnnlab.data.dataset import Dataset
from cnnlab.data.images import cache, decoding, mask_files, pairing
from cnnlab.data.images.cache import Decoded
from cnnlab.data.images.mask_files import Box
from cnnlab.data.images.reading import Fitting
from cnnlab.data.sources.base import ImageFiles, Request
from cnnlab.support import machine
from cnnlab.support.errors import InputError, setting
from cnnlab.support.options import Text

Pairs = list[tuple[Path, Path]]  # each image and its mask


@dataclass
class Masks(ImageFiles, kind="masks"):
    """Your own pictures, with a class for each pixel."""

    images: Text | None = None  # a pattern, as in pairing.py
    masks: Text | None = None

    default_fit = "stretch"
    offers = ("masks",)

    def check(self) -> None:
        super().check()
        self.images = self.images and pairing.tidy_pattern(self.images, "images")
        self.masks = self.masks and pairing.tidy_pattern(self.masks, "masks")

    def load(self, request: Request) -> Dataset:
        """The masks are in memory, as uint8 (N, H, W)."""
        found = self._pairing()
        pairs = [(pair.image, pair.mask) for pair in found.pairs]
        files = [image for image, _ in pairs]
        images = cache.load(self.location, files, request.shape, request.fitting)
        y, boxes, held = _read_masks(pairs, images, request.fitting)
        notes = found.notes + self.report(images.problems, len(pairs))
        values = _class_numbers(held)
        if not values:
            for row, box in boxes.items():
                y[row][box] = y[row][box] > 0
        splits = [pair.split for pair in found.pairs]
        return replace(self.assemble(images, y, splits, request.testing, notes), mask_values=values)

    def _pairing(self) -> pairing.Pairing:
        """Many sets have more images than masks, but a mask without an image is a mistake."""
        found = pairing.find(self.location, self.images, self.masks)
        if found.strays and not self.skip_unreadable:
            skip = setting("data.skip_unreadable", True)
            advice = f"Give each mask its image's name, or go on without them: run with {skip}."
            raise InputError("\n".join([*found.strays, advice]))
        return found._replace(notes=found.notes + [line[:-1] for line in found.strays])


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
