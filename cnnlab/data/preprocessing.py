"""From a user's inputs to what the first layer sees. A model carries this with it."""

from dataclasses import dataclass, field
from numbers import Real
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from cnnlab.backends.types import Shape
from cnnlab.data.dataset import Rows
from cnnlab.data.images import mask_values
from cnnlab.data.images.reading import Fitting
from cnnlab.data.views import Views
from cnnlab.layers.base import show_shape
from cnnlab.support.errors import InputError, OptionError
from cnnlab.support.options import Flag, Number, Options, Positive

Pixels = Literal["0-1", "0-255", "other"]

SLACK = 0.3  # resampling and noise push pixels past the ends of their range, by up to this share
CHUNK_VALUES = 1 << 18
CHUNK_SAMPLES = 256  # 256 · 255² < 2²⁴, so float32 adds up a chunk's squared bytes exactly
MOST_VALUES = 200_000_000  # CIFAR has fewer; of a larger set, only SAMPLE_VALUES are read
SAMPLE_VALUES = 50_000_000


@dataclass
class Normalization(Options):
    """A mean and a std for each channel or feature, or one for all. uint8 counts as 0 to 1."""

    mean: list[Number]
    std: list[Positive]

    def check_channels(self, channels: int) -> None:
        for key, values in (("mean", self.mean), ("std", self.std)):
            if len(values) not in (1, channels):
                raise OptionError(f"there are {len(values)} values for {channels} channels.", key)

    @classmethod
    def measure(cls, x: np.ndarray) -> "Normalization":
        """Of the last axis of x, a chunk at a time, so that x is never held as floats."""
        channels = x.shape[-1]
        values = x[0].size
        count = len(x) if len(x) * values <= MOST_VALUES else max(SAMPLE_VALUES // values, 1)
        rows = np.arange(count) * len(x) // count  # evenly spaced
        size = min(max(CHUNK_VALUES // values, 1), CHUNK_SAMPLES)
        # Distances from the first pixel keep the squares small, and are 0 in a constant channel.
        origin = x[0].reshape(-1, channels)[0].astype(np.float64)
        floats = np.float32 if x.dtype == np.uint8 else np.float64
        origins = np.tile(origin, values // channels).astype(floats)
        sums = np.zeros((2, values))
        for start in range(0, count, size):
            d = x[rows[start : start + size]].reshape(-1, values).astype(floats)
            d -= origins
            sums[0] += d.sum(axis=0)
            sums[1] += np.einsum("ij,ij->j", d, d)
        mean, square = sums.reshape(2, -1, channels).mean(axis=1) / count
        std = np.sqrt(np.maximum(square - mean**2, 0))
        unit = 255 if x.dtype == np.uint8 else 1
        return cls(((origin + mean) / unit).tolist(), np.where(std > 0, std / unit, 1).tolist())


@dataclass
class Preprocessing(Options):
    """uint8 is divided by 255 and floats are taken as they are; then (x − mean) / std."""

    normalization: Normalization | None = None
    pixels: Pixels | None = None  # the training images' scale, if known
    test_augment: Views = field(default_factory=Views)
    input_range: list[Number] | None = None  # the least and the largest training value, if known
    images: Fitting = field(default_factory=Fitting)  # how files are read
    targets: Normalization | None = None  # the outputs are (target − mean) / std, if this is set
    value_names: list[str] | None = None  # of a regression's outputs, if its table had them
    has_unlabelled: Flag = False  # whether training masks held pixels without a label
    mask_values: Any = None  # what the training masks' files held for each class
    mask_colours: list[str] | None = None  # each class's in the training masks, such as "#804080"
    thresholds: list[Number] | None = None  # above which each tag is given, if they were chosen

    def check(self) -> None:
        self.mask_values = mask_values.parse(self.mask_values, "mask_values")
        if self.input_range is not None and len(self.input_range) != 2:
            raise OptionError("it must be [least, largest].", "input_range")

    def scale_and_offset(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Both steps as x · scale + offset, for each index of the last axis."""
        mean = np.zeros(x.shape[-1])
        std = np.ones(x.shape[-1])
        if self.normalization:
            mean[:] = self.normalization.mean
            std[:] = self.normalization.std
        return 1 / (std * (255 if x.dtype == np.uint8 else 1)), -mean / std

    def learn_range(self, x: np.ndarray) -> None:
        """Notes the range of the first training inputs, to compare later ones with."""
        if self.input_range is None and self.pixels is None:
            self.widen_range(x)

    def widen_range(self, x: np.ndarray) -> None:
        """The same for training inputs that come a batch at a time."""
        ends = [*range_of(x), *(self.input_range or [])]
        self.input_range = [min(ends), max(ends)]
        are_pixels = x.ndim == 4 or x.dtype == np.uint8  # which may have been flattened
        self.pixels = pixels_of(*self.input_range) if are_pixels else None

    def in_units(self, outputs: np.ndarray) -> np.ndarray:
        """From the last layer's outputs to the targets' own units."""
        if self.targets is None:
            return outputs
        return (outputs * self.targets.std + self.targets.mean).astype(outputs.dtype)


def range_of(x: np.ndarray) -> tuple[float, float]:
    return (0.0, 1.0) if x.dtype == np.uint8 else (float(x.min()), float(x.max()))


def pixels_of(least: float, largest: float) -> Pixels:
    if -SLACK * largest <= least and largest <= 1 + SLACK:
        return "0-1"
    if -SLACK * largest <= least and 127 < largest <= 255 * (1 + SLACK):
        return "0-255"
    return "other"


def as_numbers(values: ArrayLike, name: str) -> np.ndarray:
    try:
        array = values.as_array() if isinstance(values, Rows) else np.asarray(values)
    except ValueError as error:
        raise InputError(f"{name} is not one array: its samples differ in shape.") from error
    # A DataFrame with columns of different types, such as floats and bools, arrives as objects.
    if array.dtype == object and all(isinstance(value, Real | np.bool_) for value in array.flat):
        array = array.astype(np.float64)
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} holds {array.dtype.name} values, not real numbers.")
    if array.ndim == 0:
        raise InputError(f"{name} is one number, and holds no samples. For one, pass [{name}].")
    if 0 in array.shape:
        raise InputError(f"{name} holds no samples.")
    return array


def as_finite(array: np.ndarray, dtype: np.dtype, name: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        array = array.astype(dtype, copy=False)
    if not (np.isfinite(array.min()) and np.isfinite(array.max())):
        bad = ~np.isfinite(array).reshape(len(array), -1).all(axis=1)
        raise InputError(
            f"{name} has NaN or infinite values (as {dtype.name}) in {bad.sum()} of its samples, "
            f"first in sample {bad.argmax()}. Remove or fill them."
        )
    return array


def as_inputs(values: ArrayLike, shape: Shape, dtype: np.dtype, name: str = "x") -> np.ndarray:
    """A batch (N, *shape) of uint8, or of finite values of `dtype`. `Rows` stay on disk."""
    x = as_numbers(values, name)
    if shape[-1] == 1 and x.shape[1:] == shape[:-1]:
        x = x[..., None]
    if x.shape[1:] != shape:
        hint = ""
        if x.shape == shape:
            hint = " For one sample, pass x[None]."
        elif x.shape[1:] == (shape[-1], *shape[:-1]):
            hint = " Channels go last: use x.transpose(0, 2, 3, 1)."
        raise InputError(
            f"{name} has shape {x.shape}, so each sample is {show_shape(x.shape[1:])}, but the "
            f"model's input is {show_shape(shape)}.{hint}"
        )
    return x if x.dtype == np.uint8 else as_finite(x, dtype, name)
