"""The idx format of MNIST: a header that gives an array's shape, then its bytes, row by row."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np

from cnnlab.data.sources import archives

UNSIGNED_BYTES = 8  # the header's code for the type of the values


def read(file: Path, shape: tuple[int, ...]) -> np.ndarray:
    """The uint8 array in a file, gzipped or not. Raises ValueError unless it has that shape."""
    header = struct.pack(f">HBB{len(shape)}I", 0, UNSIGNED_BYTES, len(shape), *shape)
    expected = len(header) + math.prod(shape)
    # One byte more shows a file that is too long, and makes gzip compare its checksum.
    content = _first_bytes(file, expected + 1)
    if not content.startswith(header):
        raise ValueError(f"its header does not announce {'×'.join(map(str, shape))} bytes")
    if len(content) > expected:
        raise ValueError(f"it holds more than {expected:,} bytes")
    if len(content) < expected:
        raise ValueError(f"it holds {len(content):,} bytes instead of {expected:,}")
    return np.frombuffer(content, np.uint8, offset=len(header)).reshape(shape)


def _first_bytes(file: Path, count: int) -> bytes:
    """No more than `count`, since a small gzip file can unpack to any size."""
    try:
        with archives.unpacked(file) as stream:
            return stream.read(count)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(str(error)) from error
