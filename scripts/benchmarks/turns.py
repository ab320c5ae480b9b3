"""Times several contestants by turns, so that a machine's moods touch them all alike.

Each lives in a process of its own, which gives it its own threads and its own peak memory.
"""

import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path

TURN_SECONDS = 0.4
PAUSE_SECONDS = 0.1  # for the last contestant's threads to stop spinning


@dataclass
class Contestant:
    """`prepare` gives the function to time. Its memory is counted from after the `imports`."""

    prepare: Callable[[], AbstractContextManager[Callable[[], object]]]
    imports: tuple[str, ...] = ("cnnlab.training.trainer",)


@dataclass
class Result:
    seconds: list[float] = field(default_factory=list)  # of one call, in each turn
    peak_bytes: list[int] = field(default_factory=list)  # so far, after each turn
    stolen: list[float] = field(default_factory=list)  # the share of each turn that the host took

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    def __str__(self) -> str:
        """The median in ms, and half the distance between the quartiles."""
        low, _, high = statistics.quantiles(self.seconds, n=4, method="inclusive")
        digits = 2 if self.median < 0.01 else 1
        return f"{self.median * 1e3:,.{digits}f} ±{(high - low) / 2 / self.median:.0%}"


def race(contestants: dict[str, Contestant], rounds: int) -> dict[str, Result]:
    context, pipes = multiprocessing.get_context("spawn"), {}
    results = {name: Result() for name in contestants}
    with ExitStack() as stack:
        for name, contestant in contestants.items():
            pipes[name], theirs = context.Pipe()
            process = context.Process(target=_serve, args=(contestant, theirs))
            process.start()
            theirs.close()  # so that its death is an EOFError here, not a wait
            stack.callback(process.join)
            stack.callback(process.terminate)
            pipes[name].recv()
        for _ in range(rounds):
            for name, pipe in pipes.items():
                time.sleep(PAUSE_SECONDS)
                stolen, ticks = _ticks()
                pipe.send("go")
                seconds, peak = pipe.recv()
                stolen_by_now, ticks_by_now = _ticks()
                if ticks_by_now > ticks:
                    results[name].stolen.append((stolen_by_now - stolen) / (ticks_by_now - ticks))
                results[name].seconds.append(seconds)
                results[name].peak_bytes.append(peak)
    return results


def stolen_share(results: Iterable[Result]) -> str:
    """Of the cores' time, which a virtual machine's host gave to others. Only Linux says."""
    shares = [share for result in results for share in result.stolen]
    return f"{statistics.fmean(shares):.0%}" if shares else "unknown"


def _ticks() -> tuple[int, int]:
    """Those that were stolen, and all."""
    if not Path("/proc/stat").exists():
        return 0, 0
    ticks = [int(count) for count in Path("/proc/stat").read_text().split()[1:9]]
    return ticks[7], sum(ticks)


def _serve(contestant: Contestant, pipe) -> None:
    for module in contestant.imports:
        import_module(module)
    before = _peak_bytes()
    with contestant.prepare() as call:
        call()  # the first call plans and allocates
        call()  # and the second prepares the filters that inference keeps
        pipe.send("ready")
        while pipe.recv():
            calls, began = 0, time.perf_counter()
            while (seconds := time.perf_counter() - began) < TURN_SECONDS:
                call()
                calls += 1
            pipe.send((seconds / calls, _peak_bytes() - before))


def _peak_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
