"""Looking inside a model: its raw outputs, activations and gradients, with no preprocessing."""

import numpy as np
from numpy.typing import ArrayLike

from cnnlab.backends.types import Tick
from cnnlab.data.batches import Samples
from cnnlab.data.preprocessing import Preprocessing, as_inputs
from cnnlab.layers.base import Context, Trace
from cnnlab.layers.chain import backward_all, forward_all
from cnnlab.layers.parameters import download_all
from cnnlab.losses import LossMeter
from cnnlab.model import fusion
from cnnlab.model.core import ModelCore
from cnnlab.model.inference import infer


def forward(core: ModelCore, x: ArrayLike) -> np.ndarray:
    ops, network = core.ops, core.network
    x, plan = _as_floats(core, x), fusion.plan(network.layers, ops, False, core.fuse)
    with core.working():
        batches = infer(ops, network, plan, Preprocessing(), x, None)
        return np.concatenate([ops.download(batch.outputs) for batch in batches])


def activations(core: ModelCore, x: ArrayLike) -> dict[str, np.ndarray]:
    ops, traces = core.ops, dict[str, Trace]()
    with core.working():
        batch = _one_batch(core, _as_floats(core, x), None)
        inputs = batch.inputs(batch.count, ops.clock(Tick()))
        forward_all(core.network.layers, inputs, Context(ops, training=False, traces=traces))
        return {name: ops.download(trace.output) for name, trace in traces.items()}


def gradients(core: ModelCore, x: ArrayLike, y: ArrayLike) -> tuple[float, dict[str, np.ndarray]]:
    ops, x = core.ops, _as_floats(core, x)
    with core.working():
        batch, weight = (
            _one_batch(core, x, core.checked_targets(y, len(x))),
            core.loss.weight(len(x)),
        )
        for factor in ops.loss_factors:  # only fp16 has more than one
            meter = LossMeter(core.loss, ops)
            ctx = Context(ops, training=True, clock=ops.clock(Tick()), seed=core.seed)
            inputs = batch.inputs(len(x), ctx.clock)
            core.backpropagate(inputs, batch.y, weight * factor, meter, ctx)
            found = download_all(ops, core.parameters.views(core.parameters.gradients))
            if all(np.isfinite(gradient).all() for gradient in found.values()):
                break
        for gradient in found.values():
            gradient /= factor
        return meter.read()[0], found


def trace(core: ModelCore, x: ArrayLike, y: ArrayLike) -> dict[str, Trace]:
    ops, x, traces = core.ops, _as_floats(core, x), dict[str, Trace]()
    with core.working():
        batch = _one_batch(core, x, core.checked_targets(y, len(x)), copies=2)  # gradients too
        ctx = Context(ops, True, ops.clock(Tick()), core.seed, traces=traces)
        z = forward_all(core.body, batch.inputs(len(x), ctx.clock), ctx)
        dz = LossMeter(core.loss, ops).add(z, batch.y, core.loss.weight(len(x)), ctx.clock)
        backward_all(core.body, dz, ctx, need_dx=True)
        for final in core.network.layers[len(core.body) :]:
            traces[str(final.name)] = Trace(z, core.loss.finish(ops, z), dz)
        return {name: trace.download(ops) for name, trace in traces.items()}


def _as_floats(core: ModelCore, x: ArrayLike) -> np.ndarray:
    dtype = core.ops.dtype
    return as_inputs(x, core.network.input_shape, dtype).astype(dtype, copy=False)


def _one_batch(core: ModelCore, x: np.ndarray, y: np.ndarray | None, copies: int = 1) -> Samples:
    core.require_batch(copies * len(x))
    return Samples(core.ops, x, y, Preprocessing())
