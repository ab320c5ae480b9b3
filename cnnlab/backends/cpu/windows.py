"""Calls the kernels that slide a window: convolutions, dense layers and the max pool."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np

from cnnlab.backends.block import Affine
from cnnlab.backends.cpu import plans, pointwise, structures
from cnnlab.backends.cpu.pointwise import (
    DOUBLE,
    UNCHANGED,
    WINNER,
    Formula,
    Reader,
    Writer,
    pooled,
    winners_shape,
)
from cnnlab.backends.cpu.runtime import Cpu, aligned_zeros
from cnnlab.backends.cpu.structures import address
from cnnlab.backends.geometry import Geometry
from cnnlab.backends.types import Shape

ONE_CELL = Geometry((1, 1), (1, 1), (1, 1), (0, 0), (1, 1))
"""A dense layer is the convolution of a map with one pixel."""

Given = TypeVar("Given")

MOST_CELLS = 1 << 16  # of a pool's window, whose winners are numbered in 16 bits

# For a few images, laying out the filters takes longer than the convolution. So inference keeps
# them, if they are not too large.
FEW_IMAGES = 64
MOST_KEPT = 1 << 24  # values, for one layer


class Written(NamedTuple):
    values: np.ndarray
    sums: np.ndarray | None  # Σ v and Σ v², if they were asked for
    winners: np.ndarray | None = None  # of a max pool, in training


Inference = Callable[[Reader, np.ndarray | None], np.ndarray]
"""Takes x and the formula's `other`, and gives y."""


class Window(ABC):
    """One layer's kernel, for any number of images."""

    def __init__(self, cpu: Cpu) -> None:
        self.cpu = cpu

    @abstractmethod
    def pixels(self, x: Reader) -> int:
        """How many values each channel of its output will have."""

    @abstractmethod
    def forward(self, x: Reader, formula: Formula, training: bool, summed: bool = False) -> Written:
        """Its output, passed through the formula."""

    @abstractmethod
    def backward(
        self, dy: Reader, x: Reader | None, dx: Writer | None, winners: np.ndarray | None = None
    ) -> None:
        """Writes the gradients of its parameters, which need x, and dx if that is given."""

    def inference(self, formula: Formula, images: int) -> Inference:
        """`forward` for that many images, for as long as the weights stay as they are."""
        return lambda x, other: self.forward(x, formula._replace(other=other), False).values


class NoWindow(Window):
    """Stands first in a block that begins with a norm. It takes only an x that is stored."""

    def pixels(self, x: Reader) -> int:
        return math.prod(x.values.shape[:-1])

    def forward(self, x: Reader, formula: Formula, training: bool, summed: bool = False) -> Written:
        y = pointwise.stored(self.cpu, Reader(x.values, formula))
        return Written(y, pointwise.sums(self.cpu, y) if summed else None)

    def backward(
        self, dy: Reader, x: Reader | None, dx: Writer | None, winners: np.ndarray | None = None
    ) -> None:
        if dx is not None and dx.formula is UNCHANGED:
            pointwise.write(self.cpu, dy.values, dx._replace(formula=dy.formula))
        elif dx is not None:
            pointwise.write(self.cpu, pointwise.stored(self.cpu, dy), dx)


