"""A folder's images, decoded once into a file that later runs map into memory.

Decoding a photo can take longer than training on it. And the operating system reads a mapped file
only where it is touched, and forgets those parts when it needs the room, so the set need not fit.

The file holds an array of bytes for each image, then an index as JSON, then the length of that
index. The index comes last so that a file that has been cut short has none.
"""

import hashlib
import json
import os
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from tqdm import tqdm

from cnnlab.backends.types import Shape
from cnnlab.data import download
from cnnlab.data.dataset import Ragged, Rows
from cnnlab.data.images import decoding, reading
from cnnlab.data.images.reading import Facts, Fitting
from cnnlab.support import machine, notebook
from cnnlab.support.errors import InputError, RunError, data_folder_setting

LENGTH_BYTES = 8
BYTES_PER_THREAD = 1 << 22  # about as many are decoded before any is written
MOST_PER_THREAD = 16
ABANDONED_SECONDS = 600  # a draft that nobody has written to for this long is a killed run's


class Decoded(NamedTuple):
    x: np.ndarray  # read-only pixels (N, H, W, C) on disk, with a row for each file
    facts: dict[int, Facts]  # by row, of the files that could be read
    problems: dict[int, str]  # why the other rows are blank
    fitting: Fitting


class Recipe(NamedTuple):
    """What to keep of each of a folder's files."""

    kind: str  # the ending of the cache's name. A folder has one cache of each kind.
    version: str  # all that `read` depends on besides the files
    read: Callable[[int], tuple[np.ndarray, Any]]  # a row's uint8 array, and facts (not None)
    blank: Shape = (0,)  # of the zeros that stand for a file on which it raises an InputError


class Kept(NamedTuple):
    arrays: Ragged
    facts: dict[int, Any]  # by row, of the files that could be read
    problems: dict[int, str]


def load(folder: Path, files: list[Path], shape: Shape, fitting: Fitting) -> Decoded:
    """The images of a folder, or of a table with that path."""
    reading.check_decodable(files, shape)
    fitting = fitting.for_input(shape)
    version = f"{reading.decoder_version(fitting)}, {list(shape)}"
    recipe = Recipe(
        "pixels", version, lambda row: reading.read_for_set(files[row], shape, fitting), shape
    )
    kept = keep(folder, stamps_of(folder, files), recipe)
    facts = {row: Facts(*one) for row, one in kept.facts.items()}
    digests = np.zeros(len(files), np.uint64)
    digests[list(facts)] = np.array([one.digest for one in facts.values()], np.uint64)
    x = Rows(kept.arrays.stacked(shape), np.arange(len(files)), files, digests)
    if fitting.is_tiled:
        x.wholes = load_wholes(folder, x.take_rows(np.array(list(facts), int)), fitting)
    return Decoded(x.as_array(), facts, kept.problems, fitting)


def load_wholes(folder: Path, x: Rows, fitting: Fitting) -> Ragged:
    """For each file of those decoded images, what `reading.read_whole` gives."""
    shape = x.shape[1:]
    scale = shape[2:] if fitting.is_tiled else shape  # tiles of any size come from the same wholes

    def read(row: int) -> tuple[np.ndarray, bool]:
        return reading.read_whole(x.files[row], shape, fitting), True

    version = f"{reading.decoder_version(replace(fitting, first=None))}, {list(scale)}"
    kept = keep(folder, stamps_of(folder, x.files), Recipe("wholes", version, read))
    for row in kept.problems.keys() & set(x.rows.tolist()):  # it has changed since x was decoded
        raise InputError(kept.problems[row])
    return kept.arrays


def stamps_of(folder: Path, *lists: Sequence[Path]) -> list[str]:
    """Stamp n changes whenever the nth file of any of those lists does."""
    return ["\n".join(_stamp(file, folder) for file in row) for row in zip(*lists, strict=True)]


def keep(folder: Path, stamps: list[str], recipe: Recipe) -> Kept:
    """A row is read again whenever its stamp has changed."""
    cache = _Cache(_place(folder, recipe.kind), stamps, recipe)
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
        _, index = _parts(_place(folder, "pixels"))
        return reading.suited([Facts(*one) for one in index["facts"] if one])
    return Fitting()


