"""Image files to arrays. Training and prediction share this code, and so see alike."""

from __future__ import annotations

import hashlib
import importlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple

import numpy as np

from cnnlab.backends.types import Shape
from cnnlab.data.images import decoding
from cnnlab.data.images.listing import HEIC_SUFFIXES
from cnnlab.support.errors import InputError, setting
from cnnlab.support.options import Options, rule

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

VERSION = 2  # raise it whenever a change here gives other pixels, so that caches are rebuilt
MOST_NAMED = 50  # unreadable files in one message

Fit = Literal["crop", "pad", "stretch"]
WhiteLevel = Annotated[int, rule("a whole number from 1 to 65535", ge=1, le=65535)]


@dataclass
class Fitting(Options):
    """How a picture of any size and depth becomes a model's input."""

    fit: Fit = "crop"
    white_level: WhiteLevel | None = None  # the 16-bit value that is white
    # Pretrained networks bring these two with them.
    interpolation: Literal["bicubic", "bilinear"] = "bicubic"
    central_share: Annotated[float, rule("a number from 0.1 to 1", ge=0.1, le=1)] = 1.0


class Facts(NamedTuple):
    """What the notes on a set of images need to know of each."""

    kept: float  # the share of the picture that cropping to the input's proportions leaves
    brightest: int | None  # its largest 16-bit value, if that is far below white
    digest: str  # of its pixels


def read(path: Path, shape: Shape, fitting: Fitting) -> tuple[np.ndarray, Facts]:
    """The picture that a person sees in the file, as uint8 of `shape` (H, W, C).

    Call it inside a `decoding.session`, which many threads can share.
    """
    check_decodable([path], shape)
    height, width, channels = shape
    mode = "RGB" if channels == 3 else "L"
    picture, brightest = decoding.decode(path, mode, max(height, width), fitting.white_level)
    pixels = np.array(_fitted(picture, width, height, fitting)).reshape(shape)
    widening = picture.width * height / (picture.height * width)
    kept = min(widening, 1 / widening) if fitting.fit == "crop" else 1.0
    digest = hashlib.blake2b(pixels.data, digest_size=8).hexdigest()
    return pixels, Facts(round(kept, 3), brightest, digest)


def _fitted(picture: Picture, width: int, height: int, fitting: Fitting) -> Picture:
    from PIL import Image, ImageOps

    method = Image.Resampling[fitting.interpolation.upper()]
    size = (width, height)
    match fitting.fit:
        case "crop":  # scaled until it just covers the input, and cut evenly on both sides
            return ImageOps.fit(picture, size, method, bleed=(1 - fitting.central_share) / 2)
        case "stretch":
            return picture.resize(size, method)
        case "pad":  # scaled until it just fits inside the input, and centred on black
            scale = min(width / picture.width, height / picture.height)
            w = max(round(scale * picture.width), 1)
            h = max(round(scale * picture.height), 1)
            padded = Image.new(picture.mode, size)
            padded.paste(picture.resize((w, h), method), ((width - w) // 2, (height - h) // 2))
            return padded


def decoder_version(fitting: Fitting) -> str:
    import PIL

    return f"cnnlab {VERSION}, Pillow {PIL.__version__}, {fitting}"


def check_decodable(paths: Iterable[Path], shape: Shape) -> None:
    """Refuse what is bound to fail, without opening a file: a wrong shape, a missing decoder."""
    if len(shape) != 3 or shape[2] not in (1, 3):
        raise InputError(
            f"Image files cannot be read into the input shape {list(shape)}.\n"
            "model.input must be [height, width, 3] for colour or [height, width, 1] for greyscale."
        )
    heic = next((path for path in paths if path.suffix.lower() in HEIC_SUFFIXES), None)
    if heic:
        try:
            importlib.import_module("pillow_heif").register_heif_opener()
        except ImportError as error:
            raise InputError(
                f"{heic} is a HEIC image, and reading those takes the package pillow-heif.\n"
                "Install it with: pip install pillow-heif"
            ) from error


def notes_on(facts: Sequence[Facts]) -> list[str]:
    """On what harms a quarter of the images or more. A few odd ones do little."""
    notes = []
    total = len(facts)
    cut = [one.kept for one in facts if one.kept < 0.5]
    if cut and 4 * len(cut) >= total:
        notes.append(
            f"the centre crop drops about {1 - median(cut):.0%} of {len(cut):,} of the {total:,} "
            f"images. To keep all of each, train with {setting('data.fit', 'pad')}, or stretch"
        )
    dim = [one.brightest for one in facts if one.brightest]
    if dim and 4 * len(dim) >= total:
        notes.append(
            f"{len(dim):,} of the {total:,} images have 16-bit values of at most {max(dim):,}, so "
            "they are read as nearly black. Say which value is white: train with "
            f"{setting('data.white_level', 2 ** max(dim).bit_length() - 1)}"
        )
    return notes


def first_few(problems: list[str]) -> list[str]:
    rest = len(problems) - MOST_NAMED
    return [*problems[:MOST_NAMED], f"… and {rest:,} more."] if rest > 0 else problems
