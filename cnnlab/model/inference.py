"""Runs layers over any number of samples, a batch at a time and in bounded memory."""

from collections.abc import Hashable, Iterator
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from cnnlab.backends.base import Backend
from cnnlab.backends.types import Array, Clock, Replay, Tick
from cnnlab.data.batches import Samples
from cnnlab.data.dataset import Rows
from cnnlab.data.preprocessing import Preprocessing
from cnnlab.data.views import View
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


class Recording(NamedTuple):
    """Room on a GPU for a slab of each view, and the graphs that read from there."""

    kind: Hashable  # of the inputs that it suits
    slabs: list[Samples]
    replay: Replay


def infer(
    ops: Backend,
    network: Network,
    layers: list[Layer],
    preprocessing: Preprocessing,
    x: np.ndarray,
    y: np.ndarray | None,
    kept: list[Recording] | None = None,
) -> Iterator[Batch]:
    """Samples go to the backend in slabs of several batches, as each upload makes a GPU wait.

    With `kept`, each batch is one graph. That list carries the recording from call to call.
    """
    x = Rows.if_on_disk(x)
    y = None if y is None else Rows.if_on_disk(y)
    views = preprocessing.test_augment.plan(x.shape[1:]) if preprocessing.test_augment else []
    sample_values = x[0].size * max(len(views), 1) + (0 if y is None else y[0].size)
    in_slab = max(ops.slab_values // sample_values, 1)
    fitting = BATCH_VALUES // memory.sample_values(network, training=False)
    size = max(min(BATCH, fitting, ops.slab_values // x[0].size), 1)
    slab_size = size * max(in_slab // size, 1)
    recording = None if kept is None else _take(kept, ops, x, views, slab_size)
    for first in range(0, len(x), slab_size):
        inputs = x[first : first + slab_size]
        slabs = _upload(ops, inputs, views, preprocessing, recording)
        slab_y = None if y is None else ops.upload(y[first : first + slab_size])
        for start in range(0, len(inputs), size):
            clock = ops.clock(Tick(position=start))
            count = min(size, len(inputs) - start)
            work = partial(_outputs, ops, layers, slabs, views, count, clock)
            outputs = recording.replay(count, work) if recording else work()
            targets = None if slab_y is None else slab_y[start : start + size]
            yield Batch(outputs[-1], outputs[0], targets, clock)
    if kept is not None and recording:
        kept[:] = [recording]


def _take(
    kept: list[Recording], ops: Backend, x: np.ndarray, views: list[View], slab_size: int
) -> Recording:
    """The kept one if it suits, or else a new one. No other call can have it meanwhile."""
    kind = x.dtype, tuple(view.weight for view in views)
    if kept and kept[0].kind == kind and kept[0].slabs[0].count >= min(len(x), slab_size):
        return kept.pop()
    kept.clear()
    rows = min(2 * len(x), slab_size)  # so that inputs which grow seldom need a new one
    blank = np.zeros((rows, *x.shape[1:]), x.dtype)
    slabs = [Samples(ops, blank, None, Preprocessing()) for _ in range(max(len(views), 1))]
    return Recording(kind, slabs, ops.replayer())


def _upload(
    ops: Backend, x: np.ndarray, views: list[View], how: Preprocessing, recording: Recording | None
) -> list[Samples]:
    """A slab for each view."""
    seen = [x, *(view.of(x) for view in views[1:])]
    if recording is None:
        return [Samples(ops, images, None, how) for images in seen]
    for slab, images in zip(recording.slabs, seen, strict=True):
        slab.refill(images, how)
    return recording.slabs


def _outputs(
    ops: Backend,
    layers: list[Layer],
    slabs: list[Samples],
    views: list[View],
    count: int,
    clock: Clock,
) -> list[Array]:
    """Those of the images themselves, and then any weighted mean over the views."""
    each = [forward_all(layers, slab.inputs(count, clock), Context(ops, False)) for slab in slabs]
    if not views:
        return each
    weighted = (ops.scale(z, view.weight) for z, view in zip(each, views, strict=True))
    return [each[0], reduce(ops.add, weighted)]
