"""Image files to arrays. Training and prediction share this code, and so see alike."""

from __future__ import annotations

import importlib
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple

import numpy as np

from cnnlab.backends.types import Shape
from cnnlab.data.images import decoding
from cnnlab.data.images.listing import HEIC_SUFFIXES
from cnnlab.support.errors import InputError, setting
from cnnlab.support.options import Count, Options, rule
from cnnlab.support.randomness import random_bits, stream_key

if TYPE_CHECKING:
    from PIL.Image import Image as Picture
    from PIL.Image import Resampling

VERSION = 3  # raise it whenever a change here gives other pixels or facts, to have caches rebuilt
MOST_SIDES = 8  # a whole picture that is more times as long as the input is squeezed
STRIP = 50  # a picture that is more times as long as the input is cut before it is scaled
LONGEST_JPEG = 65535
BAND_ROWS = 256
MOST_NAMED = 50  # unreadable files in one message

Fit = Literal["crop", "pad", "stretch", "tiles", "center", "squash", "border"]
TIMM_FITS = ("center", "squash", "border")  # its crop modes, which `timm_place` follows
Interpolation = Literal["bicubic", "bilinear", "nearest", "box", "hamming", "lanczos"]
Byte = Annotated[int, rule("a whole number from 0 to 255", ge=0, le=255)]
WhiteLevel = Annotated[int, rule("a whole number from 1 to 65535", ge=1, le=65535)]


@dataclass
class Fitting(Options):
    """How a picture of any size and depth becomes a model's input."""

    fit: Fit = "crop"
    white_level: WhiteLevel | None = None  # the 16-bit value that is white
    # Pretrained networks bring the rest with them.
    interpolation: Interpolation = "bicubic"
    central_share: Annotated[float, rule("a number from 0.1 to 2", ge=0.1, le=2)] = 1.0  # crop_pct
    border: list[Byte] = field(default_factory=lambda: [0])  # its colour, if that is the fit
    first: FirstReading | None = None  # that of an earlier run, which this one goes on from

    def check(self) -> None:
        if self.fit not in TIMM_FITS:
            self.central_share = min(self.central_share, 1.0) if self.fit == "crop" else 1.0

    def with_mean(self, mean: Sequence[float]) -> Fitting:
        """timm's border has the mean colour, which normalisation turns into 0."""
        return replace(self, border=[min(max(round(255 * value), 0), 255) for value in mean])

    def for_input(self, shape: Shape) -> Fitting:
        """Without a `first` that is the same as itself, for which no image need be read twice."""
        alone = replace(self, first=None)
        return alone if self.first == FirstReading(list(shape), alone) else self

    @property
    def is_tiled(self) -> bool:
        return self.fit == "tiles"


@dataclass
class FirstReading(Options):
    """An image is known by the digest of its pixels, which another size or fit would change.

    So later runs go on taking the digests in this way. They then hold out the same images, and
    still know those that the weights have learned from.
    """

    input: list[Count]
    fitting: Fitting


class Facts(NamedTuple):
    """What is known of each image. Only its digest depends on the `Fitting`."""

    kept: float  # the share of the picture that cropping to the input's proportions leaves
    brightest: int | None  # its largest 16-bit value, if that is far below the file's own white
    digest: int  # of its pixels


def read(path: Path, shape: Shape, fitting: Fitting) -> tuple[np.ndarray, Facts]:
    """The picture that a person sees in the file, as uint8 of `shape` (H, W, C).

    Call it inside a `decoding.session`, which many threads can share.
    """
    check_decodable([path], shape)
    height, width, _ = shape
    picture, brightest = _decoded(path, shape, fitting)
    pixels = np.array(_fitted(picture, width, height, fitting)).reshape(shape)
    widening = picture.width * height / (picture.height * width)
    kept = min(widening, 1 / widening)
    # Two pictures may have the same blank tile in their middle.
    telling = np.array(picture.resize((width, height))) if fitting.is_tiled else pixels
    digest = digest_bytes(telling.reshape(1, -1)).item()
    return pixels, Facts(round(kept, 3), brightest, digest)


