"""The GPU benchmark at tiny sizes, with PyTorch's half on the CPU.

`python -m tests.scripts.tiny_benchmark PART` is what scripts/gpu-check runs on a stand-in card. It
goes through all of that part's code, and throws the figures away.
"""

import os
import sys
import tempfile
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock, create_autospec

import pytest

from cnnlab.backends.cuda.conv import tuning
from scripts.benchmarks import gpu, gpu_timing, gpu_tuning
from scripts.benchmarks.workloads import Workload

TINY = """
data: {{name: cifar10, classes: [cat, dog]}}
model:
  input: [4, 4, 3]
  layers: [{{conv: 8}}, relu, maxpool, {{conv: {{filters: 8, bias: false}}}}, batchnorm, relu,
           flatten, {{dense: 2}}, softmax]
optimizer: {optimizer}
"""
RECIPE = """
data: {name: cifar10, classes: [cat, dog], limit: 8, augment: {flip: alternate}}
model: {input: [32, 32, 3], layers: [{conv: 8}, relu, {maxpool: 8}, flatten, {dense: 2}]}
optimizer: {name: sgd, momentum: 0.9}
train: {epochs: 2, batch_size: 4}
test_augment: {flip: true}
"""


def shrink(monkeypatch):
    """Writes the configs to the current folder."""
    for name, optimizer in {"adam": "adam", "sgd": "{name: sgd, momentum: 0.9}"}.items():
        Path(f"{name}.yaml").write_text(TINY.format(optimizer=optimizer))
    Path("recipe.yaml").write_text(RECIPE)
    monkeypatch.setattr(gpu, "WORKLOADS", [Workload("adam.yaml", 2)])
    monkeypatch.setattr(gpu, "LARGE", [Workload("sgd.yaml", 3)])
    monkeypatch.setattr(gpu, "ZOO", [Workload("sgd.yaml", 2)])
    monkeypatch.setattr(gpu, "RECIPE", "recipe.yaml")
    monkeypatch.setattr(gpu_timing, "REPEATS", 2)
    monkeypatch.setattr(gpu_tuning, "TURN_SECONDS", 0)
    monkeypatch.setattr(tuning, "ROUNDS", 1)
    monkeypatch.setattr(tuning, "MOST_REPEATS", 1)


def move_pytorch_to_the_cpu(monkeypatch):
    """Returns what stands for torch.cuda: mocks with the real signatures."""
    import torch

    from scripts.benchmarks import gpu_peer, gpu_steps

    fake = Mock(["is_available"])
    for name in ("synchronize", "empty_cache", "mem_get_info", "stream", "graph", "CUDAGraph"):
        fake.attach_mock(create_autospec(getattr(torch.cuda, name)), name)
    fake.stream.return_value = fake.graph.return_value = nullcontext()
    fake.mem_get_info.return_value = 0, 0
    fake.Stream = object
    monkeypatch.setattr(gpu_peer, "torch", SimpleNamespace(**vars(torch) | {"cuda": fake}))
    monkeypatch.setattr(gpu_peer, "DEVICE", "cpu")
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    monkeypatch.setattr(gpu_steps, "TURN_SECONDS", 0)
    return fake


def go_through(part, monkeypatch):
    """The types that PyTorch's convolutions really gave, and our backend's note."""
    types = set()
    shrink(monkeypatch)
    monkeypatch.setattr(gpu, "require_hardware", lambda backend: None)
    if part not in gpu.ALONE:
        import torch

        move_pytorch_to_the_cpu(monkeypatch)
        monkeypatch.setattr(torch, "compile", lambda module, **_: module)  # it takes minutes
        watched = partial(_noting_its_type, torch.nn.functional.conv2d, types)
        monkeypatch.setattr(torch.nn.functional, "conv2d", watched)
    note, *_ = gpu.report(part, rounds=2)
    return types, note


def _noting_its_type(function, types, *arguments):
    types.add(str((result := function(*arguments)).dtype).removeprefix("torch."))
    return result


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patches:
        os.chdir(folder)
        types, note = go_through(sys.argv[1], patches)
    peer = f"; PyTorch in {' and '.join(sorted(types))} on the CPU" if types else ""
    print(f"{note.partition(' (')[0]}{peer}")
