"""A run of layers that a backend may compute as one, with fewer passes over memory.

The result must be that of the layers one after another, which is what runs where a backend offers
nothing better.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from cnnlab.backends.geometry import Geometry
from cnnlab.backends.types import Array, Function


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
class Activation:
    """φ of each value. `slope` is leaky_relu's."""

    function: Function
    slope: float = 0.0


@dataclass(frozen=True)
class MaxPool:
    """The largest value of each window."""

    geometry: Geometry


@dataclass(frozen=True)
class Shortcut:
    """Adds the shortcut of a residual layer."""


Stage = Affine | Norm | Activation | MaxPool | Shortcut
AnyStage = TypeVar("AnyStage", bound=Stage)


@dataclass(frozen=True)
class Block:
    """Stages that run one after another. They come in one of these orders, with some left out:

    affine → norm → activation → max pool
    affine → max pool → norm → activation
    affine → norm → shortcut → activation

    The arrays are views of the model's parameters, so they stay in place as values change.
    """

    stages: tuple[Stage, ...]

    def find(self, kind: type[AnyStage]) -> AnyStage | None:
        """The stage of that kind, if there is one."""
        return next((stage for stage in self.stages if isinstance(stage, kind)), None)


class Gradients(NamedTuple):
    """Those of a block's inputs."""

    dx: Array | None  # None unless it is needed
    dshortcut: Array | None = None  # with a Shortcut stage


class Fused(ABC):
    """A backend's way to compute one block."""

    @abstractmethod
    def forward(
        self, x: Array, training: bool, learning: bool, shortcut: Array | None = None
    ) -> tuple[Array, Any]:
        """(y, whatever backward needs). Running statistics move only while `learning`.

        A block gets a `shortcut` if it has a Shortcut stage.
        """

    def forward_frozen(self, x: Array, shortcut: Array | None = None) -> Array:
        """y in training, if the block is frozen and no gradient will pass through it."""
        y, _ = self.forward(x, True, False, shortcut)
        return y

    @abstractmethod
    def backward(
        self, dy: Array, saved: Any, need_dx: bool, plus: Array | None = None
    ) -> Gradients:
        """Writes the gradients of the block's parameters, and returns those of its inputs.

        `plus` comes only with `need_dx`, and is added to dx: a block may be able to add as it
        stores dx.
        """

    def feeds(self, following: "Fused", end: "Fused | None" = None) -> None:
        """A promise that only `following` sees this block's y, as its x, and gives it its dy.

        So the two may pass these to each other in a private form. With `end`, y is also the
        shortcut of that block, whose gradient for it goes to `following` as `plus`.
        """
        return  # by default they are ordinary arrays
