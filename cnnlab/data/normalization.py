"""Giving each channel mean 0 and standard deviation 1."""

from dataclasses import dataclass

import numpy as np

from cnnlab.errors import OptionError
from cnnlab.options import Number, Options, Positive

CHUNK_VALUES = 1 << 18


@dataclass
class Normalization(Options):
    """A value for each channel or feature, or one for all. uint8 counts as 0 to 1."""

    mean: list[Number]
    std: list[Positive]

    def check_channels(self, channels: int) -> None:
        for key, values in (("mean", self.mean), ("std", self.std)):
            if len(values) not in (1, channels):
                raise OptionError(f"there are {len(values)} values for {channels} channels.", key)

    @classmethod
    def measure(cls, x: np.ndarray) -> "Normalization":
        """Of the last axis of x, a chunk at a time, so that x is never held as floats."""
        channels, size = x.shape[-1], max(CHUNK_VALUES // x[0].size, 1)
        # Distances from the first pixel keep the squares small, and are 0 in a constant channel.
        origin = x[0].reshape(-1, channels)[0].astype(np.float64)
        origins = np.tile(origin, x[0].size // channels)
        sums = np.zeros((2, x[0].size))
        for start in range(0, len(x), size):
            d = x[start : start + size].reshape(-1, x[0].size) - origins
            sums += d.sum(axis=0), np.einsum("ij,ij->j", d, d)
        mean, square = sums.reshape(2, -1, channels).mean(axis=1) / len(x)
        std = np.sqrt(np.maximum(square - mean**2, 0))
        unit = 255 if x.dtype == np.uint8 else 1
        return cls(((origin + mean) / unit).tolist(), np.where(std > 0, std / unit, 1).tolist())
