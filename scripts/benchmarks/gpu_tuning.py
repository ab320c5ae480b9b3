"""What tuning costs with empty caches, and what it then does to a step."""

import os
import tempfile
import time
from collections.abc import Iterator
from unittest.mock import patch

import cnnlab
from cnnlab.api.model import core_of
from cnnlab.support.text import table
from scripts.benchmarks import workloads
from scripts.benchmarks.gpu_timing import WARM_UP, Timed, by_turns, microseconds
from scripts.benchmarks.workloads import Workload

TURN_SECONDS = 0.1


def report(workload: Workload, rounds: int) -> Iterator[str]:
    steps, seconds = {}, {}
    with tempfile.TemporaryDirectory() as folder:
        caches = {"CNNLAB_PLANS": folder, "CUPY_CACHE_DIR": folder, "CUDA_CACHE_DISABLE": "1"}
        for name, tune in ("tune: true", True), ("tune: false", False):
            model = workload.model("cuda", "mixed")
            core_of(model).tune = tune
            with patch.dict(os.environ, caches if tune else {}):
                began = time.perf_counter()
                cnnlab.Trainer(model, workload.optimizer(), workload.batch).fit(
                    *workload.data(model)
                )
                seconds[name] = time.perf_counter() - began
            step = workloads.ours(workload, model)  # the model's backend keeps the plans
            for _ in range(WARM_UP):
                step()
            steps[name] = Timed(step, core_of(model).ops.device.synchronize)
    results = by_turns(steps, rounds, TURN_SECONDS)
    header = [f"{workload.network} at {workload.batch}", "a step, µs"]
    yield table(header, [[name, microseconds(result)] for name, result in results.items()])
    gain = results["tune: false"].median / results["tune: true"].median
    yield (
        f"{workload.network}: {seconds['tune: true']:.1f} s to compile, tune and take a step; "
        f"speed-up over the rule {gain:.2f}×"
    )
