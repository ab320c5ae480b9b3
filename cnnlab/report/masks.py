"""The report's pictures of masks: the true ones and the model's, laid over their photos."""

from pathlib import Path
from typing import NamedTuple, cast

import numpy as np

from cnnlab.backends.types import IGNORED
from cnnlab.data import windows
from cnnlab.data.dataset import Split
from cnnlab.data.images import decoding, mask_drawing, reading
from cnnlab.data.images.reading import Fitting
from cnnlab.model.core import ModelCore
from cnnlab.report import pictures
from cnnlab.report.gallery import evenly
from cnnlab.report.markup import Html, image, name, section, tag
from cnnlab.support.text import printable
from cnnlab.tasks import Answers
from cnnlab.tasks.masks import MaskCard, Masks

SHOWN = 4  # in each of the two groups
SIDE = 256


class Compared(NamedTuple):
    """All three are at most SIDE pixels long."""

    photo: np.ndarray
    truth: np.ndarray
    mask: np.ndarray


def overlays(
    core: ModelCore, answers: Answers, origins: list[str], split: str, figures: Path | None
) -> Html:
    ious = np.array(cast(MaskCard, answers.card).image_ious, float)  # NaN for one without labels
    worst_first = np.argsort(ious, kind="stable")[: max(np.isfinite(ious).sum(), 1)]
    others = worst_first[SHOWN:][::-1]
    groups = {
        "From the best image down": others[evenly(len(others), SHOWN)],
        "The worst images": worst_first[:SHOWN],
    }
    colours = mask_drawing.palette(core.preprocessing.mask_colours)
    compared = {row: _compare(core, answers, row) for rows in groups.values() for row in rows}
    strips = {row: _strip(one, colours) for row, one in compared.items()}
    pictures.save(figures, "masks", pictures.as_png(_stacked(list(strips.values()))))
    body = [_legend(list(compared.values()), answers.task.names, colours)]
    for title, rows in groups.items():
        cards = [_card(strips[row], origins[row], ious[row]) for row in rows]
        body += [tag("h3", title), tag("div.pair", *cards)] if cards else []
    explanation = (
        f"On {split}. Each three are an image, its true mask and the model's. A pixel without a "
        "label is not coloured. The worst images often show a wrong label."
    )
    return section("Masks", explanation, *body)


def _compare(core: ModelCore, answers: Answers, row: int) -> Compared:
    sample = Split(answers.x, answers.y).take(np.array([row]))
    shown = []

    def keep(truth: np.ndarray, mask: np.ndarray) -> None:
        shown.extend([_shrunk(truth), _shrunk(mask)])

    mark = cast(Masks, answers.task).matcher(sample, keep)
    x, y = windows.for_scoring(sample, core.preprocessing.images)
    with core.working():
        for batch in core.infer(x):
            mark(y[:1], core.predictions(batch.outputs))
    return Compared(_photo(sample, shown[0].shape, core.preprocessing.images), *shown)


def _shrunk(values: np.ndarray) -> np.ndarray:
    scale = min(SIDE / max(values.shape[:2]), 1)
    return _sampled(values, [max(round(scale * side), 1) for side in values.shape[:2]])


def _sampled(values: np.ndarray, size: list[int]) -> np.ndarray:
    """The nearest pixel."""
    sides = zip(size, values.shape[:2], strict=True)
    rows, columns = ((2 * np.arange(new) + 1) * old // (2 * new) for new, old in sides)
    return values[rows[:, None], columns]


def _photo(sample: Split, size: tuple[int, ...], how: Fitting) -> np.ndarray:
    """All of it, where the model may have been given a part."""
    if sample.files:
        with decoding.session():
            return reading.read(sample.files[0], (*size, 3), Fitting("stretch", how.white_level))[0]
    wholes = windows.wholes_of(sample.x)
    whole = sample.x[0] if wholes is None else wholes[sample.rows[0]]
    return pictures.of_images(_sampled(whole, list(size))[None])[0]


def _strip(one: Compared, colours: np.ndarray) -> np.ndarray:
    laid = [mask_drawing.overlay(one.photo, mask, colours) for mask in (one.truth, one.mask)]
    return pictures.sheet(np.array([one.photo, *laid]), 3, SIDE)


def _stacked(strips: list[np.ndarray]) -> np.ndarray:
    width = max(strip.shape[1] for strip in strips)
    margins = ([(0, pictures.GAP), (0, width - strip.shape[1]), (0, 0)] for strip in strips)
    return np.concatenate(
        [np.pad(*pair, constant_values=255) for pair in zip(strips, margins, strict=True)]
    )


def _card(strip: np.ndarray, origin: str, iou: float) -> Html:
    score = "no labels" if np.isnan(iou) else f"mean IoU {iou:.1%}"
    caption = tag("figcaption", tag("b", score), " ", tag("bdi.origin", printable(origin)))
    return tag("figure", image(pictures.as_png(strip), f"{origin}, with both masks"), caption)


def _legend(compared: list[Compared], names: list[str], colours: np.ndarray) -> Html:
    found = {label for one in compared for label in np.unique([one.truth, one.mask]).tolist()}
    entries = [
        tag(
            "span",
            tag("span.swatch", style=f"background:#{bytes(colours[k]).hex()}"),
            name(names[k]),
        )
        for k in sorted(found - {IGNORED})
    ]
    return tag("div.legend", *entries)
