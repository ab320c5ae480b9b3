"""A run of layers that a backend may compute as one, with fewer passes over memory.

The result must be that of the layers one after another, which is what runs where a backend offers
nothing better.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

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


@dataclass(frozen=True, kw_only=True)
class _Block:
    """The arrays are views of the model's parameters, so they stay in place as values change."""

    function: Function | None = None  # the activation
    slope: float = 0.0


@dataclass(frozen=True)
class AffineBlock(_Block):
    """affine → activation → max pool, with at least one of the last two"""

    affine: Affine
    pool: Geometry | None = None


@dataclass(frozen=True)
class NormBlock(_Block):
    """affine → norm → activation → max pool, with at least one stage beside the norm"""

    affine: Affine | None
    norm: Norm
    pool: Geometry | None = None


@dataclass(frozen=True)
class PoolNormBlock(_Block):
    """affine → max pool → norm → activation"""

    affine: Affine | None
    pool: Geometry
    norm: Norm


@dataclass(frozen=True)
class ResidualBlock(_Block):
    """affine → norm → + shortcut → activation

    Its x is the pair (x, shortcut), and its dx is the pair of their gradients. `need_dx` concerns
    only the first.
    """

    affine: Affine | None
    norm: Norm


Block = AffineBlock | NormBlock | PoolNormBlock | ResidualBlock


@dataclass(frozen=True)
class MlpBlock(_Block):
    """affine → activation → affine → channel scale, where the last may be missing"""

    first: Affine
    second: Affine
    scale: Array | None
    dscale: Array | None


class Fused(ABC):
    @abstractmethod
    def forward(self, x: Array, training: bool, learning: bool) -> tuple[Array, Any]:
        """(y, whatever backward needs). Running statistics move only while `learning`."""

    @abstractmethod
    def backward(self, dy: Array, saved: Any, need_dx: bool) -> Array | None:
        """Writes the gradients of the block's parameters, and returns dx if it is needed."""

    def backward_plus(self, ops: Any, dy: Array, saved: Any, other: Array) -> Array:
        """`backward`, with `other` added to dx. It may write the sum over `other`.

        A block may be able to add as it stores dx.
        """
        return ops.add(self.backward(dy, saved, True), other)
