"""Classifying image files."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from cnnlab.data.images import decoding, listing, reading
from cnnlab.layers.base import show_shape
from cnnlab.model import Model, core_of
from cnnlab.model.core import DIVERGED, ModelCore
from cnnlab.model.evaluation import (
    as_trained,
    by_class,
    predicts_tags,
    predicts_values,
    require_pixels,
    tell_notes,
)
from cnnlab.model.mask_writer import MaskWriter
from cnnlab.support.errors import InputError, RunError, worded
from cnnlab.support.files import as_path
from cnnlab.support.options import Count, checked

FILES_AT_ONCE = 64
MASKS_AT_ONCE = 8

PathName = str | PathLike[str]


def predict_files(
    model: Model,
    paths: PathName | Iterable[PathName],
    top: int = 1,
    *,
    output: PathName | None = None,
) -> Iterator[dict[str, Any]]:
    """The `top` likeliest classes of each image in those files and folders, one image at a time.

    for result in cnnlab.predict_files(model, "photos", top=2):
        print(result["file"], result["predictions"])

    A model of tags gives at least all its "tags", and one of a table's numbers gives "values". One
    that segments writes each "mask" to the folder `output`.

    It goes on past files that cannot be read. After the last image, an error names them.
    """
    return predict_images(core_of(model), paths, top, output)


def predict_images(
    core: ModelCore, paths: PathName | Iterable[PathName], top: int, output: PathName | None
) -> Iterator[dict[str, Any]]:
    top = checked("top", Count, top)
    segments = core.segments
    if segments != (output is not None):
        option = worded("--output DIR", "output")
        problem = f"gives masks. Name a folder for them with {option}"
        raise InputError(f"the model {problem if segments else f'gives no masks for {option}'}.")
    if len(core.network.input_shape) != 3:
        raise InputError(f"the model takes {show_shape(core.network.input_shape)}, not images.")
    if predicts_values(core) and (core.data or {}).get("name") != "table":
        raise InputError("the model predicts values, not classes. Call model.predict from Python.")
    require_pixels(core)
    reading.check_decodable([], core.network.input_shape)
    files = []
    names = []
    problems = []
    for path in [paths] if isinstance(paths, str | PathLike) else paths:
        place = as_path(path)
        try:
            files += (found := _image_files(place))
            names += [file.relative_to(place if place.is_dir() else place.parent) for file in found]
        except InputError as error:
            problems.append(str(error))
    if not files:
        _refuse(problems)
    if output is None:
        return _predictions(core, files, partial(_answer, core, top), problems)
    writer = MaskWriter(core, as_path(output), dict(zip(files, names, strict=True)))
    return _predictions(core, files, writer.write, problems)


def read_inputs(core: ModelCore, files: Sequence[Path]) -> np.ndarray:
    """Image files as a batch, with the size and the range of the model's training images."""
    require_pixels(core)
    problems: list[str] = []
    read = _read(core, files, problems)
    _refuse(problems)
    return as_trained(core, np.stack([pixels for _, pixels, _ in read]))


def _predictions(
    core: ModelCore,
    files: list[Path],
    answer: Callable[[Path, np.ndarray], dict[str, Any]],
    problems: list[str],
) -> Iterator[dict[str, Any]]:
    facts = []
    at_once = MASKS_AT_ONCE if core.segments else FILES_AT_ONCE
    for start in range(0, len(files), at_once):
        read = _read(core, files[start : start + at_once], problems)
        if not read:
            continue
        some, pixels, their_facts = zip(*read, strict=True)
        facts += [one._replace(digest="") for one in their_facts]
        predictions = core.predict(as_trained(core, np.stack(pixels)))
        if not np.isfinite(predictions).all():
            raise RunError(DIVERGED)
        for file, outputs in zip(some, predictions, strict=True):
            yield {"file": str(file), **answer(file, outputs)}
    tell_notes(reading.notes_on(facts))
    _refuse(problems)


def _answer(core: ModelCore, top: int, file: Path, outputs: np.ndarray) -> dict[str, Any]:
    if predicts_values(core):
        return {"values": outputs.ravel().tolist()}
    names = core.names
    p = by_class(outputs[None])[0]
    order = np.argsort(-p, kind="stable")
    tags = int((p > 0.5).sum()) * predicts_tags(core)
    guesses = [{"class": names[k], "probability": float(p[k])} for k in order[: max(top, tags)]]
    tagged = {"tags": [names[k] for k in order[:tags]]} if predicts_tags(core) else {}
    return {"predictions": guesses, **tagged}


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


def _image_files(path: Path) -> list[Path]:
    if not path.exists():
        raise InputError(f"{path}: there is no such file or folder.")
    if not path.is_dir():
        return [path]
    files = listing.find_files(path)
    tell_notes(listing.notes_on_others(files))
    files = [file for file in files if listing.is_image(file)]
    if not files:
        raise InputError(f"{path}: holds no images.")
    return files
