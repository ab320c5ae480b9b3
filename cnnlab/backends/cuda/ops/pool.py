"""Max and average pooling (kernels/ops/pool.cu)."""

import numpy as np

from cnnlab.backends.cuda.conv.window import Window
from cnnlab.backends.cuda.runtime.array import DeviceArray
from cnnlab.backends.cuda.runtime.grids import per_value
from cnnlab.backends.cuda.runtime.memory import MemoryOps
from cnnlab.backends.geometry import Geometry


class PoolOps(MemoryOps):
    def max_pool(self, x: DeviceArray, geometry: Geometry) -> tuple[DeviceArray, DeviceArray]:
        g = pool_window(x, geometry)
        y, winners = self.empty_real(g.y_shape), self.empty(g.y_shape, np.int32)
        self.launch("pool.max_pool", per_value(y.size), x, y, winners, g)
        return y, winners

    def max_pool_backward(
        self, dy: DeviceArray, winners: DeviceArray, geometry: Geometry
    ) -> DeviceArray:
        g = pool_window(dy, geometry)
        dx = self.empty_real(g.x_shape)
        self.launch("pool.max_pool_backward", per_value(dx.size), dy, winners, dx, g)
        return dx

    def avg_pool(self, x: DeviceArray, geometry: Geometry) -> DeviceArray:
        g = pool_window(x, geometry)
        y = self.empty_real(g.y_shape)
        self.launch("pool.avg_pool", per_value(y.size), x, y, g)
        return y

    def avg_pool_backward(self, dy: DeviceArray, geometry: Geometry) -> DeviceArray:
        g = pool_window(dy, geometry)
        dx = self.empty_real(g.x_shape)
        self.launch("pool.avg_pool_backward", per_value(dx.size), dy, dx, g)
        return dx


def pool_window(images: DeviceArray, geometry: Geometry) -> Window:
    channels = images.shape[-1]
    return Window.of(geometry, len(images), channels, channels)
