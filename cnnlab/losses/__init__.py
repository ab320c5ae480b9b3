"""The losses, each with the options of its YAML kind, and `Loss`, the base of your own."""

from cnnlab.losses.base import Loss
from cnnlab.losses.functions import (
    BinaryCrossEntropy,
    CrossEntropy,
    Dice,
    Focal,
    MeanAbsoluteError,
    MeanSquaredError,
    Quadratic,
)
from cnnlab.losses.meter import LossMeter

__all__ = [
    "BinaryCrossEntropy",
    "CrossEntropy",
    "Dice",
    "Focal",
    "Loss",
    "LossMeter",
    "MeanAbsoluteError",
    "MeanSquaredError",
    "Quadratic",
]
