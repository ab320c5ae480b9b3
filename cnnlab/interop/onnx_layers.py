"""Each built-in layer in ONNX's operators, as opset 13 defines them.

Those take maps as N×C×H×W, so axis 1 holds the channels of a map and the features of a vector.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from cnnlab import layers as L
from cnnlab.backends.geometry import Geometry
from cnnlab.backends.types import Shape
from cnnlab.layers.window import as_pair

# ---- The graph ----


class Node(NamedTuple):
    operator: str
    inputs: tuple[str, ...]
    output: str
    attributes: dict[str, Any]


class Graph:
    """Operators that pass named values along. Each method returns the name of the one it adds."""

    def __init__(self, tensors: Mapping[str, np.ndarray]) -> None:
        self.tensors = tensors  # the model's, by their cnnlab names
        self.nodes: list[Node] = []
        self.constants: dict[str, np.ndarray] = {}
        self.layer_outputs: dict[str, str] = {}  # by layer name

    def add(self, operator: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        output = output or f"{operator}/{len(self.nodes)}"  # no layer's name has a slash
        self.nodes.append(Node(operator, inputs, output, attributes))
        return output

    def constant(self, values: ArrayLike, dtype: type = np.float32, name: str = "") -> str:
        name = name or f"constant/{len(self.constants)}"
        self.constants[name] = np.asarray(values, dtype)
        return name

    def weight(self, name: str) -> str:
        """One of the model's tensors. ONNX keeps a filter, like a map, as C×H×W."""
        tensor = self.tensors[name]
        return self.constant(
            tensor.transpose(0, 3, 1, 2) if tensor.ndim == 4 else tensor, name=name
        )

    def channels_first(self, x: str) -> str:
        return self.add("Transpose", x, perm=[0, 3, 1, 2])

    def channels_last(self, x: str) -> str:
        return self.add("Transpose", x, perm=[0, 2, 3, 1])


# ---- The layers ----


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
        (g.output[axis] - 1) * g.stride[axis] + g.reach[axis] - g.padding[axis] - g.input[axis]
        for axis in (0, 1)
    ]
    # The end is padded like the start, unless `same` lets the last window stick out further.
    end = map(max, overhang, g.padding)
    return {"kernel_shape": g.kernel, "strides": g.stride, "pads": [*g.padding, *end]}


def _conv(graph: Graph, layer: L.Conv, x: str) -> str:
    g = layer.geometry
    options = {"group": g.groups, "dilations": g.dilation, **_window(g)}
    return graph.add("Conv", x, *_weights(graph, layer), **options)


def _conv_transpose(graph: Graph, layer: L.ConvTranspose, x: str) -> str:
    g = layer.geometry
    window: dict[str, Any] = {"kernel_shape": g.kernel, "strides": g.stride, "pads": 2 * g.padding}
    extra = as_pair(layer.output_padding)
    return graph.add("ConvTranspose", x, *_weights(graph, layer), output_padding=extra, **window)


def _upsample(graph: Graph, layer: L.Upsample, x: str) -> str:
    """ONNX's defaults place the cells' centres as we do."""
    scales = graph.constant([1, 1, layer.factor, layer.factor])
    return graph.add("Resize", x, "", scales, mode=layer.mode.replace("bilinear", "linear"))


def _in_another_shape(graph: Graph, layer: L.Reshape, x: str) -> str:
    """The values keep cnnlab's order, as in `_flatten`."""
    x = graph.channels_last(x) if len(layer.input_shape) == 3 else x
    x = _reshape(graph, x, layer.output_shape)
    return graph.channels_first(x) if len(layer.output_shape) == 3 else x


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


def _layernorm(graph: Graph, layer: L.LayerNorm, x: str) -> str:
    shape = layer.input_shape
    if len(shape) == 1:
        return _scale_and_shift(graph, layer, _standardize(graph, x, shape, shape[0], layer.eps))
    x_hat = _standardize(graph, graph.channels_last(x), shape, shape[2], layer.eps)
    return _scale_and_shift(graph, layer, graph.channels_first(x_hat))


def _groupnorm(graph: Graph, layer: L.GroupNorm, x: str) -> str:
    """With the channels first, the values of a group lie together."""
    *map_size, channels = layer.input_shape
    run = math.prod(layer.input_shape) // layer.groups
    x_hat = _standardize(graph, x, (channels, *map_size), run, layer.eps)
    return _scale_and_shift(graph, layer, x_hat)


