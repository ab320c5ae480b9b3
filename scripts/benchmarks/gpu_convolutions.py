"""Each convolution of a network alone: our chosen plan, our best plan, and cuDNN."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np

from cnnlab.backends.cuda import CudaBackend
from cnnlab.backends.cuda.conv.problem import Direction, Epilogue, Problem
from cnnlab.backends.cuda.conv.split_k import Gradients
from cnnlab.backends.cuda.conv.verification import Trial
from cnnlab.backends.geometry import Window
from cnnlab.config import load_config
from cnnlab.layers import Conv
from cnnlab.layers.base import walk
from cnnlab.support.text import table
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
            seconds, *names = _race(gpu, direction, g, rounds)
            rows.append(_row(direction, g, layers, seconds, *names))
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


def _race(
    gpu: CudaBackend, direction: Direction, g: Window, rounds: int
) -> tuple[Seconds, str, str]:
    """Also the names of the rule's plan and of the best."""
    ours = _contestants(gpu, direction, g)
    contestants = {name: in_a_graph(gpu.device, work) for name, work in ours.items()}
    cudnn = gpu_peer.convolution(direction, g, gpu.precision)
    results = by_turns(contestants | {"cuDNN": cudnn}, rounds, TURN_SECONDS)
    chosen, best = next(iter(ours)), min(ours, key=lambda name: results[name].median)
    return Seconds(*(results[name].median for name in (chosen, best, "cuDNN"))), chosen, best


def _contestants(gpu: CudaBackend, direction: Direction, g: Window) -> dict[str, Callable]:
    """The one that an untuned step uses comes first."""
    problem, stem, found = Problem(direction, g), gpu.convolutions.stem, {}
    if direction != "dx" and stem.takes(g):
        trial = Trial.random(gpu.gpu, g)
        x, w, dy = trial.x, trial.w, trial.dy
        dw = gpu.zeros(g.w_shape)

        def gradient() -> None:
            stem.dw(dy, x, dw, None, g, later := Gradients())
            later.finish(gpu.gpu)

        forward = partial(stem.forward, x, w, g, Epilogue())
        found["stem"] = gradient if direction == "dw" else forward
    run = gpu.tuner.runner(problem)
    return found | {plan.name: partial(run, plan) for plan in gpu.tuner.candidates(problem, False)}


def _row(
    direction: Direction, g: Window, layers: int, seconds: Seconds, chosen: str, best: str
) -> list[str]:
    teraflops = 2 * prod(g.y_shape) * g.R * g.S * g.C / 1e12
    return [
        *(f"{g.H}×{g.W}, {g.C}→{g.K}, {direction}", str(layers), f"{seconds.chosen * 1e6:,.1f}"),
        *(f"{teraflops / seconds.chosen:.1f}", f"{teraflops / seconds.cudnn:.1f}"),
        f"{seconds.cudnn / seconds.chosen:.2f}×",
        *(chosen, best),
        f"{teraflops / seconds.best:.1f}",
    ]
