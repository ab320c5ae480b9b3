"""Assembles a batch: picks the samples, and augments, normalises and mixes them."""

from dataclasses import replace

import numpy as np

from cnnlab.backends.augmentation import ONE, TABLE_SIZE, Augment
from cnnlab.backends.geometry import Pair
from cnnlab.backends.numpy.augment import (
    bilinear,
    draws_for,
    first_pass,
    first_pass_of_masks,
    nearest,
    sampling,
)
from cnnlab.backends.types import IGNORED, Tick


def gather_inputs(
    inputs: np.ndarray,
    order: np.ndarray,
    count: int,
    clock: Tick,
    scale: np.ndarray,
    offset: np.ndarray,
    augment: Augment | None,
    key: int = 0,
) -> np.ndarray:
    rows = order[clock.position : clock.position + count]
    batch = inputs[rows].astype(scale.dtype, order="C")
    if not augment:
        return batch * scale + offset
    batch = first_pass(batch, draws_for(key, clock.epoch, rows), augment, blank=-offset / scale)
    where = sampling(batch.shape[1:3], rows, clock.epoch, augment, key)
    read = bilinear if augment.crop else nearest
    batch = read(batch, where.down[:, :, None], where.across[:, None]) * scale + offset
    outside = where.outside_down[:, :, None] | where.outside_across[:, None]
    cut_out = where.cut_down[:, :, None] & where.cut_across[:, None]
    batch[outside | cut_out] = 0
    return batch


def gather_targets(targets: np.ndarray, order: np.ndarray, count: int, clock: Tick) -> np.ndarray:
    return targets[order[clock.position : clock.position + count]]


def gather_masks(
    masks: np.ndarray, order: np.ndarray, count: int, clock: Tick, augment: Augment, key: int
) -> np.ndarray:
    rows = order[clock.position : clock.position + count]
    if not augment.moves:
        return masks[rows]
    batch = first_pass_of_masks(masks[rows], draws_for(key, clock.epoch, rows), augment)
    # What a shift uncovers has no label, even where the image shows a reflection.
    where = sampling(batch.shape[1:], rows, clock.epoch, replace(augment, fill="zero"), key)
    batch = nearest(batch, where.down[:, :, None], where.across[:, None])
    batch[where.outside_down[:, :, None] | where.outside_across[:, None]] = IGNORED
    return batch


def mix(
    batch: np.ndarray,
    order: np.ndarray,
    clock: Tick,
    augment: Augment,
    key: int,
    shares: np.ndarray,
    size: Pair,
) -> np.ndarray:
    """Mixup and cutmix: sample n takes in a part of sample N − 1 − n."""
    height, width = size
    draws = draws_for(key, clock.epoch, order[clock.position : clock.position + len(batch)])
    mixed = batch.copy()
    for n, (coin, entry, down, across) in enumerate(draws[:, 14:].tolist()):
        other = batch[-1 - n]
        cuts = coin % 2 if augment.mixup and augment.cutmix else int(augment.cutmix > 0)
        part = int(shares[cuts, entry % TABLE_SIZE])
        high = (height * part + ONE // 2) // ONE
        wide = (width * part + ONE // 2) // ONE
        if cuts and batch.ndim > 2:
            top = down % (height - high + 1)
            left = across % (width - wide + 1)
            box = np.s_[top : top + high, left : left + wide]
            mixed[n][box] = other[box]
        else:  # mixup, or the targets of cutmix, which follow the box's share of the area
            share = high * wide / (height * width) if cuts else part / ONE
            mixed[n] = batch[n] + share * (other - batch[n])
    return mixed
