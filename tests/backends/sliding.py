"""Cases for the ops that slide a window, and PyTorch's view of them."""

from typing import NamedTuple

import numpy as np

from cnnlab.backends.geometry import Geometry


class Case(NamedTuple):
    count: int
    input: tuple[int, int]
    channels: int
    kernel: tuple[int, int]
    stride: tuple[int, int] = (1, 1)
    padding: tuple[int, int] | str = "valid"
    filters: int | None = None  # None for pooling
    dilation: tuple[int, int] = (1, 1)
    groups: int = 1

    @property
    def geometry(self):
        window = self.kernel, self.stride, self.padding, self.dilation
        return Geometry.of(self.input, *window, self.groups)

    @property
    def x_shape(self):
        return (self.count, *self.input, self.channels)

    @property
    def w_shape(self):
        return (self.filters, *self.kernel, self.channels // self.groups)

    @property
    def y_shape(self):
        return (self.count, *self.geometry.output, self.filters or self.channels)

    def reach(self, axis):
        return (self.kernel[axis] - 1) * self.dilation[axis] + 1

    def margins(self, axis):
        """The padding (before, after), worked out apart from Geometry so as to check it too."""
        size, kernel, stride = self.input[axis], self.reach(axis), self.stride[axis]
        if self.padding == "same":
            last_start = (size - 1) // stride * stride
            total = max(last_start + kernel - size, 0)
            return total // 2, total - total // 2
        each = {"valid": 0, "full": kernel - 1}.get(self.padding, self.padding[axis])
        return each, each

    def to_torch(self, torch, x, fill=0.0):
        """x (N, H, W, C) as PyTorch's (N, C, H, W), padded."""
        margins = (*self.margins(1), *self.margins(0))
        return torch.nn.functional.pad(x.permute(0, 3, 1, 2), margins, value=fill)


def from_torch(y):
    return y.permute(0, 2, 3, 1)


def random_case(seed, pooling):
    """A case that fits. For pooling, every window holds a cell of the input."""
    rng = np.random.default_rng(seed)

    def number(low, high):
        return int(rng.integers(low, high + 1))

    while True:
        kernel = number(1, 5), number(1, 5)
        numeric = tuple(number(0, side - 1 if pooling else side + 1) for side in kernel)
        case = Case(
            count=number(1, 4),
            input=(number(1, 13), number(1, 13)),
            channels=number(1, 19),
            kernel=kernel,
            stride=(1, 1) if seed % 3 == 0 else (number(1, 4), number(1, 4)),
            padding=["valid", "same", "full", numeric][seed % 4],
            filters=None if pooling else number(1, 19),
        )
        if min(case.geometry.output) >= 1:
            return case


def random_grouped_case(seed):
    """A convolution with groups, a dilation or both. Every third is depthwise."""
    rng = np.random.default_rng(seed)
    while True:
        groups, depth, filters, *dilation = rng.integers(1, [7, 6, 6, 4, 4]).tolist()
        if seed % 3 == 0:
            groups, depth, filters = 3 * groups, 1, 1 + seed % 2
        case = random_case(4 * rng.integers(1000) + seed % 4, pooling=False)._replace(
            channels=groups * depth,
            filters=groups * filters,
            dilation=tuple(dilation) if seed % 5 < 3 else (1, 1),
            groups=groups,
        )
        if min(case.geometry.output) >= 1 and not case.geometry.is_plain:
            return case
