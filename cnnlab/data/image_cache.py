"""A folder's images, decoded once into a file that later runs map into memory.

Decoding a photo can take longer than training on it. And the operating system reads a mapped file
only where it is touched, and forgets those parts when it needs the room, so the set need not fit.

The file holds the pixels (N, H, W, C), then an index as JSON, then the length of that index.
The index comes last so that a file that has been cut short has none.
"""

import hashlib
import json
import math
import os
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
from tqdm import tqdm

from cnnlab.data import download, images
from cnnlab.support import machine
from cnnlab.support.errors import InputError, RunError

LENGTH_BYTES = 8
IMAGES_PER_THREAD = 16  # decoded before any is written, which bounds the memory that they take
ABANDONED_SECONDS = 600  # a draft that nobody has written to for this long is a killed run's

ImageShape = tuple[int, int, int]


@dataclass
class Index:
    decoder: str
    shape: list[int]
    stamps: list[str]  # for each row, its file's name, size and time of change
    unreadable: list[int]  # the rows that are blank


def load(folder: Path, files: list[Path], shape: ImageShape) -> tuple[np.ndarray, dict[int, str]]:
    """Read-only pixels (N, H, W, C) with a row for each file, and why any rows are blank."""
    cache, stamps = _place(folder), [_stamp(file, folder) for file in files]
    # A new cache is checked like an old one, since another run may have replaced it already.
    while (found := _read_if_current(cache, files, stamps, shape)) is None:
        with _draft_of(cache) as draft:
            _write(draft, cache, files, stamps, shape)
    return found


def _place(folder: Path) -> Path:
    """One file for each folder, so that a new cache replaces the stale one."""
    folder, data_folder = folder.resolve(), download.data_folder()
    if data_folder.resolve().is_relative_to(folder):
        raise InputError(
            f"The data folder {data_folder} lies within {folder}, among the images.\n"
            "Choose another for their decoded copy, with --data-dir or CNNLAB_DATA."
        )
    digest = hashlib.sha256(os.fsencode(folder)).hexdigest()
    return data_folder / "decoded" / f"{folder.name[:40]}-{digest[:16]}.pixels"


def _stamp(file: Path, folder: Path) -> str:
    name = "/".join(file.parts[len(folder.parts) :])
    try:
        status = file.stat()
    except OSError:  # a broken link, say, which the decoder will report
        return name
    return f"{name} {status.st_size} {status.st_mtime_ns}"


# ---- Reading ----


def _read_if_current(
    cache: Path, files: list[Path], stamps: list[str], shape: ImageShape
) -> tuple[np.ndarray, dict[int, str]] | None:
    pixels, index = _read(cache, shape)
    if index.stamps != stamps:
        return None
    problems = {}
    for row in index.unreadable:  # tried again, as mending a file's permissions keeps its stamp
        result = _decode(files[row], shape)
        if not isinstance(result, str):
            return None
        problems[row] = result
    return pixels, problems


def _read(cache: Path, shape: ImageShape) -> tuple[np.ndarray, Index]:
    """One that is missing, damaged, or from another size or decoder counts as empty."""
    decoder = images.decoder_version()
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError, ValueError, TypeError):
        content = np.asarray(np.memmap(cache, np.uint8, "r"))
        length = int.from_bytes(content[-LENGTH_BYTES:].tobytes(), "little")
        pixel_bytes = len(content) - LENGTH_BYTES - length
        if pixel_bytes > 0 and pixel_bytes % math.prod(shape) == 0:
            index = Index(**json.loads(content[pixel_bytes:-LENGTH_BYTES].tobytes()))
            if (index.decoder, index.shape) == (decoder, list(shape)):
                return content[:pixel_bytes].reshape(len(index.stamps), *shape), index
    return np.empty((0, *shape), np.uint8), Index(decoder, list(shape), [], [])


# ---- Writing ----


def _write(
    draft: BinaryIO, cache: Path, files: list[Path], stamps: list[str], shape: ImageShape
) -> None:
    """With plain writes: on a full disk they raise an error, where writing to a map would crash."""
    unreadable = []
    for row, image in enumerate(_reuse_or_decode(cache, files, stamps, shape)):
        if isinstance(image, str):
            unreadable.append(row)
            image = np.zeros(shape, np.uint8)
        draft.write(image.tobytes())
    index = Index(images.decoder_version(), list(shape), stamps, unreadable)
    text = json.dumps(vars(index)).encode()
    draft.write(text + len(text).to_bytes(LENGTH_BYTES, "little"))


def _reuse_or_decode(
    cache: Path, files: list[Path], stamps: list[str], shape: ImageShape
) -> Iterator[np.ndarray | str]:
    """Each file's pixels in turn, or why it has none."""
    old_pixels, old = _read(cache, shape)
    old_rows = {stamp: row for row, stamp in enumerate(old.stamps)}
    for row in old.unreadable:
        del old_rows[old.stamps[row]]

    def fetch(file: Path, stamp: str) -> np.ndarray | str:
        return old_pixels[old_rows[stamp]] if stamp in old_rows else _decode(file, shape)

    threads = machine.thread_count()  # Pillow lets other threads run while it decodes
    at_once = threads * IMAGES_PER_THREAD
    bar = tqdm(desc="decoding", total=len(files), unit=" images", leave=False, disable=None)
    with bar, ThreadPoolExecutor(threads) as pool:
        for start in range(0, len(files), at_once):
            some = slice(start, start + at_once)
            yield from pool.map(fetch, files[some], stamps[some])
            bar.update(len(files[some]))


def _decode(file: Path, shape: ImageShape) -> np.ndarray | str:
    try:
        return images.read_image(file, shape)
    except InputError as error:
        return str(error)


@contextmanager
def _draft_of(cache: Path) -> Iterator[BinaryIO]:
    """A file of this run's own, which takes the cache's name only once it is whole."""
    download.make_writable_folder(cache.parent, "keep decoded images in")
    _remove_abandoned_drafts(cache.parent)
    draft = cache.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(cache)
    except OSError as error:
        raise RunError(
            f"Cannot write the decoded images to {cache}: {error.strerror}.\n"
            "Make room there, or choose another data folder with --data-dir or CNNLAB_DATA."
        ) from error
    finally:
        draft.unlink(missing_ok=True)


def _remove_abandoned_drafts(folder: Path) -> None:
    for draft in folder.glob("*.partial"):
        with suppress(FileNotFoundError, PermissionError):  # just finished, or another user's
            if time.time() - draft.stat().st_mtime > ABANDONED_SECONDS:
                draft.unlink()
