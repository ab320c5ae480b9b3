"""Gathers the NumPy ops into a Backend."""

from contextlib import AbstractContextManager
from typing import Literal

import numpy as np
from numpy.typing import DTypeLike

from cnnlab.backends.base import Backend
from cnnlab.backends.numpy import batch, conv, elementwise, loss, norm, pool, update
from cnnlab.backends.types import Shape, Tick
from cnnlab.support import machine


class NumpyBackend(Backend):
    """It holds no state, so any number of threads may use it at once."""

    name = "numpy"
    # Nothing waits for an upload here, so a small slab saves memory. It holds 32 images of 224×224.
    slab_values = 5 << 20

    def __init__(self, precision: Literal["fp32", "fp64"]) -> None:
        self.precision = precision
        self.dtype = np.dtype(np.float64 if precision == "fp64" else np.float32)

    def describe(self) -> str:
        return "plain NumPy"

    def memory_limit(self) -> int | None:
        return machine.memory_limit()

    def working(self) -> AbstractContextManager[object]:
        # Overflow is reported once, as a loss that is not finite, not by a warning from each op.
        return np.errstate(all="ignore")

    def zeros(self, shape: Shape, dtype: DTypeLike | None = None) -> np.ndarray:
        return np.zeros(shape, self.dtype if dtype is None else dtype)

    def upload(self, values: np.ndarray) -> np.ndarray:
        # A folder's images come as a stand-in for an array, and are read a batch at a time.
        return np.ascontiguousarray(values) if isinstance(values, np.ndarray) else values

    def download(self, array: np.ndarray) -> np.ndarray:
        return array.copy()

    def write(self, array: np.ndarray, values: np.ndarray) -> None:
        array[...] = values

    def clock(self, tick: Tick) -> Tick:
        return tick

    gather_inputs = staticmethod(batch.gather_inputs)
    gather_targets = staticmethod(batch.gather_targets)
    gather_masks = staticmethod(batch.gather_masks)
    mix = staticmethod(batch.mix)

    dense = staticmethod(conv.dense)
    dense_backward = staticmethod(conv.dense_backward)
    conv_transpose = staticmethod(conv.conv_transpose)
    conv_backward = staticmethod(conv.conv_backward)
    conv = staticmethod(conv.conv)

    max_pool = staticmethod(pool.max_pool)
    max_pool_backward = staticmethod(pool.max_pool_backward)
    avg_pool = staticmethod(pool.avg_pool)
    avg_pool_backward = staticmethod(pool.avg_pool_backward)
    upsample = staticmethod(pool.upsample)
    upsample_backward = staticmethod(pool.upsample_backward)

    sum_channels = staticmethod(norm.sum_channels)
    moments = staticmethod(norm.moments)
    normalize = staticmethod(norm.normalize)
    normalize_backward = staticmethod(norm.normalize_backward)
    group_norm = staticmethod(norm.group_norm)
    group_norm_backward = staticmethod(norm.group_norm_backward)

    activate = staticmethod(elementwise.activate)
    activate_backward = staticmethod(elementwise.activate_backward)
    softmax = staticmethod(elementwise.softmax)
    softmax_backward = staticmethod(elementwise.softmax_backward)

    scale = staticmethod(elementwise.scale)
    add = staticmethod(elementwise.add)
    scale_channels = staticmethod(elementwise.scale_channels)
    scale_channels_backward = staticmethod(elementwise.scale_channels_backward)
    gate = staticmethod(elementwise.gate)
    gate_backward = staticmethod(elementwise.gate_backward)
    concat = staticmethod(elementwise.concat)
    split = staticmethod(elementwise.split)
    product = staticmethod(elementwise.product)
    product_backward = staticmethod(elementwise.product_backward)
    dropout = staticmethod(elementwise.dropout)

    def target_values(self, targets: np.ndarray, classes: int) -> np.ndarray:
        return loss.target_values(targets, classes, self.dtype)

    def own_targets(self, targets: np.ndarray, classes: int) -> np.ndarray:
        return loss.own_targets(targets, classes, self.dtype)

    dice_loss = staticmethod(loss.dice_loss)
    own_loss = staticmethod(loss.own_loss)
    pixel_loss = staticmethod(loss.pixel_loss)
    loss = staticmethod(loss.loss)

    blend = staticmethod(update.blend)
    clip = staticmethod(update.clip)
    sgd = staticmethod(update.sgd)
    adam = staticmethod(update.adam)
    rmsprop = staticmethod(update.rmsprop)
    muon = staticmethod(update.muon)