def read_for_set(path: Path, shape: Shape, fitting: Fitting) -> tuple[np.ndarray, Facts]:
    """`read`, with the digest by which the first run knew the picture."""
    pixels, facts = read(path, shape, fitting)
    if fitting.first:
        _, known = read(path, tuple(fitting.first.input), fitting.first.fitting)
        facts = facts._replace(digest=known.digest)
    return pixels, facts


def read_whole(path: Path, shape: Shape, fitting: Fitting) -> np.ndarray:
    """All of the picture (H, W, C), on the scale at which `read` shows its middle."""
    check_decodable([path], shape)
    picture, _ = _decoded(path, shape, fitting)
    if not fitting.is_tiled:
        picture = picture.resize(_covering(picture, shape, fitting.central_share), _method(fitting))
    pixels = np.empty((picture.height, picture.width, shape[2]), np.uint8)
    for top in range(0, picture.height, BAND_ROWS):  # in one piece, Pillow makes two more copies
        band = pixels[top : top + BAND_ROWS]
        part = picture.crop((0, top, picture.width, top + len(band)))
        band[...] = np.asarray(part).reshape(band.shape)
    return pixels


def _covering(picture: Picture, shape: Shape, central_share: float) -> tuple[int, int]:
    """The width and the height at which that share of the picture just covers the input."""
    scale = max(shape[1] / picture.width, shape[0] / picture.height)
    width = min(scale * picture.width, MOST_SIDES * shape[1])
    height = min(scale * picture.height, MOST_SIDES * shape[0])
    return round(width / central_share), round(height / central_share)


def _decoded(path: Path, shape: Shape, fitting: Fitting) -> tuple[Picture, int | None]:
    side = None if fitting.is_tiled else max(shape[:2])
    if fitting.fit in TIMM_FITS:  # timm decodes a JPEG at its full size
        side = LONGEST_JPEG
    return decoding.decode(path, "RGB" if shape[2] == 3 else "L", side, fitting.white_level)


def _method(fitting: Fitting) -> Resampling:
    from PIL import Image

    return Image.Resampling[fitting.interpolation.upper()]


def digest_bytes(rows: np.ndarray) -> np.ndarray:
    """uint64 (N,) for uint8 (N, bytes): Σ keyᵢ · wordᵢ mod 2⁶⁴ over each row's 32-bit words.

    This multilinear hash is several times quicker than hashlib's. Stored runs depend on its values.
    """
    spare = -rows.shape[1] % 4
    words = np.ascontiguousarray(np.pad(rows, [(0, 0), (0, spare)]) if spare else rows).view("<u4")
    return np.einsum("nw,w->n", words, _digest_keys(words.shape[1]))


@lru_cache(maxsize=4)
def _digest_keys(count: int) -> np.ndarray:
    return random_bits(stream_key(0, "digest"), np.arange(2 * count)).astype("<u4").view("<u8")


