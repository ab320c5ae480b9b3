"""From an image file to the picture that a viewer shows: upright, opaque and in 8 bits."""

from __future__ import annotations

import io
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import numpy as np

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
    with warnings.catch_warnings(), _more_tiffs():
        warnings.filterwarnings("ignore", module=r"PIL\.")
        yield


def decode(
    path: Path, mode: str, side: int | None, white_level: int | None
) -> tuple[Picture, int | None]:
    """The picture, for scaling to at most `side` pixels a side, and its largest value if dim.

    With no `side`, it has its own size. Otherwise a large JPEG is decoded at a reduced scale, so a
    phone's 200 megapixels need under 500 MB. A progressive JPEG still takes 3 to 6 bytes for each
    of its pixels, and other formats up to 16.
    """
    with _opened(path) as stream:
        picture, brightest = _despite_metadata(stream, side, white_level)
        if picture.mode == "LAB":  # Pillow cannot go straight from this to grey
            picture = picture.convert("RGB")
        picture = _on_white(picture)  # which frees the other
        return _in_mode(picture, mode), brightest


def as_stored(path: Path) -> tuple[Picture, str | None]:
    """With the file's own values and mode, as a mask must be, and the turn that it asks for."""
    from PIL import Image

    with _opened(path) as stream:
        file = _open(stream)
        if file.format == "TIFF" and getattr(file, "n_frames", 1) > 1:
            second = _open(stream)
            second.seek(1)
            if second.size == file.size:  # a smaller page is a preview
                raise InputError(f"{path} has several pages. Save each mask as one picture.")
        is_deep = DEEP_COLOUR.fullmatch(_stored_as(file))
        file.load()
        if is_deep and file.mode == "RGB" and not file.getbbox():  # small numbers have no high byte
            return Image.fromarray(_low_bytes(_open(stream))), _turn(file, b"")
        return file, _turn(file, b"")


def orientation(path: Path) -> tuple[tuple[int, int], str | None]:
    """The width and the height as they are stored, and the turn that sets the picture upright."""
    with _opened(path) as stream:
        file = _open(stream)
        if file.format != "JPEG":  # others may have to be decoded to find their note, and follow it
            file.load()
        return file.size, _turn(file, b"")


def upright_size(path: Path) -> tuple[int, int]:
    """The width and the height that a viewer shows."""
    return turned_size(*orientation(path))


def turned_size(size: tuple[int, int], turn: str | None) -> tuple[int, int]:
    return size[::-1] if turn in [TURNS[number] for number in (5, 6, 7, 8)] else size


def turned(picture: Picture, turn: str | None) -> Picture:
    from PIL import Image

    return picture.transpose(Image.Transpose[turn]) if turn else picture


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
    except InputError:
        raise
    except MemoryError as error:
        raise RunError(
            f"Out of memory while decoding {path}.\nClose other programs, scale the image down, or "
            "decode fewer at once with CNNLAB_THREADS=1."
        ) from error
    except (_TooLarge, Image.DecompressionBombError):
        limits = f"{MAX_PIXELS:,} pixels, or {MAX_JPEG_PIXELS:,} in a JPEG that is scaled down"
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
    stream: IO[bytes], side: int | None, white_level: int | None
) -> tuple[Picture, int | None]:
    """Pillow gives up on a good picture beside a damaged note, or a very long one."""
    stream = stream if stream.seekable() else io.BytesIO(stream.read())
    try:
        return _read(stream, side, white_level)
    except (OSError, ValueError, SyntaxError):
        bare = _without_metadata(stream)
        if bare is None:
            raise
    return _read(io.BytesIO(bare.content), side, white_level, bare.exif)


def _read(
    stream: IO[bytes], side: int | None, white_level: int | None, exif: bytes = b""
) -> tuple[Picture, int | None]:
    file = _open(stream)
    # A large JPEG can be decoded at a fraction of its size, in a fraction of the time and memory.
    is_large = file.width * file.height > MAX_PIXELS
    if side is not None:
        least = min(file.size) // 4 if is_large else 4 * side
        file.draft(None, (min(least, 4 * side),) * 2)
    elif is_large:
        raise _TooLarge
    picture, brightest = _to_8_bits(file, white_level, lambda: _open(stream))
    # Cameras store the pixels as the sensor lay, with a note of which way is up. Pillow has
    # already followed a TIFF's note while loading it, and removed it.
    return turned(picture, _turn(file, exif)), brightest


