"""What every op is given: the card, its memory, and the grids on which to launch a kernel."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple, TypeVar, cast
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
from numpy.typing import DTypeLike

from cnnlab.backends.cuda.runtime import source
from cnnlab.backends.cuda.runtime.device import Arena, Device, DeviceArray, Graph, Grid, Memory
from cnnlab.backends.cuda.runtime.launcher import Launcher
from cnnlab.backends.cuda.runtime.precision import FP32, Constants, choose_real
from cnnlab.backends.types import Shape, Tick

SLAB_BYTES = 1 << 25  # of one copy to the GPU


@dataclass(slots=True, eq=False)
class Allocation:
    """What all views of an array share. If it holds weights, their mirror lasts as long as it."""

    memory: Memory
    size: int  # in bytes
    mirror: DeviceArray | None = None

    @property
    def ptr(self) -> int:
        return self.memory.ptr


class _Address(NamedTuple):
    ptr: int


NOWHERE = _Address(1 << 60)
"""The memory of arrays that no kernel will read, or that something else keeps."""


class Recorded(NamedTuple):
    graph: Graph
    scratch: int  # the bytes of the block that it works in
    results: list[DeviceArray]  # in that block


_gpus: "WeakSet[Gpu]" = WeakSet()
AnyArena = TypeVar("AnyArena", bound=Arena | None)


class Gpu:
    """A Device, and the format of activations on it.

    Only `upload`, `download` and `write` wait for the card. All else is queued.
    """

    dtype = np.dtype(np.float32)

    def __init__(self, device: Device, precision: str = "fp32") -> None:
        self.device = device
        self.real = choose_real(device, precision)  # the type of activations
        self.precision = self.real.name
        self.pack = 16 // self.real.dtype.itemsize  # activations in one access, as in packs.cuh
        self.multiprocessors = device.multiprocessors  # that the fused kernels' grids should fill
        self.launch = Launcher(device, self.real)
        # Each replayer's, by key (replay.py).
        self.graphs: WeakKeyDictionary[object, dict[Hashable, Recorded]] = WeakKeyDictionary()
        self.is_capturing = False
        _gpus.add(self)
        self._arena: Arena | None = None
        self._tables: dict[Hashable, DeviceArray] = {}
        self._clock = self.empty((1,), source.type_named("memory", "Tick").dtype)

    def empty(self, shape: Shape, dtype: DTypeLike | None = None) -> DeviceArray:
        """A new array that holds anything.

        It is safe to drop one that a queued kernel still needs: whichever kernel is given its
        memory next runs later.
        """
        dtype = self.dtype if dtype is None else np.dtype(dtype)
        size = prod(shape) * dtype.itemsize
        owner = Allocation(self._allocate(max(size, 1)), size)
        return DeviceArray(owner.ptr, tuple(shape), dtype, owner)

    def _allocate(self, size: int) -> Memory:
        place = self._arena.take(size) if self._arena else None
        return place or self._from_device(size)

    def _from_device(self, size: int) -> Memory:
        try:
            return self.device.allocate(size)
        except MemoryError:
            # Between replays, the graphs hold a step's memory and use none of it.
            if not self.make_room():
                raise
        return self.device.allocate(size)

    def empty_real(self, shape: Shape) -> DeviceArray:
        """A new array for activations or their gradients."""
        return self.empty(shape, self.real.dtype)

    def zeros(self, shape: Shape, dtype: DTypeLike | None = None) -> DeviceArray:
        dtype = self.dtype if dtype is None else np.dtype(dtype)
        words = self.empty((ceil_div(prod(shape) * dtype.itemsize, 4),), np.uint32)
        self.launch("memory.fill_with_zeros", per_value(words.size), words, words.size)
        return DeviceArray(words.address, tuple(shape), dtype, words.owner)

    def upload(self, values: np.ndarray) -> DeviceArray:
        array = self.empty(values.shape, values.dtype)
        self.write(array, values)
        return array

    def download(self, array: DeviceArray) -> np.ndarray:
        values = np.empty(array.shape, array.dtype)
        if array.size:
            self.device.copy_out(values, array.address)
        return self.real.decode(values) if self._has_16_bits(array) else values

    def write(self, array: DeviceArray, values: np.ndarray) -> None:
        if values.shape != array.shape:
            raise ValueError(f"cannot write values of shape {values.shape} to {array.shape}")
        if array.nbytes <= SLAB_BYTES:
            self._write_at_once(array, values)
            return
        # The values may be a file that is larger than the host's memory.
        rows = max(SLAB_BYTES * len(array) // array.nbytes, 1)
        for start in range(0, len(array), rows):
            self._write_at_once(array[start : start + rows], values[start : start + rows])

    def _write_at_once(self, array: DeviceArray, values: np.ndarray) -> None:
        if self._has_16_bits(array) and values.dtype != array.dtype:
            values = self.real.encode(values)
        if array.size:
            self.device.copy_in(array.address, np.ascontiguousarray(values, array.dtype))
            self.refresh_mirror(array)

    def copy(self, reals: DeviceArray, target: DeviceArray) -> None:
        self.launch("memory.copy_reals", per_value(reals.size), reals, target, reals.size)

    def join_batches(self, batches: Sequence[DeviceArray]) -> DeviceArray:
        joined = self.empty_real((sum(map(len, batches)), *batches[0].shape[1:]))
        start = 0
        for batch in batches:
            self.copy(batch, joined[start : start + len(batch)])
            start += len(batch)
        return joined

    def table(self, file: str, struct: str, rows: tuple[tuple, ...]) -> DeviceArray:
        """Rows of a struct that `file`.cu defines. They are uploaded once, and then never change.

        A step's first run does that, so its graph need not.
        """
        if (struct, rows) not in self._tables:
            kind = source.type_named(file, struct)
            values = np.array([kind.pack(row) for row in rows], kind.dtype)
            with self.taking_from(None):
                self._tables[struct, rows] = self.upload(values)
        return self._tables[struct, rows]

    def _has_16_bits(self, array: DeviceArray) -> bool:
        return self.real is not FP32 and array.dtype == self.real.dtype

    def clock(self, tick: Tick) -> DeviceArray:
        self.launch("memory.set_clock", ONE_THREAD, self._clock, *tick)
        return self._clock

    def advance(self, clock: DeviceArray, samples: int) -> DeviceArray:
        self.launch("memory.advance_clock", ONE_THREAD, clock, samples)
        return clock

    # ---- The memory of steps and of their graphs ----

    def run_dry(self, work: Callable[[], object]) -> int:
        """A dry run that takes no memory. It gives the size of a block for all its arrays."""
        with self.taking_from(Arena(NOWHERE)) as arena:
            self.launch.run_dry(work, checks=False)
        return arena.reached

    def arena_of(self, size: int) -> Arena | None:
        return Arena(self._from_device(size), size) if size and self.device.packs_arrays else None

    @contextmanager
    def taking_from(self, arena: AnyArena) -> Iterator[AnyArena]:
        """New arrays lie there, as far as they fit. One that must last needs None."""
        usual = self._arena
        self._arena = arena
        try:
            yield arena
        finally:
            self._arena = usual

    def all_graphs(self) -> list[Recorded]:
        return [one for graphs in self.graphs.values() for one in graphs.values()]

    def drop_graphs(self) -> None:
        """Frees their memory. They are recorded again when needed."""
        for graphs in self.graphs.values():
            graphs.clear()

    def make_room(self) -> bool:
        """Drops the idle graphs of every backend on the device, and says if there were any."""
        if self.is_capturing:  # freeing memory would spoil the capture
            return False
        idle = [gpu for gpu in _gpus if gpu.device is self.device and gpu.all_graphs()]
        for gpu in idle:
            gpu.drop_graphs()
        return bool(idle)

    # ---- Mirrors ----
    #
    # An update is often too small to change a 16-bit number, so weights stay float32. Tensor cores
    # read a 16-bit copy, the mirror. Whatever changes weights also writes their mirror, in place.

    def as_real(self, weights: DeviceArray) -> DeviceArray:
        """The weights as a convolution reads them. The first use mirrors their whole allocation."""
        owner = cast(Allocation, weights.owner)
        if self.real is not FP32 and owner.mirror is None:
            if self.launch.dry_run:  # a mirror made now would stay empty
                return DeviceArray(NOWHERE.ptr, weights.shape, self.real.dtype, NOWHERE)
            with self.taking_from(None):
                owner.mirror = self.empty_real((owner.size // self.dtype.itemsize,))
            self.refresh_mirror(DeviceArray(owner.ptr, owner.mirror.shape, self.dtype, owner))
        mirror = self.mirror_of(weights)
        return weights if mirror is None else mirror

    def mirror_of(self, array: DeviceArray) -> DeviceArray | None:
        """The stretch of its allocation's mirror that matches a view, if there is a mirror."""
        owner = cast(Allocation, array.owner)
        if owner.mirror is None:
            return None
        start = (array.address - owner.ptr) // self.dtype.itemsize
        return owner.mirror[start : start + array.size].reshape(array.shape)

    def refresh_mirror(self, array: DeviceArray) -> None:
        mirror = self.mirror_of(array)
        if mirror is not None:
            self.launch("memory.to_reals", per_value(array.size), array, mirror, array.size)


