"""Finding a learning rate by raising it at every step until the loss blows up (Smith, 2015)."""

import math
from collections.abc import Callable

import numpy as np

from cnnlab.data.dataset import Split
from cnnlab.support.errors import RunError
from cnnlab.support.randomness import permutation, stream_key

RATES = np.geomspace(1e-6, 100, 120).tolist()
SMOOTHING = 0.8  # the share of the average so far that each step keeps
BLOWN_UP = 4  # times the first loss


def search(
    step: Callable[[Split, float], float], samples: Split, batch_size: int, seed: int
) -> tuple[float, list[float], list[float]]:
    """`step` learns from a batch at a rate, and returns the loss that it had before.

    The result is a rate to suggest, the rates that were tried, and the smoothed loss at each.
    """
    order = permutation(stream_key(seed, "rate search"), len(samples.y))
    average = 0.0
    losses = list[float]()
    for done, rate in enumerate(RATES):
        rows = order.take(range(done * batch_size, (done + 1) * batch_size), mode="wrap")
        loss = step(samples.take(rows), rate)
        if not math.isfinite(loss):
            break
        average = SMOOTHING * average + (1 - SMOOTHING) * loss
        losses.append(average / (1 - SMOOTHING ** (done + 1)))  # as in Adam, undo the start at 0
        if done >= 10 and losses[-1] > BLOWN_UP * max(losses[:10]):
            break
    if len(losses) <= 10:
        raise RunError(
            "the loss is NaN or infinite even at the lowest rates. Normalise the inputs."
        )
    lowest = 10 + int(np.argmin(losses[10:]))  # the first few average too few batches to count
    halfway = (losses[9] + losses[lowest]) / 2
    half = max(index for index in range(9, lowest + 1) if index == 9 or losses[index] >= halfway)
    suggestion = min(RATES[half], RATES[lowest] / 10)
    return float(f"{suggestion:.2g}"), RATES[: len(losses)], losses
