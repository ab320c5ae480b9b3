"""Where a training step spends its time: each block of the plan, forward and backward."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from cnnlab.backends.augmentation import Augment
from cnnlab.backends.base import Backend
from cnnlab.backends.cuda import CudaBackend
from cnnlab.backends.cuda.runtime.replay import no_garbage_collection
from cnnlab.backends.types import Array, Tick, Tuning
from cnnlab.data.batches import Samples
from cnnlab.layers.base import Context, Layer, walk
from cnnlab.layers.chain import backward_all, forward_all
from cnnlab.layers.containers import written_out
from cnnlab.model.core import ModelCore
from cnnlab.training import feature_cache

ROUNDS = 5  # after one that is not counted, in which kernels compile and memory is first touched


@dataclass
class Pass:
    """One direction through one block, for a whole batch."""

    flops: int  # two for each multiply-add with a weight
    times: list[float] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        """0 if it was not timed."""
        return statistics.median(self.times[1:] or [0])


@dataclass
class Block:
    planned: Layer  # what runs
    layers: list[Layer]  # what that stands for
    training: bool  # False for frozen layers whose outputs are computed once, before training
    need_dx: bool
    forward: Pass
    backward: Pass | None  # None where no gradient passes


class _Keeping(Context):
    """Hands out what a layer saved any number of times, so that its backward can run again."""

    def __init__(self, core: ModelCore, training: bool, clock: Any) -> None:
        super().__init__(core.ops, training, clock, core.seed, learning=training)
        self.kept: dict[str | None, tuple[Any, ...]] = {}

    def save(self, layer: Layer, *values: Any) -> None:
        if self.training:
            self.kept[layer.name] = values

    def restore(self, layer: Layer) -> tuple[Any, ...]:
        return self.kept[layer.name]


def profile(core: ModelCore, batch_size: int, augment: Augment) -> list[Block]:
    """On random inputs. An emulated card's times mean nothing, so its blocks get none."""
    core.require_batch(batch_size, "train", "batch_size")
    blocks = _blocks(core, batch_size, augment)
    if is_emulated(core.ops):
        return blocks
    shape = batch_size, *core.network.input_shape
    x = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    with core.working():
        samples = Samples(core.ops, x, None, core.preprocessing)

        def step() -> None:
            ctx = Context(core.ops, True, core.ops.clock(Tick()), core.seed)
            z = forward_all(core.training_plan, samples.inputs(batch_size, ctx.clock), ctx)
            backward_all(core.training_plan, z, ctx, need_dx=False)

        core.ops.tune(step, Tuning(core.tune, math.inf, known={}))  # as for a long run
        for _ in range(1 + ROUNDS):
            _time_once(core, blocks, samples)
    return blocks


def _time_once(core: ModelCore, blocks: list[Block], samples: Samples) -> None:
    """In the order of a real step, so that each block finds the caches as it would there."""
    replays = core.network.capturable
    clock = core.ops.clock(Tick())
    signal: Array = samples.inputs(samples.count, clock)
    contexts = []
    for block in blocks:
        contexts.append(_Keeping(core, block.training, clock))
        work = partial(forward_all, [block.planned], signal, contexts[-1])
        signal, seconds = timed(core.ops, work, replays)
        block.forward.times.append(seconds)
    for block in reversed(blocks):  # the output has the shape of its gradient, so it stands in
        if block.backward is not None:
            work = partial(backward_all, [block.planned], signal, contexts.pop(), block.need_dx)
            signal, seconds = timed(core.ops, work, replays)
            block.backward.times.append(seconds)


def _blocks(core: ModelCore, batch_size: int, augment: Augment) -> list[Block]:
    learns = any(layer.learns() for layer in core.body)
    fixed = feature_cache.fixed_layers(core, augment, samples=1) if learns else 0
    plan = [(planned, False) for planned in core.part(slice(fixed)).inference_plan]
    plan += [(planned, True) for planned in core.part(slice(fixed, None)).training_plan]

    layers = written_out(core.body) if core.fuse else core.body
    place = {layer.name: index for index, layer in enumerate(layers)}
    starts = [place[planned.name] for planned, _ in plan]  # a block has its first layer's name
    blocks = []
    need_dx = False
    for (planned, training), start, end in zip(plan, starts, [*starts[1:], None], strict=True):
        own = layers[start:end]
        forward = Pass(2 * batch_size * sum(layer.macs() for layer in walk(own)))
        has_backward = need_dx or planned.learns()
        backward = Pass(2 * batch_size * _backward_macs(own, need_dx)) if has_backward else None
        blocks.append(Block(planned, own, training, need_dx, forward, backward))
        need_dx = has_backward
    return blocks


def _backward_macs(layers: Sequence[Layer], need_dx: bool) -> int:
    """The gradients of the weights and of the input each cost as much as the forward pass."""
    total = 0
    for layer in layers:
        total += layer.macs() * (layer.learns() + need_dx)
        total += sum(_backward_macs(branch, need_dx) for branch in layer.inside().values())
        need_dx = need_dx or layer.learns()
    return total


# ---- How long some work takes a backend ----


EMULATED = ("Stand-in", "emulator")  # how the name of a card begins that is no hardware


def is_emulated(ops: Backend) -> bool:
    return isinstance(ops, CudaBackend) and ops.device.name.startswith(EMULATED)


def timed(ops: Backend, work: Callable[[], Array], replays: bool) -> tuple[Array, float]:
    """The work's result, and its seconds. It must be fit to run twice.

    A GPU that `replays` its steps as a graph is timed on a graph, by its own clock. The host's
    would mostly show how long Python takes to launch the kernels.
    """
    if isinstance(ops, CudaBackend) and replays:
        result = work()  # which also compiles what it needs, as a recording cannot
        with no_garbage_collection():
            graph = ops.device.capture(work)
        ops.device.seconds(graph)  # the first launch also uploads the graph
        return result, ops.device.seconds(graph)
    wait = ops.device.synchronize if isinstance(ops, CudaBackend) else lambda: None
    wait()
    began = time.perf_counter()
    result = work()
    wait()
    return result, time.perf_counter() - began
