"""Which blocks of layers the GPU computes as one."""

from math import prod

from cnnlab.backends.block import Block, Fused
from cnnlab.backends.cuda.conv import ConvOps
from cnnlab.backends.cuda.fused_affine import FusedPool, FusedReLU
from cnnlab.backends.cuda.fused_norm import FusedNorm
from cnnlab.backends.cuda.fused_pool_norm import FusedPoolNorm
from cnnlab.backends.cuda.fused_residual import FusedNormAdd
from cnnlab.backends.geometry import Geometry

_MOST_CELLS = 255  # of a window: winners.cuh numbers them in a byte, and needs one number more


class FuseOps(ConvOps):
    def fuse(self, block: Block) -> Fused | None:
        if block.pool and not _is_simple(block.pool):
            return None
        if block.norm and block.residual:
            return FusedNormAdd(self, block, block.norm) if block.function == "relu" else None
        if block.norm and block.pool and block.pool_first:
            return FusedPoolNorm(self, block, block.norm, block.pool)
        if block.norm:
            return FusedNorm(self, block, block.norm)
        if block.affine is None or block.function not in ("relu", None):
            return None
        if block.pool:
            return FusedPool(self, block.affine, block.function == "relu", block.pool)
        return FusedReLU(self, block.affine)


def _is_simple(pool: Geometry) -> bool:
    """Whether its windows are small, lie apart, and lie wholly inside the map."""
    axes = zip(pool.input, pool.kernel, pool.stride, pool.padding, pool.output, strict=True)
    return prod(pool.kernel) <= _MOST_CELLS and all(
        kernel <= stride and padding == 0 and (output - 1) * stride + kernel <= size
        for size, kernel, stride, padding, output in axes
    )
