"""Refuses work that cannot fit in memory, before the system kills the process for it."""

from cnnlab.backends.base import Backend
from cnnlab.layers.network import Network
from cnnlab.support.errors import OptionError

WORKING_COPIES = 3  # of the largest map: an op's input, its output and its scratch
SAFE_SHARE = 0.8  # of the memory; the rest is for evaluation, and for the estimate's error
SMALLER_BATCH = "Use a smaller batch; in training, train.accumulate adds up several for each step."


def parameter_values(network: Network, extra_copies: int = 0) -> int:
    """Weights and their gradients, plus that many more buffers of the trainable ones' size."""
    return sum(p.size * (2 + extra_copies if p.trainable else 1) for p in network.parameters)


def sample_values(network: Network, training: bool) -> int:
    """The values alive at once for each sample of a batch. Training keeps every layer's."""
    sizes = network.map_sizes
    return WORKING_COPIES * max(sizes) + (sum(sizes) if training else 0)


def needed_bytes(
    ops: Backend, network: Network, batch: int, training: bool, extra_copies: int = 0
) -> int:
    """An estimate for the parameters and one batch."""
    parameters = parameter_values(network, extra_copies) * ops.dtype.itemsize
    activations = batch * sample_values(network, training)
    if ops.precision in ("bf16", "fp16"):
        mirror = sum(p.size for p in network.parameters)
        return parameters + 2 * (mirror + activations)
    return parameters + activations * ops.dtype.itemsize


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
