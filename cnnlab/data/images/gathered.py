"""A data set from a list of image files, wherever they lie, with a target and a split for each."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cnnlab.data.dataset import Dataset, Rows, Split, notes_on_copies
from cnnlab.data.images import cache, reading
from cnnlab.data.images.reading import Facts, Fitting, ImageShape
from cnnlab.support.errors import InputError


class Decoded(NamedTuple):
    source: Path  # the table or folder that lists the files
    files: list[Path]
    pixels: np.ndarray  # (N, H, W, C), on disk
    facts: list[Facts | str]  # or why the row is blank

    @classmethod
    def of(cls, source: Path, files: list[Path], shape: ImageShape, how: Fitting) -> "Decoded":
        reading.check_decodable(files, shape)
        return cls(source, files, *cache.load(source, files, shape, how))

    def problems(self) -> list[str]:
        return [one for one in self.facts if isinstance(one, str)]

    def dataset(self, y: np.ndarray, splits: Sequence[str], testing: bool) -> Dataset:
        """Of the files that could be read. A split is train, val or test, or all are ""."""
        read = {row: one for row, one in enumerate(self.facts) if not isinstance(one, str)}
        rows: dict[str, list[int]] = {}
        for row in read:
            rows.setdefault(splits[row] or "train", []).append(row)
        first = "test" if testing and "train" not in rows else "train"
        if first not in rows:
            raise InputError(f"{self.source} has no {first} images that can be read.")
        whole = Split(Rows(self.pixels, np.arange(len(y)), self.files).as_array(), y)
        parts = {split: whole.take(np.array(some)) for split, some in rows.items()}
        digests = {split: [read[row].digest for row in some] for split, some in rows.items()}
        notes = reading.notes_on(list(read.values()))
        notes += notes_on_copies(digests.get("train", []), digests.get("val"), digests.get("test"))
        return Dataset(parts[first], parts.get("test"), parts.get("val"), None, notes, any(splits))
