"""What every task does: check targets, score predictions, and put them into words."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from cnnlab.backends.augmentation import Augment
from cnnlab.backends.types import IGNORED
from cnnlab.data.dataset import Split
from cnnlab.data.images.reading import Fitting
from cnnlab.data.preprocessing import Normalization, Preprocessing, as_finite
from cnnlab.layers.base import head_index, show_shape
from cnnlab.layers.network import Network
from cnnlab.losses import Loss
from cnnlab.support.errors import InputError, OptionError, under
from cnnlab.tasks.scorecards import Scorecard

Result = dict[str, Any]
"""What `predict_files` yields for one image."""

Marker = Callable[[np.ndarray, np.ndarray], None]
"""Takes a batch's targets, and what `predict` gives for it."""

Cells = list[str | float]

CLASS_SCORES = {
    "precision": "precision",
    "recall": "recall",
    "f1": "F1",
    "iou": "IoU",
    "average_precision": "average precision",
    "auc": "AUC",
    "threshold": "threshold",
}
"""The shares that a row of `class_scores` may hold, with their headings."""

OUTPUTS_AT_ONCE = 1 << 22


class Request(NamedTuple):
    """What `predict_files` has been asked for."""

    files: dict[Path, Path]  # each image, and its name within the folder that was given
    fitting: Fitting  # how they are read
    top: int
    output: Path | None
    overlay: bool  # whether each mask is laid over its photo too


@dataclass(frozen=True)
class Answers:
    """What a model makes of some samples."""

    task: "Task"
    x: np.ndarray
    y: np.ndarray  # as `Task.targets` gives them
    predictions: np.ndarray  # a row for each sample, or empty if they are not kept
    card: Scorecard
    scores: dict[str, Any]  # what `Model.evaluate` returns
    files: list[Path] | None  # each sample's, if they come from files


