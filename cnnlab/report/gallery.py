"""The report's sections of pictures: training images, filters, feature maps and the like."""

import math
from pathlib import Path

import numpy as np

from cnnlab.backends.augmentation import Augment
from cnnlab.backends.types import Tick
from cnnlab.data.batches import Samples
from cnnlab.layers import Conv, Dense
from cnnlab.layers.base import show_shape, walk
from cnnlab.model import attribution, inspection
from cnnlab.model.core import ModelCore
from cnnlab.report import pictures
from cnnlab.report.markup import Html, image, name, section, tag, tiles
from cnnlab.support.errors import InputError
from cnnlab.tasks import Answers

COLUMNS = 8
EPOCHS_SHOWN = 3
MOST_FILTERS = 64
MOST_LAYERS = 6
MOST_MAPS = 16
MOSTLY = 0.5


def evenly(count: int, most: int) -> np.ndarray:
    """At most that many indices below `count`, spread from the first to the last."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)


def _figure(figures: Path | None, file: str, picture: np.ndarray, description: str) -> Html:
    return image(pictures.save(figures, file, pictures.as_png(picture)), description)


def training_images(core: ModelCore, x: np.ndarray, augment: Augment, figures: Path | None) -> Html:
    if not augment:
        title = "Training images"
        explanation = "This run does not augment them."
        shown = pictures.of_images(x[evenly(len(x), 2 * COLUMNS)])
        sheet = pictures.sheet(shown, COLUMNS)
    else:
        title = "An augmented batch"
        explanation = (
            "The top row holds training images as they are stored. Each row below is the same "
            "batch after augmentation, which is drawn afresh in every epoch."
        )
        x = x[evenly(len(x), COLUMNS)]
        rows = [x, *(augmented(core, x, augment, epoch) for epoch in range(EPOCHS_SHOWN))]
        sheet = pictures.sheet(pictures.of_images(np.concatenate(rows), like=x), len(x))
    return section(title, explanation, _figure(figures, "batch", sheet, title))


def augmented(core: ModelCore, x: np.ndarray, augment: Augment, epoch: int) -> np.ndarray:
    """The batch as training draws it, with the normalisation undone so that it can be seen."""
    with core.working():
        samples = Samples(core.ops, x, None, core.preprocessing, augment, core.seed)
        batch = core.ops.download(samples.inputs(len(x), core.ops.clock(Tick(epoch=epoch))))
    scale, offset = core.preprocessing.scale_and_offset(x)
    return (batch - offset) / scale


def filters(core: ModelCore, figures: Path | None) -> Html:
    """The first layer's weights, laid out as the image is."""
    layers = (layer for layer in walk(core.network.layers) if isinstance(layer, Conv | Dense))
    first = next(layers, None)
    shape = core.network.input_shape
    if first is None or (isinstance(first, Dense) and first.input_shape != (math.prod(shape),)):
        raise InputError("no conv or dense layer has weights that can be laid over the image.")
    weights = core.ops.download(first.w.value)[:MOST_FILTERS]
    start = first.w.initial_value(core.seed)[:MOST_FILTERS]
    if isinstance(first, Dense):  # a unit is a filter as big as the image
        weights, start = (some.reshape(-1, *shape) for some in (weights, start))
    explanation = (
        f"The weights of {first.name}: {_some(len(weights), first.w.shape[0])} of shape "
        f"{show_shape(weights.shape[1:])}. Grey is zero, lighter is positive and darker negative."
    )
    body = image(pictures.save(figures, "filters", _filter_sheet(weights)), "the filters")
    learned = without_start(weights, start)
    kept = 1 - np.sum(learned**2) / (np.sum(weights**2) or 1)
    if kept < MOSTLY:
        explanation += " Each responds most to a patch that looks like itself."
    else:
        explanation += " They are still mostly the noise that they started as, and show no pattern."
    if MOSTLY <= kept < 1 - 1e-6:
        png = pictures.offer(figures, "filters_learned", _filter_sheet(learned))
        pair = {"As they are": body, "What training has added": image(png, "their change")}
        cards = (tag("figure", one, tag("figcaption", text)) for text, one in pair.items())
        body = tag("div.pair", *cards)
    return section("First-layer filters", explanation, body)


def without_start(weights: np.ndarray, start: np.ndarray) -> np.ndarray:
    """w − c w₀, with the c that leaves the least, since weight decay shrinks the start w₀."""
    return weights - start * (np.sum(weights * start) / (np.sum(start**2) or 1))


