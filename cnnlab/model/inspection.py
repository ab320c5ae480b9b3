"""Looking inside a model: its inner layers' outputs, and its gradients."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cnnlab.backends.base import Backend
from cnnlab.backends.types import Array, Shape, Tick
from cnnlab.data import scales
from cnnlab.data.batches import Samples
from cnnlab.data.preprocessing import Preprocessing, as_finite, as_numbers
from cnnlab.data.views import Views
from cnnlab.layers import Dense
from cnnlab.layers.base import Context, Layer, Trace, walk
from cnnlab.layers.chain import backward_all, forward_all
from cnnlab.layers.containers import written_out
from cnnlab.layers.parameters import download_all
from cnnlab.model import fusion, memory
from cnnlab.model.core import ModelCore
from cnnlab.model.inference import BATCH, infer
from cnnlab.support.errors import InputError, suggest
from cnnlab.support.options import Flag, checked
from cnnlab.support.text import html_table, show_number, table

TRACED_VALUES = 1 << 25  # of a batch whose every output is kept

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
        weight = core.loss.per_sample(batch.count)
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


# ---- Traces ----


class Traces(dict[str, Trace]):
    """Each layer's trace by its name. It prints as a table."""

    HEADER = ("layer", "ā (signal)", "a (output)", "Δ (delta)")
    MOST_SAMPLES = 4  # that get a row each
    MOST_VALUES = 6  # that are written out in a cell

    def __repr__(self) -> str:
        return table(self.HEADER, list(self._rows()))

    def _repr_html_(self) -> str:
        return html_table(self.HEADER, list(self._rows()))

    def _rows(self) -> Iterator[list[str]]:
        for name, trace in self.items():
            arrays = trace.signal, trace.output, trace.delta
            is_small = all(array[0].size <= self.MOST_VALUES for array in arrays)
            if is_small and len(trace.output) <= self.MOST_SAMPLES:
                for sample, values in enumerate(zip(*arrays, strict=True)):
                    yield ["" if sample else name, *map(_as_list, values)]
            else:
                yield [name, *map(_as_range, arrays)]


def _as_list(values: np.ndarray) -> str:
    return f"[{', '.join(show_number(value, 4) for value in values.flat)}]"


def _as_range(values: np.ndarray) -> str:
    shape = "×".join(map(str, values.shape))
    return f"{shape}: {show_number(values.min())} to {show_number(values.max())}"


def trace(
    core: ModelCore, x: ArrayLike, y: ArrayLike | None, dy: ArrayLike | None, training: bool
) -> Traces:
    training = checked("training", Flag, training)
    if (y is None) == (dy is None):
        raise InputError(
            "trace needs either the targets y or an output_gradient to go backward from. "
            "For the forward pass alone, use model.activations."
        )
    with core.working(once=True):
        batch = _one_batch(core, x, y, copies=2)  # gradients too
        if dy is None:
            done = from_loss(core, batch, core.loss.per_sample(batch.count), training)
        else:
            dy = _checked_gradient(core, dy, batch.count)
            done = from_gradient(core, core.network.layers, batch, dy, training)
        return Traces({name: done.download(name) for name in done.traces})


def _checked_gradient(core: ModelCore, values: ArrayLike, count: int) -> np.ndarray:
    dy = as_finite(as_numbers(values, "output_gradient"), core.ops.dtype, "output_gradient")
    shape = (count, *core.network.output_shape)
    if dy.shape != shape:
        raise InputError(
            f"output_gradient has shape {dy.shape}, but the model's output for x has {shape}. "
            "Give a value for each output of each sample."
        )
    return dy


@dataclass
class Pass:
    """A pass forward and backward, whose arrays are still in the backend's memory."""

    ops: Backend
    traces: dict[str, Trace]
    factor: float  # that every gradient has been multiplied by, to fit fp16

    def download(self, name: str) -> Trace:
        trace = self.traces[name].download(self.ops)
        for gradient in trace.delta, trace.output_gradient:
            if gradient is not None:
                gradient /= self.factor
        return trace

    def has_overflowed(self) -> bool:
        deltas = (trace.delta for trace in self.traces.values() if trace.delta is not None)
        return not all(np.isfinite(self.ops.download(delta)).all() for delta in deltas)


def from_loss(core: ModelCore, batch: Samples, weight: float, training: bool) -> Pass:
    """Goes backward from the loss, in which each sample counts at that `weight`."""

    def slope(z: Array, factor: float, ctx: Context) -> Array:
        dz = core.meter().add(z, batch.y, weight * factor, ctx.clock)
        assert ctx.traces is not None
        for final in core.network.layers[len(core.body) :]:  # which the loss takes in
            ctx.traces[str(final.name)] = Trace(z, core.loss.finish(core.ops, z), dz)
        return dz

    return _traced(core, core.body, batch, slope, training)


def from_gradient(
    core: ModelCore,
    layers: list[Layer],
    batch: Samples,
    dy: np.ndarray,
    training: bool,
    first: int = 0,
) -> Pass:
    """Goes backward from the gradient dy of the last layer's output, as far as layers[first]."""

    def slope(y: Array, factor: float, ctx: Context) -> Array:
        gradient = core.ops.scale(y, 1.0)  # a new array, in the precision of the activations
        with np.errstate(over="ignore"):
            core.ops.write(gradient, factor * dy.reshape(y.shape))
        return gradient

    return _traced(core, layers, batch, slope, training, first)


def _traced(
    core: ModelCore,
    layers: list[Layer],
    batch: Samples,
    slope: Callable[[Array, float, Context], Array],
    training: bool,
    first: int = 0,
) -> Pass:
    """`slope` gives the gradient of the last layer's output, times a factor."""
    ops = core.ops
    for factor in ops.loss_factors:  # only fp16 has more than one
        done = Pass(ops, {}, factor)
        ctx = Context(ops, training, ops.clock(Tick()), core.seed, traces=done.traces)
        y = forward_all(layers, batch.inputs(batch.count, ctx.clock), ctx)
        backward_all(layers[first:], slope(y, factor, ctx), ctx, need_dx=True)
        if factor == ops.loss_factors[-1] or not done.has_overflowed():
            break
    return done


def traced_batch(core: ModelCore, wanted: int = 1) -> int:
    """How many samples to trace at once: at least those `wanted`, if the memory allows it."""
    values = 2 * traced_values(core)  # gradients too
    has_room = memory.fits_easily(core.ops, 2 * wanted * values * core.ops.dtype.itemsize)
    size = max(min(TRACED_VALUES // values, BATCH), wanted if has_room else 1)
    core.require_batch(2 * size)
    return size


def traced_values(core: ModelCore) -> int:
    shapes = [layer.output_shape for layer in walk(core.network.layers)]
    return sum(map(math.prod, [core.network.input_shape, *shapes]))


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
