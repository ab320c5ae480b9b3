"""The layers' ops, one by one. Blocks of several layers go through blocks.py instead."""

import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from cnnlab.backends.block import Affine
from cnnlab.backends.cpu import pointwise, structures
from cnnlab.backends.cpu.pointwise import UNCHANGED, Derivative, Formula, Reader, Writer
from cnnlab.backends.cpu.runtime import Cpu
from cnnlab.backends.cpu.structures import address
from cnnlab.backends.cpu.windows import Convolution, Pooling
from cnnlab.backends.geometry import Geometry
from cnnlab.backends.numpy import pool as plain
from cnnlab.backends.types import KEEPS_OUTPUT, Function, Tick

INDEX = np.dtype(np.int64)

# ---- Convolution and dense layers. A dense layer has no geometry. ----


def conv(
    cpu: Cpu, x: np.ndarray, w: np.ndarray, b: np.ndarray | None, geometry: Geometry | None = None
) -> np.ndarray:
    convolution = Convolution(cpu, Affine(w, b, None, None, geometry))
    # As in training, it keeps nothing of the weights.
    return convolution.forward(Reader(x), Formula(shift=b), training=True).values


def conv_backward(
    cpu: Cpu,
    dy: np.ndarray,
    x: np.ndarray,
    w: np.ndarray,
    geometry: Geometry | None,
    dw: np.ndarray | None,
    db: np.ndarray | None,
    need_dx: bool,
) -> np.ndarray | None:
    dx = cpu.empty(x.shape) if need_dx else None
    convolution = Convolution(cpu, Affine(w, None, dw, db, geometry))
    convolution.backward(Reader(dy), Reader(x), Writer(values=dx) if need_dx else None)
    return dx


def conv_transpose(
    cpu: Cpu, x: np.ndarray, w: np.ndarray, b: np.ndarray | None, geometry: Geometry
) -> np.ndarray:
    convolution = Convolution(cpu, Affine(w, None, None, None, geometry))
    y = cpu.empty((len(x), *convolution.input_shape))
    convolution.backward(Reader(x), None, Writer(Formula(shift=b), values=y))
    return y


def dense_backward(
    cpu: Cpu,
    dy: np.ndarray,
    x: np.ndarray,
    w: np.ndarray,
    dw: np.ndarray | None,
    db: np.ndarray | None,
    need_dx: bool,
) -> np.ndarray | None:
    return conv_backward(cpu, dy, x, w, None, dw, db, need_dx)