def _open(stream: IO[bytes]) -> ImageFile:
    """Reads only the header."""
    from PIL import Image, JpegImagePlugin

    stream.seek(0)
    is_jpeg = stream.read(3) == JPEG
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
    return Image.alpha_composite(white, _in_mode(picture, "RGBA"))


def _in_mode(picture: Picture, mode: str) -> Picture:
    """Pillow would copy one that has it already, and it may take hundreds of megabytes."""
    return picture if picture.mode == mode else picture.convert(mode)


# ---- Bringing pixels of more than 8 bits down to 8, as the file declares them ----
#
# Pillow's own conversion would clip 16-bit greys at 255, and leave an almost white picture.


if TYPE_CHECKING:
    from PIL.Image import Image as Picture
    from PIL.ImageFile import ImageFile

FULL = 65535
DIM = 1 / 8  # of white. Data of 12 bits in a 16-bit file reach 1/16.
BITS_PER_SAMPLE = 258  # a tag of TIFF's
PHOTOMETRIC = 262  # another, which may have this value:
WHITE_IS_ZERO = 0
DEEP_COLOUR = re.compile(r"(RGB[AX]?|LA);16([BLN])")  # Pillow's names for such data


@contextmanager
def _more_tiffs() -> Iterator[None]:
    """Lets Pillow open deep greys in each byte order, whichever end is white."""
    from PIL.TiffImagePlugin import II, MM, OPEN_INFO

    kinds = {(II, 12): ("I;16", "I;12"), (MM, 12): ("I;16", "I;12"), (MM, 16): ("I;16B", "I;16B")}
    wanted: dict[Any, tuple[str, str]] = {
        (order, photometric, (1,), 1, (bits,), ()): modes
        for (order, bits), modes in kinds.items()
        for photometric in (0, 1)
    }
    added = {key: wanted[key] for key in wanted.keys() - OPEN_INFO.keys()}
    OPEN_INFO.update(added)
    try:
        yield
    finally:
        for key in added:
            OPEN_INFO.pop(key, None)


def _to_8_bits(
    file: ImageFile, white_level: int | None, reopen: Callable[[], ImageFile]
) -> tuple[Picture, int | None]:
    """Loads the file. Gives its picture and, if it is deep and dim, its largest value."""
    # Loading forgets how the file stores its pixels.
    stored = _stored_as(file)
    maxval = _netpbm_maxval(file)
    file.load()
    if file.mode.startswith(("I", "F")):
        return _greys(file, white_level, maxval)
    if maxval > 255 and white_level:
        raise ValueError("data.white_level cannot be applied to a colour PPM. Save it as PNG")
    if not DEEP_COLOUR.fullmatch(stored):
        return file, None
    return _colours(file, white_level, reopen)


def _greys(file: ImageFile, white_level: int | None, maxval: int) -> tuple[Picture, int | None]:
    from PIL import Image

    values = np.asarray(file)
    tags = getattr(file, "tag_v2", {})
    if file.mode == "F" or values.min() < 0 or values.max() > FULL:
        raise ValueError("its pixels are neither 8-bit nor 16-bit values")
    full = 4095 if tags.get(BITS_PER_SAMPLE) == (12,) else FULL
    stretch = FULL / maxval if maxval and white_level else 1  # Pillow has stretched a PGM's values
    greys = _scaled(values, (white_level or full) * stretch)
    if tags.get(PHOTOMETRIC) == WHITE_IS_ZERO:
        greys = 255 - greys
    if "transparency" in file.info:
        greys[values == file.info["transparency"]] = 255
    largest = int(values.max())
    is_dim = largest < DIM * full
    return Image.fromarray(greys), round(largest * (maxval or FULL) / FULL) if is_dim else None


