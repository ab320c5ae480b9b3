"""Scores the validation set after an epoch. Each rank takes a share of it."""

import numpy as np

from cnnlab.data.dataset import Split
from cnnlab.model.core import ModelCore
from cnnlab.model.targets import has_accuracy
from cnnlab.support.cluster import Cluster
from cnnlab.training.history import Row


def validate(core: ModelCore, split: Split, cluster: Cluster) -> Row:
    """Without test-time augmentation, which would make every epoch wait for several passes."""
    meter = core.meter()
    mine = split.take(np.array(cluster.share(len(split.y)), int)) if cluster.size > 1 else split
    if len(mine.y):
        for batch in core.infer(mine.x, mine.y, augmented=False):
            meter.add(batch.outputs, batch.targets, 1.0, batch.clock)
    meter.samples = len(split.y)
    loss, accuracy, _ = meter.read(cluster.gather(meter.download()))
    classifying = has_accuracy(split.y, core.loss)
    return {"validation_loss": loss, "validation_accuracy": accuracy if classifying else None}
