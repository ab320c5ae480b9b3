"""The losses, each with the options of its YAML kind, and `Loss`, the base of your own."""

from cnnlab.losses.functions import (
    BinaryCrossEntropy,
    ClassWeights,
    CrossEntropy,
    ForClasses,
    Ignore,
    Loss,
    MeanAbsoluteError,
    MeanSquaredError,
    Quadratic,
)
from cnnlab.losses.meter import LossMeter

__all__ = [
    "BinaryCrossEntropy",
    "ClassWeights",
    "CrossEntropy",
    "ForClasses",
    "Ignore",
    "Loss",
    "LossMeter",
    "MeanAbsoluteError",
    "MeanSquaredError",
    "Quadratic",
]
