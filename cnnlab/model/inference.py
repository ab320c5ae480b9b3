"""Runs layers over any number of samples, a batch at a time and in bounded memory."""

from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

import numpy as np

from cnnlab.backends.base import Backend
from cnnlab.backends.types import Array, Clock, Tick
from cnnlab.data.batches import Samples
from cnnlab.data.preprocessing import Preprocessing
from cnnlab.layers.base import Context, Layer
from cnnlab.layers.chain import forward_all
from cnnlab.layers.network import Network
from cnnlab.model import memory

BATCH = 256
BATCH_VALUES = 1 << 27  # large images go fewer at a time


class Batch(NamedTuple):
    outputs: Array  # with test-time augmentation, their weighted mean over the views
    plain_outputs: Array  # without it
    targets: Array
    clock: Clock


def infer(
    ops: Backend,
    network: Network,
    layers: list[Layer],
    preprocessing: Preprocessing,
    x: np.ndarray,
    y: np.ndarray | None,
) -> Iterator[Batch]:
    """Samples go to the backend in slabs of several batches, as each upload makes a GPU wait."""
    views = preprocessing.test_augment.plan(x.shape[1:]) if preprocessing.test_augment else []
    sample_values = x[0].size * max(len(views), 1) + (0 if y is None else y[0].size)
    in_slab = max(ops.slab_values // sample_values, 1)
    fitting = BATCH_VALUES // memory.sample_values(network, training=False)
    size = max(min(BATCH, fitting, ops.slab_values // x[0].size), 1)
    slab_size = size * max(in_slab // size, 1)
    for first in range(0, len(x), slab_size):
        some = slice(first, first + slab_size)
        slab = Samples(ops, x[some], None if y is None else y[some], preprocessing)
        slabs = [slab, *(Samples(ops, v.of(x[some]), None, preprocessing) for v in views[1:])]
        for start in range(0, slab.count, size):
            clock = ops.clock(Tick(position=start))
            count = min(size, slab.count - start)
            each = [forward_all(layers, s.inputs(count, clock), Context(ops, False)) for s in slabs]
            weighted = (ops.scale(z, view.weight) for z, view in zip(each, views, strict=True))
            targets = None if slab.y is None else slab.y[start : start + size]
            yield Batch(reduce(ops.add, weighted) if views else each[0], each[0], targets, clock)
