"""Says which ops the kernels take. All others are small, and stay with plain NumPy."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from cnnlab.backends.block import Block, Fused
from cnnlab.backends.cpu import blocks, layers, norm, training
from cnnlab.backends.cpu.library import Library
from cnnlab.backends.cpu.runtime import Cpu, aligned_zeros
from cnnlab.backends.numpy import NumpyBackend
from cnnlab.backends.types import Shape
from cnnlab.support import machine

NAMES = {"avx512": "AVX-512", "avx2": "AVX2", "neon": "NEON"}


def _with_cpu(op: Callable[..., Any]) -> Any:
    """A method that calls op(the backend's Cpu, its own arguments)."""
    return lambda backend, *arguments, **options: op(backend.cpu, *arguments, **options)


class CpuBackend(NumpyBackend):
    """In float32. To users it is still the backend "numpy", as its arrays are NumPy's."""

    def __init__(self, library: Library) -> None:
        super().__init__("fp32")
        self.cpu = Cpu(library, machine.thread_count())

    def describe(self) -> str:
        threads = "1 thread" if self.cpu.threads == 1 else f"{self.cpu.threads} threads"
        return f"{NAMES[self.cpu.instruction_set]} kernels, {threads}"

    def unfused(self) -> NumpyBackend:
        return NumpyBackend("fp32")

    def release(self) -> None:
        self.cpu.release()

    def zeros(self, shape: Shape, dtype: DTypeLike | None = None) -> np.ndarray:
        return aligned_zeros(shape, self.dtype if dtype is None else dtype)

    def write(self, array: np.ndarray, values: np.ndarray) -> None:
        try:
            super().write(array, values)
        finally:
            self.cpu.forget_prepared()

    def changed(self, array: np.ndarray) -> None:
        self.cpu.forget_prepared()

    def fuse(self, block: Block, training: bool = True) -> Fused | None:
        return blocks.fuse(self.cpu, block, training)

    conv = _with_cpu(layers.conv)
    conv_backward = _with_cpu(layers.conv_backward)
    conv_transpose = _with_cpu(layers.conv_transpose)
    dense = _with_cpu(layers.conv)
    dense_backward = _with_cpu(layers.dense_backward)

    max_pool = _with_cpu(layers.max_pool)
    max_pool_backward = _with_cpu(layers.max_pool_backward)
    avg_pool = _with_cpu(layers.avg_pool)
    avg_pool_backward = _with_cpu(layers.avg_pool_backward)
    upsample = _with_cpu(layers.upsample)
    upsample_backward = _with_cpu(layers.upsample_backward)

    sum_channels = _with_cpu(norm.sum_channels)
    moments = _with_cpu(norm.moments)
    normalize = _with_cpu(norm.normalize)
    normalize_backward = _with_cpu(norm.normalize_backward)
    group_norm = _with_cpu(norm.group_norm)
    group_norm_backward = _with_cpu(norm.group_norm_backward)

    activate = _with_cpu(layers.activate)
    activate_backward = _with_cpu(layers.activate_backward)
    add = _with_cpu(layers.add)
    scale_channels = _with_cpu(layers.scale_channels)
    scale_channels_backward = _with_cpu(layers.scale_channels_backward)
    gate = _with_cpu(layers.gate)
    gate_backward = _with_cpu(layers.gate_backward)
    excitation_backward = _with_cpu(layers.excitation_backward)
    concat = _with_cpu(layers.concat)
    split = _with_cpu(layers.split)
    dropout = _with_cpu(layers.dropout)

    gather_inputs = _with_cpu(training.gather_inputs)
    loss = _with_cpu(training.loss)
    pixel_loss = _with_cpu(training.pixel_loss)
    dice_loss = _with_cpu(training.dice_loss)
    blend = _with_cpu(training.blend)
    all_finite = _with_cpu(training.all_finite)
    clip = _with_cpu(training.clip)
    sgd = _with_cpu(training.sgd)
    adam = _with_cpu(training.adam)
    rmsprop = _with_cpu(training.rmsprop)
    muon = _with_cpu(training.muon)
