"""Records a training step's launches as a CUDA graph, and from then on only replays it.

Python takes longer to launch a small kernel than the GPU takes to run it, and a graph is a single
launch. Its arguments are frozen, so all that changes between steps is in the GPU's memory.
"""

import gc
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from weakref import WeakSet

from cnnlab.backends.cuda.runtime.device import Device, Graph, Mark
from cnnlab.backends.cuda.runtime.launcher import Launcher

STEPS_AHEAD = 4
"""Enough queued steps to keep the GPU busy, and few enough that Ctrl-C does not wait for long."""

_replayers: "WeakSet[Replayer]" = WeakSet()


class Replayer:
    """For each key, the first call runs the work, the second records it, and all others replay.

    The first does what a graph cannot hold: it compiles, checks the tuned kernels, and allocates
    what lasts, such as the weights' mirror.
    """

    def __init__(self, launch: Launcher) -> None:
        self.launch, self.device = launch, launch.device
        self._has_run: set[Hashable] = set()
        self._queued: deque[Mark] = deque()
        self.graphs: dict[Hashable, Graph] = {}
        self.is_capturing = False
        _replayers.add(self)

    def __call__(self, key: Hashable, work: Callable[[], None]) -> None:
        if key not in self._has_run:
            self._run_first(key, work)
            return
        if key not in self.graphs:
            self.graphs[key] = self._capture(work)
        self.graphs[key].launch()
        self._queued.append(self.device.mark())
        if len(self._queued) > STEPS_AHEAD:
            self._queued.popleft().synchronize()

    def _run_first(self, key: Hashable, work: Callable[[], None]) -> None:
        # The graphs' memory would lie idle beside this run's. They are soon recorded again.
        self.graphs.clear()
        self.launch.compile_for(work)
        work()
        self._has_run.add(key)

    def _capture(self, work: Callable[[], None]) -> Graph:
        other = next(iter(self.graphs.values()), None)
        try:
            self.is_capturing = True
            with no_garbage_collection():
                return self.device.capture(work, sharing=other)
        finally:
            self.is_capturing = False


def is_capturing(device: Device) -> bool:
    return any(one.is_capturing for one in _replayers if one.device is device)


def drop_idle_graphs(device: Device) -> bool:
    """Frees the memory of a device's graphs, and says whether there were any.

    They are recorded again when needed. None is idle during a capture, which shares their memory.
    """
    replayers = [one for one in _replayers if one.device is device]
    if is_capturing(device) or not any(one.graphs for one in replayers):
        return False
    for one in replayers:
        one.graphs.clear()
    return True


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
