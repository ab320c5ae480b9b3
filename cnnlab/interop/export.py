"""From a model to an ONNX file that is known to agree with it."""

import os
from pathlib import Path

from cnnlab import tasks
from cnnlab.formats import model_file
from cnnlab.formats.model_file import ModelFile
from cnnlab.interop import onnx_check, onnx_model
from cnnlab.layers.network import Network
from cnnlab.model.core import ModelCore
from cnnlab.support.errors import InputError, require, worded


def exportable(file: Path, content: ModelFile) -> ModelCore:
    """On NumPy and in float32, wherever and however it was trained."""
    for package in ("onnx", "onnxruntime"):
        require(package, "onnx")
    with model_file.reading(file):
        saved = content.description
        network = Network(saved.model)
        onnx_model.check_exportable(network)
        tasks.named(saved.task, network, saved.loss).check_model()
    return ModelCore.from_file(file, content, "numpy", "fp32")


def as_onnx(core: ModelCore) -> tuple[bytes, float]:
    """The file's bytes, and how far ONNX Runtime then differs from `predict`."""
    graph = onnx_model.translate(core)
    content = onnx_model.serialize(graph, core)
    return content, onnx_check.check(content, graph, core)


# ---- The file that `import` or `export` is told to write ----


def choose_output(output: str | None, suffix: str) -> Path:
    if output is None:
        raise InputError(f"--output is missing. Try --output model{suffix}.")
    path = Path(output)
    if path.suffix.lower() != suffix or path.is_dir():
        raise InputError(
            f"{path}: {worded('--output', 'path')} must name a file that ends in {suffix}."
        )
    if not path.parent.is_dir():
        raise InputError(f"{path}: there is no folder {path.parent}. Make it first.")
    return path


def protect_others(output: Path) -> None:
    """An earlier export can be made again. Any other ONNX file may be the only copy there is."""
    if os.path.lexists(output) and not _is_replaceable(output):
        raise InputError(
            f"{output}: is there already, and only an earlier export is ever replaced. "
            f"Move it away, or choose another {worded('--output', 'path')}."
        )


def _is_replaceable(file: Path) -> bool:
    onnx = require("onnx", "onnx")
    protobuf = require("google.protobuf.message", "onnx")
    try:
        if not file.is_file() or file.stat().st_size >= 2**31:
            return False
        content = file.read_bytes()
        model = onnx.load_model_from_string(content)
    except (OSError, protobuf.DecodeError):
        return False
    # ONNX Runtime's quantiser signs an 8-bit file itself, but leaves the graph's name.
    is_ours = model.producer_name in ("cnnlab", "onnx.quantize") and model.graph.name == "cnnlab"
    return is_ours or not content


def protect_inputs(output: Path, *inputs: Path) -> None:
    """Refuses to write over an input, under whatever name or link it is reached."""
    if output.exists() and any(path.exists() and output.samefile(path) for path in inputs):
        raise InputError(f"{output}: is an input of this command. Choose another --output.")
