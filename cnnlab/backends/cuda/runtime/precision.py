"""The formats in which a GPU can store activations (real.cuh), and which of them a card has."""

import re
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from cnnlab.backends.cuda.runtime.device import Device
from cnnlab.support.errors import OptionError

Constants = tuple[tuple[str, int], ...]
"""Names and values that a file is compiled with, such as the size of a tile."""


@dataclass(frozen=True)
class Real:
    name: str
    dtype: np.dtype
    number: int  # the value of REAL in real.cuh
    epsilon: float  # the distance from 1 to the next number

    @property
    def constants(self) -> Constants:
        return (("REAL", self.number),)

    def encode(self, values: ArrayLike) -> np.ndarray:
        """An array of `dtype`, rounded as the GPU rounds a float32: to nearest, ties to even."""
        floats = np.asarray(values, np.float32)
        if self.dtype.names is None:
            with np.errstate(over="ignore"):  # what is too large for fp16 becomes infinite
                return floats.astype(self.dtype)
        # Adding just under half of the last place, and the last bit to break a tie, rounds.
        bits = floats.view(np.uint32).astype(np.uint64)
        upper = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        return np.where(np.isnan(floats), 0x7FFF, upper).astype(np.uint16).view(self.dtype)

    def decode(self, values: np.ndarray) -> np.ndarray:
        """An array of `dtype` as float32, exactly."""
        if values.dtype != self.dtype:
            raise TypeError(f"expected an array of {self.name}, got {values.dtype}")
        if self.dtype.names is None:
            return values.astype(np.float32)
        return np.asarray(values.view(np.uint16).astype(np.uint32) << 16).view(np.float32)


FP32 = Real("fp32", np.dtype(np.float32), 0, 2.0**-23)
# NumPy has no bfloat16. A struct around the bits cannot be mistaken for an integer.
BF16 = Real("bf16", np.dtype([("bf16", np.uint16)], align=True), 1, 2.0**-7)
FP16 = Real("fp16", np.dtype(np.float16), 2, 2.0**-10)
REALS = (FP32, BF16, FP16)


def selected_by(constants: Constants) -> Real:
    """What `real` means in a file that is compiled with these constants."""
    return REALS[dict(constants).get("REAL", FP32.number)]


# ---- Which of them a card can use ----

_SINCE = {BF16: (8, 0), FP16: (7, 5)}  # the first cards with tensor cores that cnnlab can use

# The TU116 and TU117 chips are sm_75 and accept tensor-core instructions, but have no tensor cores
# to run them on. CUDA has no property that says so, which leaves the cards' names.
_NO_TENSOR_CORES = re.compile(
    r"\b(GTX 16\d\d|MX ?[45]50|CMP 30HX|T(400|500|550|600|1000|1200|2000))(?!\d)"
)


def reals_of(device: Device) -> list[Real]:
    """The best for training comes first: bf16 is as fast as fp16, and needs no loss scaling."""
    return [real for real, since in _SINCE.items() if device.capability >= since] + [FP32]


def _lacks_tensor_cores(device: Device) -> bool:
    return device.capability == (7, 5) and bool(_NO_TENSOR_CORES.search(device.name))


def choose_real(device: Device, precision: str) -> Real:
    if precision == FP32.name or (precision == "mixed" and _lacks_tensor_cores(device)):
        return FP32
    reals = reals_of(device)
    for real in reals:
        if precision in (real.name, "mixed"):
            return real
    major, minor = device.capability
    raise OptionError(
        f"the {device.name} (sm_{major}{minor}) cannot compute in {precision}. Use "
        f"{', '.join(real.name for real in reals)}, or mixed, which takes the fastest of them.",
        "precision",
    )
