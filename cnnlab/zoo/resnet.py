"""ResNet (He, Zhang, Ren and Sun, 2015) and ResNeXt (Xie and others, 2016).

Each block adds a correction to its input: y = x + f(x). The gradient passes the sum unchanged, so
it reaches the first of a hundred layers as easily as the last.

From 50 layers on, f is a bottleneck. A 1×1 convolution cuts the channels to a quarter, the costly
3×3 works on those few, and another 1×1 restores them. ResNeXt splits that 3×3 into groups, and
spends the work that this saves on more channels.
"""

from functools import partial

from cnnlab.zoo.parts import Part, batchnorm, conv, head, residual, simple

BLOCKS = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
}


def basic(at: str, width: int, stride: int) -> list[Part]:
    first = [conv(f"{at}.conv1", width, 3, stride), batchnorm(f"{at}.bn1"), simple("relu")]
    return [*first, conv(f"{at}.conv2", width, 3), batchnorm(f"{at}.bn2")]


def bottleneck(at: str, inner: int, width: int, stride: int, groups: int) -> list[Part]:
    narrow = [conv(f"{at}.conv1", inner, 1), batchnorm(f"{at}.bn1"), simple("relu")]
    middle = [conv(f"{at}.conv2", inner, 3, stride, groups=groups), batchnorm(f"{at}.bn2")]
    return [*narrow, *middle, simple("relu"), conv(f"{at}.conv3", width, 1), batchnorm(f"{at}.bn3")]


def resnet(depth: int, groups: int, group_width: int, classes: int) -> list[Part]:
    """The first stage's 3×3 convolutions have `groups` × `group_width` channels."""
    layers = [conv("conv1", 64, 7, 2), batchnorm("bn1"), simple("relu")]
    layers.append(simple("maxpool", size=3, stride=2, padding=1))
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
            match = [conv(f"{at}.downsample.0", width, 1, stride), batchnorm(f"{at}.downsample.1")]
            shortcut = [] if (stride, channels) == (1, width) else match
            layers += [residual(stage, index + 1, branch, shortcut=shortcut), simple("relu")]
            channels = width
    return [*layers, simple("global_avgpool"), *head("fc", classes)]


RESNEXTS = ((50, 32, 4), (101, 32, 4), (101, 32, 8), (101, 32, 16), (101, 64, 4))
BUILDERS = {
    **{f"resnet{depth}": partial(resnet, depth, 1, 64) for depth in BLOCKS},
    **{f"wide_resnet{depth}_2": partial(resnet, depth, 1, 128) for depth in (50, 101)},
    **{"resnext{}_{}x{}d".format(*size): partial(resnet, *size) for size in RESNEXTS},
}
