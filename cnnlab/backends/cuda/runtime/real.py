"""The formats in which the GPU can store activations: the host's side of real.cuh."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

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
