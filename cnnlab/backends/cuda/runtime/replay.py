"""CUDA graphs: a step's launches are recorded, and from then on only replayed.

Python takes longer to launch a small kernel than the GPU takes to run it, and a graph is a single
launch. Its arguments are frozen, so all that changes between steps is in the GPU's memory.
"""

import gc
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import NamedTuple

from cnnlab.backends.cuda.runtime.device import Arena, DeviceArray, Mark
from cnnlab.backends.cuda.runtime.gpu import NOWHERE, Gpu, Recorded
from cnnlab.backends.types import Work
from cnnlab.support.log import warn

STEPS_AHEAD = 4
"""Enough queued steps to keep the GPU busy, and few enough that Ctrl-C does not wait for long."""

MOST_GRAPHS = 8  # of one replayer, as a model may be asked to predict batches of any size

NO_GRAPH = (
    "note: the GPU has too little free memory to record a CUDA graph, so the ops are launched one "
    "by one. The results are the same. A smaller batch would leave room for the graph."
)


class Rehearsal(NamedTuple):
    """What a dry run tells of some work."""

    scratch: int  # the bytes of one block that holds all its arrays
    results: list[DeviceArray]  # only their shapes and types count


class Replayer:
    """For each key, the first call runs the work, the second records it, and all others replay.

    The first does what a graph cannot hold: it compiles, checks the tuned kernels, and allocates
    what lasts, such as the weights' mirror. A backend's graphs run one at a time, so those of
    training and of evaluation all share one block of scratch memory.
    """

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.device = gpu.device
        self.graphs = gpu.graphs.setdefault(self, {})
        self._rehearsals: dict[Hashable, Rehearsal] = {}
        self._queued: deque[Mark] = deque()
        self._last_key: Hashable = None
        self._records = True  # until there is no memory for that

    def __call__(self, key: Hashable, work: Work) -> Sequence[DeviceArray] | None:
        if key not in self._rehearsals:
            return self._run_first(key, work)
        recorded = self.graphs.get(key) or self._record(key, work)
        self._last_key = key
        if recorded is None:
            return work()
        recorded.graph.launch()
        self._queued.append(self.device.mark())
        if len(self._queued) > STEPS_AHEAD:
            self._queued.popleft().synchronize()
        return _copy(self.gpu, recorded.results, self._room_for(recorded.results))

    def _run_first(self, key: Hashable, work: Work) -> list[DeviceArray]:
        gpu = self.gpu
        gpu.drop_graphs()  # their memory would lie idle beside this run's. They are soon back.
        rehearsal = self._rehearse(work)
        copies = self._room_for(rehearsal.results)
        self.device.give_back()
        arena = None
        with suppress(MemoryError):  # the arrays may yet fit one by one
            arena = gpu.arena_of(rehearsal.scratch)
        with gpu.taking_from(arena):
            _copy(gpu, work() or [], copies)
        del arena
        self.device.give_back()  # or a small array that lasts might keep the whole block
        self._rehearsals[key] = rehearsal
        return copies

    def _rehearse(self, work: Work) -> Rehearsal:
        results: list[DeviceArray] = []
        with self.gpu.taking_from(Arena(NOWHERE)) as arena:
            self.gpu.launch.compile_for(lambda: results.extend(work() or []))
        return Rehearsal(arena.reached, results)

    def _record(self, key: Hashable, work: Work) -> Recorded | None:
        """None if the work must run without a graph."""
        if len(self.graphs) == MOST_GRAPHS:
            if key != self._last_key:  # recording costs more than one run does
                return None
            self.graphs.clear()
        while self._records:
            with suppress(MemoryError):
                recorded = self._capture(work, self._rehearsals[key].scratch)
                self.graphs[key] = recorded
                return recorded
            if not self.gpu.make_room():
                self._records = False
                warn(NO_GRAPH)
        return None

    def _capture(self, work: Work, scratch: int) -> Recorded:
        gpu = self.gpu
        if any(one.scratch < scratch for one in gpu.all_graphs()):
            gpu.drop_graphs()
        other = next(iter(gpu.all_graphs()), None)
        scratch = other.scratch if other else scratch
        results: list[DeviceArray] = []

        def in_one_block() -> None:
            with gpu.taking_from(gpu.arena_of(scratch)):
                # The graph keeps the memory, and the block must be free for the next graph.
                results.extend(replace(array, owner=NOWHERE) for array in work() or [])

        try:
            gpu.is_capturing = True
            with no_garbage_collection():
                graph = self.device.capture(in_one_block, sharing=other.graph if other else None)
        finally:
            gpu.is_capturing = False
        return Recorded(graph, scratch, results)

    def _room_for(self, results: Sequence[DeviceArray]) -> list[DeviceArray]:
        return [self.gpu.empty_real(array.shape) for array in results]


def _copy(gpu: Gpu, results: Sequence[DeviceArray], copies: list[DeviceArray]) -> list[DeviceArray]:
    """The next graph will overwrite the results themselves."""
    for result, copy in zip(results, copies, strict=True):
        gpu.copy(result, copy)
    return copies


@contextmanager
def no_garbage_collection() -> Iterator[None]:
    """Collecting an old graph frees its memory. That waits for the GPU, which spoils a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
