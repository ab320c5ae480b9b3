"""Runs the safety net's trials for every kind of tuned or fused kernel, on the device at hand.

Each function gives the largest relative difference from the plain ops for each variant, by name. A
right kernel stays within safety_net.TOLERANCE. If one gives NaN, so is its difference.
"""

from itertools import product

from cnnlab.backends.cuda.conv import tuned_kernels
from cnnlab.backends.cuda.conv.problem import DIRECTIONS
from cnnlab.backends.cuda.conv.specialized import SIZES, STRIDES, Depthwise
from cnnlab.backends.cuda.conv.stem import Stem
from cnnlab.backends.cuda.fused.verification import Kind, Variant, fused_difference
from cnnlab.backends.cuda.ops import muon
from cnnlab.backends.cuda.runtime.gpu import Gpu
from cnnlab.backends.cuda.runtime.real import FP32

KINDS_OF_BLOCK = (
    Variant(Kind.AFFINE, "relu", pool=True),
    Variant(Kind.NORM, "relu"),
    Variant(Kind.NORM, "relu", pool=True),
    Variant(Kind.NORM, "relu", pool=True, overlapping=True),
    Variant(Kind.POOL_NORM, "relu"),
    Variant(Kind.RESIDUAL, "relu"),
)
"""Each other activation is compiled apart. The safety net checks those that a network uses."""

MOBILE_BLOCKS = tuple(Variant(Kind.NORM, phi) for phi in ("relu6", "hardswish", "silu", None))
"""Those of MobileNet and EfficientNet, whose channels are always a multiple of 8."""


def differences(gpu: Gpu) -> dict[str, float]:
    """The convolutions and Muon's products, by names such as "bf16 dx 128x64"."""
    cores = tuned_kernels(gpu)
    found = {
        cores.name(direction, tile, False): cores.difference(direction, tile)
        for direction in DIRECTIONS
        for tile in cores.tiles(direction)
    }
    if gpu.real is not FP32:
        found[f"{gpu.precision} stem forward"] = Stem(gpu).forward_difference(None)
        found[f"{gpu.precision} stem dw"] = Stem(gpu).dw_difference()
        found[f"{gpu.precision} Newton-Schulz"] = muon.difference(gpu)
    return found


def grouped_differences(gpu: Gpu) -> dict[str, float]:
    """The convolutions with groups or a dilation, and the depthwise ones."""
    cores, depthwise = tuned_kernels(gpu), Depthwise(gpu)
    general = {
        cores.name(direction, tile, True): cores.difference(direction, tile, general=True)
        for direction in DIRECTIONS
        for tile in cores.tiles(direction)
        if not tile.skipping
    }
    variants = product(DIRECTIONS, SIZES, STRIDES)
    return general | {depthwise.name(*one): depthwise.difference(*one) for one in variants}


def block_differences(gpu: Gpu) -> dict[str, float]:
    """The fused blocks, by names such as "bf16 batch norm + relu narrow"."""
    variants = [kind._replace(wide=wide) for kind in KINDS_OF_BLOCK for wide in (True, False)]
    variants += MOBILE_BLOCKS
    return {f"{gpu.precision} {one.name}": fused_difference(gpu, one) for one in variants}
