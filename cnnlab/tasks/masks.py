"""Masks: a class for each pixel, which is also called segmentation."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar, cast

import numpy as np

from cnnlab.backends.augmentation import Augment
from cnnlab.backends.types import IGNORED, Shape
from cnnlab.data import windows
from cnnlab.data.classes import composed
from cnnlab.data.dataset import Ragged, Rows, Split
from cnnlab.data.images import decoding, mask_drawing, own_size, reading
from cnnlab.data.images.own_size import as_masks
from cnnlab.data.images.reading import Fitting
from cnnlab.layers.base import show_shape
from cnnlab.support.errors import InputError, OptionError, RunError
from cnnlab.support.files import write_atomically
from cnnlab.tasks.base import Cells, Marker, Request, Result, Task
from cnnlab.tasks.scorecards import Scorecard, shares_of
from cnnlab.tasks.scores import Counts, Scores, mean_of, ratio
from cnnlab.tasks.values import Values

PIXELS_AT_ONCE = 1 << 18  # that are checked or counted, as masks may be many and large


class Masks(Task):
    """Targets are uint8 (N, H, W), in which IGNORED marks a pixel that has no label."""

    name = "masks"
    default_loss = "cross_entropy"
    added_losses = ({"name": "dice"},)  # by which a small class counts as much as a large one
    auto_augment: ClassVar[dict[str, Any]] = {"flip": True}
    auto_decoder = "unet"
    source_targets = "masks"
    sections = ("masks", "each_class", "pixel_confusion")
    columns = ("mask",)
    score_names = ("mean_iou", "dice", "accuracy")
    unit = "pixels"
    keeps_predictions = False
    writes_files = True
    takes_tiles = True

    @property
    def ignore(self) -> int:
        """The loss's is a value in the files. Once those are renumbered, it may be a class's."""
        return IGNORED if self._renumbered else self.loss.ignore

    @property
    def _renumbered(self) -> list[int | str]:
        """Each class's value in the training masks, unless those were the classes' numbers."""
        values = self.how.mask_values or []
        return [] if values == list(range(len(values))) else values

    def _takes_pixels(self) -> bool:
        return len(self.shape) == 3 and self.loss.takes_masks

    def suits(self, y: np.ndarray) -> bool:
        """A user's own loss may be for values, and then its targets have the outputs' shape."""
        are_masks = y.ndim == 3 or (y.shape[3:] == (1,) and self.outputs > 1)
        return self.by_pixel and (self.loss.gives_probabilities or are_masks)

    def judge_of(self, y: np.ndarray) -> Task:
        """A share for each score, in place of a mask, is neither right nor wrong."""
        if self.outputs > 1:
            are_shares = y.shape[1:] == self.shape
        else:
            are_shares = y.dtype.kind == "f" and bool((y != np.round(y)).any())
        return Values(self.network, self.loss, self.classes, self.how) if are_shares else self

    def misfit(self) -> str:
        return "" if self.by_pixel else "a model that ends in a map, and a loss for classes"

    def check_augment(self, augment: Augment) -> str:
        if augment.mixup:
            raise OptionError("masks cannot be blended. Use cutmix.", "data", "augment", "mixup")
        if augment and self.shape[:2] != self.network.input_shape[:2]:
            raise OptionError("masks must be as large as their images.", "data", "augment")
        return ""

    def targets(self, y: np.ndarray, dtype: np.dtype, name: str) -> np.ndarray:
        size = y.shape[1:3] if self.how.images.is_tiled and y.ndim > 2 else self.shape[:2]
        self._check_shape(y, size, name)
        if isinstance(y, Rows):  # a folder's masks, which were checked as they were read
            return y
        y = y.reshape(len(y), *size)
        if self._is_black_and_white(y, name):
            return (y > 0).astype(np.uint8)
        masks = np.empty(y.shape, np.uint8)
        at_once = max(PIXELS_AT_ONCE // y[0].size, 1)
        for first in range(0, len(y), at_once):
            labels = y[first : first + at_once]
            ignored = (labels == self.ignore) | (labels == IGNORED)
            is_class = (labels >= 0) & (labels < self.class_count)
            if labels.dtype.kind == "f":
                is_class &= labels == np.floor(labels)
            is_wrong = ~(ignored | is_class)
            if is_wrong.any():
                index = first + np.argwhere(is_wrong)[0, 0]
                raise self._past_the_classes(f"{name}[{index}]", labels[is_wrong][0])
            masks[first : first + at_once] = np.where(ignored, np.uint8(IGNORED), labels)
        return masks

    def _check_shape(self, y: np.ndarray, size: Shape, name: str) -> None:
        if y.size == len(y) and size != (1, 1):
            raise InputError(
                f"{self.network.layers[-1].name} gives {show_shape(self.shape)}, but {name} has "
                f"one label for each sample, for which {self.loss.kind} needs a vector. "
                "End in a dense layer."
            )
        if y.size != len(y) and y.shape[1:] not in (size, (*size, 1)):
            raise InputError(
                f"{name} has shape {y.shape}, but the model gives {show_shape(self.shape)}. "
                f"Pass masks of {show_shape(size)}, or change the model's output to their size."
            )

    def _past_the_classes(self, mask: str, value: float) -> InputError:
        classes = self.class_count
        return InputError(
            f"{mask} has pixels of value {value:g}, but the model's {classes} classes are 0 to "
            f"{classes - 1}. Give the model more outputs, renumber the masks, or set the loss's "
            "ignore."
        )

    def _is_black_and_white(self, y: np.ndarray, name: str) -> bool:
        """Then 255 is the second class, as in a file, unless training has shown it to be none."""
        if self.how.has_unlabelled or y.max() != IGNORED:
            return False
        if not all(((mask == 0) | (mask == IGNORED)).all() for mask in y):
            return False
        if self.class_count > 2:
            raise InputError(
                f"{name} holds only 0 and 255, but the model has {self.class_count} classes. If "
                f"255 is the second, pass {name} // 255. Otherwise add masks that show the others."
            )
        return True

    def notice(self, y: np.ndarray) -> None:
        """A fitted mask would not tell, as its padding has no label either."""
        masks, rows = _at_own_size(y)
        found = (masks[row].max() == IGNORED for row in rows)
        self.how.has_unlabelled = self.how.has_unlabelled or any(found)

    def random_targets(self, generator: np.random.Generator, count: int) -> np.ndarray:
        return generator.integers(self.class_count, size=(count, *self.shape[:2]))

    def scorecard(self) -> "MaskCard":
        return MaskCard(self.class_count)

    def marker(self, samples: Split, card: Scorecard) -> Marker:
        return self.matcher(samples, cast(MaskCard, card).add_image)

    def matcher(self, samples: Split, take: Callable[[np.ndarray, np.ndarray], None]) -> Marker:
        """It gives `take` each sample's true and predicted mask, both at the image's own size."""
        masks, rows = _at_own_size(samples.y)
        # An array is not fitted to the input, so its mask lies exactly under the model's map.
        how = Fitting("stretch") if masks is samples.y else self.how.images
        assembly = None

        def mark(y: np.ndarray, predictions: np.ndarray) -> None:
            nonlocal assembly
            for p in predictions:
                truth = masks[rows[0]]
                assembly = assembly or own_size.Assembly(truth.shape, self.network.input_shape, how)
                mask = assembly.add(p)
                if mask is not None:
                    take(truth, mask)
                    rows.popleft()
                    assembly = None

        return mark

    def as_targets(self, predictions: np.ndarray) -> np.ndarray:
        return as_masks(predictions)

    def answerer(self, request: Request) -> Callable[[Path, Any], Result]:
        places = _places(request)
        how = request.fitting
        colours = mask_drawing.palette(self.how.mask_colours)

        def write(file: Path, prediction: Any) -> Result:
            with decoding.session():
                size = decoding.upright_size(file)[::-1]
            assembly = own_size.Assembly(size, self.network.input_shape, how)
            *_, mask = map(assembly.add, prediction if how.is_tiled else [prediction])
            assert mask is not None  # as that was the last map
            place = places[file]
            png = mask_drawing.as_png(self._marked(mask), colours, self._renumbered)
            result = {"mask": _write(place, png)}
            if request.overlay:
                shown = mask_drawing.overlay(_photo(file, how), mask, colours)
                result["overlay"] = _write(_overlay_of(place), mask_drawing.as_jpeg(shown))
            return result

        return write

    def _marked(self, mask: np.ndarray) -> np.ndarray:
        """With the user's own value for a pixel that has no label."""
        is_other = 0 <= self.ignore < IGNORED and mask.max() == IGNORED
        return np.where(mask == IGNORED, np.uint8(self.ignore), mask) if is_other else mask

    def rows(self, result: Result) -> Iterator[Cells]:
        yield [result["mask"]]

    def explain(self, prediction: np.ndarray, label: int | None = None) -> tuple[str, np.ndarray]:
        """By default for the class that covers the most, besides the background.

        Its score is the sum over the pixels that it has won, or over all if it has won none.
        """
        mask = as_masks(prediction)
        if label is None:
            label = 1 + int(np.bincount(mask.ravel(), minlength=2)[1:].argmax())
        pixels = (mask == label) | (label not in mask)
        direction = np.zeros(prediction.shape)
        is_against = self.outputs == 1 and label == 0  # the one score is the second class's
        direction[pixels, min(label, self.outputs - 1)] = -1 if is_against else 1
        return f"{self.names[label]} ({(mask == label).mean():.2%} of the pixels)", direction


