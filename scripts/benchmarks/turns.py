"""Times several contestants by turns, so that a machine's moods touch them all alike.

Each lives in a process of its own, which gives it its own threads, page faults and peak memory.
"""

import gc
import multiprocessing
import os
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path

TURN_SECONDS = 0.4
PAUSE_SECONDS = 0.1  # for the last contestant's threads to stop spinning

Settings = Mapping[str, str | None]
"""Environment variables. None takes one away."""


@dataclass
class Contestant:
    """`prepare` gives the function to time. Its memory is counted from after the `imports`."""

    prepare: Callable[[], Callable[[], object]]
    imports: tuple[str, ...] = ("cnnlab.api.trainer",)
    steps: int = 1  # in one call of that function
    untimed_calls: int = 1
    settings: Settings = field(default_factory=dict)


@dataclass
class Result:
    seconds: list[float] = field(default_factory=list)  # of one step, in each turn
    faults: list[float] = field(default_factory=list)  # the page faults of one step, in each turn
    peak_bytes: list[int] = field(default_factory=list)  # so far, after each turn
    stolen: list[float] = field(default_factory=list)  # the share of each turn that the host took

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    def __str__(self) -> str:
        """The median in ms, and half the distance between the quartiles if there are any."""
        digits = 2 if self.median < 0.01 else 1
        milliseconds = f"{self.median * 1e3:,.{digits}f}"
        if len(self.seconds) == 1:
            return milliseconds
        low, _, high = statistics.quantiles(self.seconds, n=4, method="inclusive")
        return f"{milliseconds} ±{(high - low) / 2 / self.median:.0%}"


def race(contestants: Mapping[str, Contestant], rounds: int) -> dict[str, Result]:
    with ExitStack() as stack:
        runners = {}
        for name, contestant in contestants.items():
            runners[name] = _Runner(contestant)
            stack.callback(runners[name].stop)
        # They all load at once, which saves time. No clock starts until the last has gone quiet.
        for runner in runners.values():
            runner.wait_until_ready()
        for rounds_left in reversed(range(rounds)):
            for runner in runners.values():
                runner.take_turn()
                if not rounds_left:
                    runner.stop()  # so that the next one can have its memory
    return {name: runner.result for name, runner in runners.items()}


@contextmanager
def environment(settings: Settings) -> Iterator[None]:
    """For processes that start inside it. Most libraries read their settings only as they load."""
    before = {name: os.environ.get(name) for name in settings}
    _set(settings)
    try:
        yield
    finally:
        _set(before)


def _set(settings: Settings) -> None:
    for name, value in settings.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def stolen_share(results: Iterable[Result]) -> str:
    """Of the cores' time, which a virtual machine's host gave to others. Only Linux says."""
    shares = [share for result in results for share in result.stolen]
    return f"{statistics.fmean(shares):.0%}" if shares else "unknown"


class _Runner:
    """A contestant's process, as the parent sees it."""

    def __init__(self, contestant: Contestant) -> None:
        self.result = Result()
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(contestant, theirs))
        with environment(contestant.settings):
            self.process.start()
        theirs.close()  # so that its death is an EOFError here, not a wait

    def wait_until_ready(self) -> None:
        self.pipe.recv()

    def take_turn(self) -> None:
        time.sleep(PAUSE_SECONDS)
        self.pipe.send("go")
        self.result = self.pipe.recv()

    def stop(self) -> None:
        self.process.terminate()
        self.process.join()


# ---- In a contestant's process ----


def _serve(contestant: Contestant, pipe) -> None:
    for module in contestant.imports:
        import_module(module)
    after_imports = _peak_bytes()
    call = contestant.prepare()
    gc.collect()  # what only the preparation needed should not add to the peak
    pipe.send("ready")
    result = Result()
    while pipe.recv():
        if not result.seconds:  # warming up takes every core, so it waits for the first turn
            for _ in range(contestant.untimed_calls):
                call()
        _time_a_turn(call, contestant.steps, result)
        result.peak_bytes.append(_peak_bytes() - after_imports)
        pipe.send(result)


def _time_a_turn(call: Callable[[], object], steps_in_a_call: int, result: Result) -> None:
    stolen_before, ticks_before = _ticks()
    faults_before = _page_faults()
    steps = 0
    seconds = 0.0
    began = time.perf_counter()
    while seconds < TURN_SECONDS:
        call()
        steps += steps_in_a_call
        seconds = time.perf_counter() - began
    result.seconds.append(seconds / steps)
    result.faults.append((_page_faults() - faults_before) / steps)
    stolen, ticks = _ticks()
    if ticks > ticks_before:
        result.stolen.append((stolen - stolen_before) / (ticks - ticks_before))


def _ticks() -> tuple[int, int]:
    """Those that were stolen, and all."""
    if not Path("/proc/stat").exists():
        return 0, 0
    ticks = [int(count) for count in Path("/proc/stat").read_text().split()[1:9]]
    return ticks[7], sum(ticks)


def _page_faults() -> int:
    """Those of all this process's threads."""
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_minflt + usage.ru_majflt


def _peak_bytes() -> int:
    """On Linux a child's ru_maxrss starts at its parent's, whereas VmHWM is its own."""
    status = Path("/proc/self/status")
    lines = status.read_text().splitlines() if status.exists() else []
    for line in lines:
        if line.startswith("VmHWM:"):
            return int(line.split()[1]) * 1024
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
