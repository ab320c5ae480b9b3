"""VGG (Simonyan and Zisserman, 2014): nothing but 3×3 convolutions, and many of them.

Two 3×3 layers see as far as one 5×5 with fewer weights, 18 against 25, and have one more ReLU
between them. After each pool the map has half the side and twice the channels, so every stage costs
about the same. Most of the weights are in the first dense layer, which later families do without.
"""

from functools import partial

from cnnlab.layers import (
    BatchNorm,
    Dense,
    Flatten,
    Layer,
    MaxPool,
    ReLU,
)
from cnnlab.zoo.parts import block, conv, head

WIDTHS = (64, 128, 256, 512, 512)
CONVOLUTIONS = {11: (1, 1, 2, 2, 2), 13: (2, 2, 2, 2, 2), 16: (2, 2, 3, 3, 3), 19: (2, 2, 4, 4, 4)}


def vgg(depth: int, normalized: bool, classes: int) -> list[Layer]:
    layers: list[Layer] = []
    number = 0  # timm numbers every layer of the features, with weights or without
    for stage, (width, count) in enumerate(zip(WIDTHS, CONVOLUTIONS[depth], strict=True)):
        for index in range(1, count + 1):
            norm = [BatchNorm(name=f"features.{number + 1}")] if normalized else []
            unit = [conv(f"features.{number}", width, 3, bias=True), *norm, ReLU()]
            layers += [block(stage, index, unit)] if stage else unit
            number += len(unit)
        layers.append(MaxPool(2))
        number += 1
    hidden = [Dense(4096, name="pre_logits.fc1"), ReLU()]
    hidden += [Dense(4096, name="pre_logits.fc2"), ReLU()]
    return [*layers, Flatten(), block(5, 1, hidden), *head("head.fc", classes)]


BUILDERS = {
    f"vgg{depth}{suffix}": partial(vgg, depth, normalized)
    for depth in CONVOLUTIONS
    for suffix, normalized in (("", False), ("_bn", True))
}