def _colours(
    file: ImageFile, white_level: int | None, reopen: Callable[[], ImageFile]
) -> tuple[Picture, int | None]:
    """Pillow keeps only the high byte of a 16-bit colour, which is all that is usually needed."""
    from PIL import Image

    pixels = np.array(file)
    values = pixels[..., :3].astype(np.uint16) << 8
    if white_level:
        values |= _low_bytes(reopen())[..., :3]
        pixels[..., :3] = _scaled(values, white_level)
    largest = int(values.max()) | 255  # the same with the low bytes as without
    picture = Image.fromarray(pixels) if white_level else file
    return picture, largest if largest < DIM * FULL else None


def _low_bytes(file: ImageFile) -> np.ndarray:
    """Told that the bytes lie in the other order, Pillow keeps the other one."""
    channels, order = _stored_as(file).split(";16")
    if channels == "LA":
        raise ValueError("data.white_level cannot be applied to greys with transparency")
    swapped = f"{channels};16{'L' if order == 'B' or order + sys.byteorder == 'Nbig' else 'B'}"
    file.tile = [_with_arguments(tile, (swapped, *_arguments(tile)[1:])) for tile in file.tile]
    return np.asarray(file)


def _scaled(values: np.ndarray, white: float) -> np.ndarray:
    return np.rint(values / np.float32(white / 255)).clip(0, 255).astype(np.uint8)


# Pillow describes each stretch of a file as a tile: (decoder, box, offset, arguments).


def _arguments(tile: Any) -> tuple[Any, ...]:
    return tile[3] if isinstance(tile[3], tuple) else (tile[3],)


def _with_arguments(tile: Any, arguments: tuple[Any, ...]) -> Any:
    return tile._replace(args=arguments) if hasattr(tile, "_replace") else (*tile[:3], arguments)


def _stored_as(file: ImageFile) -> str:
    return str(_arguments(file.tile[0])[0]) if file.tile and _arguments(file.tile[0]) else ""


def _netpbm_maxval(file: ImageFile) -> int:
    """The white that a PGM or PPM declares, or 0 if it is the largest value of its type."""
    declares = file.tile and file.tile[0][0].startswith("ppm") and file.mode != "1"
    return int(_arguments(file.tile[0])[-1]) if declares else 0


# ---- A PNG or JPEG file without its notes: text, colour profiles and thumbnails ----


PNG = b"\x89PNG\r\n\x1a\n"
JPEG = b"\xff\xd8\xff"
PNG_PICTURE = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")
# JPEG's notes are comments and APP0 to APP15, but for APP14, which says how colours are stored.
JPEG_NOTES = {0xFE, *range(0xE0, 0xF0)} - {0xEE}
START_OF_SCAN = 0xDA


class Bare(NamedTuple):
    content: bytes
    exif: bytes  # kept apart, as it says which way is up


def _without_metadata(stream: IO[bytes]) -> Bare | None:
    """None for a file of another format, or with nothing to remove."""
    stream.seek(0)
    start = stream.read(len(PNG))
    if not start.startswith((PNG, JPEG)):
        return None
    content = start + stream.read()
    bare = _of_png(content) if start == PNG else _of_jpeg(content)
    return bare if len(bare.content) < len(content) else None


def _of_png(content: bytes) -> Bare:
    """Each chunk is 4 bytes of length, 4 of name, its data and 4 of checksum."""
    kept = [PNG]
    exif = b""
    at = len(PNG)
    while at < len(content):
        end = at + 12 + int.from_bytes(content[at : at + 4], "big")
        name = content[at + 4 : at + 8]
        if name in PNG_PICTURE:
            kept.append(content[at:end])
        elif name == b"eXIf":
            exif = content[at + 8 : end - 4]
        at = end if name.isalpha() else len(content)
    return Bare(b"".join(kept), exif)


def _of_jpeg(content: bytes) -> Bare:
    """Each segment before the pixels is 0xFF, a marker, 2 bytes of length and its data."""
    kept = [content[:2]]
    exif = b""
    at = 2
    while at + 1 < len(content) and content[at] == 0xFF and content[at + 1] != START_OF_SCAN:
        end = at + 2 + int.from_bytes(content[at + 2 : at + 4], "big")
        if content[at + 1] not in JPEG_NOTES:
            kept.append(content[at:end])
        elif content.startswith(b"Exif\0\0", at + 4):
            exif = content[at + 4 : end]
        at = end
    return Bare(b"".join([*kept, content[at:]]), exif)
