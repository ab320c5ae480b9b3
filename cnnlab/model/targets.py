"""Checks that the network's end, the loss and the targets fit each other."""

import math

import numpy as np
from numpy.typing import ArrayLike

from cnnlab.backends.types import IGNORED
from cnnlab.data.preprocessing import as_finite, as_numbers
from cnnlab.layers.base import head_index, show_shape
from cnnlab.layers.network import Network
from cnnlab.losses import CrossEntropy, ForClasses, Loss
from cnnlab.support.errors import InputError, OptionError


def check_outputs(network: Network, loss: Loss) -> None:
    """Raises an OptionError at the last layer if the loss cannot take what it gives."""
    if not loss.gives_probabilities:
        return
    last = network.layers[-1]
    shape = network.output_shape
    problem = ""
    if len(shape) == 3 and shape[2] > IGNORED:
        problem = (
            f"gives {show_shape(shape)}, but a mask has at most {IGNORED} classes. "
            "To give the whole image a class, end in a dense layer."
        )
    elif last.is_built_in("softmax", "sigmoid") and last.kind != loss.final:
        problem = f"ends the model, but {loss.kind} goes with {loss.final}. Change one of them."
    elif any(
        one.is_built_in(loss.final) for one in network.layers[head_index(network.layers) : -1]
    ):
        problem = f"follows the {loss.final}, which would then be applied twice. Put that last."
    elif isinstance(loss, CrossEntropy) and shape[-1] == 1:
        problem = "gives one output, whose softmax is always 1. Use two, or binary_cross_entropy."
    if problem:
        raise OptionError(f"{last.name} {problem}", "model", "layers", len(network.layers) - 1)
    weights = getattr(loss, "class_weights", None)
    if isinstance(weights, list) and len(weights) != shape[-1]:
        problem = f"there are {len(weights)} weights for {shape[-1]} outputs."
        raise OptionError(problem, "loss", "class_weights")


def as_targets(
    values: ArrayLike, count: int, network: Network, loss: Loss, dtype: np.dtype, name: str = "y"
) -> np.ndarray:
    """Class labels (N,) as int32, or target values (N, outputs) of `dtype`.

    Where each pixel has a class: masks (N, H, W) as uint8, or target values (N, H, W, K).
    """
    y = as_numbers(values, name)
    outputs = math.prod(network.output_shape)
    if len(y) != count:
        raise InputError(f"{name} has {len(y)} targets for {count} samples.")
    if isinstance(loss, ForClasses) and loss.takes_pixels(network.output_shape):
        return _for_pixels(y, network, loss, dtype, name)
    one_each = y.size == count
    if not one_each and y.shape[1:] != network.output_shape:
        raise InputError(
            f"{name} has shape {y.shape}, but the model gives {show_shape(network.output_shape)}. "
            "Pass a class label for each sample, or a value for each output."
            + " For masks, end in a map, and use a cross-entropy."
            * (y.ndim > 2)
        )
    yes_or_no = y.dtype.kind != "f" and y.min() >= 0 and y.max() <= 1
    if one_each and (outputs > 1 or yes_or_no):
        return _as_labels(y.reshape(count), max(outputs, 2), name)
    return _as_values(y.reshape(count, outputs), loss, dtype, name)


def _for_pixels(
    y: np.ndarray, network: Network, loss: ForClasses, dtype: np.dtype, name: str
) -> np.ndarray:
    shape = network.output_shape
    count = len(y)
    if y.size == count != count * math.prod(shape[:2]):
        raise InputError(
            f"{network.layers[-1].name} gives {show_shape(shape)}, but {name} has one label for "
            f"each sample, for which {loss.kind} needs a vector. End in a dense layer."
        )
    if y.size != count and y.shape[1:] not in (shape, shape[:2], (*shape[:2], 1)):
        raise InputError(
            f"{name} has shape {y.shape}, but the model gives {show_shape(shape)}. "
            f"Pass masks of {show_shape(shape[:2])}, or change the model's output to their size."
        )
    has_shares = y.dtype.kind == "f" and (y != np.round(y)).any()
    if y.size == count * math.prod(shape) and (shape[2] > 1 or has_shares):
        return _as_values(y.reshape(count, *shape), loss, dtype, name)
    return _as_masks(y.reshape(count, *shape[:2]), max(shape[2], 2), loss.ignore, name)


def _as_masks(y: np.ndarray, classes: int, ignore: int, name: str) -> np.ndarray:
    """A few samples at a time, as a whole set of them is large."""
    masks = np.empty(y.shape, np.uint8)
    at_once = max((1 << 18) // math.prod(y.shape[1:]), 1)
    for first in range(0, len(y), at_once):
        labels = y[first : first + at_once]
        ignored = (labels == ignore) | (labels == IGNORED)
        is_class = (labels >= 0) & (labels < classes)
        if labels.dtype.kind == "f":
            is_class &= labels == np.floor(labels)
        is_wrong = ~(ignored | is_class)
        if is_wrong.any():
            index = first + np.argwhere(is_wrong)[0, 0]
            raise InputError(past_the_classes(f"{name}[{index}]", labels[is_wrong][0], classes))
        masks[first : first + at_once] = np.where(ignored, np.uint8(IGNORED), labels)
    return masks


def past_the_classes(mask: object, value: float, classes: int) -> str:
    return (
        f"{mask} has pixels of value {value:g}, but the model's {classes} classes are 0 to "
        f"{classes - 1}. Give the model more outputs, renumber the masks, or set the loss's ignore."
    )


def _as_values(y: np.ndarray, loss: Loss, dtype: np.dtype, name: str) -> np.ndarray:
    y = as_finite(y, dtype, name)
    if loss.gives_probabilities and (y.min() < 0 or y.max() > 1):
        raise InputError(
            f"{name} runs from {y.min():g} to {y.max():g}, but {loss.kind} needs targets from "
            "0 to 1. Labels count from 0; to predict any number, use the quadratic loss."
        )
    if isinstance(loss, CrossEntropy) and not np.allclose(y.sum(axis=-1), 1, atol=1e-2):
        raise InputError(
            f"{name} has rows that do not add up to 1, as cross_entropy needs. For several "
            "classes in one sample, use binary_cross_entropy."
        )
    return y


def has_accuracy(targets: np.ndarray, loss: Loss) -> bool:
    """Regression has no right or wrong answers."""
    return targets.ndim in (1, 3) or (targets.ndim == 2 and loss.gives_probabilities)


def _as_labels(y: np.ndarray, classes: int, name: str) -> np.ndarray:
    y = as_finite(y, np.dtype(np.float64), name)
    if (y != np.round(y)).any():
        raise InputError(
            f"{name} holds fractions, but with {classes} outputs one number for each sample "
            "must be a class label. To predict a number, use one output and the quadratic loss."
        )
    if y.min() < 0 or y.max() >= classes:
        hint = " Subtract 1." if (y.min(), y.max()) == (1, classes) else ""
        raise InputError(
            f"{name} has labels from {y.min():g} to {y.max():g}, but labels count from 0, so "
            f"{classes} outputs take 0 to {classes - 1}.{hint}"
        )
    return y.astype(np.int32)
