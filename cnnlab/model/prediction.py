"""Predicting for image files, a few at a time, and for large images by their tiles."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cnnlab.data import windows
from cnnlab.data.images import decoding, listing, own_size, reading
from cnnlab.layers.base import show_shape
from cnnlab.model.core import ModelCore
from cnnlab.model.evaluation import require_finite
from cnnlab.support.errors import InputError, worded
from cnnlab.support.files import as_path
from cnnlab.support.log import tell_notes
from cnnlab.support.options import Count, Flag, checked
from cnnlab.tasks.base import Request, Result

FILES_AT_ONCE = 64
MAPS_AT_ONCE = 8  # for a model whose output is a map
TILE_PIXELS_AT_ONCE = 1 << 18

PathName = str | PathLike[str]


def predict_images(
    core: ModelCore,
    paths: PathName | Iterable[PathName],
    top: int,
    output: PathName | None,
    overlay: bool = False,
) -> Iterator[Result]:
    """What is wrong with the request is refused at once, and unreadable files at the end."""
    top = checked("top", Count, top)
    option = worded("--output DIR", "output")
    if core.task.writes_files and output is None:
        raise InputError(f"the model gives {core.task.name}. Name a folder for them with {option}.")
    if output is not None and not core.task.writes_files:
        raise InputError(f"the model gives no masks for {option}.")
    if checked("overlay", Flag, overlay) and output is None:
        raise InputError(f"the model gives no masks for {worded('--overlay', 'overlay')}.")
    require_images(core)
    files: list[tuple[Path, Path]] = []
    problems = []
    for path in [paths] if isinstance(paths, str | PathLike) else paths:
        try:
            files += _image_files(as_path(path))
        except InputError as error:
            problems.append(str(error))
    if not files:
        _refuse(problems)
    folder = None if output is None else as_path(output)
    answer = core.task.answerer(
        Request(dict(files), core.preprocessing.images, top, folder, overlay)
    )
    predictions = _by_tiles if core.preprocessing.images.is_tiled else _predictions
    return predictions(core, [file for file, _ in files], answer, problems)


def require_images(core: ModelCore) -> None:
    if len(core.network.input_shape) != 3:
        raise InputError(f"the model takes {show_shape(core.network.input_shape)}, not images.")
    core.require_pixels()
    reading.check_decodable([], core.network.input_shape)


def read_inputs(core: ModelCore, files: Sequence[Path]) -> np.ndarray:
    """Image files as a batch, with the size and the range of the model's training images."""
    problems: list[str] = []
    read = _read(core, files, problems)
    _refuse(problems)
    return core.from_pixels(np.stack([pixels for _, pixels, _ in read]))


def _predictions(
    core: ModelCore,
    files: list[Path],
    answer: Callable[[Path, np.ndarray], Result],
    problems: list[str],
) -> Iterator[Result]:
    facts = []
    at_once = MAPS_AT_ONCE if len(core.network.output_shape) == 3 else FILES_AT_ONCE
    for start in range(0, len(files), at_once):
        read = _read(core, files[start : start + at_once], problems)
        if not read:
            continue
        some, pixels, their_facts = zip(*read, strict=True)
        facts += [one._replace(digest=0) for one in their_facts]
        predictions = core.predict(core.from_pixels(np.stack(pixels)))
        require_finite(predictions)
        for file, prediction in zip(some, predictions, strict=True):
            yield {"file": str(file), **answer(file, prediction)}
    tell_notes(reading.notes_on(facts, core.preprocessing.images))
    _refuse(problems)


def _by_tiles(
    core: ModelCore, files: list[Path], answer: Callable[[Path, Any], Result], problems: list[str]
) -> Iterator[Result]:
    for file in files:
        try:
            yield {"file": str(file), **answer(file, _maps_of_file(core, file))}
        except InputError as error:
            problems.append(str(error))
    _refuse(problems)


def _maps_of_file(core: ModelCore, file: Path) -> Iterator[np.ndarray]:
    with decoding.session():
        whole = reading.read_whole(file, core.network.input_shape, core.preprocessing.images)
    yield from _tile_maps(core, whole)


def predict_arrays(core: ModelCore, x: ArrayLike) -> np.ndarray:
    """What `Model.predict` gives. A model of tiles takes images of any size."""
    if not core.preprocessing.images.is_tiled:
        return core.predict(x)
    found = []
    for whole in core.as_whole_images(x):
        blend = own_size.Blend(whole.shape[:2], core.network.input_shape[:2], np.copy)
        *_, probabilities = map(blend.add, _tile_maps(core, whole))
        found.append(probabilities)
    return np.array(found)


def _tile_maps(core: ModelCore, whole: np.ndarray) -> Iterator[np.ndarray]:
    shape = core.network.input_shape
    tiles = windows.tiles_of(whole[None], shape)
    at_once = max(TILE_PIXELS_AT_ONCE // (shape[0] * shape[1]), 1)
    for start in range(0, len(tiles), at_once):
        predictions = core.predict(tiles[start : start + at_once])
        require_finite(predictions)
        yield from predictions


def _read(
    core: ModelCore, files: Sequence[Path], problems: list[str]
) -> list[tuple[Path, np.ndarray, reading.Facts]]:
    """Those that can be read. What is wrong with the others is added to `problems`."""
    height, width, channels = core.network.input_shape
    read = []
    fitting = core.preprocessing.images
    with decoding.session():
        for file in files:
            try:
                read.append((file, *reading.read(file, (height, width, channels), fitting)))
            except InputError as error:
                problems.append(str(error))
    return read


def _refuse(problems: list[str]) -> None:
    if len(problems) > 1:
        raise InputError("\n".join([f"{len(problems):,} files were left out.", *problems]))
    if problems:
        raise InputError(problems[0])


def _image_files(path: Path) -> list[tuple[Path, Path]]:
    """Each one's path, and its name within `path`."""
    if not path.exists():
        raise InputError(f"{path}: there is no such file or folder.")
    if not path.is_dir():
        return [(path, Path(path.name))]
    files = listing.find_files(path)
    tell_notes(listing.notes_on_others(files))
    found = [(file, file.relative_to(path)) for file in files if listing.is_image(file)]
    if not found:
        raise InputError(f"{path}: holds no images.")
    return found
