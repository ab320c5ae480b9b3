"""Calls the kernels that slide a window: convolutions, dense layers and the max pool."""

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from cnnlab.backends.block import Affine
from cnnlab.backends.cpu import plans, structures
from cnnlab.backends.cpu.cpu import Cpu
from cnnlab.backends.cpu.memory import aligned_zeros
from cnnlab.backends.cpu.pointwise import DOUBLE, WINNER, Reader, Writer, winners_shape
from cnnlab.backends.cpu.structures import address
from cnnlab.backends.geometry import Geometry
from cnnlab.backends.types import Shape

ONE_CELL = Geometry((1, 1), (1, 1), (1, 1), (0, 0), (1, 1))
"""A dense layer is the convolution of a map with one pixel."""

MOST_CELLS = 1 << 16  # of a pool's window, whose winners are numbered in 16 bits

# For a few images, laying out the filters takes longer than the convolution. So inference keeps
# them, if they are not too large.
FEW_IMAGES = 64
MOST_KEPT = 1 << 24  # values, for one layer


class Window(ABC):
    """One layer's kernel, for any number of images."""

    def __init__(self, cpu: Cpu, geometry: Geometry, channels: int, filters: int) -> None:
        if min(*geometry.input, *geometry.output, *geometry.stride, *geometry.reach) < 1:
            raise ValueError(f"no kernel takes {geometry}")
        self.cpu = cpu
        self.geometry = geometry
        self.channels = channels
        self.filters = filters
        self.input_shape: Shape = (*geometry.input, channels)
        self.output_shape: Shape = (*geometry.output, filters)
        self._last: tuple[Any, Any] = None, None  # a case and its choice, which the next may share

    @abstractmethod
    def forward(self, x: Reader, y: Writer, training: bool) -> np.ndarray | None:
        """It returns what `backward` needs, if anything."""

    @abstractmethod
    def backward(self, dy: Reader, x: Reader, dx: Writer | None, saved: np.ndarray | None) -> None:
        """Writes the gradients of its parameters, and dx if that is given."""

    @abstractmethod
    def choose(self, problem: plans.Problem) -> plans.Choice: ...

    def choice(self, images: int, training: bool, pools: bool = False) -> plans.Choice:
        case = images, training, pools
        last_case, choice = self._last
        if case != last_case:
            if images < 1:
                raise ValueError("a kernel needs at least one image")
            sizes = images, self.channels, self.filters
            machine = self.cpu.lanes, self.cpu.threads
            choice = self.choose(plans.Problem(self.geometry, *sizes, training, pools, *machine))
            self._last = case, choice
        return choice

    def for_forward(self, x: Reader, y: Writer) -> tuple[structures.Reader, structures.Writer]:
        if x.winners is not None or y.values is None:
            raise ValueError("the pass forward reads no winners, and must store its output")
        images = len(x.values)
        reader = x.for_kernel((images, *self.input_shape), self.cpu.lanes)
        return reader, y.for_kernel((images, *self.output_shape), self.cpu.lanes)

    def for_backward(self, dy: Reader, x: Reader | None, dx: Writer | None) -> structures.Gradients:
        if (x and x.winners is not None) or (dx and dx.pools):
            raise ValueError("in the pass back, only dy can come from a pool")
        images = len(dy.values)
        gradients = structures.Gradients()
        gradients.dy = dy.for_kernel((images, *self.output_shape), self.cpu.lanes)
        if x:
            gradients.x = x.for_kernel((images, *self.input_shape), self.cpu.lanes)
        if dx:
            gradients.dx = dx.for_kernel((images, *self.input_shape), self.cpu.lanes)
        return gradients


class Convolution(Window):
    """Its bias is left to the writer, but `backward` gives the bias its gradient."""

    def __init__(self, cpu: Cpu, affine: Affine) -> None:
        g = affine.geometry or ONE_CELL
        w = affine.w
        super().__init__(cpu, g, w.shape[-1] * g.groups, len(w))
        if len(w) % g.groups:
            raise ValueError(f"{len(w)} filters do not divide into {g.groups} groups")
        self.affine = affine
        self.weight_shape: Shape = (len(w), *g.kernel, w.shape[-1])
        if affine.geometry is None:
            self.input_shape = (self.channels,)
            self.output_shape = (self.filters,)
            self.weight_shape = (self.filters, self.channels)
        self._weights = address(w, self.weight_shape)

    def forward(self, x: Reader, y: Writer, training: bool) -> None:
        images = len(x.values)
        choice = self.choice(images, training, y.pools)
        filters = None if training or images > FEW_IMAGES else self._kept_filters(choice)
        reader, writer = self.for_forward(x, y)
        laid_out = None if filters is None else address(filters, filters.shape)
        arguments = choice.plan, reader, self._weights, laid_out, writer
        self.cpu.run(f"{choice.kernel}_forward", choice.values, *arguments)

    def backward(self, dy: Reader, x: Reader | None, dx: Writer | None, saved: None = None) -> None:
        affine = self.affine
        if affine.dw is not None and x is None:
            raise ValueError("the weights' gradient needs x")
        images = len(dy.values)
        choice = self.choice(images, training=True)
        gradients = self.for_backward(dy, None if affine.dw is None else x, dx)
        sums = np.empty((2, self.filters))
        if affine.db is not None:
            gradients.dy_sums = address(sums, sums.shape, DOUBLE)
        dw = address(affine.dw, self.weight_shape, output=True)
        arguments = choice.plan, gradients, self._weights, dw
        self.cpu.run(f"{choice.kernel}_backward", choice.values, *arguments)
        if affine.db is not None:
            affine.db[...] = sums[0]

    def choose(self, problem: plans.Problem) -> plans.Choice:
        return plans.convolution(problem)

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
    def __init__(self, cpu: Cpu, geometry: Geometry, channels: int) -> None:
        super().__init__(cpu, geometry, channels, channels)

    @staticmethod
    def takes(geometry: Geometry) -> bool:
        return geometry.is_plain and math.prod(geometry.kernel) <= MOST_CELLS

    def forward(self, x: Reader, y: Writer, training: bool) -> np.ndarray | None:
        images = len(x.values)
        choice = self.choice(images, training, y.pools)
        shape = self._winners_shape(images)
        winners = self.cpu.empty(shape, WINNER) if training else None
        reader, writer = self.for_forward(x, y)
        arguments = choice.plan, reader, address(winners, shape, WINNER), writer
        self.cpu.run("max_pool_forward", choice.values, *arguments)
        return winners

    def backward(
        self, dy: Reader, x: Reader | None, dx: Writer | None, saved: np.ndarray | None
    ) -> None:
        if dx is None:
            return
        if saved is None or dx.values is None:
            raise ValueError("a pool's pass back needs its winners, and a place for dx")
        images = len(dy.values)
        choice = self.choice(images, training=True)
        winners = address(saved, self._winners_shape(images), WINNER)
        gradients = self.for_backward(dy, None, dx)
        self.cpu.run("max_pool_backward", choice.values, choice.plan, gradients, winners)

    def choose(self, problem: plans.Problem) -> plans.Choice:
        return plans.max_pool(problem)

    def _winners_shape(self, images: int) -> Shape:
        return winners_shape((images, *self.output_shape), self.cpu.lanes)
