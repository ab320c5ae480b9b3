"""Each built-in layer in ONNX's operators, as opset 13 defines them.

Those take maps as N×C×H×W, so axis 1 holds the channels of a map and the features of a vector.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cnnlab import layers as L
from cnnlab.backends.geometry import Geometry
from cnnlab.interop.onnx_graph import Graph


def translate_all(graph: Graph, layers: Sequence[L.Layer], x: str) -> str:
    """Adds the layers to the graph. `x` names their input, and the result their output."""
    for layer in layers:
        x = graph.layer_outputs[str(layer.name)] = TRANSLATORS[layer.kind](graph, layer, x)
    return x


def _weights(graph: Graph, layer: L.Layer) -> list[str]:
    """A layer declares its tensors in the order in which its ONNX operator takes them."""
    return [graph.weight(parameter.name) for parameter in layer.parameters]


def _window(geometry: Geometry) -> dict[str, Any]:
    """ONNX lists the padding as top, left, bottom, right."""
    g = geometry
    overhang = [
        (g.output[axis] - 1) * g.stride[axis] + g.kernel[axis] - g.padding[axis] - g.input[axis]
        for axis in (0, 1)
    ]
    # The end is padded like the start, unless `same` lets the last window stick out further.
    end = map(max, overhang, g.padding)
    return {"kernel_shape": g.kernel, "strides": g.stride, "pads": [*g.padding, *end]}


def _conv(graph: Graph, layer: L.Conv, x: str) -> str:
    return graph.add("Conv", x, *_weights(graph, layer), **_window(layer.geometry))


def _maxpool(graph: Graph, layer: L.MaxPool, x: str) -> str:
    return graph.add("MaxPool", x, **_window(layer.geometry))


def _avgpool(graph: Graph, layer: L.AvgPool, x: str) -> str:
    return graph.add("AveragePool", x, count_include_pad=0, **_window(layer.geometry))


def _global_avgpool(graph: Graph, layer: L.GlobalAvgPool, x: str) -> str:
    return graph.add("Flatten", graph.add("GlobalAveragePool", x))


def _flatten(graph: Graph, layer: L.Flatten, x: str) -> str:
    """The next layer's weights expect cnnlab's order: height, width, channel."""
    return graph.add("Flatten", graph.channels_last(x) if len(layer.input_shape) == 3 else x)


def _dense(graph: Graph, layer: L.Dense, x: str) -> str:
    return graph.add("Gemm", x, *_weights(graph, layer), transB=1)


def _batchnorm(graph: Graph, layer: L.BatchNorm, x: str) -> str:
    ones = [] if layer.scale else [graph.constant(np.ones(layer.input_shape[-1]))]
    return graph.add("BatchNormalization", x, *ones, *_weights(graph, layer), epsilon=layer.eps)


def _gelu(graph: Graph, layer: L.GELU, x: str) -> str:
    """x · ½ (1 + tanh u) with u = √(2/π) (x + 0.044715 x³). Opset 13 has no Gelu of its own."""
    cube = graph.add("Mul", graph.add("Mul", x, x), x)
    inner = graph.add("Add", x, _times(graph, cube, 0.044715))
    tanh = graph.add("Tanh", _times(graph, inner, math.sqrt(2 / math.pi)))
    return graph.add("Mul", x, _times(graph, graph.add("Add", tanh, graph.constant(1)), 0.5))


def _times(graph: Graph, x: str, factor: float) -> str:
    return graph.add("Mul", x, graph.constant(factor))


def _product(graph: Graph, layer: L.Product, x: str) -> str:
    """Gives the groups an axis of their own, and multiplies along it. A 0 keeps the batch size."""
    *map_size, groups = layer.output_shape
    shape = graph.constant([0, groups, layer.group, *map_size], np.int64)
    return graph.add("ReduceProd", graph.add("Reshape", x, shape), axes=[2], keepdims=0)


def _residual(graph: Graph, layer: L.Residual, x: str) -> str:
    branches = [translate_all(graph, branch, x) for branch in (layer.layers, layer.shortcut)]
    return graph.add("Add", *branches)


TRANSLATORS: dict[str, Callable[[Graph, Any, str], str]] = {
    "conv": _conv,
    "maxpool": _maxpool,
    "avgpool": _avgpool,
    "global_avgpool": _global_avgpool,
    "flatten": _flatten,
    "dense": _dense,
    "batchnorm": _batchnorm,
    "dropout": lambda graph, layer, x: graph.add("Identity", x),
    "relu": lambda graph, layer, x: graph.add("Relu", x),
    "leaky_relu": lambda graph, layer, x: graph.add("LeakyRelu", x, alpha=layer.slope),
    "gelu": _gelu,
    "sigmoid": lambda graph, layer, x: graph.add("Sigmoid", x),
    "tanh": lambda graph, layer, x: graph.add("Tanh", x),
    "softmax": lambda graph, layer, x: graph.add("Softmax", x, axis=1),
    "scale": lambda graph, layer, x: _times(graph, x, layer.factor),
    "product": _product,
    "residual": _residual,
}
