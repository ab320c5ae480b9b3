"""ResNet (He, Zhang, Ren and Sun, 2015) and ResNeXt (Xie and others, 2016).

Each block adds a correction to its input: y = x + f(x). The gradient passes the sum unchanged, so
it reaches the first of a hundred layers as easily as the last.

From 50 layers on, f is a bottleneck. A 1×1 convolution cuts the channels to a quarter, the costly
3×3 works on those few, and another 1×1 restores them. ResNeXt splits that 3×3 into groups, and
spends the work that this saves on more channels.
"""

from functools import partial

from cnnlab.layers import (
    GlobalAvgPool,
    Layer,
    MaxPool,
    ReLU,
)
from cnnlab.zoo.parts import conv_norm, head, residual

BLOCKS = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
}


def unit(at: str, number: int, *sizes: int, groups: int = 1) -> list[Layer]:
    return conv_norm(f"{at}.conv{number}", f"{at}.bn{number}", *sizes, groups=groups)


def basic(at: str, width: int, stride: int) -> list[Layer]:
    return [*unit(at, 1, width, 3, stride), ReLU(), *unit(at, 2, width, 3)]


def bottleneck(at: str, inner: int, width: int, stride: int, groups: int) -> list[Layer]:
    middle = unit(at, 2, inner, 3, stride, groups=groups)
    return [*unit(at, 1, inner, 1), ReLU(), *middle, ReLU(), *unit(at, 3, width, 1)]


def resnet(depth: int, groups: int, group_width: int, classes: int) -> list[Layer]:
    """The first stage's 3×3 convolutions have `groups` × `group_width` channels."""
    layers = [*conv_norm("conv1", "bn1", 64, 7, 2), ReLU(), MaxPool(3, stride=2, padding=1)]
    channels = 64
    for stage, count in enumerate(BLOCKS[depth], start=1):
        inner = groups * group_width * 2 ** (stage - 1)
        width = (64 if depth < 50 else 256) * 2 ** (stage - 1)
        for index in range(count):
            at = f"layer{stage}.{index}"
            stride = 2 if stage > 1 and index == 0 else 1
            if depth < 50:
                branch = basic(at, width, stride)
            else:
                branch = bottleneck(at, inner, width, stride, groups)
            # Where a block changes the shape, a 1×1 convolution brings x to that shape too.
            match = conv_norm(f"{at}.downsample.0", f"{at}.downsample.1", width, 1, stride)
            shortcut = [] if (stride, channels) == (1, width) else match
            layers += [residual(stage, index + 1, branch, shortcut=shortcut), ReLU()]
            channels = width
    return [*layers, GlobalAvgPool(), *head("fc", classes)]


RESNEXTS = ((50, 32, 4), (101, 32, 4), (101, 32, 8), (101, 32, 16), (101, 64, 4))
BUILDERS = {
    **{f"resnet{depth}": partial(resnet, depth, 1, 64) for depth in BLOCKS},
    **{f"wide_resnet{depth}_2": partial(resnet, depth, 1, 128) for depth in (50, 101)},
    **{"resnext{}_{}x{}d".format(*size): partial(resnet, *size) for size in RESNEXTS},
}
