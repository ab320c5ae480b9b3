"""The report's sections on models that give a map: masks, and an autoencoder's reconstructions."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cnnlab.backends.types import IGNORED
from cnnlab.model.evaluation import Answers
from cnnlab.report import gallery, pictures
from cnnlab.report.markup import Html, image, name, section, tag, tiles

GOLDEN = 0.618034  # steps of this size round a circle keep any number of colours apart


def masks(answers: Answers, names: Sequence[str], split: str, figures: Path | None) -> Html:
    pairs = zip(answers.y, answers.predictions, strict=True)
    wrong = np.array([((truth != guess) & (truth != IGNORED)).sum() for truth, guess in pairs])
    rows = np.argsort(wrong, kind="stable")[gallery.evenly(len(wrong), gallery.COLUMNS)]
    colours = _colours(len(names))
    photos = pictures.of_images(answers.x[rows])
    height, width = photos.shape[1:3]  # a model's map may be smaller than its input
    down, across = (
        np.arange(n) * m // n for n, m in zip((height, width), answers.y.shape[1:], strict=True)
    )
    shown = [
        colours[some[rows][:, down][:, :, across]] for some in (answers.y, answers.predictions)
    ]
    triples = np.stack([photos, *shown], axis=1).reshape(-1, height, width, 3)
    png = pictures.save(figures, "masks", pictures.as_png(pictures.sheet(triples, 6)))
    entries = {
        label: names[label]
        for label in np.unique([answers.y[rows], answers.predictions[rows]])
        if label != IGNORED
    }
    entries |= {IGNORED: "no label"} if (answers.y[rows] == IGNORED).any() else {}
    legend = [
        tag("span", tag("span.swatch", style=f"background:#{bytes(colours[k]).hex()}"), name(text))
        for k, text in entries.items()
    ]
    explanation = (
        f"On {split}. Each three are an image, its true mask and the model's. They run from the "
        "image with the fewest wrong pixels to the one with the most."
    )
    body = image(png, "images with their true and predicted masks")
    return section("Masks", explanation, tag("div.legend", *legend), body)


def _colours(classes: int) -> np.ndarray:
    """(256, 3). The first class is usually the background, and so is dark."""
    colours = np.full((IGNORED + 1, 3), 225, np.uint8)
    colours[0] = 40
    colours[1:classes] = pictures.colour(0.1 + 0.8 * (GOLDEN * np.arange(classes - 1) % 1), "turbo")
    return colours


def reconstructions(
    answers: Answers, numbers: dict[str, str], split: str, figures: Path | None
) -> Html:
    rows = gallery.evenly(len(answers.x), gallery.COLUMNS)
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
    body = image(
        pictures.save(figures, "reconstructions", pictures.as_png(sheet)), "reconstructions"
    )
    return section("Reconstructions", explanation, tiles(numbers), body)