def _standardize(graph: Graph, x: str, shape: Shape, run: int, eps: float) -> str:
    """Gives each `run` of values mean 0 and variance 1. A sample of x has that shape.

    It is one operator, so that a quantiser finds no variance + eps to round to 0.
    """
    runs = _reshape(graph, x, (1, run))
    one = graph.constant([1])
    zero = graph.constant([0])
    return _reshape(graph, graph.add("InstanceNormalization", runs, one, zero, epsilon=eps), shape)


def _reshape(graph: Graph, x: str, shape: Shape) -> str:
    """The first axis takes whatever is left."""
    return graph.add("Reshape", x, graph.constant([-1, *shape], np.int64))


def _scale_and_shift(graph: Graph, layer: L.Layer, x: str) -> str:
    gamma, beta = _channel_weights(graph, layer)
    return graph.add("Add", graph.add("Mul", x, gamma), beta)


def _channel_weights(graph: Graph, layer: L.Layer) -> list[str]:
    """Beside a map they must be C×1×1, to line up with its channels."""
    shape = (-1, 1, 1) if len(layer.input_shape) == 3 else (-1,)
    names = [parameter.name for parameter in layer.parameters]
    return [graph.constant(graph.tensors[name].reshape(shape), name=name) for name in names]


def _channel_scale(graph: Graph, layer: L.ChannelScale, x: str) -> str:
    return graph.add("Mul", x, *_channel_weights(graph, layer))


def _relu6(graph: Graph, layer: L.ReLU6, x: str) -> str:
    return graph.add("Clip", x, graph.constant(0), graph.constant(6))


def _hardsigmoid(graph: Graph, layer: L.Layer, x: str) -> str:
    return graph.add("HardSigmoid", x, alpha=1 / 6, beta=0.5)


def _gelu(graph: Graph, layer: L.GELU, x: str) -> str:
    """Opset 13 has no Gelu of its own."""
    return _exact_gelu(graph, x) if layer.exact else _tanh_gelu(graph, x)


def _exact_gelu(graph: Graph, x: str) -> str:
    """x (1 + erf(x / √2)) · ½, in the order that ONNX Runtime knows and runs as one."""
    erf = graph.add("Erf", graph.add("Div", x, graph.constant(math.sqrt(2))))
    return _times(graph, graph.add("Mul", x, graph.add("Add", erf, graph.constant(1))), 0.5)


def _tanh_gelu(graph: Graph, x: str) -> str:
    """x · ½ (1 + tanh u) with u = √(2/π) (x + 0.044715 x³)."""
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


def _concat(graph: Graph, layer: L.Concat, x: str) -> str:
    return graph.add("Concat", *(translate_all(graph, one, x) for one in layer.branches), axis=1)


def _gate(graph: Graph, layer: L.Gate, x: str) -> str:
    g = translate_all(graph, layer.layers, x)
    if layer.layers and layer.layers[-1].output_shape != layer.input_shape:
        g = _reshape(graph, g, (layer.input_shape[-1], 1, 1))
    return graph.add("Mul", x, g)


TRANSLATORS: dict[str, Callable[[Graph, Any, str], str]] = {
    "conv": _conv,
    "conv_transpose": _conv_transpose,
    "upsample": _upsample,
    "reshape": _in_another_shape,
    "maxpool": _maxpool,
    "avgpool": _avgpool,
    "global_avgpool": _global_avgpool,
    "flatten": _flatten,
    "dense": _dense,
    "batchnorm": _batchnorm,
    "layernorm": _layernorm,
    "groupnorm": _groupnorm,
    "channel_scale": _channel_scale,
    "dropout": lambda graph, layer, x: graph.add("Identity", x),
    "relu": lambda graph, layer, x: graph.add("Relu", x),
    "leaky_relu": lambda graph, layer, x: graph.add("LeakyRelu", x, alpha=layer.slope),
    "relu6": _relu6,
    "gelu": _gelu,
    "silu": lambda graph, layer, x: graph.add("Mul", x, graph.add("Sigmoid", x)),
    "hardswish": lambda graph, layer, x: graph.add("Mul", x, _hardsigmoid(graph, layer, x)),
    "hardsigmoid": _hardsigmoid,
    "sigmoid": lambda graph, layer, x: graph.add("Sigmoid", x),
    "tanh": lambda graph, layer, x: graph.add("Tanh", x),
    "softmax": lambda graph, layer, x: graph.add("Softmax", x, axis=1),
    "scale": lambda graph, layer, x: _times(graph, x, layer.factor),
    "product": _product,
    "residual": _residual,
    "concat": _concat,
    "gate": _gate,
    "repeat": lambda graph, layer, x: translate_all(graph, layer.layers, x),
}
