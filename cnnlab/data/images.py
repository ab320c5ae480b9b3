"""Image files to arrays. Training and prediction share this decoder, and so see alike."""

from __future__ import annotations

import importlib
import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from cnnlab.support.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

VERSION = 1  # raise it whenever a change here gives other pixels, so that caches are rebuilt
MAX_PIXELS = 80_000_000  # decoding takes 4 bytes a pixel or more, however small the file is

HEIC_SUFFIXES = {".heic", ".heif"}
SUFFIXES = HEIC_SUFFIXES | {
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif"),
    *(".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm"),
}
LITTER = {"__macosx", "thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r"}  # and any ".name"


def read_image(path: Path, shape: tuple[int, int, int]) -> np.ndarray:
    """The picture that a person sees in the file, as uint8 of `shape` (H, W, C).

    It is scaled until it just covers H×W, and what sticks out is cropped evenly from both sides.
    """
    from PIL import Image, ImageOps

    check_decodable([path], shape)
    height, width, channels = shape
    picture = _decode(path, "RGB" if channels == 3 else "L", side=max(height, width))
    if picture.size != (width, height):
        picture = ImageOps.fit(picture, (width, height), Image.Resampling.BICUBIC)
    return np.array(picture).reshape(shape)


def decoder_version() -> str:
    import PIL

    return f"cnnlab {VERSION}, Pillow {PIL.__version__}"


def check_decodable(paths: Iterable[Path], shape: tuple[int, ...]) -> None:
    """Refuse what is bound to fail, without opening a file: a wrong shape, a missing decoder."""
    if len(shape) != 3 or shape[2] not in (1, 3):
        raise InputError(
            f"Image files cannot be read into the input shape {list(shape)}.\n"
            "model.input must be [height, width, 3] for colour or [height, width, 1] for greyscale."
        )
    if heic := next((path for path in paths if path.suffix.lower() in HEIC_SUFFIXES), None):
        try:
            importlib.import_module("pillow_heif").register_heif_opener()
        except ImportError as error:
            raise InputError(
                f"{heic} is a HEIC image, and reading those takes the package pillow-heif.\n"
                "Install it with: pip install pillow-heif"
            ) from error


def _decode(path: Path, mode: str, side: int) -> Picture:
    """The upright, opaque, 8-bit picture, for scaling to at most `side` pixels each way."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        with Image.open(path) as file:  # reads only the header
            if file.width * file.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            # A large JPEG can be decoded at a fraction of its size, in a fraction of the time.
            file.draft(None, (4 * side, 4 * side))
            # Cameras store the pixels as the sensor lay, with a note of which way is up.
            upright = ImageOps.exif_transpose(file)
        if upright.mode == "LAB":  # Pillow cannot go straight from this to grey
            upright = upright.convert("RGB")
        return _on_white(_to_8_bits(upright)).convert(mode)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        problem = f"it has more than {MAX_PIXELS:,} pixels. Scale it down"
    except UnidentifiedImageError:
        cause = "empty" if path.stat().st_size == 0 else "not an image in a known format"
        problem = f"it is {cause}. Replace or remove it"
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        problem = str(error.strerror)
    except Exception as error:  # each of Pillow's decoders fails in its own way
        problem = f"{error}. Replace or remove it"
    raise InputError(f"Cannot read the image {path}: {problem}.")


def _to_8_bits(picture: Picture) -> Picture:
    """Pillow's own conversion would clip 16-bit greys at 255, leaving an almost white picture."""
    from PIL import Image

    if not picture.mode.startswith(("I", "F")):
        return picture
    values = np.asarray(picture)
    if picture.mode == "F" or values.min() < 0 or values.max() > 65535:
        raise ValueError("its pixels are neither 8-bit nor 16-bit values")
    greys = np.rint(values / np.float32(257)).astype(np.uint8)  # 65535 / 257 = 255
    if "transparency" in picture.info:
        greys[values == picture.info["transparency"]] = 255
    return Image.fromarray(greys)


def _on_white(picture: Picture) -> Picture:
    """Merely dropping the transparency would reveal whatever colour lies under it, often black."""
    from PIL import Image

    if not picture.has_transparency_data:
        return picture
    white = Image.new("RGBA", picture.size, "white")
    return Image.alpha_composite(white, picture.convert("RGBA"))


def find_images(folder: Path) -> list[Path]:
    """The image files in a folder and in all the folders under it, in sorted order."""
    return [file for file in find_files(folder) if is_image(file)]


def find_files(folder: Path, above: tuple[Path, ...] = ()) -> list[Path]:
    """Likewise, but images or not."""
    real = folder.resolve()
    if real in above:
        raise InputError(f"{folder} is a link back to a folder above it.\nRemove the link.")
    found = []
    for name, is_folder in _visible_entries(folder):
        found += find_files(folder / name, (*above, real)) if is_folder else [folder / name]
    return found


def subfolders(folder: Path) -> list[str]:
    return [name for name, is_folder in _visible_entries(folder) if is_folder]


def _visible_entries(folder: Path) -> list[tuple[str, bool]]:
    """Each name and whether it is a folder's, without what operating systems and tools leave."""
    try:
        with os.scandir(folder) as entries:  # it tells folders from files without asking for each
            return sorted(
                (entry.name, entry.is_dir())
                for entry in entries
                if not entry.name.startswith(".") and entry.name.lower() not in LITTER
            )
    except OSError as error:
        raise InputError(f"Cannot read the folder {folder}: {error.strerror}.") from error


def is_image(file: Path) -> bool:
    return file.suffix.lower() in SUFFIXES


def notes_on_others(files: Iterable[Path]) -> list[str]:
    """A line on those that are not taken for images, if any: they may be a camera's raw photos."""
    others = [file for file in files if not is_image(file)]
    if not others:
        return []
    kinds = Counter(file.suffix.lower() or "with none" for file in others).most_common()
    counts = [f"{count:,} {suffix}" for suffix, count in kinds[:5]] + ["…"] * (len(kinds) > 5)
    amount = "1 file" if len(others) == 1 else f"{len(others):,} files"
    return [f"ignored {amount} without an image suffix ({', '.join(counts)}), such as {others[0]}"]
