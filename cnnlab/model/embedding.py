"""The output of an inner layer for any number of samples, preprocessed as for `predict`."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from cnnlab.backends.types import Array, Shape
from cnnlab.data.views import Views
from cnnlab.layers import Dense
from cnnlab.layers.base import Context, Layer, Trace, walk
from cnnlab.layers.chain import forward_all
from cnnlab.layers.containers import written_out
from cnnlab.model import fusion
from cnnlab.model.core import ModelCore
from cnnlab.model.inference import infer
from cnnlab.support.errors import InputError, suggest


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
