"""A folder's images, decoded once into a file that later runs map into memory.

Decoding a photo can take longer than training on it. And the operating system reads a mapped file
only where it is touched, and forgets those parts when it needs the room, so the set need not fit.

The file holds the pixels (N, H, W, C), then an index as JSON, then the length of that index.
The index comes last so that a file that has been cut short has none.
"""

import hashlib
import json
import os
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from tqdm import tqdm

from cnnlab.backends.types import Shape
from cnnlab.data import download
from cnnlab.data.dataset import Rows
from cnnlab.data.images import decoding, reading
from cnnlab.data.images.reading import Facts, Fitting
from cnnlab.support import machine
from cnnlab.support.errors import InputError, RunError, data_folder_setting

LENGTH_BYTES = 8
IMAGES_PER_THREAD = 16  # decoded before any is written, which bounds the memory that they take
ABANDONED_SECONDS = 600  # a draft that nobody has written to for this long is a killed run's


class Decoded(NamedTuple):
    x: np.ndarray  # read-only pixels (N, H, W, C) on disk, with a row for each file
    facts: dict[int, Facts]  # by row, of the files that could be read
    problems: dict[int, str]  # why the other rows are blank
    fitting: Fitting


def load(folder: Path, files: list[Path], shape: Shape, fitting: Fitting) -> Decoded:
    """The images of a folder, or of a table with that path."""
    reading.check_decodable(files, shape)
    cache = _Cache(folder, files, shape, fitting)
    with decoding.session():
        # A new cache is checked like an old one, since another run may have replaced it already.
        while True:
            found = cache.read_if_current()
            if found:
                return found
            with _draft_of(cache.path) as draft:
                cache.write(draft)


def last_suited(folder: Path) -> Fitting:
    """What suited the images when they were last decoded. It most likely still does."""
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        _, index = _parts(_place(folder))
        return reading.suited([Facts(*one) for one in index["facts"] if one])
    return Fitting()


def _parts(cache: Path) -> tuple[np.ndarray, Any]:
    """The pixels' bytes, and the index."""
    content = _mapped(cache)
    end = -LENGTH_BYTES - int.from_bytes(content[-LENGTH_BYTES:].tobytes(), "little")
    pixels = content[:end]
    return pixels, json.loads(content[end:-LENGTH_BYTES].tobytes()) if len(pixels) else {}


class _Cache:
    def __init__(self, folder: Path, files: list[Path], shape: Shape, fitting: Fitting) -> None:
        self.path = _place(folder)
        self.files = files
        self.shape = shape
        self.fitting = fitting
        self.stamps = [_stamp(file, folder) for file in files]
        self.header = {"decoder": reading.decoder_version(fitting), "shape": list(shape)}

    def read_if_current(self) -> Decoded | None:
        pixels, stamps, facts = self._read()
        if stamps != self.stamps:
            return None
        problems = {}
        for row in range(len(stamps)):
            if row not in facts:  # it may have been mended, and kept its stamp
                try:
                    reading.read(self.files[row], self.shape, self.fitting)
                    return None
                except InputError as error:
                    problems[row] = str(error)
        digests = np.zeros(len(pixels), np.uint64)
        digests[list(facts)] = np.array([one.digest for one in facts.values()], np.uint64)
        x = Rows(pixels, np.arange(len(pixels)), self.files, digests)
        return Decoded(x.as_array(), facts, problems, self.fitting)

    def _read(self) -> tuple[np.ndarray, list[str], dict[int, Facts]]:
        """One that is missing, damaged, or from another size or decoder counts as empty."""
        with suppress(ValueError, TypeError, KeyError, RecursionError):
            pixels, index = _parts(self.path)
            pixels = pixels.reshape(-1, *self.shape)
            is_whole = len(pixels) == len(index["stamps"]) == len(index["facts"])
            if is_whole and index | self.header == index:
                facts = {row: Facts(*one) for row, one in enumerate(index["facts"]) if one}
                return pixels, index["stamps"], facts
        return np.empty(0), [], {}

    def write(self, draft: BinaryIO) -> None:
        """With plain writes: on a full disk they raise an error, where a map would crash."""
        every_fact = []
        for pixels, facts in self._reuse_or_decode():
            draft.write(pixels.tobytes())
            every_fact.append(facts)
        index = json.dumps(self.header | {"stamps": self.stamps, "facts": every_fact}).encode()
        draft.write(index + len(index).to_bytes(LENGTH_BYTES, "little"))

    def _reuse_or_decode(self) -> Iterator[tuple[np.ndarray, Facts | None]]:
        """Each file's pixels in turn. An unreadable one's are blank, and have no facts."""
        pixels, stamps, facts = self._read()
        old = {stamps[row]: (pixels[row], facts[row]) for row in facts}

        def fetch(file: Path, stamp: str) -> tuple[np.ndarray, Facts | None]:
            try:
                return old.get(stamp) or reading.read(file, self.shape, self.fitting)
            except InputError:
                return np.zeros(self.shape, np.uint8), None

        threads = machine.thread_count()  # Pillow lets other threads run while it decodes
        at_once = threads * IMAGES_PER_THREAD
        bar = tqdm(
            desc="decoding", total=len(self.files), unit=" images", leave=False, disable=None
        )
        with bar, ThreadPoolExecutor(threads) as pool:
            for start in range(0, len(self.files), at_once):
                some = slice(start, start + at_once)
                yield from pool.map(fetch, self.files[some], self.stamps[some])
                bar.update(len(self.files[some]))


def _place(folder: Path) -> Path:
    """One file for each folder, so that a new cache replaces the stale one."""
    folder = folder.resolve()
    data_folder = download.data_folder()
    if data_folder.resolve().is_relative_to(folder):
        raise InputError(
            f"The data folder {data_folder} lies within {folder}, among the images.\n"
            f"Choose another for their decoded copy, with {data_folder_setting()}."
        )
    digest = hashlib.sha256(os.fsencode(folder)).hexdigest()
    return data_folder / "decoded" / f"{folder.name[:40]}-{digest[:16]}.pixels"


def _stamp(file: Path, folder: Path) -> str:
    """Size and time are not enough: an archive gives many files the same, and copying keeps them.

    But no program can set a file's number, or the time at which the system last changed it.
    """
    depth = len(folder.parts)
    is_inside = file.parts[:depth] == folder.parts  # not so for a table's
    name = "/".join(file.parts[depth:] if is_inside else file.parts)
    try:
        status = file.stat()
    except OSError:  # a broken link, say, which the decoder will report
        return name
    return f"{name} {status.st_size} {status.st_mtime_ns} {status.st_ino} {status.st_ctime_ns}"


def _mapped(cache: Path) -> np.ndarray:
    try:
        return np.asarray(np.memmap(cache, np.uint8, "r"))
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return np.empty(0, np.uint8)
    except OSError as error:
        raise RunError(
            f"Cannot map the decoded images in {cache} into memory: {error.strerror}.\n"
            f"Choose a data folder on a local disk with {data_folder_setting()}, or raise the "
            "limit on virtual memory."
        ) from error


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
            f"Make room there, or choose another data folder with {data_folder_setting()}."
        ) from error
    finally:
        draft.unlink(missing_ok=True)


def _remove_abandoned_drafts(folder: Path) -> None:
    for draft in folder.glob("*.partial"):
        with suppress(FileNotFoundError, PermissionError):  # just finished, or another user's
            if time.time() - draft.stat().st_mtime > ABANDONED_SECONDS:
                draft.unlink()