# ---- Grids: the ways in which kernels share out their work among threads ----

BLOCK = 256  # threads, as in common.cuh
WARP = 32
SLICE = 32  # channels, as in slices.cuh
_MOST_THREADS = 1024  # in a block
_ENOUGH_BLOCKS = 1024  # to fill the largest GPUs


ONE_THREAD = Grid((1, 1, 1), (1, 1, 1))


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def per_value(count: int) -> Grid:
    """A thread for each value."""
    return Grid((ceil_div(count, BLOCK), 1, 1), (BLOCK, 1, 1))


def per_four(count: int) -> Grid:
    """A thread for each four values (four.cuh)."""
    return per_value(ceil_div(count, 4))


def per_row(rows: int, team: int = WARP) -> Grid:
    """A team of threads for each row (rows.cuh)."""
    return Grid((ceil_div(rows, BLOCK // team), 1, 1), (team, BLOCK // team, 1))


def team_for(count: int) -> int:
    """The smallest team with that many members, or else the largest."""
    return min(_power_of_two(count), WARP)


def all_rows(rows: int, columns: int) -> Grid:
    """One block for all rows (rows.cuh), with the largest teams that leave no row waiting."""
    team = min(team_for(columns), max(_MOST_THREADS // _power_of_two(rows), 1))
    threads = min(ceil_div(max(rows, 1) * team, WARP) * WARP, _MOST_THREADS)
    return Grid((1, 1, 1), (team, threads // team, 1))


@lru_cache(maxsize=1024)
def down_columns(rows: int, columns: int) -> Grid:
    """Many blocks for each column (columns.cuh). A sum leaves `blocks[1]` partial results."""
    width = min(_power_of_two(columns), WARP)
    height = BLOCK // width
    across = ceil_div(columns, width)
    down = min(ceil_div(rows, 8 * height), _ENOUGH_BLOCKS // across)
    return Grid((across, max(down, 1), 1), (width, height, 1))


@lru_cache(maxsize=1024)
def whole_columns(rows: int, columns: int) -> Grid:
    """One block for each column (columns.cuh), to finish a sum. More rows make it narrower."""
    height = min(_power_of_two(ceil_div(rows, 8)), 32)
    width = min(BLOCK // height, _power_of_two(columns))
    return Grid((ceil_div(columns, width), 1, 1), (width, BLOCK // width, 1))


def down_slices(rows: int, channels: int, width: int, blocks: int, samples: int = 1) -> Grid:
    """About that many blocks at most, whose threads take `width` channels each (slices.cuh)."""
    across = ceil_div(channels, SLICE)
    height = BLOCK * width // SLICE
    down = max(min(ceil_div(rows, height), blocks // (across * max(samples, 1))), 1)
    return Grid((across, down, samples), (SLICE // width, height, 1))


def _power_of_two(count: int) -> int:
    """The smallest that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()


class Slices:
    """Launches the kernels that share out a tensor's channels as slices.cuh says.

    Its grid covers the first of the `arrays`. A thread takes 16 bytes if all of them allow it.

    It has `resident` blocks for each multiprocessor, so that all of them run at once. That is
    enough to keep the memory busy, as each thread has several loads in flight, and few blocks leave
    few partial sums. Or else each slice has a block that is `alone`.

    With `by_sample` each sample is a matrix of its own, and blockIdx.z says which.
    """

    def __init__(
        self,
        gpu: Gpu,
        *arrays: DeviceArray,
        resident: int = 2,
        alone: bool = False,
        by_sample: bool = False,
    ) -> None:
        self.gpu = gpu
        *others, self.channels = arrays[0].shape
        samples = others.pop(0) if by_sample else 1
        self.rows = prod(others)
        wide = self.channels % gpu.pack == 0 and all(a.address % 16 == 0 for a in arrays)
        self.width = gpu.pack if wide else 1
        blocks = 0 if alone else gpu.multiprocessors * resident
        self.grid = down_slices(self.rows, self.channels, self.width, blocks, samples)
        self.parts = self.grid.blocks[1]  # the blocks that share a matrix's rows
        self.constants: Constants = (("WIDE", int(wide)),)

    def partial_sums(self) -> DeviceArray:
        """Room for two sums a channel from each row of blocks, sample after sample."""
        return self.gpu.empty((self.grid.blocks[2] * self.parts, 2, self.channels))

    def launch(self, kernel: str, *arguments: Any, constants: Constants = ()) -> None:
        self.gpu.launch(kernel, self.grid, *arguments, constants=(*self.constants, *constants))
