"""Counter-based random numbers: each is a pure function of a key and a counter.

There is no generator state to save, so a resumed run draws what an unbroken one would, and a GPU
thread can compute its own number. kernels/cuda/include/random.cuh is the same function in CUDA.
"""

import zlib

import numpy as np
from numpy.typing import ArrayLike


def random_bits(key: ArrayLike, counter: ArrayLike) -> np.ndarray:
    """32 random bits for each (key, counter) pair, broadcast, as uint32 of at least one axis.

    Counters step through the integers by 2³²/φ, and MurmurHash3's finaliser (Austin Appleby,
    public domain) scrambles the result. A result serves as the key of further draws.
    """
    key, counter = (np.atleast_1d(value).astype(np.uint32) for value in (key, counter))
    bits = key + (counter + np.uint32(1)) * np.uint32(0x9E3779B9)
    bits ^= bits >> 16
    bits *= np.uint32(0x85EBCA6B)
    bits ^= bits >> 13
    bits *= np.uint32(0xC2B2AE35)
    bits ^= bits >> 16
    return bits


def stream_key(seed: int, purpose: str) -> int:
    """The key of one use of a run's seed, such as "shuffle" or "conv1.weight"."""
    return int(random_bits(zlib.crc32(purpose.encode()), seed)[0])


def permutation(key: int, count: int) -> np.ndarray:
    """0 … count − 1 in a random order, as int32."""
    numbers = np.arange(count, dtype=np.uint64)
    # Each number rides in the low half of its random key, since sorting is quicker than argsort.
    return np.sort(random_bits(key, numbers).astype(np.uint64) << 32 | numbers).astype(np.int32)
