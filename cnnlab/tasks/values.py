"""Values: regression, where each output is a number and no answer is right or wrong."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from cnnlab.backends.augmentation import Augment
from cnnlab.data.preprocessing import Normalization
from cnnlab.layers.activations import Activation, Softmax
from cnnlab.layers.base import Layer, walk
from cnnlab.layers.containers import written_out
from cnnlab.support.errors import InputError, OptionError
from cnnlab.tasks.base import (
    Answers,
    Cells,
    Request,
    Result,
    Task,
    named_rows,
    rounded,
    side_by_side,
)
from cnnlab.tasks.scorecards import Scorecard, ValueCard

MOST_COLUMNS = 64  # more are one quantity, such as an image's pixels, and share a scale


class Values(Task):
    """Targets are a number for each output."""

    name = "values"
    default_loss = "mse"
    source_targets = "values"
    score_names = ("r2", "mae", "rmse")
    sections = ("regression",)
    columns = ("value",)

    @property
    def value_names(self) -> list[str]:
        """Those of its table's columns, or else "value 1", "value 2" and so on."""
        given = self.how.value_names or []
        if len(given) == self.outputs:
            return given
        return [f"value {number + 1}" for number in range(self.outputs)]

    def suits(self, y: np.ndarray) -> bool:
        return True

    def check_augment(self, augment: Augment) -> str:
        """A map of values is no mask, and is not known to lie over its image."""
        super().check_augment(augment)
        if augment.moves and len(self.shape) == 3:
            problem = "it moves the images, and their maps of target values would not follow."
            raise OptionError(f"{problem} Keep only cutout and colour.", "data", "augment")
        if augment.moves:
            return (
                "the augmentation flips or moves the images, but their targets stay as they are. "
                "That ruins a target such as a position, an angle or a size."
            )
        return ""

    def can_scale_targets(self) -> bool:
        """Not under a sigmoid or the like, nor for a user's loss, which may need real values."""
        is_distance = self.loss.built_in and not self.loss.gives_probabilities
        return is_distance and not _may_be_bounded(self.network.layers)

    def target_scale(self, y: np.ndarray) -> Normalization | None:
        """A network starts with outputs near 0, and its steps are sized for targets near ±1.

        One-hot rows are left alone: they may be classes, whose outputs get compared.
        """
        rows = y.reshape(len(y), -1)
        is_one_hot = (rows.sum(axis=1) == 1).all() and np.isin(rows, (0, 1)).all()
        if is_one_hot or not self.can_scale_targets():
            return None
        columns = self.shape[-1] if self.shape[-1] <= MOST_COLUMNS else 1
        return Normalization.measure(y.reshape(len(y), -1, columns))

    def targets(self, y: np.ndarray, dtype: np.dtype, name: str) -> np.ndarray:
        y = np.asarray(y)  # masks that serve as values come from disk
        like_pixels = self.shape == self.network.input_shape and self.outputs > 1
        is_bounded = self.network.layers[-1].is_built_in("sigmoid")
        if y.dtype == np.uint8 and (like_pixels or is_bounded) and y.max() > 1:
            raise InputError(
                f"{name} is uint8, but only inputs are divided by 255. If the targets are pixels, "
                f"pass {name} / 255. Otherwise pass floats."
            )
        return self.as_values(y, dtype, name)

    def random_targets(self, generator: np.random.Generator, count: int) -> np.ndarray:
        if self.loss.built_in and not self.loss.gives_probabilities:
            return generator.standard_normal((count, *self.shape))
        # A user's own loss may be for values or for classes. Shares that add up to 1 suit both.
        classes = max(self.shape[-1], 2)
        shares = generator.dirichlet(np.ones(classes), (count, *self.shape[:-1]))
        if self.network.layers[-1].is_built_in("softmax", "sigmoid") and len(self.shape) == 1:
            shares = np.eye(classes)[shares.argmax(axis=1)]
        return shares[..., : self.shape[-1]]

    def compare(self, target: np.ndarray, prediction: np.ndarray) -> Cells:
        if len(prediction) > 1:
            return super().compare(target, prediction)
        return [rounded(target.item()), rounded(prediction.item()), ""]

    def scorecard(self) -> Scorecard:
        return ValueCard(self.shape[-1])

    def class_scores(self, answers: Answers) -> list[dict[str, Any]]:
        return []

    def column_scores(self, answers: Answers) -> list[dict[str, Any]]:
        if not self._has_columns():
            return []
        return named_rows("column", self.value_names, answers.card.each())

    def details(self, target: np.ndarray, prediction: np.ndarray) -> dict[str, str | float]:
        if not self._has_columns():
            return {}
        return side_by_side(self.value_names, target, prediction, "prediction")

    def _has_columns(self) -> bool:
        """Whether it gives several values that each mean something else."""
        are_few = self.outputs <= MOST_COLUMNS or self.how.value_names is not None
        return len(self.shape) == 1 and self.outputs > 1 and are_few

    def as_targets(self, predictions: np.ndarray) -> np.ndarray:
        return predictions

    def answerer(self, request: Request) -> Callable[[Path, np.ndarray], Result]:
        if len(self.shape) == 3:
            raise InputError("the model gives a map of values. Call model.predict from Python.")
        names = {"value_names": self.value_names} if self._has_columns() else {}
        return lambda file, prediction: {"values": prediction.tolist(), **names}

    def header(self) -> list[str]:
        return super().header() if self.outputs == 1 else self.value_names

    def rows(self, result: Result) -> Iterator[Cells]:
        yield result["values"]

    @property
    def explainable(self) -> list[str]:
        is_map = len(self.shape) == 3
        return [f"channel {k}" for k in range(self.shape[-1])] if is_map else self.value_names

    def explain(self, prediction: np.ndarray, label: int | None = None) -> tuple[str, np.ndarray]:
        """By default for the largest output. Of a map, a whole channel counts as one."""
        values = prediction.reshape(-1, self.shape[-1]).mean(axis=0)
        label = int(values.argmax()) if label is None else label
        direction = np.zeros(self.shape)
        direction[..., label] = 1
        return f"output {label} is {values[label]:.4g}", direction


def _may_be_bounded(layers: list[Layer]) -> bool:
    """Whether an activation follows the last weights. Of a user's own layer nothing is known."""
    for layer in reversed(written_out(layers)):
        if any(one.parameters for one in walk([layer])):
            return False
        if isinstance(layer, Activation | Softmax) or not layer.built_in:
            return True
    return False