class Task(ABC):
    """One kind of question, as a network with a loss answers it. All state is the model's."""

    name: ClassVar[str]
    default_loss: ClassVar[str]
    auto_loss: ClassVar[dict[str, Any]] = {}  # the options that `loss: auto` gives that one
    added_losses: ClassVar[tuple[dict[str, Any], ...]] = ()  # and the losses that it adds to it
    auto_augment: ClassVar[dict[str, Any]] = {}  # what `data.augment: auto` does to images
    auto_decoder: ClassVar[Literal["none", "unet"]] = "none"  # what `model.decoder: auto` is
    source_targets: ClassVar[str]  # the `data.targets` that suits it
    sections: ClassVar[tuple[str, ...]]  # of its report
    columns: ClassVar[tuple[str, ...]]  # of `cnnlab predict`, after the file
    score_names: ClassVar[tuple[str, ...]]  # those of its card, the main one first
    unit: ClassVar[str] = "samples"  # what its scores count
    keeps_predictions: ClassVar[bool] = True  # whether `Answers` can hold them all
    has_labels: ClassVar[bool] = False  # whether each sample has exactly one class
    writes_files: ClassVar[bool] = False  # whether a prediction is a file of its own
    takes_tiles: ClassVar[bool] = False  # whether an image's answer can be put together from parts

    def __init__(
        self, network: Network, loss: Loss, classes: list[str] | None, how: Preprocessing
    ) -> None:
        self.how = how
        self.network = network
        self.loss = loss
        self.classes = classes
        self.shape = network.output_shape
        self.by_pixel = self._takes_pixels()
        self.outputs = self.shape[-1] if self.by_pixel else math.prod(self.shape)
        self.class_count = max(self.outputs, 2)  # one output tells two apart

    def _takes_pixels(self) -> bool:
        return self.loss.takes_pixels(self.shape)

    @cached_property
    def names(self) -> list[str]:
        """A class without a name goes by its number."""
        return self.classes or [str(label) for label in range(self.class_count)]

    # ---- Checking ----

    @abstractmethod
    def suits(self, y: np.ndarray) -> bool:
        """Whether `auto` takes these targets for its own, if no earlier task does."""

    def judge_of(self, y: np.ndarray) -> "Task":
        """The task that checks and scores these targets."""
        return self

    def misfit(self) -> str:
        """What it needs of a model, if this one lacks that."""
        return ""

    def check_model(self) -> None:
        """Raises an OptionError unless the network's end, the loss and the task go together."""
        if self.misfit():
            raise OptionError(f"{self.name} need {self.misfit()}.", "task")
        is_as_large = self.shape[:2] == self.network.input_shape[:2]
        if self.how.images.is_tiled and not (self.takes_tiles and is_as_large):
            problem = "tiles need a model that gives a mask as large as its input."
            raise OptionError(f"{problem} Use crop, pad or stretch.", "data", "fit")
        if not self.loss.gives_probabilities:
            return
        layers = self.network.layers
        problem = _wrong_end(self.network, self.loss)
        if problem:
            raise OptionError(f"{layers[-1].name} {problem}", "model", "layers", len(layers) - 1)
        with under("loss"):
            self.loss.check_outputs(self.shape)

    def check_augment(self, augment: Augment) -> str:
        """Raises an OptionError if the targets cannot follow it. It returns any lesser doubt."""
        if len(self.shape) == 3 and augment.mixes:
            raise OptionError("maps of target values cannot be mixed.", "data", "augment")
        return ""

    @abstractmethod
    def targets(self, y: np.ndarray, dtype: np.dtype, name: str) -> np.ndarray:
        """A user's targets as the loss takes them. Messages call them `name`."""

    def notice(self, y: np.ndarray) -> None:
        """Given the training targets, notes what later ones must be read by."""
        return

    def can_scale_targets(self) -> bool:
        """Whether the outputs may stand for standardised targets."""
        return False

    def target_scale(self, y: np.ndarray) -> Normalization | None:
        """What a run should standardise these training targets by."""
        return None

    def as_values(self, y: np.ndarray, dtype: np.dtype, name: str) -> np.ndarray:
        """A target for each output: (N, outputs), or (N, H, W, K) where pixels are samples."""
        is_one_value = y[0].size == math.prod(self.shape) == 1
        if is_one_value or (self.by_pixel and (*y.shape[1:], 1) == self.shape):
            y = y.reshape(len(y), *self.shape)
        if y.shape[1:] != self.shape:
            hint = " For masks, end in a map, and use a cross-entropy." if y.ndim > 2 else ""
            raise InputError(
                f"{name} has shape {y.shape}, but the model gives {show_shape(self.shape)}. "
                f"Pass a class label for each sample, or a value for each output.{hint}"
            )
        y = as_finite(y if self.by_pixel else y.reshape(len(y), -1), dtype, name)
        if self.loss.gives_probabilities and (y.min() < 0 or y.max() > 1):
            raise InputError(
                f"{name} runs from {y.min():g} to {y.max():g}, but {self.loss.kind} needs targets "
                "from 0 to 1. Labels count from 0; to predict any number, use the quadratic loss."
            )
        if self.loss.final == "softmax" and not np.allclose(y.sum(axis=-1), 1, atol=1e-2):
            raise InputError(
                f"{name} has rows that do not add up to 1, as {self.loss.kind} needs. For "
                "several classes in one sample, use binary_cross_entropy, or focal with task tags."
            )
        return y

    @abstractmethod
    def random_targets(self, generator: np.random.Generator, count: int) -> np.ndarray:
        """Valid ones, for checking gradients."""

    # ---- Scoring ----

    @abstractmethod
    def scorecard(self) -> Scorecard:
        """An empty one. All scoring goes through it."""

    def marker(self, samples: Split, card: Scorecard) -> Marker:
        """What fills the card in, as the batches of these samples or of their tiles go by."""
        return card.add

    def class_scores(self, answers: Answers) -> list[dict[str, Any]]:
        """A row for each class."""
        return named_rows("class", self.names, answers.card.each())

    def column_scores(self, answers: Answers) -> list[dict[str, Any]]:
        """A row for each of several values."""
        return []

    def can_score(self, name: str, y: np.ndarray) -> bool:
        """Whether any model would get that score on these checked targets."""
        card = self.scorecard()
        at_once = max(OUTPUTS_AT_ONCE // math.prod(self.shape), 1)
        for start in range(0, len(y), at_once):
            some = y[start : start + at_once]
            card.add(some, np.zeros((len(some), *self.shape), np.float32))
            if card.scores()[name] is not None:
                return True
        return False

    @property
    def thresholds(self) -> list[float] | None:
        """For each output that is a yes or no of its own, the probability above which it is yes."""
        return None

    def set_thresholds(self, values: Any, name: str) -> None:
        """A user's: a number for each output or one for all, or None. Messages call them `name`."""
        if values is not None:
            raise InputError(f"{name} is for tags, but the model gives {self.name}.")

    def mistakes(self, answers: Answers) -> list[dict[str, Any]]:
        """The files that were taken for another class."""
        return []

    def compare(self, target: np.ndarray, prediction: np.ndarray) -> Cells:
        """One sample's label, its prediction, and the probability of that, where cells can."""
        return ["", "", ""]

    def details(self, target: np.ndarray, prediction: np.ndarray) -> dict[str, str | float]:
        """What those three cannot hold of a sample with several answers, by heading."""
        return {}

    @abstractmethod
    def as_targets(self, predictions: np.ndarray) -> np.ndarray:
        """The checked targets for which these would be the right answers."""

    # ---- Predicting ----

    @abstractmethod
    def answerer(self, request: Request) -> Callable[[Path, Any], Result]:
        """A function from an image's file, and what `predict` gave for it, to its result.

        With tiles, it is given an iterator over what `predict` gives for each of them.
        """

    def header(self) -> list[str]:
        return list(self.columns)

    @abstractmethod
    def rows(self, result: Result) -> Iterator[Cells]:
        """A result as cells under that header."""

    @property
    def explainable(self) -> list[str]:
        """The names of the labels that `explain` takes."""
        return self.names

    @abstractmethod
    def explain(self, prediction: np.ndarray, label: int | None = None) -> tuple[str, np.ndarray]:
        """One prediction in words, and the direction in which the scores speak for it.

        With a `label`, both are for that class, whichever was predicted.
        """


def _wrong_end(network: Network, loss: Loss) -> str:
    """Why a loss that applies a softmax or a sigmoid cannot take what the last layer gives."""
    last = network.layers[-1]
    shape = network.output_shape
    if len(shape) == 3 and shape[2] > IGNORED:
        return (
            f"gives {show_shape(shape)}, but a mask has at most {IGNORED} classes. "
            "To give the whole image a class, end in a dense layer."
        )
    if last.is_built_in("softmax", "sigmoid") and last.kind != loss.final:
        return f"ends the model, but {loss.kind} goes with {loss.final}. Change one of them."
    if any(one.is_built_in(loss.final) for one in network.layers[head_index(network.layers) : -1]):
        return f"follows the {loss.final}, which would then be applied twice. Put that last."
    if loss.final == "softmax" and shape[-1] == 1:
        return "gives one output, whose softmax is always 1. Use two, or binary_cross_entropy."
    return ""


def named_rows(key: str, names: list[str], each: dict[str, np.ndarray]) -> list[dict[str, Any]]:
    """What `Scorecard.each` gives, as JSON can hold it: with None for NaN."""
    return [
        {key: name}
        | {score: None if np.isnan(some[k]) else some[k].item() for score, some in each.items()}
        for k, name in enumerate(names)
    ]


def side_by_side(
    names: list[str], target: np.ndarray, prediction: np.ndarray, word: str
) -> dict[str, str | float]:
    """label_NAME and WORD_NAME for each output. An unknown target is left blank."""
    cells: dict[str, str | float] = {}
    for name, truth, answer in zip(names, target.tolist(), prediction.tolist(), strict=True):
        cells[f"label_{name}"] = "" if math.isnan(truth) else rounded(truth)
        cells[f"{word}_{name}"] = rounded(answer)
    return cells


def rounded(value: float) -> float:
    """To the digits that float32 has."""
    return float(f"{value:.7g}")
