"""Each built-in layer in ONNX's operators, as opset 13 defines them.

Those take maps as N×C×H×W, so axis 1 holds the channels of a map and the features of a vector.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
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
    inputs: list[str]
    output: str
    attributes: dict[str, Any]


class Graph:
    """Operators that pass named values along."""

    def __init__(self, tensors: Mapping[str, np.ndarray]) -> None:
        self.tensors = tensors  # the model's, by their cnnlab names
        self.nodes: list[Node] = []
        self.constants: dict[str, np.ndarray] = {}
        self.layer_outputs: dict[str, str] = {}  # by layer name

    def constant(self, values: ArrayLike, dtype: type = np.float32, name: str = "") -> "Value":
        name = name or f"constant/{len(self.constants)}"
        self.constants[name] = np.asarray(values, dtype)
        return Value(self, name)


@dataclass
class Value:
    """What flows through a graph. Computing with it adds the operators to that graph."""

    graph: Graph
    name: str

    def apply(self, operator: str, *others: Any, output: str = "", **attributes: Any) -> "Value":
        """This is the operator's first input. Any other that is no Value is a float constant."""
        graph = self.graph
        inputs = [x if isinstance(x, Value) else graph.constant(x) for x in (self, *others)]
        output = output or f"{operator}/{len(graph.nodes)}"  # no layer's name has a slash
        graph.nodes.append(Node(operator, [x.name for x in inputs], output, attributes))
        return Value(graph, output)

    def __add__(self, other: Any) -> "Value":
        return self.apply("Add", other)

    def __mul__(self, other: Any) -> "Value":
        return self.apply("Mul", other)

    def indexed(self, operator: str, indices: ArrayLike, **attributes: Any) -> "Value":
        """For an operator whose second input is whole numbers: a shape, axes or positions."""
        return self.apply(operator, self.graph.constant(indices, np.int64), **attributes)

    def reshape(self, *shape: int) -> "Value":
        return self.indexed("Reshape", shape)

    def channels_first(self, shape: Shape) -> "Value":
        """From cnnlab's order to ONNX's, if a sample of that shape is a map."""
        return self.apply("Transpose", perm=[0, 3, 1, 2]) if len(shape) == 3 else self

    def channels_last(self, shape: Shape) -> "Value":
        return self.apply("Transpose", perm=[0, 2, 3, 1]) if len(shape) == 3 else self


# ---- The layers ----


def translate_all(layers: Sequence[L.Layer], x: Value) -> Value:
    for layer in layers:
        x = TRANSLATORS[layer.kind](layer, x)
        x.graph.layer_outputs[str(layer.name)] = x.name
    return x


def _weights(layer: L.Layer, x: Value, per_channel: bool = False) -> list[Value]:
    """A layer declares its tensors in the order in which its ONNX operator takes them.

    A filter is C×H×W like a map. Beside a map, values `per_channel` must be C×1×1 to line up.
    """
    weights = []
    for parameter in layer.parameters:
        tensor = x.graph.tensors[parameter.name]
        if tensor.ndim == 4:
            tensor = tensor.transpose(0, 3, 1, 2)
        elif per_channel and len(layer.input_shape) == 3:
            tensor = tensor[:, None, None]
        weights.append(x.graph.constant(tensor, name=parameter.name))
    return weights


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


def _conv(layer: L.Conv, x: Value) -> Value:
    g = layer.geometry
    return x.apply("Conv", *_weights(layer, x), group=g.groups, dilations=g.dilation, **_window(g))


def _conv_transpose(layer: L.ConvTranspose, x: Value) -> Value:
    g = layer.geometry
    return x.apply(
        "ConvTranspose",
        *_weights(layer, x),
        kernel_shape=g.kernel,
        strides=g.stride,
        pads=2 * g.padding,
        output_padding=as_pair(layer.output_padding),
    )


def _upsample(layer: L.Upsample, x: Value) -> Value:
    """ONNX's defaults place the cells' centres as we do. An input without a name is left out."""
    scales = [1, 1, layer.factor, layer.factor]
    mode = layer.mode.replace("bilinear", "linear")
    return x.apply("Resize", Value(x.graph, ""), scales, mode=mode)


def _reshape(layer: L.Reshape, x: Value) -> Value:
    """The values keep cnnlab's order: height, width, channel."""
    shape = layer.output_shape
    return x.channels_last(layer.input_shape).reshape(-1, *shape).channels_first(shape)


