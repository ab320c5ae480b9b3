"""A whole training step on the GPU, ours beside PyTorch's."""

import gc
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from cnnlab.api.model import core_of
from cnnlab.backends.cuda import CudaBackend
from cnnlab.support.text import table
from scripts.benchmarks import gpu_peer, workloads
from scripts.benchmarks.gpu_timing import WARM_UP, Timed, by_turns, microseconds
from scripts.benchmarks.workloads import Workload

TURN_SECONDS = 0.15
RIVALS = {
    "eager": gpu_peer.step,
    "graphed": partial(gpu_peer.step, graph=True),
    "compiled": partial(gpu_peer.step, graph=True, compiled=True),
}


def report(
    gpu: CudaBackend, chosen: Sequence[Workload], rivals: Sequence[str], rounds: int
) -> Iterator[str]:
    """A table for each workload as soon as it is done, so that a time limit loses only the rest."""
    yield gpu_peer.start(gpu.precision)
    verdicts = []
    for workload in chosen:
        rows = _race(gpu, workload, rivals, rounds)
        yield table([str(workload), "µs a step", "images/s", "our speed-up", "peak MB"], rows)
        speed_ups = "/".join(row[3] for row in rows[1:])
        verdicts.append(f"{workload.network} at {workload.batch} {speed_ups}")
    yield f"speed-up over {'/'.join(rivals)}: {', '.join(verdicts)}"


def _race(
    gpu: CudaBackend, workload: Workload, rivals: Sequence[str], rounds: int
) -> list[list[str]]:
    makers = {"cnnlab": partial(_ours, workload)}
    makers |= {
        f"PyTorch {rival}": partial(RIVALS[rival], workload, gpu.precision) for rival in rivals
    }
    contestants, peaks = {}, {}
    for name, make in makers.items():
        contestants[name], peaks[name] = _with_peak(gpu, make)
    results = by_turns(contestants, rounds, TURN_SECONDS)
    return [
        [
            *(name, microseconds(result), f"{workload.batch / result.median:,.0f}"),
            "" if name == "cnnlab" else f"{result.median / results['cnnlab'].median:.2f}×",
            f"{peaks[name] / 1e6:,.0f}",
        ]
        for name, result in results.items()
    ]


def _ours(workload: Workload) -> Timed:
    model = workload.model("cuda", "mixed")
    return Timed(workloads.ours(workload, model), core_of(model).ops.device.synchronize)


def _with_peak(gpu: CudaBackend, make: Callable[[], Timed]) -> tuple[Timed, int]:
    """A warm contestant, and the bytes that it has taken from the driver.

    Both allocators keep what a step frees, so that is the peak of a step. A first copy is thrown
    away, so that loaded code and the autotuner's trials are not counted.
    """
    make().seconds(WARM_UP)
    gc.collect()
    gpu.device.xp.get_default_memory_pool().free_all_blocks()
    gpu_peer.release()
    before = gpu_peer.free_bytes()
    timed = make()
    timed.seconds(WARM_UP)
    return timed, before - gpu_peer.free_bytes()
