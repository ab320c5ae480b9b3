"""Which blocks of layers the GPU computes as one. It takes only what is listed here."""

from math import prod

from cnnlab.backends.block import AffineBlock, Block, Fused, NormBlock, PoolNormBlock, ResidualBlock
from cnnlab.backends.cuda.conv.convolutions import Convolutions
from cnnlab.backends.cuda.fused.affine import FusedPool, FusedReLU
from cnnlab.backends.cuda.fused.norm import FusedNorm
from cnnlab.backends.cuda.fused.pool_norm import FusedPoolNorm
from cnnlab.backends.cuda.fused.residual import FusedNormAdd
from cnnlab.backends.geometry import Geometry

_MOST_CELLS = 255  # of a window: winners.cuh numbers them in a byte, and needs one number more


def fused_kernels(convolutions: Convolutions, block: Block) -> Fused | None:
    """The fast way to compute a block, with no safety net."""
    match block:
        case AffineBlock(function="relu", pool=None):
            return FusedReLU(convolutions, block.affine)
        case AffineBlock(function="relu" | None, pool=Geometry() as pool) if _is_simple(pool):
            return FusedPool(convolutions, block, pool)
        case NormBlock() if block.pool is None or _is_simple(block.pool):
            return FusedNorm(convolutions, block)
        case PoolNormBlock() if _is_simple(block.pool):
            return FusedPoolNorm(convolutions, block)
        case ResidualBlock(function="relu"):
            return FusedNormAdd(convolutions, block)
    return None


def _is_simple(pool: Geometry) -> bool:
    """Whether its windows are small, lie apart, and lie wholly inside the map."""
    axes = zip(pool.input, pool.kernel, pool.stride, pool.padding, pool.output, strict=True)
    is_small = pool.is_plain and prod(pool.kernel) <= _MOST_CELLS
    return is_small and all(
        kernel <= stride and padding == 0 and (output - 1) * stride + kernel <= size
        for size, kernel, stride, padding, output in axes
    )
