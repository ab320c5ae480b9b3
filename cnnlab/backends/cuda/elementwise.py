"""Ops on each value, or along the last axis (kernels/elementwise.cu and softmax.cu)."""

from math import prod

from cnnlab.backends.base import Function
from cnnlab.backends.cuda.array import DeviceArray
from cnnlab.backends.cuda.grids import per_four, per_row, per_value
from cnnlab.backends.cuda.memory import MemoryOps


class ElementwiseOps(MemoryOps):
    def activate(self, function: Function, x: DeviceArray, slope: float = 0.0) -> DeviceArray:
        y = self.empty(x.shape)
        self.launch("elementwise.activate", per_four(x.size), function, x, y, slope, x.size)
        return y

    def activate_backward(
        self, function: Function, dy: DeviceArray, kept: DeviceArray, slope: float = 0.0
    ) -> DeviceArray:
        dx, grid = self.empty(dy.shape), per_four(dy.size)
        self.launch("elementwise.activate_backward", grid, function, dy, kept, dx, slope, dy.size)
        return dx

    def softmax(self, x: DeviceArray) -> DeviceArray:
        y, rows = self.empty(x.shape), prod(x.shape[:-1])
        self.launch("softmax.softmax", per_row(rows), x, y, rows, x.shape[-1])
        return y

    def softmax_backward(self, dy: DeviceArray, y: DeviceArray) -> DeviceArray:
        dx, rows = self.empty(y.shape), prod(y.shape[:-1])
        self.launch("softmax.softmax_backward", per_row(rows), dy, y, dx, rows, y.shape[-1])
        return dx

    def scale(self, x: DeviceArray, factor: float) -> DeviceArray:
        y = self.empty(x.shape)
        self.launch("elementwise.scale", per_four(x.size), x, y, factor, x.size)
        return y

    def add(self, a: DeviceArray, b: DeviceArray) -> DeviceArray:
        y = self.empty(a.shape)
        self.launch("elementwise.add", per_four(a.size), a, b, y, a.size)
        return y

    def product(self, x: DeviceArray, group: int) -> DeviceArray:
        y = self.empty((*x.shape[:-1], x.shape[-1] // group))
        self.launch("elementwise.product", per_value(y.size), x, y, group, y.size)
        return y

    def product_backward(self, dy: DeviceArray, x: DeviceArray, group: int) -> DeviceArray:
        dx = self.empty(x.shape)
        self.launch("elementwise.product_backward", per_value(dy.size), dy, x, dx, group, dy.size)
        return dx

    def dropout(self, x: DeviceArray, rate: float, key: int, clock: DeviceArray) -> DeviceArray:
        y, grid = self.empty(x.shape), per_four(x.size)
        threshold, gain, width = int(rate * 2**32), 1 / (1 - rate), prod(x.shape[1:])
        self.launch("elementwise.dropout", grid, x, y, clock, key, threshold, gain, width, x.size)
        return y