class Convolution(Window):
    """With `pools`, a 2×2 max pool follows the formula.

    The bias is left to the formula, but `backward` gives it its gradient.
    """

    def __init__(self, cpu: Cpu, affine: Affine, pools: bool = False) -> None:
        super().__init__(cpu)
        g = affine.geometry or ONE_CELL
        filters = len(affine.w)
        depth = affine.w.shape[-1]
        self._affine = affine
        self._pools = pools
        self._planner = plans.Planner(cpu, plans.convolution, g, depth * g.groups, filters, pools)
        is_dense = affine.geometry is None
        self.input_shape = (depth,) if is_dense else (*g.input, depth * g.groups)
        self.output_shape = (filters,) if is_dense else (*g.output, filters)
        self._weight_shape = (filters, depth) if is_dense else (filters, *g.kernel, depth)
        self._weights = address(affine.w, self._weight_shape)

    def pixels(self, x: Reader) -> int:
        shape = (len(x.values), *self.output_shape)
        return math.prod((pooled(shape) if self._pools else shape)[:-1])

    def forward(self, x: Reader, formula: Formula, training: bool, summed: bool = False) -> Written:
        cpu = self.cpu
        images = len(x.values)
        choice = self._planner.choice(images, training)
        shape = (images, *self.output_shape)
        y = cpu.empty(pooled(shape) if self._pools else shape)
        sums = np.empty((2, shape[-1])) if summed else None
        winners = _new_winners(cpu, y.shape) if self._pools and training else None
        reader = x.for_kernel((images, *self.input_shape))
        writer = Writer(formula, None, self._pools, winners, y, sums).for_kernel(shape, cpu.lanes)
        weights = self._weights, None  # the kernel lays them out for itself
        cpu.run(f"{choice.kernel}_forward", choice.values, choice.plan, reader, *weights, writer)
        return Written(y, sums, winners)

    def inference(self, formula: Formula, images: int) -> Inference:
        """One image's kernels are so short that Python's share counts. So all that can be worked
        out beforehand is."""
        cpu = self.cpu
        choice = self._planner.choice(images, training=False)
        kernel = f"{choice.kernel}_forward"
        filters = None if images > FEW_IMAGES else self._kept_filters(choice)
        input_shape = (images, *self.input_shape)
        shape = (images, *self.output_shape)
        y_shape = pooled(shape) if self._pools else shape
        blank = Writer(formula, pools=self._pools).for_kernel(shape, cpu.lanes)
        weights = self._weights, None if filters is None else address(filters, filters.shape)

        # Its last argument holds on to the arrays that those pointers lead into.
        def run(x: Reader, other: np.ndarray | None, _: object = (formula, filters)) -> np.ndarray:
            y = cpu.empty(y_shape)
            writer = structures.Writer.from_buffer_copy(blank)  # other threads may use it too
            writer.values = address(y, y_shape)
            if other is not None:
                writer.formula.other = address(other, shape)
            cpu.run(kernel, choice.values, choice.plan, x.for_kernel(input_shape), *weights, writer)
            return y

        return run

    def backward(
        self, dy: Reader, x: Reader | None, dx: Writer | None, winners: np.ndarray | None = None
    ) -> None:
        cpu = self.cpu
        affine = self._affine
        images = len(dy.values)
        choice = self._planner.choice(images, training=True)
        input_shape = (images, *self.input_shape)
        output_shape = (images, *self.output_shape)

        gradients = structures.Gradients()
        if self._pools:
            after_pool = pointwise.stored(cpu, dy)
            gradients.dy = pointwise.unpooling(after_pool, winners, output_shape, cpu.lanes)
        else:
            gradients.dy = dy.for_kernel(output_shape)
        if affine.dw is not None:
            gradients.x = _required(x, "x").for_kernel(input_shape)
        if dx is not None:
            gradients.dx = _dx_for_kernel(dx, input_shape, cpu)
        sums = np.empty((2, output_shape[-1]))
        if affine.db is not None:
            gradients.dy_sums = address(sums, sums.shape, DOUBLE)
        weights = self._weights, address(affine.dw, self._weight_shape, output=True)
        cpu.run(f"{choice.kernel}_backward", choice.values, choice.plan, gradients, *weights)
        if affine.db is not None:
            affine.db[...] = sums[0]

    def _kept_filters(self, choice: plans.Choice) -> np.ndarray | None:
        """The weights as the kernel lays them out, unless that would be too much to keep."""
        prepared = self.cpu.prepared
        layout = choice.kernel, choice.plan.is_padded
        kept_layout, filters = prepared.get(self, (None, None))
        if kept_layout == layout:
            return filters
        size = getattr(self.cpu.functions, f"{choice.kernel}_filters_size")(choice.plan)
        filters = aligned_zeros((size,), np.float32) if size <= MOST_KEPT else None
        if filters is not None:
            arguments = choice.plan, self._weights, address(filters, (size,))
            self.cpu.run(f"{choice.kernel}_filters", size, *arguments)
        prepared[self] = layout, filters
        return filters


class Pooling(Window):
    def __init__(self, cpu: Cpu, geometry: Geometry) -> None:
        super().__init__(cpu)
        self._geometry = geometry
        self._planners: dict[int, plans.Planner] = {}  # by channels, which only an input tells

    @staticmethod
    def takes(geometry: Geometry) -> bool:
        return geometry.is_plain and math.prod(geometry.kernel) <= MOST_CELLS

    def pixels(self, x: Reader) -> int:
        return len(x.values) * math.prod(self._geometry.output)

    def forward(self, x: Reader, formula: Formula, training: bool, summed: bool = False) -> Written:
        cpu = self.cpu
        choice, input_shape, shape = self._plan(x.values)
        y = cpu.empty(shape)
        sums = np.empty((2, shape[-1])) if summed else None
        winners = _new_winners(cpu, shape) if training else None
        reader = x.for_kernel(input_shape)
        writer = Writer(formula, values=y, sums=sums).for_kernel(shape, cpu.lanes)
        won = address(winners, winners_shape(shape, cpu.lanes), WINNER)
        cpu.run("max_pool_forward", choice.values, choice.plan, reader, won, writer)
        return Written(y, sums, winners)

    def backward(
        self, dy: Reader, x: Reader | None, dx: Writer | None, winners: np.ndarray | None = None
    ) -> None:
        if dx is None:
            return
        cpu = self.cpu
        choice, input_shape, shape = self._plan(dy.values)
        gradients = structures.Gradients()
        gradients.dy = dy.for_kernel(shape)
        gradients.dx = _dx_for_kernel(dx, input_shape, cpu)
        won = address(_required(winners, "winners"), winners_shape(shape, cpu.lanes), WINNER)
        cpu.run("max_pool_backward", choice.values, choice.plan, gradients, won)

    def _plan(self, batch: np.ndarray) -> tuple[plans.Choice, Shape, Shape]:
        """For its images and channels, with the shapes of x and of y."""
        g = self._geometry
        images = len(batch)
        channels = batch.shape[-1]
        if channels not in self._planners:
            self._planners[channels] = plans.Planner(
                self.cpu, plans.max_pool, g, channels, channels
            )
        choice = self._planners[channels].choice(images, training=True)
        return choice, (images, *g.input, channels), (images, *g.output, channels)


def _new_winners(cpu: Cpu, shape: Shape) -> np.ndarray:
    return cpu.empty(winners_shape(shape, cpu.lanes), WINNER)


def _dx_for_kernel(dx: Writer, shape: Shape, cpu: Cpu) -> structures.Writer:
    if dx.pools or dx.values is None:
        raise ValueError("dx must be stored, and cannot be pooled")
    return dx.for_kernel(shape, cpu.lanes)


def _required(value: Given | None, name: str) -> Given:
    if value is None:
        raise ValueError(f"the pass back needs {name}")
    return value
