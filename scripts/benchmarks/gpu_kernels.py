"""Where the time of our step goes. Each launch is repeated alone, on the step's own arrays."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from cnnlab.api.model import core_of
from cnnlab.support.text import table
from scripts.benchmarks.gpu_timing import by_turns, in_a_graph
from scripts.benchmarks.launches import Launch, launches_of
from scripts.benchmarks.workloads import Workload

TURN_SECONDS = 0.002


def report(chosen: Sequence[Workload], rounds: int) -> Iterator[str]:
    verdicts = []
    for workload in chosen:
        kernels = _measure(workload, rounds)
        seconds = {name: sum(time for _, time in timed) for name, timed in kernels.items()}
        total, names = sum(seconds.values()), sorted(seconds, key=seconds.get, reverse=True)
        header = [f"{workload.network} at {workload.batch}", "launches", "µs", "share", "GB/s"]
        yield table([*header, "µs of each"], [_row(name, kernels[name], total) for name in names])
        share = seconds[names[0]] / total
        verdicts.append(f"{workload.network} {total * 1e6:,.0f} µs, {share:.0%} in {names[0]}")
    yield "; ".join(verdicts)


def _measure(workload: Workload, rounds: int) -> dict[str, list[tuple[Launch, float]]]:
    """Each kernel's launches in their order, with their seconds."""
    model = workload.model("cuda", "mixed")
    launches, kernels = launches_of(workload, model), defaultdict(list)
    graphs = dict(
        enumerate(in_a_graph(core_of(model).ops.device, launch.again) for launch in launches)
    )
    for index, result in by_turns(graphs, rounds, TURN_SECONDS).items():
        kernels[launches[index].kernel].append((launches[index], result.median))
    return kernels


def _row(name: str, timed: list[tuple[Launch, float]], total: float) -> list[str]:
    seconds = sum(time for _, time in timed)
    moved = sum(launch.bytes_moved for launch, _ in timed)
    return [
        *(name, str(len(timed)), f"{seconds * 1e6:,.1f}", f"{seconds / total:.0%}"),
        f"{moved / seconds / 1e9:,.0f}",
        " ".join(f"{time * 1e6:.0f}" for _, time in timed),
    ]
