"""From a user's inputs to what the first layer sees. A model carries this with it."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from cnnlab.backends.types import Shape
from cnnlab.data.dataset import Rows
from cnnlab.data.normalization import Normalization
from cnnlab.data.views import Views
from cnnlab.layers.base import show_shape
from cnnlab.support.errors import InputError
from cnnlab.support.options import Options

# Resampling and noise push 0-1 pixels a little past 1, but not this far.
BEYOND_UNIT_RANGE = 2


@dataclass
class Preprocessing(Options):
    """uint8 is divided by 255 and floats are taken as they are; then (x − mean) / std."""

    normalization: Normalization | None = None
    pixels: Literal["0-1", "0-255", "other"] | None = None  # the training images' range, if known
    test_augment: Views = field(default_factory=Views)

    def scale_and_offset(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Both steps as x · scale + offset, for each index of the last axis."""
        mean, std = np.zeros(x.shape[-1]), np.ones(x.shape[-1])
        if self.normalization:
            mean[:], std[:] = self.normalization.mean, self.normalization.std
        return 1 / (std * (255 if x.dtype == np.uint8 else 1)), -mean / std

    def learn_range(self, x: np.ndarray) -> None:
        """Notes the range of the first training images, for `check_range`."""
        if self.pixels is not None or x.ndim != 4:
            return
        if x.dtype == np.uint8 or (x.min() >= 0 and x.max() <= 1):
            self.pixels = "0-1"
        elif x.min() >= 0 and 127 < x.max() <= 255:
            self.pixels = "0-255"
        else:
            self.pixels = "other"

    def check_range(self, x: np.ndarray, name: str) -> None:
        """Pixels on the wrong scale would give confident nonsense."""
        if self.pixels == "0-1" and x.dtype != np.uint8 and x.max() > BEYOND_UNIT_RANGE:
            raise InputError(
                f"{name} has values up to {x.max():g}, but the model was trained on pixels from "
                "0 to 1. Only uint8 is divided by 255: pass uint8, or divide by 255 yourself."
            )
        if self.pixels == "0-255" and x.dtype == np.uint8:
            raise InputError(
                f"{name} is uint8, which is divided by 255, but the model was trained on floats "
                "from 0 to 255. Pass floats, or train on uint8."
            )
        if self.pixels == "0-255" and 0 < x.max() <= 1:
            raise InputError(
                f"{name} has values up to {x.max():g}, but the model was trained on floats from "
                "0 to 255. Multiply by 255."
            )


def as_numbers(values: ArrayLike, name: str) -> np.ndarray:
    try:
        array = values.as_array() if isinstance(values, Rows) else np.asarray(values)
    except ValueError as error:
        raise InputError(f"{name} is not one array: its samples differ in shape.") from error
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} holds {array.dtype.name} values, not real numbers.")
    if array.ndim == 0 or 0 in array.shape:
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
