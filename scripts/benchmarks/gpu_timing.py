"""Times work that is queued on a GPU. The clock is the host's, read while the GPU is idle."""

import time
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

from cnnlab.backends.cuda.runtime.device import Device
from scripts.benchmarks.turns import Result

Name = TypeVar("Name")

REPEATS = 20
"""A small kernel is over before Python has launched the next, so a graph holds this many of it."""

WARM_UP = 3  # calls; ours runs the first, records the second and replays from then on


class Timed(NamedTuple):
    call: Callable[[], object]  # queues the work
    wait: Callable[[], None]
    repeats: int = 1  # of the work, in one call

    def seconds(self, calls: int) -> float:
        """For each call."""
        self.wait()
        began = time.perf_counter()
        for _ in range(calls):
            self.call()
        self.wait()
        return (time.perf_counter() - began) / calls


def by_turns(contestants: Mapping[Name, Timed], rounds: int, turn: float) -> dict[Name, Result]:
    """Each has `rounds` turns of about `turn` seconds, so heat and clock speed touch all alike."""
    calls = {}
    for name, timed in contestants.items():
        timed.seconds(1)  # a graph's first launch also uploads it
        calls[name] = max(round(turn / timed.seconds(1)), 1)
    results = {name: Result() for name in contestants}
    for _ in range(rounds):
        for name, timed in contestants.items():
            results[name].seconds.append(timed.seconds(calls[name]) / timed.repeats)
    return results


def repeated(work: Callable[[], object]) -> Callable[[], None]:
    def repeat() -> None:
        for _ in range(REPEATS):
            work()

    return repeat


def in_a_graph(device: Device, work: Callable[[], object]) -> Timed:
    """The caller must keep the arrays of `work` alive."""
    work()  # compiling and the safety net cannot be recorded
    return Timed(device.capture(repeated(work)).launch, device.synchronize, REPEATS)


def microseconds(result: Result) -> str:
    """The median, and half the distance between the quartiles."""
    return str(Result([1e3 * seconds for seconds in result.seconds]))