def _fitted(picture: Picture, width: int, height: int, fitting: Fitting) -> Picture:
    from PIL import Image, ImageOps

    method = _method(fitting)
    size = (width, height)
    match fitting.fit:
        case "crop":  # scaled until it just covers the input, and cut evenly on both sides
            return ImageOps.fit(picture, size, method, bleed=(1 - fitting.central_share) / 2)
        case "tiles":  # the middle one, with black past a small picture's right and bottom
            left = max(picture.width - width, 0) // 2
            top = max(picture.height - height, 0) // 2
            return picture.crop((left, top, left + width, top + height))
        case "stretch":
            return picture.resize(size, method)
        case "pad":  # scaled until it just fits inside the input, and centred on black
            scale = min(width / picture.width, height / picture.height)
            w = max(round(scale * picture.width), 1)
            h = max(round(scale * picture.height), 1)
            padded = Image.new(picture.mode, size)
            padded.paste(picture.resize((w, h), method), ((width - w) // 2, (height - h) // 2))
            return padded
    scaled, corner = zip(*timm_place(picture.size, size, fitting), strict=True)
    if max(scaled) > STRIP * max(size):
        return _fitted(picture, width, height, replace(fitting, fit="crop"))
    colour = np.resize(fitting.border if fitting.fit == "border" else 0, len(picture.mode))
    canvas = Image.new(picture.mode, size, tuple(colour.tolist()))
    canvas.paste(picture.resize(scaled, method), corner)
    return canvas


def timm_place(old: Shape, new: Shape, fitting: Fitting) -> list[tuple[int, int]]:
    """For each axis, a picture's side once it is scaled, and where in the input it then starts.

    It is scaled for a frame of ⌊input / central_share⌋: `center` covers that, `squash` fills it,
    and `border` fits inside it. The input is the middle. All is rounded as timm rounds it.
    """
    frame = [max(math.floor(side / fitting.central_share), 1) for side in new]
    if fitting.fit == "squash":
        sides = frame
    elif fitting.fit == "center" and frame[0] == frame[1]:
        sides = [frame[0] * side // min(old) for side in old]
    else:
        ratios = [side / room for side, room in zip(old, frame, strict=True)]
        ratio = min(ratios) if fitting.fit == "center" else max(ratios)
        sides = [max(round(side / ratio), 1) for side in old]
    gaps = [room - side for room, side in zip(new, sides, strict=True)]
    starts = [gap // 2 if gap > 0 else round(gap / 2) for gap in gaps]
    return list(zip(sides, starts, strict=True))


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


def suited(facts: Sequence[Facts]) -> Fitting:
    """The default, unless that would crop away most of the images or leave them nearly black."""
    dim = [one.brightest for one in facts if one.brightest is not None]
    are_dim = any(dim) and len(dim) == len(facts)  # a lower white would blind the bright ones
    return Fitting("pad" if _badly_cut(facts) else "crop", _white_for(dim) if are_dim else None)


def is_cut(facts: Iterable[Facts], fitting: Fitting) -> bool:
    is_partial = fitting.central_share < 1 or any(one.kept < 1 for one in facts)
    return fitting.fit in ("crop", "center") and fitting.central_share <= 1 and is_partial


def _badly_cut(facts: Sequence[Facts]) -> list[float]:
    """What a crop keeps of those that lose over half, if they are a quarter of all or more."""
    cut = [one.kept for one in facts if one.kept < 0.5]
    return cut if 4 * len(cut) >= len(facts) else []


def _white_for(brightest: list[int]) -> int:
    return 2 ** max(brightest).bit_length() - 1


def notes_on(facts: Sequence[Facts], fitting: Fitting) -> list[str]:
    """On a fitting that harms a quarter of the images or more. A few odd ones do little."""
    notes = []
    total = len(facts)
    cut = _badly_cut(facts)
    if cut and fitting.fit in ("crop", "center"):
        notes.append(
            f"the centre crop drops about {1 - median(cut):.0%} of {len(cut):,} of the {total:,} "
            f"images. To keep all of each, train with {setting('data.fit', 'pad')}, or stretch"
        )
    dark = decoding.DIM * (fitting.white_level or decoding.FULL)
    dim = [one.brightest for one in facts if one.brightest and one.brightest < dark]
    if dim and 4 * len(dim) >= total:
        notes.append(
            f"{len(dim):,} of the {total:,} images have 16-bit values of at most {max(dim):,}, so "
            "they are read as nearly black. Say which value is white: train with "
            f"{setting('data.white_level', _white_for(dim))}"
        )
    return notes


def first_few(problems: list[str]) -> list[str]:
    rest = len(problems) - MOST_NAMED
    return [*problems[:MOST_NAMED], f"… and {rest:,} more."] if rest > 0 else problems
