"""DenseNet (Huang, Liu, van der Maaten and Weinberger, 2016): keep every feature.

Where a residual block adds its result to its input, a dense block appends it. Each layer thus sees
all that came before, and needs to make only a few new channels, the `growth`. Between stages, a
transition halves the channels and the map's side.

Batch norm comes before each convolution, so each block scales the shared channels its own way.
"""

from functools import partial

from cnnlab.zoo.parts import Part, batchnorm, block, conv, head, simple

SIZES = {  # the growth, and each stage's blocks
    121: (32, (6, 12, 24, 16)),
    161: (48, (6, 12, 36, 24)),
    169: (32, (6, 12, 32, 32)),
    201: (32, (6, 12, 48, 32)),
}


def unit(at: str, number: int | str, filters: int, kernel: int) -> list[Part]:
    convolution = conv(f"{at}.conv{number}", filters, kernel)
    return [batchnorm(f"{at}.norm{number}"), simple("relu"), convolution]


def densenet(depth: int, classes: int) -> list[Part]:
    growth, counts = SIZES[depth]
    channels = 2 * growth
    layers = [conv("features.conv0", channels, 7, 2), batchnorm("features.norm0"), simple("relu")]
    layers.append(simple("maxpool", size=3, stride=2, padding=1))
    for stage, count in enumerate(counts, start=1):
        first = 1
        if stage > 1:
            channels //= 2
            transition = unit(f"features.transition{stage - 1}", "", channels, 1)
            layers.append(block(stage, 1, [*transition, simple("avgpool", size=2)]))
            first = 2
        for index in range(count):
            at = f"features.denseblock{stage}.denselayer{index + 1}"
            new = [*unit(at, 1, 4 * growth, 1), *unit(at, 2, growth, 3)]
            name = f"block{stage}_{first + index}"
            layers.append(simple("concat", name=name, branches=[[], new]))
            channels += growth
    layers.append(block(5, 1, [batchnorm("features.norm5"), simple("relu")]))
    return [*layers, simple("global_avgpool"), *head("classifier", classes)]


BUILDERS = {f"densenet{depth}": partial(densenet, depth) for depth in SIZES}
