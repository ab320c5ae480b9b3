"""Which blocks of layers the GPU computes as one. It takes only what is listed here.

Most layers wait for memory, so what counts is the passes: the launches that go through a map. An
"affine" is a dense layer or any convolution, and its epilogue costs no pass. A stage in brackets
may be absent. Beside the affine's own, the passes are:

                                               forward   backward
    affine, ReLU; or a stem, any activation    0         1
    affine, [ReLU], max pool                   1         1
    [affine], norm, [activation], [max pool]   1         2
    [affine], max pool, norm, [activation]     2         2
    [affine], norm, shortcut, ReLU             1         2

A norm takes one more forward, unless a pool or a 16-bit convolution without bias sums its
statistics. On a small map its two backward passes are one launch. Where no gradient passes, the
blocks that `can_fold` take no pass at all.
"""

from math import prod

from cnnlab.backends.block import Activation, Affine, Block, Fused, MaxPool, Norm, Shortcut
from cnnlab.backends.cuda.conv import Convolutions
from cnnlab.backends.cuda.fused.affine import FusedActivation, FusedPool, lies_apart
from cnnlab.backends.cuda.fused.norm import FusedNorm, FusedNormAdd, FusedPoolNorm
from cnnlab.backends.geometry import Geometry

_MOST_CELLS = 255  # of a window: winners.cuh numbers them in a byte, and needs one number more


def fused_kernels(convolutions: Convolutions, block: Block) -> Fused | None:
    """The fast way to compute a block, with no safety net."""
    pool = block.find(MaxPool)
    if pool and not _is_small(pool.geometry):
        return None
    if block.find(Norm):
        return _with_norm(convolutions, block)
    match block.stages:
        case [Affine() as affine, Activation() as activation]:
            if activation.function == "relu" or convolutions.is_stem(affine):
                return FusedActivation(convolutions, affine, activation)
        case [Affine() as affine, Activation("relu"), MaxPool(geometry)]:
            return FusedPool(convolutions, affine, "relu", geometry)
        case [Affine() as affine, MaxPool(geometry)]:
            return FusedPool(convolutions, affine, None, geometry)
    return None


def can_fold(convolutions: Convolutions, block: Block) -> bool:
    """Whether, in inference, the affine's epilogue can do the rest of the block (FoldedNorm)."""
    match block.stages:
        case [Affine(), Norm()] | [Affine(), Norm(), Shortcut()]:
            return True
        case [Affine(), Norm(), Shortcut(), Activation("relu")]:
            return True
        case [Affine() as affine, Norm(), Activation(function)]:
            return function == "relu" or convolutions.is_stem(affine)
    return False


def _with_norm(convolutions: Convolutions, block: Block) -> Fused | None:
    """Each of these kernels runs with or without an affine stage before it."""
    affine = block.find(Affine)
    activation = block.find(Activation)
    match block.stages[1:] if affine else block.stages:
        case [Norm() as norm] | [Norm() as norm, Activation()]:
            return FusedNorm(convolutions, affine, norm, activation)
        case [Norm() as norm, MaxPool(pool)] | [Norm() as norm, Activation(), MaxPool(pool)]:
            return FusedNorm(convolutions, affine, norm, activation, pool)
        case [MaxPool(pool), Norm() as norm] | [MaxPool(pool), Norm() as norm, Activation()]:
            if lies_apart(pool):
                return FusedPoolNorm(convolutions, affine, pool, norm, activation)
        case [Norm() as norm, Shortcut(), Activation("relu")]:
            return FusedNormAdd(convolutions, affine, norm)
    return None


def _is_small(pool: Geometry) -> bool:
    """Whether its windows are small, and no cell lies in more than two of them along an axis."""
    reach = all(size <= 2 * step for size, step in zip(pool.kernel, pool.stride, strict=True))
    return pool.is_plain and prod(pool.kernel) <= _MOST_CELLS and reach
