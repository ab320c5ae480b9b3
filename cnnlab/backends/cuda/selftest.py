"""Checks every tuned convolution kernel against the plain one, on the device at hand."""

from cnnlab.backends.cuda.cuda_cores import CudaCores
from cnnlab.backends.cuda.memory import MemoryOps
from cnnlab.backends.cuda.real import FP32, Real
from cnnlab.backends.cuda.tensor_cores import TensorCores
from cnnlab.backends.cuda.trial import DIRECTIONS


def differences(gpu: MemoryOps, real: Real) -> dict[str, float]:
    """The largest relative difference of each variant, by a name such as "bf16 dx 128x64".

    A right kernel stays within trial.TOLERANCE. If one gives NaN, so is its difference.
    """
    cores = CudaCores(gpu) if real == FP32 else TensorCores(gpu, real)
    return {
        f"{real.name} {direction} {tile.name}": cores.difference(direction, tile)
        for direction in DIRECTIONS
        for tile in cores.tiles(direction)
    }
