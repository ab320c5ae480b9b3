"""Scores the validation set after an epoch. Each rank takes a share of it."""

import numpy as np

from cnnlab.data.dataset import Split
from cnnlab.losses import Tally
from cnnlab.model import Model
from cnnlab.model.targets import has_accuracy
from cnnlab.support.cluster import Cluster
from cnnlab.training.history import Row


def validate(model: Model, split: Split, cluster: Cluster) -> Row:
    """Without test-time augmentation, which would make every epoch wait for several passes."""
    tally = Tally(model._loss, model._ops)
    mine = split.take(np.array(cluster.share(len(split.y)), int)) if cluster.size > 1 else split
    if len(mine.y):
        for batch in model._infer(mine.x, mine.y, augmented=False):
            tally.add(batch.outputs, batch.targets, 1.0, batch.clock)
    tally.samples = len(split.y)
    loss, accuracy, _ = tally.read(cluster.gather(tally.download()))
    classifying = has_accuracy(split.y, model._loss)
    return {"validation_loss": loss, "validation_accuracy": accuracy if classifying else None}
