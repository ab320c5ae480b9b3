"""Pictures with a class for each pixel: photos/images/1.jpg goes with photos/masks/1.png."""

import hashlib
import json
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from cnnlab.backends.types import IGNORED, Shape
from cnnlab.data.dataset import Dataset, Rows
from cnnlab.data.images import cache, decoding, mask_files, mask_values, pairing
from cnnlab.data.images.listing import first_of
from cnnlab.data.images.mask_files import Contents
from cnnlab.data.images.mask_values import Meaning
from cnnlab.data.images.reading import Fitting
from cnnlab.data.sources.base import ImageFiles, Request
from cnnlab.support.errors import InputError, OptionError, setting
from cnnlab.support.options import Text


@dataclass
class Masks(ImageFiles, kind="masks"):
    """Your own pictures, with a class for each pixel.

    Masks stay on disk, in three caches: as their files hold them, as class numbers, and fitted.
    What a value means is settled between the first two, so no file is ever decoded twice.
    """

    images: Text | None = None  # a pattern, as in pairing.py
    masks: Text | None = None
    mask_values: Any = None  # each class's stored value or colour
    mask_ignore: Any = None  # those that mean no label, besides the loss's `ignore`

    default_fit = "stretch"
    offers = ("masks",)

    def check(self) -> None:
        super().check()
        self.images = self.images and pairing.tidy_pattern(self.images, "images")
        self.masks = self.masks and pairing.tidy_pattern(self.masks, "masks")
        self.mask_values = mask_values.parse(self.mask_values, "mask_values")
        self.mask_ignore = mask_values.parse(self.mask_ignore, "mask_ignore")
        if self.classes and self.mask_values and len(self.classes) != len(self.mask_values):
            problem = f"there are {len(self.mask_values)} values for {len(self.classes)} classes."
            raise OptionError(problem, "mask_values")

    def read_for_run(self, shape: Shape, begun_with: Fitting | None) -> Dataset:
        """Weights that have learned from tiles know things only at their own size."""
        if self.fit_is_open and self.inherited.is_tiled:
            self.fit = self.inherited.fit
        return super().read_for_run(shape, begun_with)

    def load(self, request: Request) -> Dataset:
        """The targets are `Rows` of uint8 (N, H, W), whose `wholes` have their images' sizes."""
        found = self._pairing()
        photos, files, splits = (list(column) for column in zip(*found.pairs, strict=True))
        images = cache.load(self.location, photos, request.shape, request.fitting)
        version = f"cnnlab {mask_files.VERSION}"
        recipe = cache.Recipe(
            "masks", version, lambda row: mask_files.read(files[row], photos[row])
        )
        # Taken once, or a file that changes meanwhile would keep its old labels for good.
        stamps = cache.stamps_of(self.location, photos, files)
        stored = cache.keep(self.location, stamps, recipe)
        problems = stored.problems | images.problems
        notes = found.notes + self.report(problems, len(files))
        contents = {row: Contents(*one) for row, one in stored.facts.items() if row not in problems}
        if not contents:
            raise InputError(f"{self.path} has no images and masks that can be read.")
        by_file = {files[row]: one for row, one in contents.items()}
        meaning = self._meaning(by_file, request.testing)
        turns, on_turns = _turns(by_file)

        def whole(row: int) -> np.ndarray:
            mask = meaning.classes_of(stored.arrays[row], contents[row])
            return _turned(mask, turns.get(files[row]))

        facts = [version, meaning, list(problems), sorted(map(str, turns))]
        version = hashlib.sha256(json.dumps(facts).encode()).hexdigest()
        y = _kept(self.location, stamps, version, whole, contents, request)
        images = images._replace(facts={row: images.facts[row] for row in contents})
        dataset = self.assemble(images, y, splits, request.testing, notes + on_turns)
        if len(meaning.values) == IGNORED:  # the model takes the numbers as they are
            return dataset
        colours = mask_values.colours_of(by_file, meaning, self.expected_masks)
        notes = [*dataset.notes, _note_on(meaning)]
        return replace(dataset, mask_values=meaning.values, mask_colours=colours, notes=notes)

    def _pairing(self) -> pairing.Pairing:
        """Many sets have more images than masks, but a mask without an image is a mistake."""
        found = pairing.find(self.location, self.images, self.masks)
        if found.strays and not self.skip_unreadable:
            skip = setting("data.skip_unreadable", True)
            advice = f"Give each mask its image's name, or go on without them: run with {skip}."
            raise InputError("\n".join([*found.strays, advice]))
        return found._replace(notes=found.notes + [line[:-1] for line in found.strays])

    def _meaning(self, files: dict[Path, Contents], testing: bool) -> Meaning:
        expected = self.expected_masks
        if self.classes and not expected.classes:
            expected = expected._replace(classes=len(self.classes), is_open=False)
        ignored = self.mask_ignore or []
        meaning = mask_values.decide(files, self.mask_values, ignored, expected, testing)
        values = meaning.values
        if len(values) > (expected.classes or IGNORED):
            raise InputError(
                f"The masks hold {len(values)} classes, {mask_values.listed(values)}, but there "
                f"are outputs or names for {expected.classes}. Add more, or list the values that "
                "mean no label in data.mask_ignore."
            )
        if not (testing or expected.values):
            _check_ignore(expected.ignore, meaning)
        is_ordered = self.mask_values or expected.values or meaning.view != "colours"
        is_ordered = is_ordered or meaning.takes_predicted
        if self.classes and len(values) > 2 and not is_ordered:
            raise OptionError(
                "nothing says which colour has which name. Put the colours in the names' order: "
                f"{mask_values.offer(values)}.",
                "classes",
            )
        return meaning