def matmul(cpu: Cpu, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Either factor may be the transpose of a contiguous array."""

    def operand(matrix: np.ndarray, rows: int, columns: int) -> tuple[int | None, bool]:
        if matrix.flags.c_contiguous:
            return address(matrix, (rows, columns)), False
        return address(matrix.T, (columns, rows)), True

    rows, depth = a.shape
    columns = b.shape[1]
    c = cpu.empty((rows, columns))
    factors = *operand(a, rows, depth), *operand(b, depth, columns)
    cpu.run("matmul", a.size + b.size, rows, depth, columns, *factors, address(c, c.shape))
    return c


# ---- Pooling and upsampling ----


def max_pool(cpu: Cpu, x: np.ndarray, geometry: Geometry) -> tuple[np.ndarray, np.ndarray | None]:
    if not Pooling.takes(geometry):
        return plain.max_pool(x, geometry)
    y, _, winners = Pooling(cpu, geometry).forward(Reader(x), UNCHANGED, training=True)
    return y, winners


def max_pool_backward(
    cpu: Cpu, dy: np.ndarray, winners: np.ndarray, geometry: Geometry
) -> np.ndarray:
    if not Pooling.takes(geometry):
        return plain.max_pool_backward(dy, winners, geometry)
    dx = cpu.empty((len(dy), *geometry.input, dy.shape[-1]))
    Pooling(cpu, geometry).backward(Reader(dy), None, Writer(values=dx), winners)
    return dx


class Stencil(NamedTuple):
    """Along one axis: new[i] = Σⱼ weights[i, j] · old[first[i] + j], for j < counts[i]."""

    input: int
    first: np.ndarray
    counts: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(cls, input: int, output: int, terms: Sequence[tuple[int, int, float]]) -> "Stencil":
        """Each term is (the new cell, the old cell, its weight)."""
        new, old, shares = (np.array(column) for column in zip(*terms, strict=True))
        first = np.full(output, input - 1, INDEX)
        np.minimum.at(first, new, old)
        counts = np.zeros(output, INDEX)
        np.maximum.at(counts, new, old - first[new] + 1)
        weights = np.zeros((output, counts.max()), np.float32)
        np.add.at(weights, (new, old - first[new]), shares)
        return cls(input, first, counts, weights)

    def for_kernel(self) -> structures.Stencil:
        output, width = self.weights.shape
        first = address(self.first, (output,), INDEX)
        counts = address(self.counts, (output,), INDEX)
        weights = address(self.weights, (output, width))
        return structures.Stencil(self.input, output, width, first, counts, weights)


def _stencil(small: int, large: int, terms: list[tuple[int, int, float]], shrinks: bool) -> Stencil:
    """Each term joins a cell of the small map to one of the large. A gradient reverses them."""
    if shrinks:
        return Stencil.of(large, small, terms)
    return Stencil.of(small, large, [(old, new, share) for new, old, share in terms])


@functools.lru_cache(maxsize=256)
def _pool_stencil(g: Geometry, axis: int, shrinks: bool) -> Stencil:
    terms = []
    for p in range(g.output[axis]):
        start = p * g.stride[axis] - g.padding[axis]
        cells = range(max(start, 0), min(start + g.kernel[axis], g.input[axis]))
        terms += [(p, cell, 1 / len(cells)) for cell in cells]
    return _stencil(g.output[axis], g.input[axis], terms, shrinks)


@functools.lru_cache(maxsize=256)
def _upsample_stencil(size: int, factor: int, bilinear: bool, shrinks: bool) -> Stencil:
    terms = []
    for cell in range(size * factor):
        centre = min(max((cell + 0.5) / factor - 0.5, 0), size - 1) if bilinear else cell // factor
        before = math.floor(centre)
        terms.append((before, cell, 1 - (centre - before)))
        if centre > before:
            terms.append((before + 1, cell, centre - before))
    return _stencil(size, size * factor, terms, shrinks)


def _resample(cpu: Cpu, x: np.ndarray, down: Stencil, across: Stencil) -> np.ndarray:
    images = len(x)
    channels = x.shape[-1]
    y = cpu.empty((images, len(down.first), len(across.first), channels))
    arrays = address(x, (images, down.input, across.input, channels)), address(y, y.shape)
    stencils = down.for_kernel(), across.for_kernel()
    cpu.run("resample", x.size + y.size, images, channels, *stencils, *arrays)
    return y


def avg_pool(cpu: Cpu, x: np.ndarray, geometry: Geometry) -> np.ndarray:
    if geometry.is_global:
        means = pointwise.sums(cpu, x, by_image=True)[:, :1, None] / math.prod(geometry.input)
        return means.astype(np.float32)
    return _resample(cpu, x, *(_pool_stencil(geometry, axis, True) for axis in (0, 1)))


def avg_pool_backward(cpu: Cpu, dy: np.ndarray, geometry: Geometry) -> np.ndarray:
    return _resample(cpu, dy, *(_pool_stencil(geometry, axis, False) for axis in (0, 1)))


def upsample(cpu: Cpu, x: np.ndarray, factor: int, bilinear: bool) -> np.ndarray:
    stencils = (_upsample_stencil(size, factor, bilinear, False) for size in x.shape[1:3])
    return _resample(cpu, x, *stencils)


def upsample_backward(cpu: Cpu, dy: np.ndarray, factor: int, bilinear: bool) -> np.ndarray:
    stencils = (_upsample_stencil(size // factor, factor, bilinear, True) for size in dy.shape[1:3])
    return _resample(cpu, dy, *stencils)


# ---- Element by element ----


def _in_long_rows(x: np.ndarray) -> np.ndarray:
    """Where channels do not matter, rows of whole vectors are quickest."""
    width = math.gcd(x.size, 1024)
    return x.reshape(-1, width) if width >= 16 else x


def activate(cpu: Cpu, function: Function, x: np.ndarray, slope: float = 0.0) -> np.ndarray:
    formula = Formula(function=function, slope=slope)
    return pointwise.apply(cpu, _in_long_rows(x), formula).reshape(x.shape)


def activate_backward(
    cpu: Cpu, function: Function, dy: np.ndarray, kept: np.ndarray, slope: float = 0.0
) -> np.ndarray:
    formula = Formula(function=function, slope=slope)
    derivative = Derivative(_in_long_rows(kept), formula, KEEPS_OUTPUT[function])
    dx = cpu.empty(dy.shape)
    pointwise.write(cpu, _in_long_rows(dy), Writer(derivative=derivative, values=_in_long_rows(dx)))
    return dx


def add(cpu: Cpu, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return pointwise.apply(cpu, _in_long_rows(a), Formula(other=_in_long_rows(b))).reshape(a.shape)


def scale_channels(cpu: Cpu, x: np.ndarray, w: np.ndarray) -> np.ndarray:
    return pointwise.apply(cpu, x, Formula.times(w))


def scale_channels_backward(
    cpu: Cpu, dy: np.ndarray, x: np.ndarray, w: np.ndarray, dw: np.ndarray | None
) -> np.ndarray:
    if dw is not None:
        dw[...] = pointwise.sums(cpu, dy, x)[1]
    return scale_channels(cpu, dy, w)


def gate(cpu: Cpu, x: np.ndarray, g: np.ndarray) -> np.ndarray:
    if g.shape == x.shape:
        return x * g
    return pointwise.apply(cpu, x, Formula.times(g), by_image=True)


def gate_backward(
    cpu: Cpu, dy: np.ndarray, x: np.ndarray, g: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    if g.shape == x.shape:
        return dy * g, dy * x
    return gate(cpu, dy, g), _factor_gradient(cpu, dy, x)


def _factor_gradient(cpu: Cpu, dy: np.ndarray, x: np.ndarray) -> np.ndarray:
    """dg (N, C) = Σ dy · x over each image's pixels."""
    return pointwise.sums(cpu, dy, x, by_image=True)[:, 1].astype(np.float32)


def excitation_backward(
    cpu: Cpu, dy: np.ndarray, x: np.ndarray, g: np.ndarray, back: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """dx = dy · g + each pixel's share of the means' gradient, in one pass."""
    shares = back(_factor_gradient(cpu, dy, x)).reshape(g.shape) / math.prod(x.shape[1:3])
    return pointwise.apply(cpu, dy, Formula.times(g)._replace(shift=shares), by_image=True)


def concat(cpu: Cpu, parts: Sequence[np.ndarray]) -> np.ndarray:
    whole = cpu.empty((*parts[0].shape[:-1], sum(part.shape[-1] for part in parts)))
    _copy_parts(cpu, whole, parts, joins=True)
    return whole


def split(cpu: Cpu, x: np.ndarray, widths: Sequence[int]) -> list[np.ndarray]:
    parts = [cpu.empty((*x.shape[:-1], width)) for width in widths]
    _copy_parts(cpu, x, parts, joins=False)
    return parts


def _copy_parts(cpu: Cpu, whole: np.ndarray, parts: Sequence[np.ndarray], joins: bool) -> None:
    pixels = whole.shape[:-1]
    widths = [part.shape[-1] for part in parts]
    starts = [address(part, (*pixels, part.shape[-1])) for part in parts]
    tables = (ctypes.c_void_p * len(parts))(*starts), (ctypes.c_int64 * len(parts))(*widths)
    sizes = math.prod(pixels), sum(widths)
    start = address(whole, (*pixels, sum(widths)))
    cpu.run("copy_parts", whole.size, *sizes, start, len(parts), *tables, joins)


def dropout(
    cpu: Cpu, x: np.ndarray, rate: float, key: int, clock: Tick, whole_samples: bool = False
) -> np.ndarray:
    y = cpu.empty(x.shape)
    sizes = len(x), math.prod(x.shape[1:])
    draws = key, clock.epoch, clock.position, int(rate * 2**32), whole_samples
    source = address(x, y.shape)
    cpu.run("dropout", x.size, *sizes, source, *draws, 1 / (1 - rate), address(y, y.shape))
    return y
