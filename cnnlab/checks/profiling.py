"""Where a training step spends its time: each block of the plan, forward and backward.

A block is a layer, or several that run fused. The inputs are random, and the loss and the update
are left out. GFLOP/s counts the operations as direct convolution would do them. A GPU times each
block as a graph, by its own clock.
"""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from itertools import pairwise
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
from cnnlab.layers.containers import Concat, written_out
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
    # Of a U-Net's concat, whose own times are then only those of joining and parting the maps.
    branches: list[list["Block"]] = field(default_factory=list)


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
        return _in_order(blocks)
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
    return _in_order(blocks)


def _in_order(blocks: list[Block]) -> list[Block]:
    ordered = []
    for block in blocks:
        for branch in block.branches:
            ordered += _in_order(branch)
        ordered.append(block)
    return ordered


def _time_once(core: ModelCore, blocks: list[Block], samples: Samples) -> None:
    """In the order of a real step, so that each block finds the caches as it would there."""
    clock = core.ops.clock(Tick())
    contexts: list[Context] = []
    z = _time_forward(core, blocks, samples.inputs(samples.count, clock), clock, contexts)
    _time_backward(core, blocks, z, contexts)  # z has the shape of its gradient, so it stands in


def _time_forward(
    core: ModelCore, blocks: list[Block], x: Array, clock: Any, contexts: list[Context]
) -> Array:
    """Adds a context for each block that backward will come to."""
    for block in blocks:
        if block.branches:
            parts = [_time_forward(core, one, x, clock, contexts) for one in block.branches]
            work = partial(core.ops.concat, parts)
        else:
            ctx = _Keeping(core, block.training, clock)
            contexts += [ctx] if block.backward else []
            work = partial(forward_all, [block.planned], x, ctx)
        x, seconds = timed(core.ops, work, core.network.capturable)
        block.forward.times.append(seconds)
    return x


def _time_backward(
    core: ModelCore, blocks: list[Block], dy: Array, contexts: list[Context]
) -> Array:
    run = partial(timed, core.ops, replays=core.network.capturable)
    for block in reversed(blocks):
        if block.backward is None:
            break
        if isinstance(block.planned, Concat) and block.branches:
            parts, seconds = run(partial(core.ops.split, dy, block.planned.widths))
            pairs = reversed(list(zip(block.branches, parts, strict=True)))
            each = [_time_backward(core, branch, part, contexts) for branch, part in pairs]
            dy, adding = run(partial(reduce, core.ops.add, each)) if block.need_dx else (None, 0)
            seconds += adding
        else:
            dy, seconds = run(
                partial(backward_all, [block.planned], dy, contexts.pop(), block.need_dx)
            )
        block.backward.times.append(seconds)
    return dy


def _blocks(core: ModelCore, batch_size: int, augment: Augment) -> list[Block]:
    learns = any(layer.learns() for layer in core.body)
    fixed = feature_cache.fixed_layers(core, augment, samples=1) if learns else 0

    def blocks_of(plan: list[Layer], layers: list[Layer], once: int, need_dx: bool) -> list[Block]:
        """The first `once` of the plan run before training."""
        layers = written_out(layers) if core.fuse else layers
        place = {layer.name: index for index, layer in enumerate(layers)}
        starts = [place[planned.name] for planned in plan]  # a block has its first layer's name
        blocks = []
        for index, (start, end) in enumerate(pairwise([*starts, len(layers)])):
            planned = plan[index]
            own = layers[start:end]
            block = Block(planned, own, index >= once, need_dx, Pass(0), Pass(0))
            if _is_a_level(own[0]):
                inside = zip(planned.inside().values(), own[0].inside().values(), strict=True)
                block.branches = [blocks_of(*branch, 0, need_dx) for branch in inside]
            else:
                block.forward = Pass(2 * batch_size * sum(layer.macs() for layer in walk(own)))
                block.backward = Pass(2 * batch_size * _backward_macs(own, need_dx))
            need_dx = need_dx or planned.learns()
            blocks.append(block if need_dx else replace(block, backward=None))
        return blocks

    frozen = core.part(slice(fixed)).inference_plan
    plan = [*frozen, *core.part(slice(fixed, None)).training_plan]
    return blocks_of(plan, core.body, len(frozen), need_dx=False)


def _is_a_level(layer: Layer) -> bool:
    """A U-Net's concat holds all its smaller maps. As one row, it would hide nearly everything."""
    enlarges = any(one.is_built_in("upsample", "conv_transpose") for one in walk([layer]))
    return isinstance(layer, Concat) and enlarges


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
