"""What every source of data returns."""

import math
import mmap
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import DTypeLike

from cnnlab.data.images.reading import Fitting

CHECKED_VALUES = 1 << 28  # a run must start quickly however large its set is
LARGE_FILE = 1 << 27  # bytes. A smaller one may as well be read whole, and stay in memory.
READ_AHEAD = 1 << 17  # the bytes that Linux reads for one request, and maps around a touched page


class Ragged:
    """Arrays of any shapes, which lie one after another in a flat one, such as a mapped file."""

    def __init__(self, content: np.ndarray, shapes: Sequence[Sequence[int]]) -> None:
        self.shapes = shapes
        self.dtype = content.dtype
        self._content = content
        self._starts = np.cumsum([0, *map(math.prod, shapes)])
        if self._starts[-1] != len(content):
            raise ValueError("the shapes do not add up to the content")
        self._file = _large_file_under(content)
        self._mapped = 0

    def __len__(self) -> int:
        return len(self.shapes)

    def __getitem__(self, row: int) -> np.ndarray:
        """A view, of which only the parts that are touched get read."""
        if self._file is not None and self._mapped > LARGE_FILE:  # as in `Rows`
            _advise(self._file, mmap.MADV_DONTNEED, 0, len(self._file))
            self._mapped = 0
        array = self._content[self._starts[row] : self._starts[row + 1]]
        self._mapped += array.nbytes + READ_AHEAD
        return array.reshape(self.shapes[row])

    def stacked(self, shape: Sequence[int]) -> np.ndarray:
        """As one array, where all have that shape."""
        return self._content.reshape(len(self), *shape)


class Rows:
    """Stands in for the array `base[rows]`, and reads only the samples that are asked for.

    `base` is mapped from a file and may be larger than memory, so `base[rows]`, a copy, won't do.
    """

    def __init__(
        self,
        base: np.ndarray,
        rows: np.ndarray,
        files: Sequence[Path] = (),
        digests: np.ndarray | None = None,
        wholes: Ragged | None = None,
        are_tiles: bool = False,
    ) -> None:
        self.base = base
        self.rows = rows
        self.files = files  # where each row of `base` came from
        self.digests = digests  # of each row of `base`, if they are known
        self.wholes = wholes  # for each row of `base`, all of the picture or mask that it is from
        self.are_tiles = are_tiles  # masks of which a row shows only one tile
        self.shape = (len(rows), *base.shape[1:])
        self.dtype = base.dtype
        self.ndim = base.ndim
        self.size = math.prod(self.shape)
        self.nbytes = self.size * base.itemsize
        self._file = _large_file_under(base)
        self._mapped = 0  # about how many bytes of it count as this process's memory

    @classmethod
    def if_on_disk(cls, values: np.ndarray) -> np.ndarray:
        """A user's own mapped file is best read in the same way. All else stays as it is."""
        if isinstance(values, np.ndarray) and _large_file_under(values):
            return cls(values, np.arange(len(values))).as_array()
        return values

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, some: int | slice | np.ndarray) -> np.ndarray:
        if isinstance(some, tuple):
            raise IndexError("Rows picks whole samples. Pick those first, then index the result.")
        if self._file is None:
            return self.base[self.rows[some]]
        self.ask_for(some)
        samples = self.base[self.rows[some]]
        self._mapped += samples.nbytes + READ_AHEAD * np.size(self.rows[some])
        if self._mapped > LARGE_FILE:  # the system keeps the pages for as long as it has room
            _advise(self._file, mmap.MADV_DONTNEED, 0, len(self._file))
            self._mapped = 0
        return samples

    def ask_for(self, some: int | slice | np.ndarray) -> None:
        """Has the system start to read just those samples from the disk. It does not wait.

        Left to itself, it would read one page at a touch, with many that nobody wants around it.
        """
        if self._file is None:
            return
        size = self.base.strides[0]
        first = self.base.ctypes.data - np.frombuffer(self._file, np.uint8).ctypes.data
        rows = np.sort(np.atleast_1d(self.rows[some]))
        breaks = np.diff(rows, prepend=-2, append=-2) != 1  # between runs of neighbouring rows
        for row, last in zip(rows[breaks[:-1]].tolist(), rows[breaks[1:]].tolist(), strict=True):
            start = (first + row * size) // mmap.PAGESIZE * mmap.PAGESIZE
            end = first + (last + 1) * size
            for piece in range(start, end, READ_AHEAD):
                _advise(self._file, mmap.MADV_WILLNEED, piece, min(READ_AHEAD, end - piece))

    def take_rows(self, some: np.ndarray) -> "Rows":
        """Those samples, which stay on disk."""
        return Rows(
            self.base, self.rows[some], self.files, self.digests, self.wholes, self.are_tiles
        )

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        """For np.asarray, which reads all the samples into memory."""
        return np.asarray(self[:], dtype)

    def as_array(self) -> np.ndarray:
        """Itself. This tells the type checker that it goes wherever samples are only indexed."""
        return cast(np.ndarray, self)


