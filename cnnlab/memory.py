"""Refuses work that cannot fit in memory, before the system kills the process for it."""

import math

from cnnlab.backends.base import Backend
from cnnlab.errors import OptionError
from cnnlab.layers.base import walk
from cnnlab.network import Network

WORKING_COPIES = 3  # of the largest map: an op's input, its output and its scratch
SMALLER_BATCH = "Use a smaller batch; in training, train.accumulate adds up several for each step."


def parameter_values(network: Network, extra_copies: int = 0) -> int:
    """Weights and their gradients, plus that many more buffers of the trainable ones' size."""
    return sum(p.size * (2 + extra_copies if p.trainable else 1) for p in network.parameters)


def sample_values(network: Network, training: bool) -> int:
    """The values alive at once for each sample of a batch. Training keeps every layer's."""
    sizes = [
        math.prod(layer.output_shape) for layer in walk(network.layers) if layer.has_own_values
    ]
    sizes.append(math.prod(network.input_shape))
    return WORKING_COPIES * max(sizes) + (sum(sizes) if training else 0)


def require(ops: Backend, values: int, what: str, fix: str, *key: str | int) -> None:
    """Raises an OptionError at `key` if that many values do not fit in the backend's memory."""
    needed, limit = values * ops.dtype.itemsize, ops.memory_limit()
    if limit is not None and needed > limit:
        raise OptionError(
            f"{what} needs about {needed / 2**30:,.1f} GiB of memory, and there is "
            f"{limit / 2**30:,.1f} GiB. {fix}",
            *key,
        )
