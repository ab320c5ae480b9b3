"""A run of layers that a backend may compute as one, with fewer passes over memory.

The result must be that of the layers one after another, which is what runs where a backend offers
nothing better.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, cast

from cnnlab.backends.base import Array, Function
from cnnlab.backends.geometry import Geometry


@dataclass(frozen=True)
class Affine:
    """A convolution, or with no geometry a dense layer. A frozen one has no dw or db."""

    w: Array
    b: Array | None
    dw: Array | None
    db: Array | None
    geometry: Geometry | None


@dataclass(frozen=True)
class Norm:
    """Batch normalisation. A frozen one has no dgamma or dbeta."""

    gamma: Array | None
    beta: Array
    dgamma: Array | None
    dbeta: Array | None
    running_mean: Array
    running_var: Array
    momentum: float
    eps: float

    def from_batch(self, training: bool, values_per_channel: int) -> bool:
        """Whether to use the batch's own mean and variance, rather than the running ones."""
        return training and self.dbeta is not None and values_per_channel > 1


@dataclass(frozen=True)
class Block:
    """affine → norm → activation → max pool. It has two or more of them, and an affine or a norm.

    Two variants have a norm. A backend that does not know them must decline them.

    pool_first   affine → max pool → norm → activation
    residual     affine → norm → + shortcut → activation. Its x is the pair (x, shortcut), and its
                 dx the pair of their gradients, of which `need_dx` concerns only the first.

    The arrays are views of the model's parameters, so they stay where they are as values change.
    """

    affine: Affine | None = None
    norm: Norm | None = None
    function: Function | None = None
    slope: float = 0.0
    pool: Geometry | None = None
    training: bool = True  # False promises that it will run only for inference
    pool_first: bool = False
    residual: bool = False

    @property
    def channels(self) -> int:
        """Those of its output."""
        return len(self.affine.w if self.affine else cast(Norm, self.norm).beta)


class Fused(ABC):
    @abstractmethod
    def forward(self, x: Array, training: bool, learning: bool) -> tuple[Array, Any]:
        """(y, whatever backward needs). Running statistics move only while `learning`."""

    @abstractmethod
    def backward(self, dy: Array, saved: Any, need_dx: bool) -> Array | None:
        """Writes the gradients of the block's parameters, and returns dx if it is needed."""
