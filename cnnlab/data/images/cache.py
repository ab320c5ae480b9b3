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
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from tqdm import tqdm

from cnnlab.data import download
from cnnlab.data.dataset import Dataset, Rows, Split, notes_on_copies
from cnnlab.data.images import decoding, reading
from cnnlab.data.images.reading import Facts, Fitting, ImageShape
from cnnlab.support import machine
from cnnlab.support.errors import InputError, RunError, data_folder_setting

LENGTH_BYTES = 8
IMAGES_PER_THREAD = 16  # decoded before any is written, which bounds the memory that they take
ABANDONED_SECONDS = 600  # a draft that nobody has written to for this long is a killed run's


@dataclass
class Index:
    decoder: str
    shape: list[int]
    stamps: list[str] = field(default_factory=list)  # for each row, what tells its file's state
    facts: list[Facts | None] = field(default_factory=list)  # None where a row is blank


@dataclass(frozen=True)
class Wanted:
    files: list[Path]
    stamps: list[str]
    shape: ImageShape
    fitting: Fitting

    def index(self) -> Index:
        """That of an empty cache."""
        return Index(reading.decoder_version(self.fitting), list(self.shape))

    def decode(self, row: int) -> tuple[np.ndarray, Facts] | str:
        """A file's pixels, or why it has none."""
        try:
            return reading.read(self.files[row], self.shape, self.fitting)
        except InputError as error:
            return str(error)


def load(
    folder: Path, files: list[Path], shape: ImageShape, fitting: Fitting = reading.USUAL
) -> tuple[np.ndarray, list[Facts | str]]:
    """Read-only pixels (N, H, W, C) with a row for each file, and its facts or why it is blank."""
    cache = _place(folder)
    wanted = Wanted(files, [_stamp(file, folder) for file in files], shape, fitting)
    with decoding.session():
        # A new cache is checked like an old one, since another run may have replaced it already.
        while (found := _read_if_current(cache, wanted)) is None:
            with _draft_of(cache) as draft:
                _write(draft, cache, wanted)
    return found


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
    is_inside = file.parts[: len(folder.parts)] == folder.parts  # not so for a table's
    name = "/".join(file.parts[len(folder.parts) * is_inside :])
    try:
        status = file.stat()
    except OSError:  # a broken link, say, which the decoder will report
        return name
    return f"{name} {status.st_size} {status.st_mtime_ns} {status.st_ino} {status.st_ctime_ns}"


# ---- Reading ----


def _read_if_current(cache: Path, wanted: Wanted) -> tuple[np.ndarray, list[Facts | str]] | None:
    pixels, index = _read(cache, wanted)
    if index.stamps != wanted.stamps:
        return None
    found: list[Facts | str] = []
    for row, facts in enumerate(index.facts):
        if facts is not None:
            found.append(facts)
        elif isinstance(problem := wanted.decode(row), str):  # it may be mended with the same stamp
            found.append(problem)
        else:
            return None
    return pixels, found


def _read(cache: Path, wanted: Wanted) -> tuple[np.ndarray, Index]:
    """One that is missing, damaged, or from another size or decoder counts as empty."""
    empty = wanted.index()
    shape = wanted.shape
    with suppress(ValueError, TypeError):
        content = _mapped(cache)
        length = int.from_bytes(content[-LENGTH_BYTES:].tobytes(), "little")
        pixel_bytes = len(content) - LENGTH_BYTES - length
        if pixel_bytes > 0 and pixel_bytes % math.prod(shape) == 0:
            index = Index(**json.loads(content[pixel_bytes:-LENGTH_BYTES].tobytes()))
            rows = zip(index.stamps, index.facts, strict=True)
            index.facts = [None if facts is None else Facts(*facts) for _, facts in rows]
            if (index.decoder, index.shape) == (empty.decoder, empty.shape):
                return content[:pixel_bytes].reshape(len(index.stamps), *shape), index
    return np.empty((0, *shape), np.uint8), empty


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


# ---- Writing ----


def _write(draft: BinaryIO, cache: Path, wanted: Wanted) -> None:
    """With plain writes: on a full disk they raise an error, where writing to a map would crash."""
    index = wanted.index()
    blank = (np.zeros(wanted.shape, np.uint8), None)
    for image in _reuse_or_decode(cache, wanted):
        pixels, facts = blank if isinstance(image, str) else image
        draft.write(pixels.tobytes())
        index.facts.append(facts)
    index.stamps = wanted.stamps
    text = json.dumps(vars(index)).encode()
    draft.write(text + len(text).to_bytes(LENGTH_BYTES, "little"))


def _reuse_or_decode(cache: Path, wanted: Wanted) -> Iterator[tuple[np.ndarray, Facts] | str]:
    """Each file's pixels in turn, or why it has none."""
    old_pixels, old = _read(cache, wanted)
    old_rows = {stamp: row for row, stamp in enumerate(old.stamps)}

    def fetch(row: int) -> tuple[np.ndarray, Facts] | str:
        was = old_rows.get(wanted.stamps[row])
        if was is not None and (facts := old.facts[was]):
            return old_pixels[was], facts
        return wanted.decode(row)

    threads = machine.thread_count()  # Pillow lets other threads run while it decodes
    at_once = threads * IMAGES_PER_THREAD
    rows = range(len(wanted.files))
    bar = tqdm(desc="decoding", total=len(rows), unit=" images", leave=False, disable=None)
    with bar, ThreadPoolExecutor(threads) as pool:
        for start in rows[::at_once]:
            yield from pool.map(fetch, some := rows[start : start + at_once])
            bar.update(len(some))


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


# ---- From decoded files to a data set ----


class Decoded(NamedTuple):
    source: Path  # the table or folder that lists the files
    files: list[Path]
    pixels: np.ndarray  # (N, H, W, C), on disk
    facts: list[Facts | str]  # or why the row is blank

    @classmethod
    def of(cls, source: Path, files: list[Path], shape: ImageShape, how: Fitting) -> "Decoded":
        reading.check_decodable(files, shape)
        return cls(source, files, *load(source, files, shape, how))

    def problems(self) -> list[str]:
        return [one for one in self.facts if isinstance(one, str)]

    def dataset(self, y: np.ndarray, splits: Sequence[str], testing: bool) -> Dataset:
        """Of the files that could be read. A split is train, val or test, or all are ""."""
        read = {row: one for row, one in enumerate(self.facts) if not isinstance(one, str)}
        rows: dict[str, list[int]] = {}
        for row in read:
            rows.setdefault(splits[row] or "train", []).append(row)
        first = "test" if testing and "train" not in rows else "train"
        if first not in rows:
            raise InputError(f"{self.source} has no {first} images that can be read.")
        whole = Split(Rows(self.pixels, np.arange(len(y)), self.files).as_array(), y)
        parts = {split: whole.take(np.array(some)) for split, some in rows.items()}
        digests = {split: [read[row].digest for row in some] for split, some in rows.items()}
        notes = reading.notes_on(list(read.values()))
        notes += notes_on_copies(digests.get("train", []), digests.get("val"), digests.get("test"))
        return Dataset(parts[first], parts.get("test"), parts.get("val"), None, notes, any(splits))
