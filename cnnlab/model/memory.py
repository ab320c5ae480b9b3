"""Refuses work that cannot fit in memory, before the system kills the process for it."""

import math
from collections.abc import Callable
from itertools import takewhile

from cnnlab.backends.base import Backend
from cnnlab.layers import AvgPool, Conv, ConvTranspose
from cnnlab.layers.base import walk
from cnnlab.layers.network import Network
from cnnlab.support.errors import OptionError

WORKING_COPIES = 3  # of the largest map: an op's input, its output and its scratch
WIDEST_VECTOR = 16  # floats, in AVX-512
CELL_VALUES = 40  # as many floats take the room of a cell that is listed in Python
SAFE_SHARE = 0.8  # of the memory; the rest is for evaluation, and for the estimate's error
SMALLER_BATCH = "Use a smaller batch; in training, train.accumulate adds up several for each step."


def parameter_values(network: Network, extra_copies: int = 0) -> int:
    """Weights and their gradients, plus that many more buffers of the trainable ones' size."""
    return sum(p.size * (2 + extra_copies if p.trainable else 1) for p in network.parameters)


def sample_values(network: Network, training: bool) -> int:
    """The values alive at once for each sample of a batch. Training keeps every layer's."""
    sizes = network.map_sizes
    return WORKING_COPIES * max(sizes) + (sum(sizes) if training else 0)


def scratch_values(network: Network) -> int:
    """What the hungriest window takes on a CPU, however small the batch and the maps are."""
    needs = [0]
    for layer in walk(network.layers):
        if isinstance(layer, Conv | ConvTranspose):
            # NumPy copies a row of patches, twice. The kernels fill up the filters to a vector.
            patch = math.prod(layer.w.shape[1:]) * layer.geometry.groups
            needs.append(3 * patch * max(layer.geometry.output[1], WIDEST_VECTOR))
        elif isinstance(layer, AvgPool):  # along each axis, a list of the cells in each window
            g = layer.geometry
            needs += [CELL_VALUES * g.output[i] * min(g.kernel[i], g.input[i]) for i in (0, 1)]
    return max(needs)


def parameter_bytes(ops: Backend, network: Network, extra_copies: int = 0) -> int:
    """In 16 bits, the weights also have a mirror."""
    mirror = 2 * sum(p.size for p in network.parameters) if _value_bytes(ops) == 2 else 0
    return parameter_values(network, extra_copies) * ops.dtype.itemsize + mirror


def needed_bytes(ops: Backend, network: Network, batch: int, training: bool) -> int:
    """An estimate for the parameters and one batch, from the sizes of the maps."""
    values = batch * sample_values(network, training)
    if ops.name == "numpy":
        values += scratch_values(network)
    return parameter_bytes(ops, network) + values * _value_bytes(ops)


def step_bytes(
    ops: Backend, network: Network, batch: int, extra_copies: int, step: Callable[[], object]
) -> int:
    """An estimate for training. On a GPU, a dry run of the `step` counts it."""
    parameters = parameter_bytes(ops, network, extra_copies)
    unreached = list(takewhile(lambda layer: not layer.learns(), network.layers))
    reached = list(walk(network.layers[len(unreached) :]))
    if ops.records:  # a dry run skips a user's own layers, so each is taken to save one map
        own = sum(math.prod(layer.output_shape) for layer in reached if not layer.built_in)
        return parameters + ops.scratch_bytes(step) + batch * own * ops.dtype.itemsize
    unsaved = sum(math.prod(one.output_shape) for one in walk(unreached) if one.has_own_values)
    values = batch * (sample_values(network, training=True) - unsaved) + scratch_values(network)
    return parameters + values * _value_bytes(ops)


def _value_bytes(ops: Backend) -> int:
    """Those of one activation."""
    return 2 if ops.precision in ("bf16", "fp16") else ops.dtype.itemsize


def fits_easily(ops: Backend, needed: int) -> bool:
    limit = ops.memory_limit()
    return limit is None or needed <= SAFE_SHARE * limit


def require(ops: Backend, needed: int, what: str, fix: str, *key: str | int) -> None:
    """Raises an OptionError at `key` if that many bytes do not fit in the backend's memory."""
    limit = ops.memory_limit()
    if limit is not None and needed > limit:
        raise OptionError(
            f"{what} needs about {needed / 2**30:,.1f} GiB of memory, and there is "
            f"{limit / 2**30:,.1f} GiB. {fix}",
            *key,
        )
