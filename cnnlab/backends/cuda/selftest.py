"""Runs the safety net's trials for every kind of tuned or fused kernel, on the device at hand.

Each function gives the largest relative difference from the plain ops for each variant, by name. A
right kernel stays within safety_net.TOLERANCE. If one gives NaN, so is its difference.
"""

from cnnlab.backends.cuda.conv.convolutions import ConvOps
from cnnlab.backends.cuda.conv.cuda_cores import CudaCores
from cnnlab.backends.cuda.conv.tensor_cores import TensorCores
from cnnlab.backends.cuda.conv.trial import DIRECTIONS
from cnnlab.backends.cuda.fused import block_trial
from cnnlab.backends.cuda.fused.block_trial import Variant
from cnnlab.backends.cuda.fused.choose import fused_kernels
from cnnlab.backends.cuda.runtime.memory import MemoryOps
from cnnlab.backends.cuda.runtime.real import FP32, Real

KINDS_OF_BLOCK = (
    Variant(norm=False, function="relu", pool=True),
    Variant(norm=True, function="relu"),
    Variant(norm=True, function="relu", pool=True),
    Variant(norm=True, function="relu", pool=True, pool_first=True),
    Variant(norm=True, function="relu", residual=True),
)
"""Each other activation is compiled apart. The safety net checks those that a network uses."""


def differences(gpu: MemoryOps, real: Real) -> dict[str, float]:
    """The convolutions, by names such as "bf16 dx 128x64"."""
    cores = CudaCores(gpu) if real == FP32 else TensorCores(gpu, real)
    return {
        f"{real.name} {direction} {tile.name}": cores.difference(direction, tile)
        for direction in DIRECTIONS
        for tile in cores.tiles(direction)
    }


def block_differences(gpu: ConvOps) -> dict[str, float]:
    """The fused blocks, by names such as "bf16 batch norm + relu narrow"."""
    variants = (kind._replace(wide=wide) for kind in KINDS_OF_BLOCK for wide in (True, False))
    return {
        f"{gpu.precision} {variant.name}": block_trial.difference(gpu, variant, fused_kernels)
        for variant in variants
    }
