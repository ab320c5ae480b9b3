"""Finds out whether there is a GPU that works, and whether its tuned kernels are right."""

from functools import cache
from importlib.util import find_spec
from itertools import product

import numpy as np

from cnnlab.backends.cuda.backend import CudaBackend
from cnnlab.backends.cuda.conv import tuned_kernels
from cnnlab.backends.cuda.conv.problem import DIRECTIONS
from cnnlab.backends.cuda.conv.specialized import SIZES, STRIDES, Depthwise, Stem
from cnnlab.backends.cuda.fused.verification import FOLDED, Kind, Variant, fused_difference
from cnnlab.backends.cuda.ops import update
from cnnlab.backends.cuda.runtime import installation
from cnnlab.backends.cuda.runtime.device import Device
from cnnlab.backends.cuda.runtime.gpu import Gpu, per_value
from cnnlab.backends.cuda.runtime.precision import FP32
from cnnlab.support.errors import Error

# ---- The probe ----
#
# CuPy imports happily with no driver, or with a compiler that does not know the card. The only
# proof is to compile a kernel, run it and read its answer.

_CHECK_CARD = "Check that nvidia-smi lists the card, and that CUDA_VISIBLE_DEVICES allows it."
_CHECK_USE = "See with nvidia-smi whether the card is healthy and has free memory."

# The CUDA runtime's error codes
_STUB_DRIVER = 34
_OLD_DRIVER = 35
_NO_DEVICE = 100


class NoGpu(Error):
    """The message fits after "no GPU because ", and `fix` says what to do about it."""

    def __init__(self, reason: str, fix: str) -> None:
        super().__init__(reason)
        self._fix = fix

    @property
    def fix(self) -> str:
        return self._fix


class _BadInstallation(NoGpu):
    """The fix is to install something. Working out what wakes the card, so it waits until asked."""

    def __init__(self, reason: str, details: object = "") -> None:
        super().__init__(reason, str(details).strip())

    @property
    def fix(self) -> str:
        return f"{installation.advice()}\n{super().fix}".strip()


def open_gpu(precision: str = "fp32") -> CudaBackend:
    """A new backend on this machine's GPU. Raises NoGpu if there is none that works."""
    return CudaBackend(_working_device(), precision)


@cache
def _working_device() -> Device:
    device = _open_device()
    _try_a_kernel(device)
    return device


def _open_device() -> Device:
    # These checks come first because importing CuPy is slow.
    spec = find_spec("cupy")
    if spec is None or spec.origin is None:  # the second is a folder that pip has emptied
        listed = installation.cupy_packages()
        if listed:
            raise _BadInstallation(f"CuPy's files are gone, though pip lists {', '.join(listed)}")
        raise _BadInstallation("CuPy is not installed")
    if not installation.has_driver():
        raise _no_driver()

    try:
        from cnnlab.backends.cuda.runtime.cupy_device import CupyDevice

        return CupyDevice()
    except Exception as error:  # a broken installation can raise anything
        if hasattr(error, "status"):
            raise _explain(error) from error
        raise _BadInstallation("CuPy cannot be imported", error) from error


def _no_driver() -> NoGpu:
    return NoGpu("no NVIDIA driver is installed", installation.GET_A_DRIVER)


def _explain(error: Exception) -> NoGpu:
    status = getattr(error, "status", None)
    if status == _STUB_DRIVER:
        return _no_driver()
    if status == _OLD_DRIVER:
        return _BadInstallation("the NVIDIA driver is too old for this CuPy")
    if status == _NO_DEVICE:
        return NoGpu("the NVIDIA driver finds no device", _CHECK_CARD)
    return NoGpu(f"CUDA does not start ({_first_line(error)})", _CHECK_CARD)


def _try_a_kernel(device: Device) -> None:
    count = 32
    try:
        gpu = Gpu(device)
        squares = gpu.empty((count,), np.int32)
        _compile(gpu)
        gpu.launch("probe.squares", per_value(count), squares, count)
        answer = gpu.download(squares)
    except (RuntimeError, MemoryError) as error:
        reason = f"a test kernel does not run on the {device.name} ({_first_line(error)})"
        raise NoGpu(reason, _CHECK_USE) from error
    if not np.array_equal(answer, np.arange(count) ** 2):
        raise NoGpu(f"a test kernel gives wrong answers on the {device.name}", _CHECK_USE)


def _compile(gpu: Gpu) -> None:
    try:
        gpu.launch.compile("probe.squares")
    except Exception as error:  # CuPy's errors for a missing or unsuitable NVRTC share no base
        from cnnlab.backends.cuda.runtime.cupy_device import nvrtc_of_another_cuda

        major, minor = gpu.device.capability
        reason = f"CuPy cannot compile for the {gpu.device.name} (sm_{major}{minor})"
        versions = nvrtc_of_another_cuda()
        if versions:
            reason += ": it is built for CUDA {}, but finds the NVRTC of CUDA {}".format(*versions)
        raise _BadInstallation(reason, error) from error


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


# ---- The self-test: the safety net's trial for every kind of tuned or fused kernel ----
#
# Each function gives the largest relative difference from the plain ops for each variant, by name.
# A right kernel stays within verification.TOLERANCE. If one gives NaN, so is its difference.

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
        found[f"{gpu.precision} Newton-Schulz"] = update.newton_schulz_difference(gpu)
    return found


def grouped_differences(gpu: Gpu) -> dict[str, float]:
    """The convolutions with groups or a dilation, and the depthwise ones."""
    cores = tuned_kernels(gpu)
    depthwise = Depthwise(gpu)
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
    variants += [*MOBILE_BLOCKS, FOLDED]
    return {f"{gpu.precision} {one.name}": fused_difference(gpu, one) for one in variants}
