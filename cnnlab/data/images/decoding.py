"""From an image file to the picture that a viewer shows: upright, opaque and in 8 bits."""

from __future__ import annotations

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING

from cnnlab.data.images import depth, metadata
from cnnlab.data.images.listing import is_image
from cnnlab.support.errors import InputError, RunError

if TYPE_CHECKING:
    from PIL.Image import Image as Picture
    from PIL.ImageFile import ImageFile

MAX_PIXELS = 80_000_000  # decoding takes 4 bytes a pixel or more, however small the file is
MAX_JPEG_PIXELS = 210_000_000  # a JPEG can be decoded at a quarter of its width and height

ORIENTATION = 274  # EXIF's tag for which way is up
TURNS = {
    **{2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE"},
    **{6: "ROTATE_270", 7: "TRANSVERSE", 8: "ROTATE_90"},
}


class _TooLarge(Exception):
    pass


@contextmanager
def session() -> Iterator[None]:
    """Surrounds decoding. Pillow's warnings are about metadata, or sizes that are checked here."""
    with warnings.catch_warnings(), depth.more_tiffs():
        warnings.filterwarnings("ignore", module=r"PIL\.")
        yield


def decode(path: Path, mode: str, side: int, white_level: int | None) -> tuple[Picture, int | None]:
    """The picture, for scaling to at most `side` pixels a side, and its largest value if dim."""
    with _opened(path) as stream:
        picture, brightest = _despite_metadata(stream, side, white_level)
        if picture.mode == "LAB":  # Pillow cannot go straight from this to grey
            picture = picture.convert("RGB")
        return _on_white(picture).convert(mode), brightest


def as_stored(path: Path) -> Picture:
    """Upright, but with the file's own values and mode, as a mask must be."""
    from PIL import Image

    with _opened(path) as stream:
        (file := _open(stream)).load()
        turn = _turn(file, b"")
        return file.transpose(Image.Transpose[turn]) if turn else file


def upright_size(path: Path) -> tuple[int, int]:
    """The width and the height that a viewer shows."""
    with _opened(path) as stream:
        file = _open(stream)
        if file.format != "JPEG":  # others may have to be decoded to find their note, and follow it
            file.load()
        is_sideways = _turn(file, b"") in [TURNS[number] for number in (5, 6, 7, 8)]
        return (file.height, file.width) if is_sideways else file.size


@contextmanager
def _opened(path: Path) -> Iterator[IO[bytes]]:
    """Explains whatever goes wrong while the file is read."""
    from PIL import Image, UnidentifiedImageError

    try:
        if is_image(path) and path.exists() and not (path.is_file() or path.is_dir()):
            raise ValueError("it is a pipe or a device, not a file")  # which could wait for ever
        with path.open("rb") as stream:
            yield stream
        return
    except MemoryError as error:
        raise RunError(
            f"Out of memory while decoding {path}.\nClose other programs, scale the image down, or "
            "decode fewer at once with CNNLAB_THREADS=1."
        ) from error
    except (_TooLarge, Image.DecompressionBombError):
        limits = f"{MAX_PIXELS:,} pixels, or {MAX_JPEG_PIXELS:,} in a JPEG"
        problem = f"it has more than {limits}. Scale it down"
    except UnidentifiedImageError:
        cause = "empty" if path.stat().st_size == 0 else "not an image in a known format"
        problem = f"it is {cause}. Replace or remove it"
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        problem = str(error.strerror)
    except Exception as error:  # each of Pillow's decoders fails in its own way
        problem = f"{error or type(error).__name__}. Replace or remove it"
    raise InputError(f"Cannot read the image {path}: {problem}.")


def _despite_metadata(
    stream: IO[bytes], side: int, white_level: int | None
) -> tuple[Picture, int | None]:
    """Pillow gives up on a good picture beside a damaged note, or a very long one."""
    stream = stream if stream.seekable() else io.BytesIO(stream.read())
    try:
        return _read(stream, side, white_level)
    except (OSError, ValueError, SyntaxError):
        bare = metadata.removed(stream)
        if bare is None:
            raise
    return _read(io.BytesIO(bare.content), side, white_level, bare.exif)


def _read(
    stream: IO[bytes], side: int, white_level: int | None, exif: bytes = b""
) -> tuple[Picture, int | None]:
    from PIL import Image

    file = _open(stream)
    # A large JPEG can be decoded at a fraction of its size, in a fraction of the time and memory.
    least = min(file.size) // 4 if file.width * file.height > MAX_PIXELS else 4 * side
    file.draft(None, (min(least, 4 * side),) * 2)
    picture, brightest = depth.to_8_bits(file, white_level, lambda: _open(stream))
    # Cameras store the pixels as the sensor lay, with a note of which way is up. Pillow has
    # already followed a TIFF's note while loading it, and removed it.
    turn = _turn(file, exif)
    return picture.transpose(Image.Transpose[turn]) if turn else picture, brightest


def _open(stream: IO[bytes]) -> ImageFile:
    """Reads only the header."""
    from PIL import Image, JpegImagePlugin

    stream.seek(0)
    is_jpeg = stream.read(3) == metadata.JPEG
    stream.seek(0)
    # Image.open would hold a JPEG to Pillow's own limit, which is below a phone's 200 megapixels.
    file = JpegImagePlugin.JpegImageFile(stream) if is_jpeg else Image.open(stream)
    if file.width * file.height > (MAX_JPEG_PIXELS if is_jpeg else MAX_PIXELS):
        raise _TooLarge
    return file


def _turn(file: ImageFile, exif: bytes) -> str | None:
    if exif:
        file.info["exif"] = exif
    try:
        return TURNS.get(file.getexif().get(ORIENTATION, 1))
    except Exception:  # a viewer, too, shows the picture as it lies if it cannot read the note
        return None


def _on_white(picture: Picture) -> Picture:
    """Merely dropping the transparency would reveal whatever colour lies under it, often black."""
    from PIL import Image

    if not picture.has_transparency_data:
        return picture
    white = Image.new("RGBA", picture.size, "white")
    return Image.alpha_composite(white, picture.convert("RGBA"))