def _parts(cache: Path) -> tuple[np.ndarray, Any]:
    """The pixels' bytes, and the index."""
    content = _mapped(cache)
    end = -LENGTH_BYTES - int.from_bytes(content[-LENGTH_BYTES:].tobytes(), "little")
    pixels = content[:end]
    return pixels, json.loads(content[end:-LENGTH_BYTES].tobytes()) if -end <= len(content) else {}


class _Cache:
    def __init__(self, path: Path, stamps: list[str], recipe: Recipe) -> None:
        self.path = path
        self.stamps = stamps
        self.recipe = recipe

    def read_if_current(self) -> Kept | None:
        arrays, stamps, facts = self._read()
        if stamps != self.stamps:
            return None
        problems = {}
        for row in range(len(stamps)):
            if row not in facts:  # it may have been mended, and kept its stamp
                try:
                    self.recipe.read(row)
                    return None
                except InputError as error:
                    problems[row] = str(error)
        return Kept(arrays, facts, problems)

    def _read(self) -> tuple[Ragged, list[str], dict[int, Any]]:
        """One that is missing, damaged, or from another size or decoder counts as empty."""
        with suppress(ValueError, TypeError, KeyError, RecursionError):
            content, index = _parts(self.path)
            arrays = Ragged(content, index["shapes"])
            is_whole = len(arrays) == len(index["stamps"]) == len(index["facts"])
            if is_whole and index["version"] == self.recipe.version:
                facts = {row: one for row, one in enumerate(index["facts"]) if one is not None}
                return arrays, index["stamps"], facts
        return Ragged(np.empty(0, np.uint8), []), [], {}

    def write(self, draft: BinaryIO) -> None:
        """With plain writes: on a full disk they raise an error, where a map would crash."""
        shapes = []
        every_fact = []
        for array, facts in self._reuse_or_decode():
            draft.write(np.ascontiguousarray(array).ravel().data)
            shapes.append(array.shape)
            every_fact.append(facts)
        lists = {"stamps": self.stamps, "shapes": shapes, "facts": every_fact}
        index = json.dumps({"version": self.recipe.version, **lists}).encode()
        draft.write(index + len(index).to_bytes(LENGTH_BYTES, "little"))

    def _reuse_or_decode(self) -> Iterator[tuple[np.ndarray, Any]]:
        """Each file's array in turn. An unreadable one's is blank, and its facts are None."""
        arrays, stamps, facts = self._read()
        old_rows = {stamps[row]: row for row in facts}

        def fetch(row: int) -> tuple[np.ndarray, Any]:
            old = old_rows.get(self.stamps[row])
            try:
                return self.recipe.read(row) if old is None else (arrays[old], facts[old])
            except InputError:
                return np.zeros(self.recipe.blank, np.uint8), None

        threads = machine.thread_count()  # Pillow lets other threads run while it decodes
        rows = range(len(self.stamps))
        each = 1
        with _bar(len(rows)) as bar, ThreadPoolExecutor(threads) as pool:
            while rows:
                some = rows[: threads * each]
                rows = rows[len(some) :]
                for array, its_facts in pool.map(fetch, some):
                    yield array, its_facts
                    each = min(BYTES_PER_THREAD // (array.nbytes + 1) + 1, MOST_PER_THREAD)
                bar.update(len(some))


def _bar(total: int) -> Any:
    if notebook.shell():
        return notebook.Bar("decoding", "images", total)
    return tqdm(desc="decoding", total=total, unit=" images", leave=False, disable=None)


def _place(folder: Path, kind: str) -> Path:
    """One file for each folder, so that a new cache replaces the stale one."""
    folder = folder.resolve()
    data_folder = download.data_folder()
    if data_folder.resolve().is_relative_to(folder):
        raise InputError(
            f"The data folder {data_folder} lies within {folder}, among the images.\n"
            f"Choose another for their decoded copy, with {data_folder_setting()}."
        )
    digest = hashlib.sha256(os.fsencode(folder)).hexdigest()
    return data_folder / "decoded" / f"{folder.name[:40]}-{digest[:16]}.{kind}"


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
