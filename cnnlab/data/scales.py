"""Noticing inputs on another scale than a model learned on, which give confident nonsense.

uint8 is divided by 255 on its way in, so it counts as 0 to 1 here. Other types are not scaled.
"""

import numpy as np

from cnnlab.data.preprocessing import (
    SLACK,
    Normalization,
    Pixels,
    Preprocessing,
    pixels_of,
    range_of,
)
from cnnlab.support.errors import InputError

BEYOND_UNIT_RANGE = 2
FAR = 20  # a factor between two scales that no ordinary sample explains
MANY_SAMPLES = 8  # fewer may well be all dark, or all bright
MANY_VALUES = 64
WIDE = 0.5  # of the range from 0 to 1
MANY_DEVIATIONS = 5  # normalised values are not this large on average


def check(x: np.ndarray, name: str, pixels: Pixels | None, trained: list[float] | None) -> str:
    """Refuses pixels that are plainly on the wrong scale. If they only seem so, it says why."""
    problem = _wrong_pixels(x, name, pixels)
    given = range_of(x)
    top = 1 if pixels == "0-1" else 255
    if problem and (trained is None or 0 <= trained[0] <= trained[1] <= top):
        raise InputError(problem)
    if problem:
        return problem
    least, largest = trained or (0, top)
    if x.dtype == np.uint8 and (pixels == "other" or (trained and pixels_of(*trained) != "0-1")):
        raise InputError(
            f"{name} is uint8, which is divided by 255, but the model was trained on values of "
            "another range. Pass floats on the scale of the training inputs."
        )
    if not (trained or pixels in ("0-1", "0-255")) or not _seem_apart(x, given, least, largest):
        return ""
    return (
        f"{name} has values from {given[0]:g} to {given[1]:g}, but the model was trained on "
        f"{least:g} to {largest:g}. Scale it as the training inputs were."
    )


def lack_normalization(x: np.ndarray, how: Preprocessing) -> bool:
    """Whether floats that should have been normalised plainly have not."""
    if how.normalization is None:
        return False
    scale, offset = how.scale_and_offset(x)
    if np.abs(x).mean() > MANY_DEVIATIONS and np.abs(x * scale + offset).mean() < 2:
        return True
    # Normalised pixels fall below 0, unless all are brighter than the mean.
    is_centred = min(how.normalization.mean) > 0 and x.size >= MANY_VALUES
    if not (is_centred and 0 <= x.min() < x.max() and (x.max() <= 1 or x.max() > FAR)):
        return False
    if _are_whole(255 * (x[0] - offset) / scale):  # as `preprocess` gives for uint8
        return False
    # A few bright images of little contrast are still from 0 to 1 once they are normalised.
    is_plain = len(x) >= MANY_SAMPLES or np.ptp(x) > WIDE
    return bool(is_plain or _are_whole(255 * x[0]))


def _are_whole(values: np.ndarray) -> bool:
    return np.allclose(values, np.rint(values), rtol=0, atol=0.01)


def _wrong_pixels(x: np.ndarray, name: str, pixels: Pixels | None) -> str:
    if pixels == "0-1" and x.dtype != np.uint8 and x.max() > BEYOND_UNIT_RANGE:
        return (
            f"{name} has values up to {x.max():g}, but the model was trained on pixels from "
            "0 to 1. Only uint8 is divided by 255: pass uint8, or divide by 255 yourself."
        )
    if pixels == "0-255" and x.dtype == np.uint8:
        return (
            f"{name} is uint8, which is divided by 255, but the model was trained on floats "
            "from 0 to 255. Pass floats, or train on uint8."
        )
    if pixels == "0-255" and 0 < x.max() <= 1:
        return (
            f"{name} has values up to {x.max():g}, but the model was trained on floats from "
            "0 to 255. Multiply by 255."
        )
    return ""


def _seem_apart(x: np.ndarray, given: tuple[float, float], least: float, largest: float) -> bool:
    """One rule for images and vectors of any type, against a training range."""
    if x.dtype == np.uint8:
        return False
    size = max(map(abs, given))
    trained_size = max(abs(least), abs(largest))
    if size > FAR * trained_size > 0:
        return True
    if x.size < MANY_VALUES or given[0] == given[1]:
        return False
    if least >= -SLACK * largest and given[0] < -largest / 2 < 0:  # centred, where training was not
        return True
    if size * FAR * 5 < trained_size:  # more leeway, since one outlier widens the training range
        return True
    # Values from 0 to 1 are the usual mistake. Any other narrow range may just be a narrow sample.
    was_centred = least < -SLACK * largest and len(x) >= MANY_SAMPLES
    return given[0] >= 0 and given[1] <= 1 + SLACK and (was_centred or trained_size > FAR)


def notes_on(normalization: Normalization | None, trained: list[float] | None) -> list[str]:
    """On a stated mean and std that were meant for another scale than the data has."""
    if normalization is None or trained is None:
        return []
    stated = max(*normalization.mean, *normalization.std)
    pixels = pixels_of(*trained)
    if pixels == "0-1" and stated > BEYOND_UNIT_RANGE:
        return [
            f"data.normalize has values up to {stated:g}, as for pixels from 0 to 255, but here "
            "pixels run from 0 to 1. Divide the mean and the std by 255"
        ]
    if pixels == "0-255" and stated < 1:
        return [
            "data.normalize has values below 1, as for pixels from 0 to 1, but these are floats "
            "from 0 to 255. Multiply the mean and the std by 255, or save the images as uint8"
        ]
    return []
