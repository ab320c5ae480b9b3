"""Writes the masks that a model predicts for image files."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from cnnlab.data.classes import composed
from cnnlab.data.images import decoding, mask_files
from cnnlab.data.images.reading import Fitting
from cnnlab.model.core import ModelCore
from cnnlab.model.segmentation import as_masks
from cnnlab.support.errors import InputError, RunError
from cnnlab.support.files import write_atomically


class MaskWriter:
    """Making one checks that no mask would replace another, or a file of the user's."""

    def __init__(self, core: ModelCore, folder: Path, names: dict[Path, Path]) -> None:
        self._core = core
        self._places = {file: folder / name.with_suffix(".png") for file, name in names.items()}
        first: dict[str, Path] = {}
        for file, place in self._places.items():
            other = first.setdefault(composed(str(place)).lower(), file)
            if other != file:
                raise InputError(f"{other} and {file} would both get the mask {place}. Rename one.")
            is_ours = place.is_file() and place not in names and mask_files.is_predicted(place)
            if os.path.lexists(place) and not is_ours:
                raise InputError(f"{place}: is there already. Choose another folder for the masks.")

    def write(self, file: Path, probabilities: np.ndarray) -> dict[str, Any]:
        with decoding.session():
            size = decoding.upright_size(file)[::-1]
        core = self._core
        place = self._places[file]
        mask = as_masks(probabilities, 0.5)
        # A model's map may be smaller than its input, so it goes to that size first.
        mask = mask_files.unfitted(mask, core.network.input_shape[:2], Fitting("stretch"), 0)
        mask = mask_files.unfitted(
            mask, size, core.preprocessing.images, getattr(core.loss, "ignore", -1)
        )
        try:
            place.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise RunError(f"{place.parent}: cannot be a folder: {error.strerror}.") from error
        write_atomically(place, mask_files.as_png(mask))
        return {"mask": str(place)}
