"""A PNG or JPEG file without its notes: text, colour profiles and thumbnails."""

from typing import IO, NamedTuple

PNG = b"\x89PNG\r\n\x1a\n"
JPEG = b"\xff\xd8\xff"
PNG_PICTURE = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")
# JPEG's notes are comments and APP0 to APP15, but for APP14, which says how colours are stored.
JPEG_NOTES = {0xFE, *range(0xE0, 0xF0)} - {0xEE}
START_OF_SCAN = 0xDA


class Bare(NamedTuple):
    content: bytes
    exif: bytes  # kept apart, as it says which way is up


def removed(stream: IO[bytes]) -> Bare | None:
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