def _filter_sheet(weights: np.ndarray) -> bytes:
    columns = COLUMNS if len(weights) <= 32 else 16
    return pictures.as_png(pictures.sheet(pictures.of_filters(weights), columns, side=84))


def grad_cam(core: ModelCore, answers: Answers, split: str, figures: Path | None) -> Html:
    if len(core.network.output_shape) == 3:
        raise InputError("the model gives a map, which shows by itself where its answers lie.")
    layer = attribution.choose_layer(core)
    rows = evenly(len(answers.x), COLUMNS)
    x = answers.x[rows]
    photos = [pictures.resized(one, 192) for one in pictures.of_images(x)]
    greys = (photo.mean(axis=2, keepdims=True) for photo in photos)  # or colours pass for heat
    heats = list(map(pictures.overlay, greys, attribution.grad_cam(core, x)))
    pictures.offer(
        figures, "grad_cam", pictures.as_png(pictures.sheet(np.array(photos + heats), len(x), 192))
    )
    cards = []
    for row, photo, heat in zip(rows, photos, heats, strict=True):
        answer, _ = core.task.explain(answers.predictions[row])
        shown = image(pictures.as_png(photo), "an image"), image(pictures.as_png(heat), "its heat")
        cards.append(tag("figure", *shown, tag("figcaption", tag("bdi", answer))))
    explanation = (
        f"On {split}. Where the evidence for the answer below each image lies, from blue (none) to "
        f"red (the most), by the {show_shape(layer.output_shape[:2])} maps of {layer.name}."
    )
    return section("Grad-CAM", explanation, tag("div.gallery.heats", *cards))


def feature_maps(core: ModelCore, x: np.ndarray, which: str, figures: Path | None) -> Html:
    """Some of the maps for the batch of one image `x`."""
    layers = [(key, maps) for key, maps in all_maps(core, x).items() if maps[..., 0].size > 1]
    if not layers:
        raise InputError("no layer of the model gives a map.")
    cards = []
    for layer, maps in (layers[index] for index in evenly(len(layers), MOST_LAYERS)):
        shown = pictures.of_maps(maps[..., :MOST_MAPS])
        sheet = pictures.sheet(shown, COLUMNS, side=96)
        body = _figure(figures, f"maps_{file_name(layer)}", sheet, f"feature maps of {layer}")
        size = f": {_some(len(shown), maps.shape[-1])} maps of {show_shape(maps.shape[:2])}"
        caption = tag("figcaption", tag("b", name(layer)), size)
        cards.append(tag("figure", body, caption))
    picture = pictures.resized(pictures.of_images(x)[0], 224)
    sample = tag("div.sample", _figure(figures, "input", picture, "the input image"))
    explanation = (
        f"What the layers make of {which}. Each map runs from its lowest value "
        "(purple) to its highest (yellow). For all the maps of any image, use cnnlab visualize."
    )
    return section("Feature maps", explanation, sample, tag("div.pair", *cards))


def all_maps(core: ModelCore, x: np.ndarray) -> dict[str, np.ndarray]:
    """The output (H, W, C) of each layer that gives maps, for the batch of one image `x`."""
    outputs = inspection.activations(core, np.asarray(x), is_raw=True)
    return {layer: output[0] for layer, output in outputs.items() if output.ndim == 4}


def file_name(layer: str) -> str:
    """A layer's name has no slash, but it may be longer than a file's can be."""
    return layer[:50]


def _some(shown: int, total: int) -> str:
    return f"{total:,}" if shown == total else f"the first {shown} of {total:,}"


# ---- What an autoencoder makes of its images ----


def reconstructions(
    answers: Answers, numbers: dict[str, str], split: str, figures: Path | None
) -> Html:
    rows = evenly(len(answers.x), COLUMNS)
    x = answers.x[rows]
    targets, outputs = (some[rows].reshape(x.shape) for some in (answers.y, answers.predictions))
    shown = [
        pictures.of_images(x),
        *(pictures.of_images(some, targets) for some in (targets, outputs)),
    ]
    is_own_target = np.array_equal(shown[0], shown[1])
    sheet = pictures.sheet(np.concatenate(shown[is_own_target:]), len(rows))
    lines = "images" if is_own_target else "inputs, the next their targets"
    explanation = (
        f"On {split}. The top row holds {lines}, and the last what the model makes of them."
    )
    body = _figure(figures, "reconstructions", sheet, "reconstructions")
    return section("Reconstructions", explanation, tiles(numbers), body)
