"""A block of layers as one kernel forward and one back.

A batch norm cannot be applied until its sums over the whole batch are known. So the convolution
before it only takes those sums as it writes z, and the next block's kernel computes y = φ(norm(z))
as it reads. y is then never stored. The pass back mirrors this:

forward    read φ(norm(z₁))  →  convolve  →  write z₂, with Σ z₂ and Σ z₂²
backward   read dz₂, from g₂ and z₂  →  convolve back  →  write g₁ = dy₁ · φ′, with its two sums

g is the gradient at the norm's output. Where no such kernel follows, a pass of its own stands in.
"""

import math
from typing import Any, NamedTuple, cast

import numpy as np

from cnnlab.backends.block import (
    Activation,
    Affine,
    Block,
    Fused,
    Gradients,
    MaxPool,
    Norm,
    Shortcut,
)
from cnnlab.backends.cpu import layers, pointwise
from cnnlab.backends.cpu.cpu import Cpu
from cnnlab.backends.cpu.norm import Normalizer
from cnnlab.backends.cpu.pointwise import UNCHANGED, WINNER, Derivative, Formula, Reader, Writer
from cnnlab.backends.cpu.windows import Convolution, Pooling, Window
from cnnlab.backends.geometry import Geometry
from cnnlab.backends.types import Shape


class Pending(NamedTuple):
    """A block's output y, as it goes to a block that will finish it."""

    y: Reader
    derivative: Derivative | None = None  # takes dy to g
    z: np.ndarray | None = None
    mean: np.ndarray | None = None  # given if a norm needs Σ g and Σ g (z − mean)

    def gradient_writer(self, formula: Formula, g: np.ndarray | None) -> Writer:
        if self.mean is None:
            return Writer(formula, self.derivative, values=g)
        sums = np.empty((2, len(self.mean)))
        return Writer(formula, self.derivative, values=g, sums=sums, z=self.z, mean=self.mean)


class Delta(NamedTuple):
    """What that block gives back for dy."""

    g: Any
    sums: np.ndarray | None


class Saved(NamedTuple):
    x: np.ndarray | Pending
    y: Pending
    winners: np.ndarray | None  # of a pool in the convolution's writer
    by_window: np.ndarray | None  # what its kernel saved
    normalizer: Normalizer | None = None
    from_batch: bool = False


def fuse(cpu: Cpu, block: Block, training: bool) -> Fused | None:
    """It takes what one kernel can do. The planner then offers the rest as the next block."""
    affine = block.find(Affine)
    if affine and affine.geometry and not affine.geometry.has_only("groups", "dilation"):
        return None
    match block.stages:
        case (MaxPool(geometry),):
            takes = Pooling.takes(geometry)
        case (Affine(), MaxPool(geometry), *_):
            takes = _is_two_by_two(geometry)
        case (Affine(), *_, MaxPool(geometry)):
            takes = _is_two_by_two(geometry) and (not training or _needs_only_y(block))
        case _:
            takes = block.find(MaxPool) is None
    return CpuBlock(cpu, block) if takes else None


def _is_two_by_two(pool: Geometry) -> bool:
    return pool == Geometry.of(pool.input, (2, 2), (2, 2), "valid")


def _needs_only_y(block: Block) -> bool:
    """Whether the pass back can do without z, so that the kernel may write y at once."""
    activation = block.find(Activation)
    return block.find(Norm) is None and (activation is None or activation.function == "relu")