def _batchnorm(layer: L.BatchNorm, x: Value) -> Value:
    ones = [] if layer.scale else [np.ones(layer.input_shape[-1])]
    return x.apply("BatchNormalization", *ones, *_weights(layer, x), epsilon=layer.eps)


def _layernorm(layer: L.LayerNorm, x: Value) -> Value:
    shape = layer.input_shape
    x_hat = _standardize(x.channels_last(shape), shape[-1], layer.eps)
    gamma, beta = _weights(layer, x, per_channel=True)
    return x_hat.reshape(-1, *shape).channels_first(shape) * gamma + beta


def _groupnorm(layer: L.GroupNorm, x: Value) -> Value:
    """With the channels first, the values of a group lie together."""
    *map_size, channels = layer.input_shape
    x_hat = _standardize(x, math.prod(layer.input_shape) // layer.groups, layer.eps)
    gamma, beta = _weights(layer, x, per_channel=True)
    return x_hat.reshape(-1, channels, *map_size) * gamma + beta


def _standardize(x: Value, run: int, eps: float) -> Value:
    """Gives each `run` of values mean 0 and variance 1.

    It is one operator, so that a quantiser finds no variance + eps to round to 0.
    """
    return x.reshape(-1, 1, run).apply("InstanceNormalization", [1], [0], epsilon=eps)


def _hardsigmoid(layer: L.Layer, x: Value) -> Value:
    return x.apply("HardSigmoid", alpha=1 / 6, beta=0.5)


def _gelu(layer: L.GELU, x: Value) -> Value:
    """Opset 13 has none. The exact one is in the order that ONNX Runtime knows and runs as one."""
    if layer.exact:
        return x * (x.apply("Div", math.sqrt(2)).apply("Erf") + 1) * 0.5
    u = (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)
    return x * ((u.apply("Tanh") + 1) * 0.5)


def _product(layer: L.Product, x: Value) -> Value:
    """Gives the groups an axis of their own, and multiplies along it. A 0 keeps the batch size."""
    *map_size, groups = layer.output_shape
    return x.reshape(0, groups, layer.group, *map_size).apply("ReduceProd", axes=[2], keepdims=0)


def _concat(layer: L.Concat, x: Value) -> Value:
    first, *others = (translate_all(branch, x) for branch in layer.branches)
    return first.apply("Concat", *others, axis=1)


def _gate(layer: L.Gate, x: Value) -> Value:
    g = translate_all(layer.layers, x)
    if layer.layers and layer.layers[-1].output_shape != layer.input_shape:
        g = g.reshape(-1, layer.input_shape[-1], 1, 1)
    return x * g


TRANSLATORS: dict[str, Callable[[Any, Value], Value]] = {
    "conv": _conv,
    "conv_transpose": _conv_transpose,
    "upsample": _upsample,
    "reshape": _reshape,
    "maxpool": lambda layer, x: x.apply("MaxPool", **_window(layer.geometry)),
    "avgpool": lambda layer, x: x.apply(
        "AveragePool", count_include_pad=0, **_window(layer.geometry)
    ),
    "global_avgpool": lambda layer, x: x.apply("GlobalAveragePool").apply("Flatten"),
    "flatten": lambda layer, x: x.channels_last(layer.input_shape).apply("Flatten"),
    "dense": lambda layer, x: x.apply("Gemm", *_weights(layer, x), transB=1),
    "batchnorm": _batchnorm,
    "layernorm": _layernorm,
    "groupnorm": _groupnorm,
    "channel_scale": lambda layer, x: x.apply("Mul", *_weights(layer, x, per_channel=True)),
    "dropout": lambda layer, x: x.apply("Identity"),
    "relu": lambda layer, x: x.apply("Relu"),
    "leaky_relu": lambda layer, x: x.apply("LeakyRelu", alpha=layer.slope),
    "relu6": lambda layer, x: x.apply("Clip", 0, 6),
    "gelu": _gelu,
    "silu": lambda layer, x: x * x.apply("Sigmoid"),
    "hardswish": lambda layer, x: x * _hardsigmoid(layer, x),
    "hardsigmoid": _hardsigmoid,
    "sigmoid": lambda layer, x: x.apply("Sigmoid"),
    "tanh": lambda layer, x: x.apply("Tanh"),
    "softmax": lambda layer, x: x.apply("Softmax", axis=1),
    "scale": lambda layer, x: x * layer.factor,
    "product": _product,
    "residual": lambda layer, x: translate_all(layer.layers, x) + translate_all(layer.shortcut, x),
    "concat": _concat,
    "gate": _gate,
    "repeat": lambda layer, x: translate_all(layer.layers, x),
}
