"""Runs an exported model in ONNX Runtime, and compares it with the model that it came from."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from cnnlab.interop import onnx_model
from cnnlab.interop.onnx_layers import Graph
from cnnlab.layers.base import walk
from cnnlab.model import inspection
from cnnlab.model.core import ModelCore
from cnnlab.support import machine
from cnnlab.support.errors import RunError, require

SAMPLES = 3
TOLERANCE = 1e-4  # as a share of the largest value compared
ROUNDING = 1e-5  # how far two float32 programs drift apart, likewise


def check(content: bytes, graph: Graph, core: ModelCore) -> float:
    """Returns the largest difference from `predict`, or raises a RunError if they disagree."""
    x = _random_inputs(core)
    expected = inspection.activations(core, x, is_raw=True)
    _check_layers(graph, core, x, expected)

    # The file itself. Rounding in large scores carries over into their probabilities.
    (found,) = _run(content, x)
    predictions = core.predict(x)
    scores = expected[str(core.body[-1].name)] if core.body else predictions
    return _compare("the output", found, predictions, ROUNDING * np.abs(scores).max())


def _check_layers(
    graph: Graph, core: ModelCore, x: np.ndarray, expected: dict[str, np.ndarray]
) -> None:
    """A softmax that gives 0 and 1 looks right after almost any mistake. The layers do not."""
    content = onnx_model.serialize(graph, core, also=tuple(graph.layer_outputs.values()))
    kinds = {layer.name: layer.kind for layer in walk(core.network.layers)}
    largest = 0.0
    drift = 0.0
    for name, found in zip(graph.layer_outputs, _run(content, x)[1:], strict=True):
        # These squeeze their input into a small range, but not the rounding that came with it.
        if kinds[name] in ("softmax", "sigmoid", "hardsigmoid", "tanh"):
            drift = max(drift, ROUNDING * largest)
        found = found[: len(x)]  # any further views of the images follow them
        found = found.transpose(0, 2, 3, 1) if found.ndim == 4 else found
        largest = float(np.abs(expected[name]).max())
        _compare(name, found, expected[name], drift * largest)


def _compare(what: str, found: np.ndarray, expected: np.ndarray, slack: float) -> float:
    if not np.isfinite(expected).all():
        raise RunError(f"{what} overflows float32 on random inputs, so nothing was written.")
    difference = np.abs(found - expected).max() if found.shape == expected.shape else np.inf
    # ONNX Runtime's sigmoid is only exact to about 1e-7, however small its value.
    if not difference <= TOLERANCE * np.abs(expected).max() + slack + 1e-6:  # NaN fails too
        raise RunError(
            f"ONNX Runtime and cnnlab differ by {difference:.3g} at {what}, so nothing was "
            "written. Upgrade onnxruntime; if that does not help, it is a bug in cnnlab."
        )
    return float(difference)


def _random_inputs(core: ModelCore) -> np.ndarray:
    """On the scale of the model's own data."""
    generator = np.random.default_rng(0)
    shape = (SAMPLES, *core.network.input_shape)
    if onnx_model.input_type(core) == np.uint8 or core.preprocessing.pixels == "0-255":
        return generator.integers(0, 256, shape).astype(onnx_model.input_type(core))
    x = generator.standard_normal(shape)
    scale, offset = core.preprocessing.scale_and_offset(x)
    return ((x - offset) / scale).astype(np.float32)


def session(content: bytes, optimized: Path | None = None) -> Any:
    """The model in ONNX Runtime. That can also write it, after its portable optimisations."""
    runtime = require("onnxruntime", "onnx")
    runtime.disable_telemetry_events()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = machine.thread_count()  # it would not heed a CPU quota itself
    if optimized:
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(optimized)
    with _explained():
        return runtime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


def _run(content: bytes, x: np.ndarray) -> list[np.ndarray]:
    loaded = session(content)
    with _explained():
        return loaded.run(None, {onnx_model.INPUT: x})


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # its errors have no base class of their own
        problem = f"ONNX Runtime cannot run the model, so nothing was written: {error}"
        raise RunError(problem) from error
