"""Each convolution of a network alone: our chosen plan, our best plan, and cuDNN."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np

from cnnlab.backends.cuda import CudaBackend
from cnnlab.backends.cuda.conv.tiles import Plan
from cnnlab.backends.cuda.conv.trial import Direction
from cnnlab.backends.cuda.runtime.window import Window
from cnnlab.config import load_config
from cnnlab.layers import Conv
from cnnlab.layers.base import walk
from cnnlab.support.tables import table
from scripts.benchmarks import gpu_peer
from scripts.benchmarks.gpu_timing import by_turns, in_a_graph
from scripts.benchmarks.workloads import Workload

TURN_SECONDS = 0.002
HEADER = ("layers", "µs", "TFLOP/s", "cuDNN's", "speed-up", "chosen", "best", "its TFLOP/s")


class Seconds(NamedTuple):
    chosen: float
    best: float
    cudnn: float


def report(gpu: CudaBackend, chosen: Sequence[Workload], rounds: int) -> Iterator[str]:
    yield gpu_peer.start(gpu.precision)
    verdicts = []
    for workload in chosen:
        rows, total = [], np.zeros(len(Seconds._fields))
        for (direction, g), layers in products_of(workload).items():
            seconds, best = _race(gpu, direction, g, rounds)
            rows.append(
                _row(
                    direction, g, layers, seconds, gpu.convolutions.kernels.plan(direction, g), best
                )
            )
            total += layers * np.array(seconds)
        yield table([f"{workload.network} at {workload.batch}", *HEADER], rows)
        ours, tuned, cudnn = total
        verdicts.append(f"{workload.network} {cudnn / ours:.2f}× ({cudnn / tuned:.2f}×)")
    yield f"speed-up over cuDNN (with the best plans): {', '.join(verdicts)}"


def products_of(workload: Workload) -> Counter[tuple[Direction, Window]]:
    """Those of a training step, which needs no dx of the first layer."""
    layers = walk(load_config(workload.network)[0].network.layers)
    products: Counter[tuple[Direction, Window]] = Counter()
    for index, conv in enumerate(layer for layer in layers if isinstance(layer, Conv)):
        g = Window.of(conv.geometry, workload.batch, conv.input_shape[-1], conv.filters)
        directions = ("forward", "dx", "dw") if index else ("forward", "dw")
        products.update((direction, g) for direction in directions)
    return products


def _race(gpu: CudaBackend, direction: Direction, g: Window, rounds: int) -> tuple[Seconds, Plan]:
    product, plans = _product(gpu, direction, g), gpu.convolutions.kernels.plans(direction, g)
    contestants = {plan: in_a_graph(gpu.device, partial(product, plan=plan)) for plan in plans}
    cudnn = gpu_peer.convolution(direction, g, gpu.precision)
    results = by_turns(contestants | {"cuDNN": cudnn}, rounds, TURN_SECONDS)
    best = min(plans, key=lambda plan: results[plan].median)
    names = gpu.convolutions.kernels.plan(direction, g), best, "cuDNN"
    return Seconds(*(results[name].median for name in names)), best


def _product(gpu: CudaBackend, direction: Direction, g: Window) -> Callable[..., object]:
    """The values are random, as a GPU draws less power on zeros and so runs faster."""
    some = gpu.real.encode(np.random.default_rng(0).standard_normal(100_003))
    x, w, dy = (gpu.upload(np.resize(some, shape)) for shape in (g.x_shape, g.w_shape, g.y_shape))
    return {
        "forward": partial(gpu.convolutions.kernels.forward, x, w, None, g),
        "dx": partial(gpu.convolutions.kernels.dx, dy, w, g),
        "dw": partial(gpu.convolutions.kernels.dw, dy, x, gpu.gpu.empty(g.w_shape), None, g),
    }[direction]


def _row(
    direction: Direction, g: Window, layers: int, seconds: Seconds, chosen: Plan, best: Plan
) -> list[str]:
    teraflops = 2 * prod(g.y_shape) * g.R * g.S * g.C / 1e12
    return [
        *(f"{g.H}×{g.W}, {g.C}→{g.K}, {direction}", str(layers), f"{seconds.chosen * 1e6:,.1f}"),
        *(f"{teraflops / seconds.chosen:.1f}", f"{teraflops / seconds.cudnn:.1f}"),
        f"{seconds.cudnn / seconds.chosen:.2f}×",
        *(f"{plan.tile.name} /{plan.splits}" for plan in (chosen, best)),
        f"{teraflops / seconds.best:.1f}",
    ]