class CpuBlock(Fused):
    def __init__(self, cpu: Cpu, block: Block) -> None:
        self._cpu = cpu
        affine = block.find(Affine)
        # A pool's is made at its first call, as only the input tells its channels.
        self._kernel: Window | None = Convolution(cpu, affine) if affine else None
        self._bias = affine.b if affine else None
        self._dbias = affine.db if affine else None
        self._pool = block.find(MaxPool)
        self._pools_as_it_writes = bool(affine and self._pool)
        self._norm = block.find(Norm)
        self._has_shortcut = block.find(Shortcut) is not None
        activation = block.find(Activation)
        self._function = activation.function if activation else None
        self._slope = activation.slope if activation else 0.0
        self._needs_only_y = _needs_only_y(block)
        self._pool_comes_last = not self._pool or block.stages[-1] is self._pool
        self._leaves_pending = False
        self._stores_y = True
        self.has_window = bool(affine or self._pool)

    def feeds(self, following: Fused, end: Fused | None = None) -> None:
        takers = [following, end] if end else [following]
        are_ours = all(isinstance(one, CpuBlock) for one in takers)
        self._leaves_pending = are_ours and cast(CpuBlock, following).has_window
        self._stores_y = end is not None  # a shortcut is read as it stands

    def forward(
        self, x: Any, training: bool, learning: bool, shortcut: Any = None
    ) -> tuple[np.ndarray | Pending, Saved | None]:
        if isinstance(shortcut, Pending):
            shortcut = shortcut.y.values
        if not training and self._pool_comes_last:
            formula = self._inference_formula()
            if shortcut is not None:
                formula = formula._replace(other=shortcut)
            return self._write(x, formula, training)[0].values, None
        if self._needs_only_y:
            saved = self._forward_at_once(x, shortcut, training)
        else:
            saved = self._forward_up_to_z(x, shortcut, training, learning)
        if not self._leaves_pending:
            return self._stored(saved.y.y), saved
        if not self._stores_y:
            return saved.y, saved
        y = self._stored(saved.y.y)
        derivative = _relu_from(y) if self._function == "relu" else saved.y.derivative
        return saved.y._replace(y=Reader(y), derivative=derivative), saved

    def backward(
        self, dy: Any, saved: Saved, need_dx: bool, plus: np.ndarray | None = None
    ) -> Gradients:
        g, sums = dy if isinstance(dy, Delta) else self._delta(dy, saved.y)
        dshortcut = g if self._has_shortcut else None
        dz = Reader(g)
        if self._norm and saved.normalizer:
            z = saved.y.y.values
            gradients = self._norm.dgamma, self._norm.dbeta
            dz = saved.normalizer.backward(self._cpu, g, z, sums, saved.from_batch, *gradients)
        if not self.has_window:
            dx = self._stored(dz) if need_dx else None
            return Gradients(dx if plus is None else layers.add(self._cpu, dx, plus), dshortcut)
        if self._pools_as_it_writes:
            dz = Reader(self._stored(dz), winners=saved.winners)
        dx = self._back_through_window(dz, saved, need_dx, plus)
        if self._dbias is not None and saved.from_batch:
            self._dbias[...] = 0  # the norm takes the bias out again, so the sum was only rounding
        return Gradients(dx, dshortcut)

    # ---- Forward ----

    def _inference_formula(self) -> Formula:
        """With running averages, all that follows the convolution is one formula."""
        prepared = self._cpu.prepared
        formula = prepared.get(self)
        if formula is None:
            formula = Formula(shift=self._bias, function=self._function, slope=self._slope)
            if self._norm:
                norm = self._norm
                mean = norm.running_mean if self._bias is None else norm.running_mean - self._bias
                scale = Normalizer.of(mean, norm.running_var, norm.gamma, norm.eps).scale
                formula = formula._replace(mean=mean, scale=scale, shift=norm.beta)
            prepared[self] = formula
        return formula

    def _forward_at_once(self, x: Any, shortcut: np.ndarray | None, training: bool) -> Saved:
        formula = Formula(shift=self._bias, other=shortcut, function=self._function)
        written, by_window = self._write(x, formula, training)
        y: Any = written.values
        derivative = _relu_from(y) if self._function else None
        return Saved(x, Pending(Reader(y), derivative), written.winners, by_window)

    def _forward_up_to_z(
        self, x: Any, shortcut: np.ndarray | None, training: bool, learning: bool
    ) -> Saved:
        norm = self._norm
        m = math.prod(self._output_shape(x)[:-1])
        from_batch = norm is not None and norm.from_batch(training, m)
        if self.has_window:
            written, by_window = self._write(x, Formula(shift=self._bias), training, from_batch)
        else:
            sums = pointwise.sums(self._cpu, x) if from_batch else None
            written, by_window = Writer(values=x, sums=sums), None
        z: Any = written.values
        formula = Formula(other=shortcut, function=self._function, slope=self._slope)
        normalizer = None
        if norm:
            normalizer = self._normalizer(norm, written.sums, m, learning)
            formula = formula._replace(
                mean=normalizer.mean, scale=normalizer.scale, shift=norm.beta
            )
        derivative = Derivative(z, formula) if self._function else None
        mean = formula.mean if norm and norm.dbeta is not None else None
        y = Pending(Reader(z, formula), derivative, z, mean)
        return Saved(x, y, written.winners, by_window, normalizer, from_batch)

    def _normalizer(
        self, norm: Norm, sums: np.ndarray | None, m: int, learning: bool
    ) -> Normalizer:
        if sums is None:
            return Normalizer.of(norm.running_mean, norm.running_var, norm.gamma, norm.eps)
        return Normalizer.of_batch(self._cpu, norm, sums, m, learning)

    def _write(
        self, x: Any, formula: Formula, training: bool, summed: bool = False
    ) -> tuple[Writer, np.ndarray | None]:
        """Runs the block's kernel. It returns the filled writer, and what the kernel saved."""
        cpu = self._cpu
        shape = self._output_shape(x)
        pools = self._pools_as_it_writes
        winners = None
        if pools and training:
            winners = cpu.empty(pointwise.winners_shape(shape, cpu.lanes), WINNER)
        sums = np.empty((2, shape[-1])) if summed else None
        writer = Writer(formula, None, pools, winners, cpu.empty(shape), sums)
        if not self.has_window:
            pointwise.write(cpu, x, writer)
            return writer, None
        reader = _reader(x)
        return writer, self._window(reader).forward(reader, writer, training)

    def _window(self, x: Reader) -> Window:
        if self._kernel is None:
            assert self._pool
            self._kernel = Pooling(self._cpu, self._pool.geometry, x.values.shape[-1])
        return self._kernel

    def _output_shape(self, x: Any) -> Shape:
        if not self.has_window:
            return x.shape
        reader = _reader(x)
        shape = (len(reader.values), *self._window(reader).output_shape)
        return pointwise.pooled(shape) if self._pools_as_it_writes else shape

    # ---- Backward ----

    def _delta(self, dy: np.ndarray, y: Pending) -> Delta:
        """What the next block's kernel would have done with dy."""
        g = self._cpu.empty(dy.shape) if y.derivative else None
        writer = y.gradient_writer(UNCHANGED, g)
        if y.derivative or y.mean is not None:
            pointwise.write(self._cpu, dy, writer)
        return Delta(dy if g is None else g, writer.sums)

    def _back_through_window(
        self, dz: Reader, saved: Saved, need_dx: bool, plus: np.ndarray | None
    ) -> np.ndarray | Delta | None:
        x = saved.x if isinstance(saved.x, Pending) else Pending(Reader(saved.x))
        window = self._window(x.y)
        if not need_dx:
            window.backward(dz, x.y, None, saved.by_window)
            return None
        formula = UNCHANGED if plus is None else Formula(other=plus)
        dx = x.gradient_writer(formula, self._cpu.empty(x.y.values.shape))
        window.backward(dz, x.y, dx, saved.by_window)
        return Delta(dx.values, dx.sums) if x is saved.x else dx.values

    def _stored(self, reader: Reader) -> np.ndarray:
        if reader.formula is UNCHANGED:
            return reader.values
        return pointwise.apply(self._cpu, reader.values, reader.formula)


def _relu_from(y: np.ndarray) -> Derivative:
    """The next kernel reads y anyway, so that is the cheapest way to φ′."""
    return Derivative(y, Formula(function="relu"), is_output=True)


def _reader(x: np.ndarray | Pending) -> Reader:
    return x.y if isinstance(x, Pending) else Reader(x)
