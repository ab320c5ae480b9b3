"""How long some work takes a backend."""

import time
from collections.abc import Callable

from cnnlab.backends.base import Backend
from cnnlab.backends.cuda import CudaBackend
from cnnlab.backends.cuda.runtime.launcher import no_garbage_collection
from cnnlab.backends.types import Array

EMULATED = ("Stand-in", "emulator")  # how the name of a card begins that is no hardware


def is_emulated(ops: Backend) -> bool:
    return isinstance(ops, CudaBackend) and ops.device.name.startswith(EMULATED)


def timed(ops: Backend, work: Callable[[], Array], replays: bool) -> tuple[Array, float]:
    """The work's result, and its seconds. It must be fit to run twice.

    A GPU that `replays` its steps as a graph is timed on a graph, by its own clock. The host's
    would mostly show how long Python takes to launch the kernels.
    """
    if not isinstance(ops, CudaBackend):
        return _by_the_host(work, wait=lambda: None)
    if not replays:
        return _by_the_host(work, wait=ops.device.synchronize)
    result = work()  # which also compiles what it needs, as a recording cannot
    with no_garbage_collection():
        graph = ops.device.capture(work)
    ops.device.seconds(graph)  # the first launch also uploads the graph
    return result, ops.device.seconds(graph)


def _by_the_host(work: Callable[[], Array], wait: Callable[[], None]) -> tuple[Array, float]:
    wait()
    began = time.perf_counter()
    result = work()
    wait()
    return result, time.perf_counter() - began
