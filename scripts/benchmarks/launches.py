"""Counts the launches of a training step or a forward pass, and their bytes. It needs no GPU.

python -m scripts.benchmarks.launches

A launch counts as moving each array that it is given once, whole.
"""

from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import Mock, patch

import numpy as np

from cnnlab import Model
from cnnlab.api.model import core_of
from cnnlab.backends import cuda
from cnnlab.backends.cuda.conv.problem import (
    Direction,
    Plan,
    count_tiles,
    product_of,
    skipping_depths,
)
from cnnlab.backends.cuda.conv.tensor_cores import STEP
from cnnlab.backends.cuda.runtime.device import Device, DeviceArray, Grid
from cnnlab.backends.cuda.runtime.gpu import ceil_div
from cnnlab.backends.cuda.runtime.launcher import Launcher
from cnnlab.backends.geometry import Window
from cnnlab.layers.base import Context
from cnnlab.layers.chain import forward_all
from scripts.benchmarks import workloads
from scripts.benchmarks.workloads import Workload

PRECISIONS = ("bf16", "fp16", "fp32")
WORKLOADS = (
    Workload("cnn4", 128),
    Workload("vgg16", 128),
    Workload("resnet18", 128),
    Workload("cifar10_fast", 2000),
    Workload("resnet50", 128, training=False),
)


class Recorder(Device):
    """An H100 that runs nothing, and notes what it is asked for."""

    name, capability, multiprocessors, shared_limit = "recorder", (9, 0), 132, 227 * 1024
    safety_net = False

    def __init__(self) -> None:
        self.launches: list[str] = []
        self.others: list[str] = []

    def memory_limit(self) -> int:
        return 80 << 30

    def allocate(self, size: int) -> SimpleNamespace:
        return SimpleNamespace(ptr=4096)

    def copy_in(self, address, values) -> None:
        self.others.append("copy_in")

    def copy_out(self, values, address) -> None:
        self.others.append("copy_out")
        values.reshape(-1).view(np.uint8).fill(0x3C)  # a small positive number in every format

    def compile(self, source: str, names: Sequence[str]) -> dict[str, str]:
        self.others.append("compile")
        return {name: name for name in names}

    def launch(self, kernel, grid, block, arguments, shared=0) -> None:
        self.launches.append(kernel)

    def synchronize(self) -> None:
        self.others.append("synchronize")

    def capture(self, work, sharing=None) -> Mock:
        work()
        return Mock()

    mark = seconds = allocate_pinned = copy_in_beside = lend = borrow = connect = Mock()


class Launch(NamedTuple):
    kernel: str
    arrays: list[DeviceArray]
    again: Callable[[], None]  # it keeps the arrays allocated

    @property
    def bytes_moved(self) -> int:
        return sum(array.nbytes for array in self.arrays)


class _Spy(Launcher):
    def __init__(self, launcher: Launcher) -> None:
        super().__init__(launcher.device, launcher.real)
        self.seen: list[Launch] = []

    def __call__(self, kernel: str, grid: Grid, *arguments: Any, **options: Any) -> None:
        launch = partial(super().__call__, kernel, grid, *arguments, **options)
        launch()
        arrays = [argument for argument in arguments if isinstance(argument, DeviceArray)]
        self.seen.append(Launch(kernel, arrays, launch))


def launches_of(workload: Workload, model: Model) -> list[Launch]:
    """Those of the second step, as the first also makes what lasts."""
    if workload.training:
        step = workloads.ours(workload, model, replays=False)
    else:
        step = _forward_pass(model, workload.batch)
    step()
    gpu = core_of(model).ops.gpu
    with patch.object(gpu, "launch", _Spy(gpu.launch)) as spy:
        step()
    return spy.seen


def _forward_pass(model: Model, batch: int) -> Callable[[], object]:
    """Of the whole batch at once, where `predict` might take it in parts."""
    core = core_of(model)
    x = core.ops.gpu.empty_real((batch, *model.input_shape))
    return lambda: forward_all(core.inference_plan, x, Context(core.ops, training=False))


def tensor_products(direction: Direction, g: Window, plan: Plan) -> int:
    """The multiply-adds that a plan's tensor cores do. Tiles and steps are always whole."""
    tile, product = plan.tile, product_of(direction, g, plan.tile.skipping)
    if tile.skipping:
        depths = skipping_depths(direction, g)
    elif product.phases == 1:
        depths = [product.depth]
    else:
        raise ValueError("the phases of a strided dx are not counted")
    steps = sum(ceil_div(depth, STEP) for depth in depths)
    return count_tiles(product, tile) * tile.rows * tile.columns * steps * STEP


def _cell(workload: Workload, precision: str) -> str:
    with patch.object(cuda, "open_gpu", partial(cuda.CudaBackend, Recorder())):
        launches = launches_of(workload, workload.model("cuda", precision))
    moved = sum(launch.bytes_moved for launch in launches)
    return f"{len(launches)} launches, {moved / 1e6:,.0f} MB"


def main() -> None:
    """Prints the table of docs/architecture.md."""
    print(f"| Config | Batch | {' | '.join(f'`{precision}`' for precision in PRECISIONS)} |")
    print("|---" * (2 + len(PRECISIONS)) + "|")
    for workload in WORKLOADS:
        cells = [_cell(workload, precision) for precision in PRECISIONS]
        name = f"`{workload.network}`" + ("" if workload.training else ", inference")
        print(f"| {name} | {workload.batch} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
