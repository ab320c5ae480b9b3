"""Ops on each value, or along the last axis (kernels/ops/elementwise.cu and softmax.cu)."""

from math import prod
from typing import Literal

from cnnlab.backends.base import Function
from cnnlab.backends.cuda.runtime.array import DeviceArray
from cnnlab.backends.cuda.runtime.grids import Grid, ceil_div, per_row, per_value
from cnnlab.backends.cuda.runtime.memory import MemoryOps


class ElementwiseOps(MemoryOps):
    def activate(self, function: Function, x: DeviceArray, slope: float = 0.0) -> DeviceArray:
        y = self.empty_real(x.shape)
        self.launch("elementwise.activate", self._per_pack(x.size), function, x, y, slope, x.size)
        return y

    def activate_backward(
        self, function: Function, dy: DeviceArray, kept: DeviceArray, slope: float = 0.0
    ) -> DeviceArray:
        dx, grid = self.empty_real(dy.shape), self._per_pack(dy.size)
        self.launch("elementwise.activate_backward", grid, function, dy, kept, dx, slope, dy.size)
        return dx

    def softmax(self, x: DeviceArray) -> DeviceArray:
        y, rows = self.empty_real(x.shape), prod(x.shape[:-1])
        self.launch("softmax.softmax", per_row(rows), x, y, rows, x.shape[-1])
        return y

    def softmax_backward(self, dy: DeviceArray, y: DeviceArray) -> DeviceArray:
        dx, rows = self.empty_real(y.shape), prod(y.shape[:-1])
        self.launch("softmax.softmax_backward", per_row(rows), dy, y, dx, rows, y.shape[-1])
        return dx

    def probabilities(self, function: Literal["softmax", "sigmoid"], z: DeviceArray) -> DeviceArray:
        y, rows = self.empty(z.shape), prod(z.shape[:-1])
        self.launch(f"softmax.{function}_probabilities", per_row(rows), z, y, rows, z.shape[-1])
        return y

    def scale(self, x: DeviceArray, factor: float) -> DeviceArray:
        y = self.empty_real(x.shape)
        self.launch("elementwise.scale", self._per_pack(x.size), x, y, factor, x.size)
        return y

    def add(self, a: DeviceArray, b: DeviceArray) -> DeviceArray:
        y = self.empty_real(a.shape)
        self.launch("elementwise.add", self._per_pack(a.size), a, b, y, a.size)
        return y

    def product(self, x: DeviceArray, group: int) -> DeviceArray:
        y = self.empty_real((*x.shape[:-1], x.shape[-1] // group))
        self.launch("elementwise.product", per_value(y.size), x, y, group, y.size)
        return y

    def product_backward(self, dy: DeviceArray, x: DeviceArray, group: int) -> DeviceArray:
        dx = self.empty_real(x.shape)
        self.launch("elementwise.product_backward", per_value(x.size), dy, x, dx, group, x.size)
        return dx

    def dropout(self, x: DeviceArray, rate: float, key: int, clock: DeviceArray) -> DeviceArray:
        y, grid = self.empty_real(x.shape), self._per_pack(x.size)
        threshold, gain, width = int(rate * 2**32), 1 / (1 - rate), prod(x.shape[1:])
        self.launch("elementwise.dropout", grid, x, y, clock, key, threshold, gain, width, x.size)
        return y

    def _per_pack(self, count: int) -> Grid:
        """A thread for each 16 bytes (packs.cuh)."""
        return per_value(ceil_div(count, self.pack))
