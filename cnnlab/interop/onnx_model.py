"""A whole model in ONNX: preprocessing, layers, the final softmax or sigmoid, and metadata."""

import json
from typing import Any

import numpy as np

from cnnlab.data.views import View
from cnnlab.interop.onnx_layers import TRANSLATORS, Graph, Value, translate_all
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
    "tiles": "do not scale; cut into overlapping tiles of height x width, and blend their outputs",
    "pad": "scale until the image just fits inside height x width, then centre it on black",
    "stretch": "scale the image to height x width, whatever its proportions",
    "center": "scale until the image just covers the size / central_share, then crop the centre",
    "squash": "scale the image to the size / central_share, then crop the centre",
    "border": "scale until the image fits inside the size / central_share, and centre it on border",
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
    """What `predict` does, step by step."""
    graph = Graph(core.weights())
    shape = core.network.input_shape
    how = core.preprocessing
    scale, offset = how.scale_and_offset(np.zeros(shape[-1], input_type(core)))
    x = Value(graph, INPUT).apply("Cast", to=FLOAT32) * scale + offset
    if how.test_augment:
        z = _mean_of_views(core, x, how.test_augment.plan(shape))
    else:
        z = translate_all(core.body, x.channels_first(shape))
    if core.loss.final is not None:
        z = TRANSLATORS[core.loss.final](None, z)
    z = z.channels_last(core.network.output_shape)
    if how.targets:
        z = z * np.array(how.targets.std) + np.array(how.targets.mean)
    z.apply("Identity", output=OUTPUT)
    return graph


def _mean_of_views(core: ModelCore, x: Value, views: list[View]) -> Value:
    """One batch holds all the images in the first view, then all in the second, and so on."""
    first, *others = (
        x.indexed("Gather", view.rows, axis=1).indexed("Gather", view.columns, axis=2)
        for view in views
    )
    batch = first.apply("Concat", *others, axis=0).channels_first(core.network.input_shape)
    z = translate_all(core.body, batch).reshape(len(views), -1, core.task.outputs)
    return (z * [[[view.weight]] for view in views]).indexed("ReduceSum", [0], keepdims=0)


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
    if core.task.thresholds:
        metadata["thresholds"] = core.task.thresholds
    if core.preprocessing.value_names:
        metadata["value_names"] = core.preprocessing.value_names
    if len(core.network.input_shape) == 3 and core.network.input_shape[2] in (1, 3):
        height, width, channels = core.network.input_shape
        fitting = core.preprocessing.images
        metadata["resize"] = {
            "height": height,
            "width": width,
            "channels": "RGB" if channels == 3 else "grey",
            "rule": RULES[fitting.fit],
            **{key: value for key, value in fitting.plain().items() if key != "first"},
        }
    return metadata
