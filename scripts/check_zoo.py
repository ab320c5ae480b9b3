"""Compares pretrained models, and their ONNX exports, with logits that timm gave.

    python -m scripts.check_zoo FILE.npz

FILE.npz holds, under each model's name, timm's logits for the first two CIFAR-10 test images with
each pixel repeated 7×7 times. The tests check two small models against such a file, if
CNNLAB_TEST_LOGITS names it. Neither scores a model on ImageNet itself.
"""

import sys

import numpy as np

import cnnlab
from cnnlab.api.model import Model, core_of
from cnnlab.data.sources.cifar import Cifar10
from cnnlab.interop import onnx_check, onnx_model

TOLERANCE = 1e-4  # of the largest logit


def reference_images(folder: str | None = None) -> np.ndarray:
    x = Cifar10(folder).read((32, 32, 3)).test.x[:2]
    return x.repeat(7, axis=1).repeat(7, axis=2)


def logits(model: Model, x: np.ndarray) -> np.ndarray:
    """By the path that `predict` takes."""
    with (core := core_of(model)).working():
        return np.concatenate([core.ops.download(batch.outputs) for batch in core.infer(x)])


def exported_logits(model: Model, x: np.ndarray) -> np.ndarray:
    graph = onnx_model.translate(core_of(model))
    content = onnx_model.serialize(graph, core_of(model), also=(graph.layer_outputs["head"],))
    return onnx_check.session(content).run(None, {onnx_model.INPUT: x})[1]


def gap(found: np.ndarray, expected: np.ndarray) -> float:
    return float(np.abs(found - expected).max() / np.abs(expected).max())


def against_logits(file: str) -> float:
    x, worst = reference_images(), 0.0
    for name, expected in np.load(file).items():
        model = cnnlab.load(f"hf:timm/{name}", "numpy")
        ours, exported = (gap(run(model, x), expected) for run in (logits, exported_logits))
        print(f"{name:34} cnnlab {ours:.1e}   ONNX {exported:.1e}", flush=True)
        worst = max(worst, ours, exported)
    return worst


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    sys.exit(not against_logits(sys.argv[1]) <= TOLERANCE)
