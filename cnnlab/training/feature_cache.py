"""Where only the head learns, the frozen layers give each sample the same features in every epoch.

So those are computed once, and the epochs train a small model on vectors.
"""

import math
from collections.abc import Sequence

import numpy as np

from cnnlab.backends.augmentation import Augment
from cnnlab.data.dataset import Split
from cnnlab.layers import Dropout, Residual
from cnnlab.layers.base import Layer, walk
from cnnlab.model.core import ModelCore
from cnnlab.training.callbacks import Callback

MOST_VALUES = 1 << 28  # of all the samples' features, which stay in memory: 1 GiB


def fixed_layers(core: ModelCore, augment: Augment, samples: int) -> int:
    """How many of the first layers can be run just once. 0 if that does not apply, or not pay."""
    count = next(index for index, layer in enumerate(core.body) if _varies(layer))
    shape = core.body[count].input_shape
    is_frozen = any(layer.parameters for layer in walk(core.body[:count]))
    fits = len(shape) == 1 and samples * math.prod(shape) <= MOST_VALUES
    return count if is_frozen and fits and not augment else 0


def compute(core: ModelCore, count: int, samples: Split, callbacks: Sequence[Callback]) -> Split:
    """The samples, with the outputs (N, F) of the first `count` layers as their inputs."""
    x = samples.x
    features = np.empty((len(x), *core.body[count].input_shape), core.ops.dtype)
    done = 0
    for batch in core.part(slice(count)).infer(x, augmented=False):
        values = core.ops.download(batch.outputs)
        features[done : done + len(values)] = values
        done += len(values)
        for callback in callbacks:
            callback.during_features(done, len(x))
    return Split(features, samples.y)


def _varies(layer: Layer) -> bool:
    """Whether its output for one input may change. Of a user's own layer nothing is known."""
    return layer.learns() or any(
        not one.built_in or isinstance(one, Dropout) or (isinstance(one, Residual) and one.drop > 0)
        for one in walk([layer])
    )