def _check_ignore(ignore: int, meaning: Meaning) -> None:
    """Other frameworks name a class by its number, which would silently ignore nothing here."""
    values = meaning.values
    is_class = 0 < ignore < len(values) and not meaning.ignored
    if is_class and (isinstance(values[ignore], str) or values[-1] not in range(2 * len(values))):
        held = mask_values.listed(values)
        fix = mask_values.offer([values[ignore]], mask_values.IGNORE)
        raise InputError(
            f"The loss ignores the value {ignore}, but the masks hold {held}. Leave loss.ignore "
            f"out, and name what has no label as the files do, as in {fix}."
        )


def _kept(
    folder: Path,
    stamps: list[str],
    version: str,
    whole: Callable[[int], np.ndarray],
    rows: Collection[int],
    request: Request,
) -> np.ndarray:
    """The class numbers of those rows, on disk. The other rows are blank."""
    size = request.shape[:2]

    def at_own_size(row: int) -> tuple[np.ndarray, bool]:
        return whole(row) if row in rows else np.full((1, 1), IGNORED, np.uint8), True

    def fitted(row: int) -> tuple[np.ndarray, bool]:
        return mask_files.fitted(wholes[row], size, request.fitting)[0], True

    wholes = cache.keep(folder, stamps, cache.Recipe("labels", version, at_own_size)).arrays
    recipe = cache.Recipe("targets", f"{version}, {request.fitting}, {list(size)}", fitted)
    base = cache.keep(folder, stamps, recipe).arrays.stacked(size)
    are_tiles = request.fitting.is_tiled
    return Rows(base, np.arange(len(base)), wholes=wholes, are_tiles=are_tiles).as_array()


def _note_on(meaning: Meaning) -> str:
    values = meaning.values
    are_numbers = values == list(range(len(values)))
    note = f"the masks' {len(values)} classes have the values "
    note += (
        f"0 to {values[-1]}" if are_numbers else f"{mask_values.listed(values)} (data.mask_values)"
    )
    if meaning.ignored:
        note += f", and {first_of(list(map(str, meaning.ignored)), 8)} means no label"
    return note + (". Blurred pixels go to the nearest class" if meaning.is_blurred else "")


def _turns(files: dict[Path, Contents]) -> tuple[dict[Path, str | None], list[str]]:
    """The masks that must be turned with their photos, and what to tell the user of that.

    Some tools show a photo upright, and others as it is stored. Only a quarter turn of a photo
    that is not square reveals which, and the other masks were most likely made in the same way.
    """
    ways = {file.lies for file in files.values()} - {""}
    unsure = [path for path, file in files.items() if file.turn and not file.lies]
    sure = [path for path, file in files.items() if file.lies == "stored"]
    turned = sure + unsure if ways == {"stored"} else sure
    notes = []
    if turned:
        notes.append(
            f"turned {len(turned):,} of the masks upright with their photos, as their sizes show "
            "that they were drawn without regard to the photos' EXIF orientation"
        )
    if unsure and len(ways) != 1:
        notes.append(
            f"{len(unsure):,} of the photos are turned upright by their EXIF orientation, but not "
            f"their masks, such as {unsure[0]}. If those were drawn on the pixels as they are "
            "stored, remove the orientation from the photos"
        )
    return {path: files[path].turn for path in turned}, notes


def _turned(mask: np.ndarray, turn: str | None) -> np.ndarray:
    from PIL import Image

    return np.asarray(decoding.turned(Image.fromarray(mask), turn)) if turn else mask
