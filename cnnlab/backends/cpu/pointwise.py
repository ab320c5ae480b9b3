"""What kernels do to values as they read and write them (kernels/cpu/pointwise.h).

These describe it with arrays. `for_kernel` checks each against the map's shape, and gives pointers.
"""

import math
from typing import NamedTuple, get_args

import numpy as np

from cnnlab.backends.cpu import structures
from cnnlab.backends.cpu.runtime import Cpu
from cnnlab.backends.cpu.structures import address
from cnnlab.backends.types import Function, Shape

FUNCTION_NUMBERS = {name: number for number, name in enumerate([None, *get_args(Function)])}
WINNER = np.dtype(np.uint16)
DOUBLE = np.dtype(np.float64)


class Formula(NamedTuple):
    """y = φ((x − mean) · scale + shift + gain · other), without the terms that are None.

    `other` is a map like x. The other arrays have a value for each channel.
    """

    mean: np.ndarray | None = None
    scale: np.ndarray | None = None  # only with a mean and a shift
    shift: np.ndarray | None = None
    gain: np.ndarray | None = None
    other: np.ndarray | None = None
    function: Function | None = None
    slope: float = 0.0

    @classmethod
    def times(cls, scale: np.ndarray) -> "Formula":
        zeros = np.zeros_like(scale)
        return cls(zeros, scale, zeros)

    def for_kernel(self, shape: Shape, row: Shape) -> structures.Formula:
        if self is UNCHANGED:
            return NO_FORMULA
        if self.scale is not None and (self.mean is None or self.shift is None):
            raise ValueError("a formula with a scale needs a mean and a shift")
        return structures.Formula(
            address(self.mean, row),
            address(self.scale, row),
            address(self.shift, row),
            address(self.gain, row),
            address(self.other, shape),
            FUNCTION_NUMBERS[self.function],
            self.slope,
        )


UNCHANGED = Formula()
NO_FORMULA = structures.Formula()


class Reader(NamedTuple):
    """A map that need not exist in memory: the formula of `values`."""

    values: np.ndarray
    formula: Formula = UNCHANGED

    def for_kernel(self, shape: Shape) -> structures.Reader:
        if self.formula is UNCHANGED:
            return structures.Reader(address(self.values, shape))
        formula = self.formula.for_kernel(shape, shape[-1:])
        return structures.Reader(address(self.values, shape), formula)


def unpooling(
    dy: np.ndarray, winners: np.ndarray | None, shape: Shape, lanes: int
) -> structures.Reader:
    """Reads the gradient of that shape before a 2×2 max pool, from the gradient after it."""
    if winners is None:
        raise ValueError("the pass back needs winners")
    won = address(winners, winners_shape(pooled(shape), lanes), WINNER)
    return structures.Reader(address(dy, pooled(shape)), NO_FORMULA, won)


class Derivative(NamedTuple):
    """φ′(x), where x is what the formula gives its φ for `kept`. Or else `kept` is φ(x) itself."""

    kept: np.ndarray
    formula: Formula
    is_output: bool = False


class Writer(NamedTuple):
    """What becomes of a kernel's results v, in this order."""

    formula: Formula = UNCHANGED
    derivative: Derivative | None = None  # multiplies them
    pools: bool = False  # whether a 2×2 max pool follows
    winners: np.ndarray | None = None  # gets that pool's
    values: np.ndarray | None = None  # gets them
    sums: np.ndarray | None = None  # float64 (2, C): gets Σ v and Σ v², or with z, Σ v (z − mean)
    z: np.ndarray | None = None
    mean: np.ndarray | None = None

    def for_kernel(self, shape: Shape, lanes: int, by_image: bool = False) -> structures.Writer:
        """With `by_image`, the formula's arrays, `mean` and `sums` have a first axis of images."""
        rows = shape[:1] if by_image else ()
        row = (*rows, shape[-1])
        writer = structures.Writer(self.formula.for_kernel(shape, row))
        if self.derivative:
            writer.kept = address(self.derivative.kept, shape)
            writer.forward = self.derivative.formula.for_kernel(shape, shape[-1:])
            writer.kept_is_output = self.derivative.is_output
        if self.pools:
            shape = pooled(shape)
            writer.pools = True
            writer.winners = address(self.winners, winners_shape(shape, lanes), WINNER, True)
        writer.values = address(self.values, shape, output=True)
        if self.sums is not None:
            writer.sums = address(self.sums, (*rows, 2, shape[-1]), DOUBLE, True)
            writer.z = address(self.z, shape)
            writer.mean = address(self.mean, row)
        return writer


def pooled(shape: Shape) -> Shape:
    images, height, width, channels = shape
    return images, height // 2, width // 2, channels


def winners_shape(shape: Shape, lanes: int) -> Shape:
    """Each pixel's winners fill whole vectors."""
    return (*shape[:-1], -(-shape[-1] // lanes) * lanes)


def write(cpu: Cpu, x: np.ndarray, writer: Writer, by_image: bool = False) -> None:
    """Passes x through a writer that does not pool, as a kernel of its own."""
    if writer.pools:
        raise ValueError("only a kernel that slides a window can pool")
    arrays = address(x, x.shape), writer.for_kernel(x.shape, cpu.lanes, by_image)
    if by_image:
        pixels = math.prod(x.shape[1:-1])
        cpu.run("pointwise_by_image", x.size, len(x), pixels, x.shape[-1], *arrays)
    else:
        cpu.run("pointwise", x.size, math.prod(x.shape[:-1]), x.shape[-1], *arrays)


def apply(cpu: Cpu, x: np.ndarray, formula: Formula, by_image: bool = False) -> np.ndarray:
    y = cpu.empty(x.shape)
    write(cpu, x, Writer(formula, values=y), by_image)
    return y


def stored(cpu: Cpu, reader: Reader) -> np.ndarray:
    """The map that a reader stands for."""
    if reader.formula is UNCHANGED:
        return reader.values
    return apply(cpu, reader.values, reader.formula)


def sums(
    cpu: Cpu,
    x: np.ndarray,
    z: np.ndarray | None = None,
    mean: np.ndarray | None = None,
    by_image: bool = False,
) -> np.ndarray:
    """(2, C), or by image (N, 2, C): Σ x, and Σ x² or else Σ x (z − mean)."""
    totals = np.empty((len(x), 2, x.shape[-1]) if by_image else (2, x.shape[-1]))
    write(cpu, x, Writer(sums=totals, z=z, mean=mean), by_image)
    return totals
