"""The verbs that check and time: doctor, gradcheck and profile."""

import json
import platform
import sys
from argparse import Namespace
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from cnnlab import __version__
from cnnlab.backends import cuda
from cnnlab.backends.augmentation import Augment
from cnnlab.backends.cpu import CpuBackend, NoKernels, library
from cnnlab.checks import gradcheck, profiling, selftest
from cnnlab.checks.profiling import Block, Pass, profile
from cnnlab.cli.arguments import config_of, overrides
from cnnlab.config import load_config
from cnnlab.data.download import data_folder
from cnnlab.model.core import ModelCore
from cnnlab.support.errors import InputError, RunError
from cnnlab.support.log import warn
from cnnlab.support.text import table

# ---- cnnlab doctor ----


def run_doctor(arguments: Namespace) -> None:
    _show("cnnlab", __version__)
    _show("Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    _show("NumPy", np.__version__)
    _show("data folder", str(data_folder()))
    checks = [selftest.numpy_checks()]
    try:
        _show("CPU", CpuBackend(library.load()).describe())
        checks.append(selftest.kernel_checks())
    except NoKernels as error:
        _show("CPU", f"plain NumPy, because {error}. {error.fix}")
    try:
        gpu = cuda.open_gpu()
        _show("GPU", "{} (sm_{}{})".format(gpu.describe(), *gpu.device.capability))
        _show("CUDA", gpu.device.versions())
        checks.append(selftest.cuda_checks())
    except cuda.NoGpu as error:
        _show("GPU", f"none, because {error}. {error.fix}")

    failed = []
    for check in chain(*checks):
        verdict = "ok" if check.passed else "FAILED"
        _show("self-test", f"{verdict}: {check.name} (difference {check.difference:.0e})")
        if not check.passed:
            failed.append(check.name)
    if failed:
        raise RunError(f"the self-test failed: {'; '.join(failed)}. Do not trust those results.")


def _show(label: str, text: str) -> None:
    print(f"{label:<13}{text}", flush=True)


# ---- cnnlab gradcheck ----


def run_gradcheck(arguments: Namespace) -> None:
    exact = {"backend": "numpy", "precision": "fp64"}
    config, places = load_config(config_of(arguments), overrides(arguments) | exact)
    with places.blame():
        core = ModelCore.from_config(config)
    result = gradcheck.check(core)
    print(result.table())
    if not result.ok:
        raise RunError(result.verdict())


# ---- cnnlab profile ----


HEADER = ("block", "output", "forward ms", "GFLOP/s", "backward ms", "GFLOP/s", "share")
DIRECTIONS = ("forward", "backward")


def run_profile(arguments: Namespace) -> None:
    config, places = load_config(config_of(arguments), overrides(arguments))
    batch_size = config.train.batch_size
    if batch_size == "full":
        raise InputError("the batch size is 'full', but profile reads no data. Add --batch-size N.")
    with places.blame():
        core = ModelCore.from_config(config)
    print(f"backend: {core.backend_note}; batches of {batch_size:,}", file=sys.stderr)
    with places.blame():
        blocks = profile(core, batch_size, config.data.augment if config.data else Augment())
    if profiling.is_emulated(core.ops):
        warn("note: this card is a stand-in, which says nothing about speed, so nothing is timed")
    once = [block for block in blocks if not block.training]
    if once:
        last = once[-1].layers[-1].name
        warn(f"note: the blocks up to {last} run once for each sample, and not in every epoch")

    rows = [_row(block) for block in blocks]
    total = _passes(blocks)
    if arguments.json:
        how = {"backend": core.ops.name, "precision": core.ops.precision, "batch_size": batch_size}
        print(json.dumps({**how, "blocks": rows, "total": total}, indent=2))
        return
    cells = [
        [" + ".join(row["layers"]), "×".join(map(str, row["output_shape"])), *_cells(row, total)]
        for row in rows
    ]
    print(table(HEADER, [*cells, ["total", "", *_cells(total, total)]]))


def _row(block: Block) -> dict[str, Any]:
    names = [layer.name for layer in block.layers]
    shape = block.layers[-1].output_shape
    return {"layers": names, "output_shape": list(shape), **_passes([block])}


def _passes(blocks: Sequence[Block]) -> dict[str, Any]:
    return {
        "forward": _together([block.forward for block in blocks]),
        "backward": _together([block.backward for block in blocks if block.backward]),
    }


def _together(passes: Sequence[Pass]) -> dict[str, Any] | None:
    if not passes:
        return None
    flops = sum(one.flops for one in passes)
    seconds = sum(one.seconds for one in passes) or None
    speed = flops / seconds / 1e9 if flops and seconds else None
    return {"seconds": seconds, "flops": flops, "gflops_per_second": speed}


def _cells(row: dict[str, Any], total: dict[str, Any]) -> list[str]:
    if row["forward"]["seconds"] is None:
        return ["n/a"] * 5
    cells = []
    for one in (row[direction] for direction in DIRECTIONS):
        speed = one and one["gflops_per_second"]
        cells.append(f"{1000 * one['seconds']:,.3f}" if one else "")
        cells.append(f"{speed:,.1f}" if speed else "")
    return [*cells, f"{_seconds(row) / _seconds(total):.1%}"]


def _seconds(row: dict[str, Any]) -> float:
    return sum(row[direction]["seconds"] for direction in DIRECTIONS if row[direction])
