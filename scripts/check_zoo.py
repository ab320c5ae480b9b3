"""Compares the zoo with timm.

    python -m scripts.check_zoo logits FILE.npz   pretrained models and their ONNX exports
    python -m scripts.check_zoo timm [NAME...]    every architecture, with random weights

FILE.npz holds, under each model's name, timm's logits for the first two CIFAR-10 test images with
each pixel repeated 7×7 times. The second form needs timm and PyTorch.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np

import cnnlab
from cnnlab import zoo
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


def against_timm(*names: str) -> float:
    import timm
    import torch
    from safetensors.torch import save_file

    worst = 0.0
    for name in names or zoo.BUILDERS:
        torch.manual_seed(0)
        side = 224 if name.startswith("vgg") else 64  # only VGG's weights depend on the size
        x = np.random.default_rng(0).integers(256, size=(4, side, side, 3), dtype=np.uint8)
        theirs, given = timm.create_model(name), torch.from_numpy(x).permute(0, 3, 1, 2) / 255
        with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
            for parameter in theirs.parameters():
                if parameter.ndim == 1:  # many start at 0, which would hide their whole branch
                    parameter.uniform_(0.2, 1)
            for module in theirs.modules():
                module.momentum = 1.0  # so that one pass gives batch norm true statistics
            theirs(given)
            expected = theirs.eval()(given[:1]).numpy()
            save_file(theirs.state_dict(), Path(folder, "model.safetensors"))
            how = {"input_size": [3, side, side], "mean": [0], "std": [1], "tag": "random"}
            card = {"architecture": name, "num_classes": 1000, "pretrained_cfg": how}
            Path(folder, "config.json").write_text(json.dumps(card))
            ours = gap(logits(cnnlab.load(folder, "numpy"), x[:1]), expected)
        print(f"{name:34} {ours:.1e}", flush=True)
        worst = max(worst, ours)
    return worst


if __name__ == "__main__":
    checks = {"logits": against_logits, "timm": against_timm}
    if len(sys.argv) < 2 or sys.argv[1] not in checks:
        sys.exit(__doc__)
    sys.exit(not checks[sys.argv[1]](*sys.argv[2:]) <= TOLERANCE)
