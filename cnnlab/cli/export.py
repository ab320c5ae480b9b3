"""cnnlab export"""

from argparse import Namespace
from pathlib import Path

from cnnlab.cli.arguments import set_test_augment
from cnnlab.interop import destination, onnx_check, onnx_model
from cnnlab.layers.network import Network
from cnnlab.model import Model, from_file
from cnnlab.model.targets import check_outputs
from cnnlab.support.extras import require
from cnnlab.support.files import write_atomically
from cnnlab.weights import model_file


def run(arguments: Namespace) -> None:
    file = model_file.find(Path(arguments.model))
    output = destination.choose(arguments.output, ".onnx")
    destination.protect(output, file)
    for package in ("onnx", "onnxruntime"):
        require(package, "onnx")

    model = _load(file)
    set_test_augment(model, arguments)
    graph = onnx_model.translate(model)
    content = onnx_model.serialize(graph, model)
    difference = onnx_check.check(content, graph, model)
    write_atomically(output, content)

    shape = "×".join(map(str, ["N", *model.input_shape]))
    print(
        f"{output}: takes {onnx_model.input_type(model)} {shape}; "
        f"ONNX Runtime differs from predict by {difference:.1e}"
    )


def _load(file: Path) -> Model:
    """On NumPy and in float32, wherever and however it was trained."""
    content = model_file.read(file)
    with model_file.reading(file):
        network = Network(content.description.model)
        onnx_model.check_exportable(network)
        check_outputs(network, content.description.loss)
    return from_file(file, content, "numpy", "fp32")
