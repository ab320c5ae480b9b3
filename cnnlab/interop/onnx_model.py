"""A whole model in ONNX: preprocessing, layers, the final softmax or sigmoid, and metadata."""

import json
from typing import Any

import numpy as np

from cnnlab.data.views import View
from cnnlab.interop.onnx_layers import TRANSLATORS, Graph, translate_all
from cnnlab.layers.base import walk
from cnnlab.layers.network import Network
from cnnlab.model.core import ModelCore
from cnnlab.support.errors import InputError, require

INPUT = "input"
OUTPUT = "output"
OPSET, IR_VERSION = 13, 7  # what ONNX Runtime has read since its version 1.6
MAX_WEIGHT_BYTES = 2**31 - 2**24  # a protobuf message holds 2 GiB, and the graph needs some
FLOAT32 = 1  # in ONNX's list of types
RULES = {
    "crop": "scale until the image just covers height x width, then crop the centre",
    "pad": "scale until the image just fits inside height x width, then centre it on black",
    "stretch": "scale the image to height x width, whatever its proportions",
}


def check_exportable(network: Network) -> None:
    for layer in walk(network.layers):
        if not layer.built_in:
            raise InputError(
                f"{layer.name} is a layer of your own ({layer.kind}), and only the built-in kinds "
                "can be written as ONNX."
            )
    size = 4 * sum(parameter.size for parameter in network.parameters)
    if size > MAX_WEIGHT_BYTES:
        raise InputError(
            f"its weights take {size / 2**30:.2f} GiB, and an ONNX file must stay under 2 GiB. "
            "Use smaller layers."
        )


def input_type(core: ModelCore) -> np.dtype:
    """uint8 for images, unless the model learned from floats that no uint8 stands for."""
    pixels = core.preprocessing.pixels
    # A run always notes a range of 0-1, so a model from a run with no range had other values.
    takes_pixels = pixels == "0-1" or (pixels is None and core.data is None)
    return np.dtype(np.uint8 if len(core.network.input_shape) == 3 and takes_pixels else np.float32)


def translate(core: ModelCore) -> Graph:
    """What `model.predict` does, step by step."""
    graph = Graph(core.weights())
    network = core.network
    final = core.loss.final
    augment = core.preprocessing.test_augment
    views = augment.plan(network.input_shape) if augment else []
    x = _preprocess(graph, core)
    if views:
        x = _side_by_side(graph, x, views)
    if len(network.input_shape) == 3:
        x = graph.channels_first(x)
    x = translate_all(graph, core.body, x)
    if views:
        x = _mean_of_views(graph, x, views, network.output_shape[0])
    if final is not None:
        x = TRANSLATORS[final](graph, None, x)
    if len(network.output_shape) == 3:
        x = graph.channels_last(x)
    graph.add("Identity", x, output=OUTPUT)
    return graph


def _preprocess(graph: Graph, core: ModelCore) -> str:
    example = np.zeros(core.network.input_shape[-1], input_type(core))
    scale, offset = core.preprocessing.scale_and_offset(example)
    x = graph.add("Cast", INPUT, to=FLOAT32)
    return graph.add("Add", graph.add("Mul", x, graph.constant(scale)), graph.constant(offset))


def _side_by_side(graph: Graph, x: str, views: list[View]) -> str:
    """One batch that holds all the images in the first view, then all in the second, and so on."""
    batches = []
    for view in views:
        moved = graph.add("Gather", x, graph.constant(view.rows, np.int64), axis=1)
        batches.append(graph.add("Gather", moved, graph.constant(view.columns, np.int64), axis=2))
    return graph.add("Concat", *batches, axis=0)


def _mean_of_views(graph: Graph, z: str, views: list[View], outputs: int) -> str:
    z = graph.add("Reshape", z, graph.constant([len(views), -1, outputs], np.int64))
    z = graph.add("Mul", z, graph.constant([[[view.weight]] for view in views]))
    return graph.add("ReduceSum", z, graph.constant([0], np.int64), keepdims=0)


def serialize(graph: Graph, core: ModelCore, also: tuple[str, ...] = ()) -> bytes:
    """The bytes of the file. `also` names inner values to give out, after the output."""
    onnx = require("onnx", "onnx")
    helper = onnx.helper
    describe = onnx.helper.make_tensor_value_info
    taken = helper.np_dtype_to_tensor_dtype(input_type(core))
    outputs = [describe(OUTPUT, FLOAT32, ["batch", *core.network.output_shape])]
    body = helper.make_graph(
        [
            helper.make_node(n.operator, n.inputs, [n.output], name=n.output, **n.attributes)
            for n in graph.nodes
        ],
        "cnnlab",
        [describe(INPUT, taken, ["batch", *core.network.input_shape])],
        outputs + [describe(name, FLOAT32, None) for name in also],
        [onnx.numpy_helper.from_array(values, name) for name, values in graph.constants.items()],
    )
    whole = helper.make_model(
        body,
        ir_version=IR_VERSION,
        opset_imports=[helper.make_opsetid("", OPSET)],
        producer_name="cnnlab",
    )
    helper.set_model_props(whole, {key: json.dumps(v) for key, v in _metadata(core).items()})
    return whole.SerializeToString()


def _metadata(core: ModelCore) -> dict[str, Any]:
    """What a program needs around the graph: how to fit a photo to it, and what comes out."""
    metadata: dict[str, Any] = {}
    if core.classes is not None:
        metadata["classes"] = core.classes
    if len(core.network.input_shape) == 3 and core.network.input_shape[2] in (1, 3):
        height, width, channels = core.network.input_shape
        fitting = core.preprocessing.images
        metadata["resize"] = {
            "height": height,
            "width": width,
            "channels": "RGB" if channels == 3 else "grey",
            "rule": RULES[fitting.fit],
            **fitting.plain(),
        }
    return metadata
