"""Gathers the NumPy ops into a Backend."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from cnnlab.backends.base import Backend
from cnnlab.backends.block import Block, Fused, MlpBlock
from cnnlab.backends.numpy import (
    batch,
    branches,
    conv,
    elementwise,
    fused,
    loss,
    mixing,
    mlp,
    muon,
    norm,
    pool,
    sample_norm,
    threads,
    update,
    upsample,
)
from cnnlab.backends.numpy.prepared import Prepared
from cnnlab.backends.types import Shape, Tick
from cnnlab.support import machine


def _changing_weights(op: Callable[..., None]) -> Any:
    """A method that runs the op, and drops what inference had prepared from the old weights."""

    def method(backend: "NumpyBackend", *arguments: Any, **options: Any) -> None:
        backend.prepared.forget()
        op(*arguments, **options)

    return method


class NumpyBackend(Backend):
    name = "numpy"
    # Nothing waits for an upload here, so a small slab saves memory. It holds 32 images of 224×224.
    slab_values = 5 << 20

    def __init__(self, precision: Literal["fp32", "fp64"]) -> None:
        self.precision = precision
        self.dtype = np.dtype(np.float64 if precision == "fp64" else np.float32)
        self.threads = threads.own_threads()
        self.prepared = Prepared()

    def describe(self) -> str:
        return "1 thread" if self.threads == 1 else f"{self.threads} threads"

    def memory_limit(self) -> int | None:
        return machine.memory_limit()

    def working(self) -> AbstractContextManager[None]:
        return threads.working(self.threads)

    def zeros(self, shape: Shape, dtype: DTypeLike | None = None) -> np.ndarray:
        return np.zeros(shape, self.dtype if dtype is None else dtype)

    def upload(self, values: np.ndarray) -> np.ndarray:
        # A folder's images come as a stand-in for an array, and are read a batch at a time.
        return np.ascontiguousarray(values) if isinstance(values, np.ndarray) else values

    def download(self, array: np.ndarray) -> np.ndarray:
        return array.copy()

    def write(self, array: np.ndarray, values: np.ndarray) -> None:
        self.prepared.forget()
        array[...] = values

    def clock(self, tick: Tick) -> Tick:
        return tick

    def fuse(self, block: Block, training: bool = True) -> Fused | None:
        return fused.fuse(self, block, training, self.prepared)

    def fuse_mlp(self, block: MlpBlock) -> Fused | None:
        return mlp.FusedMlp(block) if mlp.takes(block) else None

    gather_inputs = staticmethod(batch.gather_inputs)
    gather_targets = staticmethod(batch.gather_targets)
    gather_masks = staticmethod(batch.gather_masks)
    mix = staticmethod(mixing.mix)

    dense = staticmethod(conv.dense)
    dense_backward = staticmethod(conv.dense_backward)
    conv_transpose = staticmethod(conv.conv_transpose)
    sum_channels = staticmethod(conv.sum_channels)
    conv_backward = staticmethod(conv.conv_backward)
    conv = staticmethod(conv.conv)

    max_pool = staticmethod(pool.max_pool)
    max_pool_backward = staticmethod(pool.max_pool_backward)
    avg_pool = staticmethod(pool.avg_pool)
    avg_pool_backward = staticmethod(pool.avg_pool_backward)
    avg_pool_backward_plus = staticmethod(pool.avg_pool_backward_plus)

    upsample_backward = staticmethod(upsample.upsample_backward)
    upsample = staticmethod(upsample.upsample)

    moments = staticmethod(norm.moments)
    normalize = staticmethod(norm.normalize)
    normalize_backward = staticmethod(norm.normalize_backward)
    group_norm = staticmethod(sample_norm.group_norm)
    group_norm_backward = staticmethod(sample_norm.group_norm_backward)

    activate = staticmethod(elementwise.activate)
    activate_backward = staticmethod(elementwise.activate_backward)
    softmax = staticmethod(elementwise.softmax)
    softmax_backward = staticmethod(elementwise.softmax_backward)
    scale = staticmethod(elementwise.scale)
    add = staticmethod(elementwise.add)
    product = staticmethod(elementwise.product)
    product_backward = staticmethod(elementwise.product_backward)
    dropout = staticmethod(elementwise.dropout)

    scale_channels = staticmethod(branches.scale_channels)
    scale_channels_backward = staticmethod(branches.scale_channels_backward)
    gate = staticmethod(branches.gate)
    gate_backward = staticmethod(branches.gate_backward)
    concat = staticmethod(branches.concat)
    split = staticmethod(branches.split)

    def target_values(self, targets: np.ndarray, classes: int) -> np.ndarray:
        return loss.target_values(targets, classes, self.dtype)

    own_loss = staticmethod(loss.own_loss)
    pixel_loss = staticmethod(loss.pixel_loss)
    loss = staticmethod(loss.loss)

    blend = _changing_weights(update.blend)
    clip = staticmethod(update.clip)
    sgd = _changing_weights(update.sgd)
    adam = _changing_weights(update.adam)
    rmsprop = _changing_weights(update.rmsprop)
    muon = _changing_weights(muon.muon)
