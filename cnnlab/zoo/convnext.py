"""ConvNeXt (Liu and others, 2022): a ResNet rebuilt with the habits of a transformer.

The stem cuts the image into patches of 4×4. In each block, one large depthwise filter mixes places,
as attention does in a transformer. Then the same small network of two layers works on every pixel.
A block has just one norm and one activation. Its last factors start near 0, so the whole network
starts as little more than its stem, and deepens as it learns.
"""

from functools import partial

from cnnlab.layers import (
    GELU,
    ChannelScale,
    Conv,
    GlobalAvgPool,
    Layer,
    LayerNorm,
)
from cnnlab.zoo.parts import block, conv, head, residual

SIZES = {  # the first stage's channels, which each later one doubles, and each stage's blocks
    "atto": (40, (2, 2, 6, 2)),
    "femto": (48, (2, 2, 6, 2)),
    "pico": (64, (2, 2, 6, 2)),
    "nano": (80, (2, 2, 8, 2)),
    "tiny": (96, (3, 3, 9, 3)),
    "small": (96, (3, 3, 27, 3)),
    "base": (128, (3, 3, 27, 3)),
}


def layernorm(name: str) -> Layer:
    return LayerNorm(1e-6, name=name)


def patches(name: str, filters: int, side: int) -> Layer:
    return Conv(filters, side, side, padding=0, name=name)


def branch(at: str, width: int) -> list[Layer]:
    return [
        conv(f"{at}.conv_dw", width, 7, groups="depthwise", bias=True),
        layernorm(f"{at}.norm"),
        conv(f"{at}.mlp.fc1", 4 * width, 1, bias=True),
        GELU(exact=True),
        conv(f"{at}.mlp.fc2", width, 1, bias=True),
        ChannelScale(1e-6, name=f"{at}.gamma"),
    ]


def convnext(size: str, classes: int) -> list[Layer]:
    width, counts = SIZES[size]
    layers = [patches("stem.0", width, 4), layernorm("stem.1")]
    for stage, count in enumerate(counts, start=1):
        at = f"stages.{stage - 1}"
        first = 1
        if stage > 1:
            width = 2 * width
            first = 2
            halve = [layernorm(f"{at}.downsample.0"), patches(f"{at}.downsample.1", width, 2)]
            layers.append(block(stage, 1, halve))
        for index in range(count):
            layers.append(residual(stage, first + index, branch(f"{at}.blocks.{index}", width)))
    layers += [GlobalAvgPool(), block(5, 1, [layernorm("head.norm")])]
    return [*layers, *head("head.fc", classes)]


BUILDERS = {f"convnext_{size}": partial(convnext, size) for size in SIZES}
