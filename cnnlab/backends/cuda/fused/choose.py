"""Which blocks of layers the GPU computes as one. It takes only what is listed here."""

from math import prod

from cnnlab.backends.block import AffineBlock, Block, Fused, NormBlock, PoolNormBlock, ResidualBlock
from cnnlab.backends.cuda.conv.convolutions import Convolutions
from cnnlab.backends.cuda.fused.affine import FusedActivation, FusedPool
from cnnlab.backends.cuda.fused.norm import FusedNorm
from cnnlab.backends.cuda.fused.pool_norm import FusedPoolNorm
from cnnlab.backends.cuda.fused.pools import lies_apart
from cnnlab.backends.cuda.fused.residual import FusedNormAdd
from cnnlab.backends.geometry import Geometry

_MOST_CELLS = 255  # of a window: winners.cuh numbers them in a byte, and needs one number more


def fused_kernels(convolutions: Convolutions, block: Block) -> Fused | None:
    """The fast way to compute a block, with no safety net."""
    match block:
        case AffineBlock(function=function, pool=None) if function:
            if function == "relu" or convolutions.is_stem(block.affine):
                return FusedActivation(convolutions, block, function)
        case AffineBlock(function="relu" | None, pool=Geometry() as pool) if _is_small(pool):
            return FusedPool(convolutions, block, pool)
        case NormBlock() if block.pool is None or _is_small(block.pool):
            return FusedNorm(convolutions, block)
        case PoolNormBlock() if _is_small(block.pool) and lies_apart(block.pool):
            return FusedPoolNorm(convolutions, block)
        case ResidualBlock(function="relu"):
            return FusedNormAdd(convolutions, block)
    return None


def _is_small(pool: Geometry) -> bool:
    """Whether its windows are small, and no cell lies in more than two of them along an axis."""
    reach = all(size <= 2 * step for size, step in zip(pool.kernel, pool.stride, strict=True))
    return pool.is_plain and prod(pool.kernel) <= _MOST_CELLS and reach
