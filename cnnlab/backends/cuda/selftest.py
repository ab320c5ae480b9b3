"""Runs the safety net's trials for every kind of tuned or fused kernel, on the device at hand.

Each function gives the largest relative difference from the plain ops for each variant, by name. A
right kernel stays within safety_net.TOLERANCE. If one gives NaN, so is its difference.
"""

from cnnlab.backends.block import AffineBlock, NormBlock, PoolNormBlock, ResidualBlock
from cnnlab.backends.cuda.conv.convolutions import tuned_kernels
from cnnlab.backends.cuda.conv.problem import DIRECTIONS
from cnnlab.backends.cuda.conv.stem import Stem
from cnnlab.backends.cuda.fused.block_trial import Variant, fused_difference
from cnnlab.backends.cuda.ops import muon
from cnnlab.backends.cuda.runtime.gpu import Gpu
from cnnlab.backends.cuda.runtime.real import FP32

KINDS_OF_BLOCK = (
    Variant(AffineBlock, "relu", pool=True),
    Variant(NormBlock, "relu"),
    Variant(NormBlock, "relu", pool=True),
    Variant(NormBlock, "relu", pool=True, overlapping=True),
    Variant(PoolNormBlock, "relu"),
    Variant(ResidualBlock, "relu"),
)
"""Each other activation is compiled apart. The safety net checks those that a network uses."""


def differences(gpu: Gpu) -> dict[str, float]:
    """The convolutions and Muon's products, by names such as "bf16 dx 128x64"."""
    cores = tuned_kernels(gpu)
    found = {
        f"{gpu.precision} {direction} {tile.name}": cores.difference(direction, tile)
        for direction in DIRECTIONS
        for tile in cores.tiles(direction)
    }
    if gpu.real is not FP32:
        found[f"{gpu.precision} stem forward"] = Stem(gpu).forward_difference(None)
        found[f"{gpu.precision} stem dw"] = Stem(gpu).dw_difference()
        found[f"{gpu.precision} Newton-Schulz"] = muon.difference(gpu)
    return found


def block_differences(gpu: Gpu) -> dict[str, float]:
    """The fused blocks, by names such as "bf16 batch norm + relu narrow"."""
    variants = (kind._replace(wide=wide) for kind in KINDS_OF_BLOCK for wide in (True, False))
    return {f"{gpu.precision} {one.name}": fused_difference(gpu, one) for one in variants}
