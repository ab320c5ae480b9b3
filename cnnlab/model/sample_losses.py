"""Each sample's own loss. The highest are the model's worst mistakes, or else wrong labels."""

from collections.abc import Iterator, Sequence

import numpy as np

from cnnlab.data.dataset import Split
from cnnlab.model.core import DIVERGED, ModelCore
from cnnlab.model.evaluation import by_class, checked_for, labels_in
from cnnlab.model.targets import has_accuracy
from cnnlab.support.errors import RunError

COLUMNS = ("file", "label", "prediction", "probability", "loss")

Cells = tuple[str | float, ...]


def worst_first(core: ModelCore, samples: Split, origins: Sequence[str | int]) -> list[Cells]:
    """A row of COLUMNS for each sample."""
    samples = checked_for(core, samples)
    predictions, losses = _predictions_and_losses(core, samples)
    if not np.isfinite(losses).all():
        raise RunError(DIVERGED)
    answers = list(_answers(core, samples.y, predictions))
    order = np.argsort(-losses, kind="stable")
    return [(origins[row], *answers[row], _rounded(losses[row])) for row in order]


def _predictions_and_losses(core: ModelCore, samples: Split) -> tuple[np.ndarray, np.ndarray]:
    """A meter keeps only a total, so it is given one sample at a time."""
    meter = core.meter()
    predictions = []
    losses = []
    with core.working():
        for batch in core.infer(*samples):
            found = core.predictions(batch)
            found = found.reshape(len(found), -1)
            predictions.append(
                found[:, :0].copy() if core.segments else found
            )  # no cell holds a mask
            for row in range(batch.outputs.shape[0]):
                one = slice(row, row + 1)
                meter.reset()
                meter.add(batch.outputs[one], batch.targets[one], 1.0, batch.clock)
                losses.append(meter.read()[0])
    return np.concatenate(predictions), np.array(losses)


def _answers(core: ModelCore, y: np.ndarray, predictions: np.ndarray) -> Iterator[Cells]:
    """Each sample's label, its prediction, and the probability of that. Not all have all three."""
    loss = core.loss
    if not has_accuracy(y, loss) or y.ndim == 3:
        for target, value in zip(y, predictions, strict=True):
            yield (_rounded(target[0]), _rounded(value[0]), "") if len(value) == 1 else ("", "", "")
        return
    names = np.array(core.names, object)
    labels = labels_in(y, loss)
    if labels is None:  # a sample may be in several classes
        for target, p in zip(y, predictions, strict=True):
            yield " | ".join(names[target > 0.5]), " | ".join(names[p > 0.5]), ""
        return
    for label, p in zip(labels, by_class(predictions), strict=True):
        yield names[label], names[p.argmax()], _rounded(p.max()) if loss.gives_probabilities else ""


def _rounded(value: float) -> float:
    """To the digits that float32 has."""
    return float(f"{value:.7g}")
