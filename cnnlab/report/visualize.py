"""One image's way through a model, as PNG files."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cnnlab.model import attribution
from cnnlab.model.core import ModelCore
from cnnlab.model.prediction import read_inputs, require_images
from cnnlab.report import gallery, pictures
from cnnlab.support.errors import InputError

PICTURE_SIDE = 512
SHEET_WIDTH = 1600  # roughly: a layer with more maps gets smaller ones


@dataclass(frozen=True)
class Visualization:
    answer: str  # the model's, in words
    layer: str  # whose maps Grad-CAM weighs
    heat: np.ndarray
    files: list[Path]


def visualize(core: ModelCore, file: Path, folder: Path) -> Visualization:
    _require_maps(core)
    x = read_inputs(core, [file])
    answer, _ = core.task.explain(core.predict(x)[0])
    layer = attribution.choose_layer(core)
    heat = attribution.grad_cam(core, x, name=layer.name)[0]
    picture = pictures.resized(pictures.of_images(x)[0], PICTURE_SIDE)

    # The files are numbered so that a folder lists them in the order of the layers.
    layers = gallery.all_maps(core, x)
    digits = max(len(str(len(layers))), 2)
    drawn = {f"{0:0{digits}}_input": picture}
    for number, (name, maps) in enumerate(layers.items(), start=1):
        drawn[f"{number:0{digits}}_{gallery.file_name(name)}"] = _sheet(maps)
    drawn["gradcam"] = pictures.overlay(picture, heat)
    files = [folder / f"{name}.png" for name in drawn]
    _require_room(files)
    for name, content in drawn.items():
        pictures.save(folder, name, pictures.as_png(content))
    return Visualization(answer, str(layer.name), heat, files)


def _require_room(files: list[Path]) -> None:
    """The pictures of an earlier image may be replaced, but not a user's own."""
    for file in files:
        if file.is_file() and not pictures.is_ours(file):
            raise InputError(
                f"{file}: is there already, and has no mark of cnnlab's. "
                "Move it away, or choose another --output."
            )


def _require_maps(core: ModelCore) -> None:
    require_images(core)
    if len(core.network.layers[0].output_shape) != 3:
        raise InputError(
            "the model turns its image into a vector at once, so it has no feature maps. "
            "Only a model with conv or pooling layers can be visualized."
        )


def _sheet(maps: np.ndarray) -> np.ndarray:
    channels = maps.shape[-1]
    columns = min(channels, 8 * math.ceil(math.sqrt(channels) / 8))
    return pictures.sheet(pictures.of_maps(maps), columns, min(SHEET_WIDTH // columns, 224))
