"""Mixup and cutmix: each sample takes in a part of another, and so do its targets."""

import numpy as np

from cnnlab.backends.augmentation import ONE, TABLE_SIZE, Augment
from cnnlab.backends.geometry import Pair
from cnnlab.backends.numpy import scratch
from cnnlab.backends.numpy.first_pass import draws_for
from cnnlab.backends.types import Tick


def mix(
    batch: np.ndarray,
    order: np.ndarray,
    clock: Tick,
    augment: Augment,
    key: int,
    shares: np.ndarray,
    size: Pair,
) -> np.ndarray:
    draws = draws_for(key, clock.epoch, order[clock.position : clock.position + len(batch)])
    mixed = scratch.empty_like(batch)
    for n, (coin, entry, down, across) in enumerate(draws[:, 14:].tolist()):
        own, other = batch[n], batch[-1 - n]
        cuts = coin % 2 if augment.mixup and augment.cutmix else int(augment.cutmix > 0)
        part = int(shares[cuts, entry % TABLE_SIZE])
        high, wide = ((side * part + ONE // 2) // ONE for side in size)
        if cuts and batch.ndim > 2:
            top, left = down % (size[0] - high + 1), across % (size[1] - wide + 1)
            box = slice(top, top + high), slice(left, left + wide)
            mixed[n] = own
            mixed[n][box] = other[box]
        else:
            share = high * wide / (size[0] * size[1]) if cuts else part / ONE
            mixed[n] = own + share * (other - own)
    return mixed
