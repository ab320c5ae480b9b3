"""Looking inside a model: its inner layers' outputs, and its gradients."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cnnlab.backends.types import Array, Shape, Tick
from cnnlab.data import scales
from cnnlab.data.batches import Samples
from cnnlab.data.preprocessing import Preprocessing
from cnnlab.data.views import Views
from cnnlab.layers import Dense
from cnnlab.layers.base import Context, Layer, Trace, walk
from cnnlab.layers.chain import backward_all, forward_all
from cnnlab.layers.containers import written_out
from cnnlab.layers.parameters import download_all
from cnnlab.model import fusion
from cnnlab.model.core import ModelCore
from cnnlab.model.inference import infer
from cnnlab.support.errors import InputError, suggest

# ---- uint8, or floats as the first layer takes them ----


def forward(core: ModelCore, x: ArrayLike) -> np.ndarray:
    ops = core.ops
    network = core.network
    x, how = _checked(core, x)
    plan = fusion.plan(network.layers, ops, False, core.fuse)
    with core.working():
        batches = infer(ops, network, plan, how, x, None)
        return np.concatenate([ops.download(batch.outputs) for batch in batches])


def activations(core: ModelCore, x: Any, is_raw: bool = False) -> dict[str, np.ndarray]:
    """If x `is_raw`, it has been checked, and even floats are preprocessed."""
    ops = core.ops
    traces = dict[str, Trace]()
    with core.working(once=True):
        batch = Samples(ops, x, None, core.preprocessing) if is_raw else _one_batch(core, x, None)
        inputs = batch.inputs(batch.count, ops.clock(Tick()))
        forward_all(core.network.layers, inputs, Context(ops, training=False, traces=traces))
        return {name: ops.download(trace.output) for name, trace in traces.items()}


def gradients(core: ModelCore, x: ArrayLike, y: ArrayLike) -> tuple[float, dict[str, np.ndarray]]:
    ops = core.ops
    with core.working():
        batch = _one_batch(core, x, y)
        weight = core.loss.weight(batch.count)
        for factor in ops.loss_factors:  # only fp16 has more than one
            meter = core.meter()
            ctx = Context(ops, training=True, clock=ops.clock(Tick()), seed=core.seed)
            inputs = batch.inputs(batch.count, ctx.clock)
            core.backpropagate(inputs, batch.y, weight * factor, meter, ctx)
            found = download_all(ops, core.parameters.views(core.parameters.gradients))
            if all(np.isfinite(gradient).all() for gradient in found.values()):
                break
        for gradient in found.values():
            gradient /= factor
        return meter.read()[0], found


def trace(core: ModelCore, x: ArrayLike, y: ArrayLike) -> dict[str, Trace]:
    ops = core.ops
    traces = dict[str, Trace]()
    with core.working(once=True):
        batch = _one_batch(core, x, y, copies=2)  # gradients too
        ctx = Context(ops, True, ops.clock(Tick()), core.seed, traces=traces)
        z = forward_all(core.body, batch.inputs(batch.count, ctx.clock), ctx)
        dz = core.meter().add(z, batch.y, core.loss.weight(batch.count), ctx.clock)
        backward_all(core.body, dz, ctx, need_dx=True)
        for final in core.network.layers[len(core.body) :]:
            traces[str(final.name)] = Trace(z, core.loss.finish(ops, z), dz)
        return {name: trace.download(ops) for name, trace in traces.items()}


def _checked(core: ModelCore, x: ArrayLike) -> tuple[np.ndarray, Preprocessing]:
    """x, and what is still to be done to it. uint8 can only be raw, and floats must be ready."""
    x = core.as_inputs(x)
    if x.dtype != np.uint8:
        if not scales.lack_normalization(x, core.preprocessing):
            return x, Preprocessing()
        if x.ndim == 4 or core.preprocessing.pixels:
            raise InputError(
                "x has not been normalised, and this method takes floats as they are. "
                "Pass model.preprocess(x), or uint8."
            )
        # Features have no type that marks them as raw, as pixels have.
        core.warn_once("raw", "x is plainly raw, so it is normalised here as for predict.")
    return core.checked_inputs(x), replace(core.preprocessing, test_augment=Views())


def _one_batch(core: ModelCore, x: ArrayLike, y: ArrayLike | None, copies: int = 1) -> Samples:
    x, how = _checked(core, x)
    targets = None if y is None else core.checked_targets(y, len(x))
    core.require_batch(copies * len(x))
    return Samples(core.ops, x, targets, how)


# ---- Inputs as `predict` takes them, and any number of them ----


class _Tap(Layer):
    """Runs a container, and gives the output of a layer inside it."""

    def __init__(self, container: Layer, name: str) -> None:
        super().__init__(name=name)
        self.container = container

    def forward(self, x: Array, ctx: Context) -> Array:
        traces: dict[str, Trace] = {}
        forward_all([self.container], x, Context(ctx.ops, training=False, traces=traces))
        return traces[str(self.name)].output


def embed(core: ModelCore, x: ArrayLike, name: str | None) -> np.ndarray:
    if name is None:
        layers = written_out(core.network.layers)
        dense = [index for index, one in enumerate(layers) if isinstance(one, Dense)]
        if not dense:
            raise InputError("the model has no dense layer, so name one of its layers as `layer`.")
        return outputs_of(core, layers[: dense[-1]], x, layers[dense[-1]].input_shape)
    layers = core.network.layers
    for index, layer in enumerate(layers):
        for found in (one for one in walk([layer]) if one.name == name):
            last = layer if found is layer else _Tap(layer, name)
            return outputs_of(core, [*layers[:index], last], x, found.output_shape)
    names = [str(one.name) for one in walk(layers)]
    raise InputError(f"layer: the model has no '{name}'. {suggest(str(name), names)}")


def outputs_of(core: ModelCore, layers: list[Layer], x: ArrayLike, shape: Shape) -> np.ndarray:
    """`layers` begin at the model's input, and give samples of that `shape`."""
    ops = core.ops
    x = core.checked_inputs(x)
    how = replace(core.preprocessing, test_augment=Views())
    outputs = np.empty((len(x), *shape), ops.dtype)
    done = 0
    with core.working():
        for batch in infer(
            ops, core.network, fusion.plan(layers, ops, False, core.fuse), how, x, None
        ):
            values = ops.download(batch.outputs)
            outputs[done : done + len(values)] = values
            done += len(values)
    return outputs