class MaskCard(Scorecard):
    """Each labelled pixel is a sample. A class that is in neither mask is not scored."""

    def __init__(self, classes: int) -> None:
        # [true class, predicted class]. The last column is for what a crop kept from the model.
        self.counts = np.zeros((classes, classes + 1), np.int64)
        self.image_ious: list[float | None] = []  # each image's own mean, or None without labels

    @property
    def confusion(self) -> np.ndarray:
        return self.counts[:, :-1]

    def add(self, y: np.ndarray, predictions: np.ndarray) -> None:
        for truth, mask in zip(y, as_masks(predictions), strict=True):
            self.add_image(truth, mask)

    def add_image(self, truth: np.ndarray, mask: np.ndarray) -> None:
        """One image's true and predicted classes, both (H, W), at any size."""
        classes = len(self.confusion)
        confusion = np.zeros_like(self.counts)
        band = max(PIXELS_AT_ONCE // truth.shape[1], 1)
        for first in range(0, len(truth), band):
            true, guess = (np.minimum(a[first : first + band], classes) for a in (truth, mask))
            cells = true.astype(np.intp) * (classes + 1) + guess
            found = np.bincount(cells.ravel(), minlength=(classes + 1) ** 2)
            confusion += found.reshape(classes + 1, -1)[:classes]
        self.counts += confusion
        self.image_ious.append(mean_of(_totals(confusion).iou()))

    def join(self, other: "MaskCard") -> None:
        self.counts += other.counts
        self.image_ious += other.image_ious

    def scores(self) -> Scores:
        counts = _totals(self.counts)
        return {
            "mean_iou": mean_of(counts.iou()),
            "dice": mean_of(counts.f1()),
            "accuracy": mean_of(ratio(counts.right.sum(), counts.belong.sum())),
        }

    def each(self) -> dict[str, np.ndarray]:
        counts = _totals(self.counts)
        return shares_of(counts) | {"samples": counts.belong, "iou": counts.iou()}


def _at_own_size(y: np.ndarray) -> tuple[np.ndarray | Ragged, deque[int]]:
    """The masks as they were before any fitting, and where among them each sample's lies."""
    wholes = windows.wholes_of(y)
    return (y, deque(range(len(y)))) if wholes is None else (wholes, deque(cast(Rows, y).rows))


def _totals(confusion: np.ndarray) -> Counts:
    return Counts(confusion.diagonal(), confusion.sum(axis=0)[:-1], confusion.sum(axis=1))


def _photo(file: Path, how: Fitting) -> np.ndarray:
    with decoding.session():
        return reading.read_whole(file, (1, 1, 3), Fitting("tiles", how.white_level))


def _write(place: Path, content: bytes) -> str:
    try:
        place.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise RunError(f"{place.parent}: cannot be a folder: {error.strerror}.") from error
    write_atomically(place, content)
    return str(place)


def _overlay_of(mask: Path) -> Path:
    return mask.with_name(f"{mask.stem}_overlay.jpg")


def _places(request: Request) -> dict[Path, Path]:
    """Where each image's mask goes. None may replace another, or a file of the user's."""
    assert request.output is not None  # as this task writes files
    places = {f: request.output / name.with_suffix(".png") for f, name in request.files.items()}
    first: dict[str, Path] = {}
    for file, place in places.items():
        other = first.setdefault(composed(str(place)).lower(), file)
        if other != file:
            raise InputError(f"{other} and {file} would both get the mask {place}. Rename one.")
        for one in [place, _overlay_of(place)] if request.overlay else [place]:
            is_ours = one.is_file() and one not in places and mask_drawing.is_predicted(one)
            if os.path.lexists(one) and not is_ours:
                raise InputError(f"{one}: is there already. Choose another folder for the masks.")
    return places
