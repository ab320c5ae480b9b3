"""DenseNet (Huang, Liu, van der Maaten and Weinberger, 2016): keep every feature.

Where a residual block adds its result to its input, a dense block appends it. Each layer thus sees
all that came before, and needs to make only a few new channels, the `growth`. Between stages, a
transition halves the channels and the map's side.

Batch norm comes before each convolution, so each block scales the shared channels its own way.
"""

from functools import partial

from cnnlab.layers import AvgPool, BatchNorm, Concat, GlobalAvgPool, Layer, MaxPool, ReLU
from cnnlab.zoo.parts import block, conv, conv_norm, head

SIZES = {  # the growth, and each stage's blocks
    121: (32, (6, 12, 24, 16)),
    161: (48, (6, 12, 36, 24)),
    169: (32, (6, 12, 32, 32)),
    201: (32, (6, 12, 48, 32)),
}


def unit(at: str, number: int | str, filters: int, kernel: int) -> list[Layer]:
    convolution = conv(f"{at}.conv{number}", filters, kernel)
    return [BatchNorm(name=f"{at}.norm{number}"), ReLU(), convolution]


def densenet(depth: int, classes: int) -> list[Layer]:
    growth, counts = SIZES[depth]
    channels = 2 * growth
    layers = [*conv_norm("features.conv0", "features.norm0", channels, 7, 2), ReLU()]
    layers.append(MaxPool(3, stride=2, padding=1))
    for stage, count in enumerate(counts, start=1):
        first = 1
        if stage > 1:
            channels //= 2
            transition = unit(f"features.transition{stage - 1}", "", channels, 1)
            layers.append(block(stage, 1, [*transition, AvgPool(2)]))
            first = 2
        for index in range(count):
            at = f"features.denseblock{stage}.denselayer{index + 1}"
            new = [*unit(at, 1, 4 * growth, 1), *unit(at, 2, growth, 3)]
            layers.append(Concat([[], new], name=f"block{stage}_{first + index}"))
            channels += growth
    layers.append(block(5, 1, [BatchNorm(name="features.norm5"), ReLU()]))
    return [*layers, GlobalAvgPool(), *head("classifier", classes)]


BUILDERS = {f"densenet{depth}": partial(densenet, depth) for depth in SIZES}
