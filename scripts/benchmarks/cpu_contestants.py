"""Who races on the CPU. cnnlab is called as a user calls it, and each peer is at its best."""

import inspect
import math
from collections.abc import Callable
from functools import partial

import numpy as np

import cnnlab
from cnnlab.config import load_config
from cnnlab.layers.base import walk
from cnnlab.support import machine
from scripts.benchmarks import workloads
from scripts.benchmarks.turns import TURN_SECONDS, Contestant
from scripts.benchmarks.workloads import Workload

Call = Callable[[], object]

MULTIPLY_ADDS_A_SECOND = 100e9  # a guess, which only decides how many steps make a call
MOST_DATA_BYTES = 8e6  # so that the peak memory is the network's, and not the data set's
MATRIX = 2048
TORCH_IMPORTS = ("cnnlab.api.trainer", "torch", "torch._dynamo")
ONNX_IMPORTS = ("cnnlab.api.trainer", "cnnlab.interop.onnx_model", "onnxruntime")


def steps_in_a_call(workload: Workload) -> int:
    """Enough to fill about a turn. They are counted, not timed, so every run takes as many."""
    if not workload.training:
        return 1
    config = load_config(workload.config)[0]
    forward = workload.batch * sum(layer.macs() for layer in walk(config.network.layers))
    seconds = 3 * forward / MULTIPLY_ADDS_A_SECOND  # the pass back is two more such products
    batch_bytes = workload.batch * math.prod(config.model.input)
    steps = min(TURN_SECONDS / seconds, MOST_DATA_BYTES / batch_bytes)
    return max(int(steps), 2)


def _untimed_calls(workload: Workload) -> int:
    """The first step plans and allocates, and the second may prepare what later ones reuse."""
    return 1 if workload.training else 2  # a call of training already has two steps


# ---- cnnlab ----


def ours(workload: Workload) -> Contestant:
    steps = steps_in_a_call(workload)
    prepare = partial(_fit, workload, steps) if workload.training else partial(_predict, workload)
    return Contestant(prepare, steps=steps, untimed_calls=_untimed_calls(workload))


def whole_epochs(workload: Workload, steps: int) -> Contestant:
    """As its config trains it, with the augmentation and the schedule."""
    config = load_config(workload.config)[0]
    recipe = {"schedule": config.schedule, "augment": config.data.augment, "total_epochs": 10_000}
    return Contestant(partial(_fit, workload, steps, **recipe), steps=steps)


def _fit(workload: Workload, steps: int, **recipe) -> Call:
    model = workload.model()
    x, y = workload.data(model, batches=steps)
    trainer = cnnlab.Trainer(model, workload.optimizer(), workload.batch, progress=False, **recipe)
    return partial(trainer.fit, x, y)


def _predict(workload: Workload) -> Call:
    model = workload.model()
    x, _ = workload.data(model)
    return partial(model.predict, x)


# ---- Its peers ----


def pytorch(workload: Workload, **options) -> Contestant:
    """The `options` are those of `workloads.pytorch`."""
    steps = steps_in_a_call(workload)
    prepare = partial(_pytorch, workload, steps, **options)
    return Contestant(prepare, TORCH_IMPORTS, steps, _untimed_calls(workload))


def _pytorch(workload: Workload, steps: int, **options) -> Call:
    import torch

    torch.set_num_threads(machine.thread_count())
    if _can_be_fused(workload.optimizer()):
        options["fused"] = True
    step = workloads.pytorch(workload, **options)

    def call() -> None:
        for _ in range(steps):
            step()

    return call


def _can_be_fused(optimizer: cnnlab.optim.Optimizer) -> bool:
    """Whether PyTorch can do this update in one pass over the weights."""
    import torch

    if isinstance(optimizer, cnnlab.optim.Muon):
        optimizer = optimizer.rest  # the twin hands only that part to torch.optim
    theirs = getattr(torch.optim, type(optimizer).__name__)
    return "fused" in inspect.signature(theirs).parameters


def onnx_runtime(workload: Workload) -> Contestant:
    prepare = partial(_onnx_runtime, workload)
    return Contestant(prepare, ONNX_IMPORTS, untimed_calls=_untimed_calls(workload))


def _onnx_runtime(workload: Workload) -> Call:
    """On cnnlab's own export, from the same uint8 pixels."""
    from cnnlab.api.model import core_of
    from cnnlab.interop import onnx_check, onnx_model

    model = workload.model()
    x, _ = workload.data(model)
    session = onnx_check.session(
        onnx_model.serialize(onnx_model.translate(core_of(model)), core_of(model))
    )
    return partial(session.run, None, {onnx_model.INPUT: x})


def matrix_product() -> Contestant:
    return Contestant(partial(_matrix_product, MATRIX))


def _matrix_product(size: int) -> Call:
    a = np.random.default_rng(0).random((size, size), np.float32)
    return partial(np.matmul, a, a, out=np.empty_like(a))