def _advise(file: mmap.mmap, advice: int, start: int, size: int) -> None:
    with suppress(OSError):  # the samples can be read whether or not the system takes advice
        file.madvise(advice, start, size)


def _large_file_under(values: np.ndarray) -> mmap.mmap | None:
    """Only a read-only map counts, as another may hold changes that its file lacks."""
    if values.nbytes <= LARGE_FILE or not values.flags.c_contiguous:
        return None
    owner: object = values
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if not (isinstance(owner, mmap.mmap) and hasattr(mmap, "MADV_WILLNEED")):  # Windows has none
        return None
    return owner if memoryview(owner).readonly else None


class Split(NamedTuple):
    x: np.ndarray  # images (N, H, W, C), uint8 where the source has them so; or vectors (N, F)
    y: np.ndarray  # labels (N,), counted from 0; tags or values (N, K); or masks (N, H, W)

    def take(self, rows: np.ndarray) -> "Split":
        """Some of the samples. Those that are on disk stay there."""
        return Split(_taken(self.x, rows), _taken(self.y, rows))

    def numbered(self) -> "Split":
        """The same samples, which now remember their `rows` however they are taken from here."""
        if isinstance(self.x, Rows):
            return self
        return Split(Rows(self.x, np.arange(len(self.x))).as_array(), self.y)

    @property
    def rows(self) -> list[int]:
        """Where each sample lay when the split was `numbered`."""
        return cast(Rows, self.x).rows.tolist()

    @property
    def files(self) -> list[Path] | None:
        """Each sample's image file, if the samples come from a folder."""
        x = self.x
        return [x.files[row] for row in x.rows] if isinstance(x, Rows) and x.files else None


def _taken(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return values.take_rows(rows).as_array() if isinstance(values, Rows) else values[rows]


@dataclass(frozen=True)
class Dataset:
    train: Split
    test: Split | None
    validation: Split | None = None
    classes: list[str] | None = None  # by label; None where the source names none
    value_names: list[str] | None = field(default=None, kw_only=True)  # of a regression's columns
    layout: str = field(default="", kw_only=True)  # how its files were understood, for a run to say
    notes: list[str] = field(default_factory=list)  # lines for the user, such as what was left out
    groups: Sequence[str] = field(default=(), kw_only=True, repr=False)  # by a split's `rows`
    has_splits: bool = True  # False for a folder that holds its classes directly
    has_train: bool = True  # False for data to test on, whose test split then stands in for it
    copies: dict[str, int] = field(default_factory=dict)  # left out of "validation" and "test"
    is_cut: bool = False  # whether a centre crop has cut anything from its images
    suited: Fitting = field(default_factory=Fitting)  # how its files are best read
    mask_values: list[int | str] | None = None  # what the masks' files hold for each class
    mask_colours: list[str] | None = None

    def map(self, change: Callable[[Split], Split]) -> "Dataset":
        """With each split that it has changed in the same way."""
        test = self.test and change(self.test)
        validation = self.validation and change(self.validation)
        return replace(self, train=change(self.train), test=test, validation=validation)

    def fingerprints(self) -> dict[str, str]:
        """Of what a run learns from. Checkpoints keep them, so neither may ever change.

        data     every target, and a hundred or so evenly spaced samples
        inputs   every sample, or evenly spaced ones of a large set
        """
        splits = [split for split in (self.train, self.validation) if split]
        data = 0
        inputs = 0
        for x, y in splits:
            for values in chain([x[:: len(x) // 100 + 1]], y if y.ndim > 2 else [y]):
                data = zlib.crc32(np.ascontiguousarray(values, "<f4").data, data)
            if isinstance(y, Rows) and y.are_tiles and y.wholes:
                for row in y.rows:
                    data = zlib.crc32(y.wholes[row].data, data)
            stored = "u1" if x.dtype == np.uint8 else "<f4"  # whatever the run's precision
            for row in range(0, len(x), math.prod(x.shape) // CHECKED_VALUES + 1):
                inputs = zlib.crc32(np.ascontiguousarray(x[row], stored).data, inputs)
        return {
            "data": f"{sum(len(split.y) for split in splits):,} samples with checksum {data:08x}",
            "inputs": f"inputs with checksum {inputs:08x}",
        }
