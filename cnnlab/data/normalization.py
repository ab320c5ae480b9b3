"""Giving each channel mean 0 and standard deviation 1."""

from dataclasses import dataclass

import numpy as np

from cnnlab.support.errors import OptionError
from cnnlab.support.options import Number, Options, Positive

CHUNK_VALUES = 1 << 18
CHUNK_SAMPLES = 256  # 256 · 255² < 2²⁴, so float32 adds up a chunk's squared bytes exactly
MOST_VALUES = 200_000_000  # CIFAR has fewer; of a larger set, only SAMPLE_VALUES are read
SAMPLE_VALUES = 50_000_000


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
        channels = x.shape[-1]
        values = x[0].size
        count = len(x) if len(x) * values <= MOST_VALUES else max(SAMPLE_VALUES // values, 1)
        rows = np.arange(count) * len(x) // count  # evenly spaced
        size = min(max(CHUNK_VALUES // values, 1), CHUNK_SAMPLES)
        # Distances from the first pixel keep the squares small, and are 0 in a constant channel.
        origin = x[0].reshape(-1, channels)[0].astype(np.float64)
        floats = np.float32 if x.dtype == np.uint8 else np.float64
        origins = np.tile(origin, values // channels).astype(floats)
        sums = np.zeros((2, values))
        for start in range(0, count, size):
            d = x[rows[start : start + size]].reshape(-1, values).astype(floats)
            d -= origins
            sums[0] += d.sum(axis=0)
            sums[1] += np.einsum("ij,ij->j", d, d)
        mean, square = sums.reshape(2, -1, channels).mean(axis=1) / count
        std = np.sqrt(np.maximum(square - mean**2, 0))
        unit = 255 if x.dtype == np.uint8 else 1
        return cls(((origin + mean) / unit).tolist(), np.where(std > 0, std / unit, 1).tolist())
