"""Which blocks of layers NumPy computes as one, a few images at a time, so that what passes between
the layers stays in the cache. It takes only what is listed here.
"""

from cnnlab.backends.base import Backend
from cnnlab.backends.block import Affine, AffineBlock, Block, Fused, NormBlock, ResidualBlock
from cnnlab.backends.geometry import Geometry
from cnnlab.backends.numpy import depthwise, folded, pointwise
from cnnlab.backends.numpy.fused_conv import FusedConv
from cnnlab.backends.numpy.fused_norm import FusedNorm, FusedNormPool
from cnnlab.backends.numpy.prepared import Prepared


def fuse(ops: Backend, block: Block, training: bool, prepared: Prepared) -> Fused | None:
    if not isinstance(block, AffineBlock | NormBlock | ResidualBlock):
        return None
    pool = None if isinstance(block, ResidualBlock) else block.pool
    if pool and block.function not in (None, "relu"):  # the tail pools before it activates
        return None
    match block:
        case NormBlock(affine=None) if pool:
            return FusedNormPool(ops, block)
        case NormBlock(affine=None) | ResidualBlock(affine=None):
            return FusedNorm(ops, block)
        case AffineBlock(affine=Affine(geometry=Geometry() as geometry) as affine):
            return FusedConv(block, affine, geometry, prepared)
        case NormBlock() | ResidualBlock():
            return _convolution_and_norm(ops, block, training, prepared)
    return None


def _convolution_and_norm(
    ops: Backend, block: NormBlock | ResidualBlock, training: bool, prepared: Prepared
) -> Fused | None:
    affine = block.affine
    if affine is None or (geometry := affine.geometry) is None:
        return None
    if not training or (affine.dw is None and block.norm.dbeta is None):  # both are frozen
        return FusedConv(block, affine, geometry, prepared)
    if isinstance(block, NormBlock) and block.pool:
        return None
    if folded.takes(affine.w, geometry):
        return folded.FoldedNorm(ops, block, affine, geometry, otherwise=FusedNorm(ops, block))
    # Next to the work of any other convolution, a pass over its output hardly counts.
    is_light = pointwise.takes(geometry) or depthwise.takes(affine.w, geometry)
    return FusedNorm(ops, block) if is_light or isinstance(block, ResidualBlock) else None
