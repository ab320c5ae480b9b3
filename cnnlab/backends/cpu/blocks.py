"""A block of layers as one kernel forward and one back.

A batch norm cannot be applied until its sums over the whole batch are known. So the convolution
before it only takes those sums as it writes z, and the next block's kernel computes y = φ(norm(z))
as it reads. y is then never stored. The pass back mirrors this:

forward    read φ(norm(z₁))  →  convolve  →  write z₂, with Σ z₂ and Σ z₂²
backward   read dz₂, from g₂ and z₂  →  convolve back  →  write g₁ = dy₁ · φ′, with its two sums

g is the gradient at the norm's output. Where no such kernel follows, a pass of its own stands in.
"""

from typing import NamedTuple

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
from cnnlab.backends.cpu import pointwise
from cnnlab.backends.cpu.norm import Normalizer
from cnnlab.backends.cpu.pointwise import UNCHANGED, Derivative, Formula, Reader, Writer
from cnnlab.backends.cpu.runtime import Cpu
from cnnlab.backends.cpu.windows import Convolution, NoWindow, Pooling, Window
from cnnlab.backends.geometry import Geometry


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

    g: np.ndarray
    sums: np.ndarray | None


class Saved(NamedTuple):
    x: np.ndarray | Pending
    y: Pending
    winners: np.ndarray | None  # of its pool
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
    """A window, which gives z, and then one formula of z for the norm, the shortcut and φ."""

    def __init__(self, cpu: Cpu, block: Block) -> None:
        affine = block.find(Affine)
        pool = block.find(MaxPool)
        activation = block.find(Activation)
        self._cpu = cpu
        self._window: Window = NoWindow(cpu)
        if affine:
            self._window = Convolution(cpu, affine, pools=pool is not None)
        elif pool:
            self._window = Pooling(cpu, pool.geometry)
        self._bias = affine.b if affine else None
        self._dbias = affine.db if affine else None
        self._norm = block.find(Norm)
        self._has_shortcut = block.find(Shortcut) is not None
        self._activation = Formula()
        if activation:
            self._activation = Formula(function=activation.function, slope=activation.slope)
        self._needs_only_y = _needs_only_y(block)
        self._pools_first = pool is not None and block.stages[-1] is not pool
        self.takes_pending = not isinstance(self._window, NoWindow)
        self._gives_pending = False
        self._stores_y = True

    def feeds(self, following: Fused, end: Fused | None = None) -> None:
        if isinstance(following, CpuBlock) and isinstance(end, CpuBlock | None):
            self._gives_pending = following.takes_pending
            # A shortcut is read as it stands.
            self._stores_y = end is not None or not following.takes_pending

    def forward(
        self,
        x: np.ndarray | Pending,
        training: bool,
        learning: bool,
        shortcut: np.ndarray | Pending | None = None,
    ) -> tuple[np.ndarray | Pending, Saved | None]:
        other = shortcut.y.values if isinstance(shortcut, Pending) else shortcut
        if not training and not self._pools_first:
            return self._infer(_reader(x), other), None
        if self._needs_only_y:
            saved = self._forward_up_to_y(x, other, training)
        else:
            saved = self._forward_up_to_z(x, other, training, learning)
        return self._hand_on(saved.y), saved

    def backward(
        self, dy: np.ndarray | Delta, saved: Saved, need_dx: bool, plus: np.ndarray | None = None
    ) -> Gradients:
        g, sums = dy if isinstance(dy, Delta) else self._delta(dy, saved.y)
        dz = Reader(g)
        z = saved.y.z
        if self._norm and saved.normalizer and z is not None:
            gradients = self._norm.dgamma, self._norm.dbeta
            dz = saved.normalizer.backward(self._cpu, g, z, sums, saved.from_batch, *gradients)
        dx = self._back_through_window(dz, saved, need_dx, plus)
        if self._dbias is not None and saved.from_batch:
            self._dbias[...] = 0  # the norm takes the bias out again, so the sum was only rounding
        return Gradients(dx, g if self._has_shortcut else None)

    # ---- Forward ----

    def _infer(self, x: Reader, shortcut: np.ndarray | None) -> np.ndarray:
        prepared = self._cpu.prepared
        images = len(x.values)
        kept = prepared.get(self)
        if kept is None or kept[0] != images:
            kept = images, self._window.inference(self._inference_formula(), images)
            prepared[self] = kept
        return kept[1](x, shortcut)

    def _inference_formula(self) -> Formula:
        """With running averages, the window's own writer can do all that follows it."""
        formula = self._activation._replace(shift=self._bias)
        if self._norm:
            norm = self._norm
            mean = norm.running_mean if self._bias is None else norm.running_mean - self._bias
            scale = Normalizer.of(mean, norm.running_var, norm.gamma, norm.eps).scale
            formula = formula._replace(mean=mean, scale=scale, shift=norm.beta)
        return formula

    def _forward_up_to_y(
        self, x: np.ndarray | Pending, shortcut: np.ndarray | None, training: bool
    ) -> Saved:
        formula = self._activation._replace(shift=self._bias, other=shortcut)
        y, _, winners = self._window.forward(_reader(x), formula, training)
        return Saved(x, Pending(Reader(y), _relu_from(y) if formula.function else None), winners)

    def _forward_up_to_z(
        self, x: np.ndarray | Pending, shortcut: np.ndarray | None, training: bool, learning: bool
    ) -> Saved:
        norm = self._norm
        reader = _reader(x)
        m = self._window.pixels(reader)
        from_batch = norm is not None and norm.from_batch(training, m)
        biased = UNCHANGED if self._bias is None else Formula(shift=self._bias)
        z, sums, winners = self._window.forward(reader, biased, training, summed=from_batch)

        formula = self._activation._replace(other=shortcut)
        normalizer = None
        if norm:
            normalizer = self._normalizer(norm, sums, m, learning)
            mean, scale, _ = normalizer
            formula = formula._replace(mean=mean, scale=scale, shift=norm.beta)
        derivative = Derivative(z, formula) if formula.function else None
        is_learning = norm is not None and norm.dbeta is not None
        y = Pending(Reader(z, formula), derivative, z, formula.mean if is_learning else None)
        return Saved(x, y, winners, normalizer, from_batch)

    def _normalizer(
        self, norm: Norm, sums: np.ndarray | None, m: int, learning: bool
    ) -> Normalizer:
        if sums is None:
            return Normalizer.of(norm.running_mean, norm.running_var, norm.gamma, norm.eps)
        return Normalizer.of_batch(self._cpu, norm, sums, m, learning)

    def _hand_on(self, pending: Pending) -> np.ndarray | Pending:
        """The block's output, finished only as far as what follows needs it.

        another block's window     gets z and the formula, and y is never stored
        that, and a shortcut too   get y, with what the window needs to turn dy into g
        anything else              gets y
        """
        if not self._stores_y:
            return pending
        y = pointwise.stored(self._cpu, pending.y)
        if not self._gives_pending:
            return y
        derivative = _relu_from(y) if self._activation.function == "relu" else pending.derivative
        return pending._replace(y=Reader(y), derivative=derivative)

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
        if not need_dx:
            self._window.backward(dz, x.y, None, saved.winners)
            return None
        dx = self._cpu.empty(x.y.values.shape)
        writer = x.gradient_writer(UNCHANGED if plus is None else Formula(other=plus), dx)
        self._window.backward(dz, x.y, writer, saved.winners)
        return Delta(dx, writer.sums) if isinstance(saved.x, Pending) else dx


def _relu_from(y: np.ndarray) -> Derivative:
    """The next kernel reads y anyway, so that is the cheapest way to φ′."""
    return Derivative(y, Formula(function="relu"), is_output=True)


def _reader(x: np.ndarray | Pending) -> Reader:
    return x.y if isinstance(x, Pending) else Reader(x)
