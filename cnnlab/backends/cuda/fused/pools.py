"""The two kinds of max pool that the fused kernels tell apart (winners.cuh)."""

from cnnlab.backends.cuda.runtime.real import Constants
from cnnlab.backends.geometry import Geometry


def lies_apart(pool: Geometry) -> bool:
    """Whether no two of its windows overlap, and all lie wholly inside the map."""
    axes = zip(pool.input, pool.kernel, pool.stride, pool.padding, pool.output, strict=True)
    return all(
        kernel <= stride and padding == 0 and (output - 1) * stride + kernel <= size
        for size, kernel, stride, padding, output in axes
    )


def pool_constants(pool: Geometry | None) -> Constants:
    """See slices.cuh."""
    return () if pool is None or lies_apart(pool) else (("OVERLAPPING", 1),)
