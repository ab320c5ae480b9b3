"""Looking inside a model: its raw outputs, activations and gradients, with no preprocessing."""

import numpy as np
from numpy.typing import ArrayLike

from cnnlab.backends.types import Tick
from cnnlab.data.batches import Samples
from cnnlab.data.preprocessing import Preprocessing, as_inputs
from cnnlab.layers.base import Context, Trace
from cnnlab.layers.chain import backward_all, forward_all
from cnnlab.layers.parameters import download_all
from cnnlab.model import fusion
from cnnlab.model.core import ModelCore
from cnnlab.model.inference import infer


def forward(core: ModelCore, x: ArrayLike) -> np.ndarray:
    ops = core.ops
    network = core.network
    x = _as_floats(core, x)
    plan = fusion.plan(network.layers, ops, False, core.fuse)
    with core.working():
        batches = infer(ops, network, plan, Preprocessing(), x, None)
        return np.concatenate([ops.download(batch.outputs) for batch in batches])


def activations(core: ModelCore, x: ArrayLike) -> dict[str, np.ndarray]:
    ops = core.ops
    traces = dict[str, Trace]()
    with core.working(once=True):
        batch = _one_batch(core, _as_floats(core, x), None)
        inputs = batch.inputs(batch.count, ops.clock(Tick()))
        forward_all(core.network.layers, inputs, Context(ops, training=False, traces=traces))
        return {name: ops.download(trace.output) for name, trace in traces.items()}


def gradients(core: ModelCore, x: ArrayLike, y: ArrayLike) -> tuple[float, dict[str, np.ndarray]]:
    ops = core.ops
    x = _as_floats(core, x)
    with core.working():
        batch = _one_batch(core, x, core.checked_targets(y, len(x)))
        weight = core.loss.weight(len(x))
        for factor in ops.loss_factors:  # only fp16 has more than one
            meter = core.meter()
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
    ops = core.ops
    x = _as_floats(core, x)
    traces = dict[str, Trace]()
    with core.working(once=True):
        batch = _one_batch(core, x, core.checked_targets(y, len(x)), copies=2)  # gradients too
        ctx = Context(ops, True, ops.clock(Tick()), core.seed, traces=traces)
        z = forward_all(core.body, batch.inputs(len(x), ctx.clock), ctx)
        dz = core.meter().add(z, batch.y, core.loss.weight(len(x)), ctx.clock)
        backward_all(core.body, dz, ctx, need_dx=True)
        for final in core.network.layers[len(core.body) :]:
            traces[str(final.name)] = Trace(z, core.loss.finish(ops, z), dz)
        return {name: trace.download(ops) for name, trace in traces.items()}


def _as_floats(core: ModelCore, x: ArrayLike) -> np.ndarray:
    x = as_inputs(x, core.network.input_shape, core.ops.dtype)
    if _seems_raw(x, core.preprocessing):
        advice = "Pass model.preprocess(x), or for features call model.embed(x)."
        core.warn_once("raw", f"this method does not scale or normalise as predict does. {advice}")
    return x.astype(core.ops.dtype, copy=False)


def _seems_raw(x: np.ndarray, how: Preprocessing) -> bool:
    """Normalised images have values below 0, unless they are all brighter than the mean."""
    if x.dtype == np.uint8:
        return bool(how.normalization or how.pixels == "0-1")
    centred = how.normalization is not None and min(how.normalization.mean) > 0
    top = 255 if how.pixels == "0-255" else 1
    return centred and x.ndim == 4 and 0 <= x.min() < x.max() and (x.max() <= top or x.max() > 20)


def _one_batch(core: ModelCore, x: np.ndarray, y: np.ndarray | None, copies: int = 1) -> Samples:
    core.require_batch(copies * len(x))
    return Samples(core.ops, x, y, Preprocessing())
