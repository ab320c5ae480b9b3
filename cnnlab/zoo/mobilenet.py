"""MobileNets and EfficientNets: networks for phones, made of inverted residual blocks.

A full 3×3 convolution mixes places and channels at once. A depthwise one mixes only places, and a
1×1 only channels, and together they take about a ninth of the work. The block widens its input with
a 1×1, filters that depthwise, and narrows it again. So it is a bottleneck turned inside out. No
activation follows the narrow end, where a ReLU would destroy too much of the little that is there.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from cnnlab.layers import (
    BatchNorm,
    Dense,
    Gate,
    GlobalAvgPool,
    HardSigmoid,
    HardSwish,
    Layer,
    ReLU,
    ReLU6,
    Sigmoid,
    SiLU,
)
from cnnlab.zoo.parts import block, conv, conv_norm, head, residual

Activation = Callable[[], Layer]
MakeGate = Callable[[str, int, int], Layer]
"""(where in timm, the block's input channels, its wide channels) → a gate"""


class Block(NamedTuple):
    kernel: int
    expansion: float  # of the channels. 1 leaves out the widening convolution.
    channels: int  # of its output
    stride: int
    activation: Activation
    gate: MakeGate | None = None


def rounded(channels: float) -> int:
    """To a multiple of 8, which suits the hardware, but never down by more than a tenth."""
    nearest = max(int(channels + 4) // 8 * 8, 8)
    return nearest + 8 if nearest < 0.9 * channels else nearest


def excitation(at: str, narrow: int, wide: int, activation: Activation, end: Activation) -> Layer:
    """Squeeze-and-excitation: each channel's mean decides, with all the others, its factor."""
    squeeze = [GlobalAvgPool(), Dense(narrow, name=f"{at}.conv_reduce"), activation()]
    return Gate([*squeeze, Dense(wide, name=f"{at}.conv_expand"), end()])


def stem(channels: int, activation: Activation) -> list[Layer]:
    return [*conv_norm("conv_stem", "bn1", channels, 3, 2), activation()]


def body(channels: int, groups: Sequence[Sequence[Block]]) -> list[Layer]:
    """`groups` are the blocks as timm numbers them. A stage here ends before each stride."""
    layers = []
    halvings = 0
    counts = Counter[int]()
    for number, group in enumerate(groups):
        for index, one in enumerate(group):
            halvings += one.stride == 2
            stage = max(halvings, 1)
            counts[stage] += 1
            keeps_shape = (one.stride, one.channels) == (1, channels)
            branch = _branch(f"blocks.{number}.{index}", channels, one)
            layers.append((residual if keeps_shape else block)(stage, counts[stage], branch))
            channels = one.channels
    return layers


def _branch(at: str, channels: int, one: Block) -> list[Layer]:
    widens = one.expansion != 1
    wide = rounded(channels * one.expansion) if widens else channels
    norms = (BatchNorm(name=f"{at}.bn{number}") for number in (1, 2, 3))
    layers = [conv(f"{at}.conv_pw", wide, 1), next(norms), one.activation()] if widens else []
    depthwise = conv(f"{at}.conv_dw", wide, one.kernel, one.stride, groups="depthwise")
    layers += [depthwise, next(norms), one.activation()]
    if one.gate:
        layers.append(one.gate(f"{at}.se", channels, wide))
    narrow = conv(f"{at}.conv_pwl" if widens else f"{at}.conv_pw", one.channels, 1)
    return [*layers, narrow, next(norms)]


def network(start: int, groups: list[list[Block]], end: int, classes: int) -> list[Layer]:
    """The blocks, between convolutions with `start` and `end` filters and the same activation."""
    activation = groups[0][0].activation
    last = block(5, 1, [*conv_norm("conv_head", "bn2", end, 1), activation()])
    layers = [*stem(start, activation), *body(start, groups), last]
    return [*layers, GlobalAvgPool(), *head("classifier", classes)]


def repeated(first: Block, count: int) -> list[Block]:
    """Only the first of them has a stride."""
    return [first] + [first._replace(stride=1)] * (count - 1)


# ---- MobileNetV2 (Sandler and others, 2018) and MobileNetV3 (Howard and others, 2019) ----
#
# V2 is a plain stack of these blocks. V3's sizes were found by a search that timed each candidate
# on a phone. It adds gates, and hardswish where the maps are small. Its last wide layer stands
# after the pool, where it works on one pixel and not on 49.
#
# A number in the name, such as the 100 of mobilenetv2_100, is the width as a percentage.


V2 = [  # expansion, channels, blocks, stride
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
]


def v2(width: float, depth: float, classes: int) -> list[Layer]:
    """A deeper one keeps the stem, the single blocks and the end as they are."""
    groups = []
    for expansion, channels, count, stride in V2:
        first = Block(3, expansion, rounded(channels * width), stride, ReLU6)
        groups.append(repeated(first, math.ceil(count * depth) if count > 1 else 1))
    ends = width if depth == 1 else 1
    return network(rounded(32 * ends), groups, rounded(1280 * max(ends, 1)), classes)


def v3_gate(at: str, channels: int, wide: int) -> Layer:
    return excitation(at, rounded(wide / 4), wide, ReLU, HardSigmoid)


RE = ReLU
HS = HardSwish
SMALL = [
    [Block(3, 1, 16, 2, RE, v3_gate)],
    [Block(3, 4.5, 24, 2, RE), Block(3, 3.67, 24, 1, RE)],
    [Block(5, 4, 40, 2, HS, v3_gate), *repeated(Block(5, 6, 40, 1, HS, v3_gate), 2)],
    repeated(Block(5, 3, 48, 1, HS, v3_gate), 2),
    repeated(Block(5, 6, 96, 2, HS, v3_gate), 3),
]
LARGE = [
    [Block(3, 1, 16, 1, RE)],
    [Block(3, 4, 24, 2, RE), Block(3, 3, 24, 1, RE)],
    repeated(Block(5, 3, 40, 2, RE, v3_gate), 3),
    [Block(3, 6, 80, 2, HS), Block(3, 2.5, 80, 1, HS), *repeated(Block(3, 2.3, 80, 1, HS), 2)],
    repeated(Block(3, 6, 112, 1, HS, v3_gate), 2),
    repeated(Block(5, 6, 160, 2, HS, v3_gate), 3),
]


def v3(table: list[list[Block]], hidden: int, width: float, classes: int) -> list[Layer]:
    groups = [[b._replace(channels=rounded(b.channels * width)) for b in group] for group in table]
    at = f"blocks.{len(table)}.0"
    last = rounded(6 * table[-1][-1].channels * width)
    end = [*conv_norm(f"{at}.conv", f"{at}.bn1", last, 1), HS()]
    end += [GlobalAvgPool(), Dense(hidden, name="conv_head"), HS()]
    return [*stem(16, HS), *body(16, groups), block(5, 1, end), *head("classifier", classes)]


BUILDERS = {
    **{f"mobilenetv2_{n:03}": partial(v2, n / 100, 1) for n in (35, 50, 75, 100, 140)},
    "mobilenetv2_110d": partial(v2, 1.1, 1.2),
    "mobilenetv2_120d": partial(v2, 1.2, 1.4),
    **{f"mobilenetv3_small_{n:03}": partial(v3, SMALL, 1024, n / 100) for n in (50, 75, 100)},
    **{f"mobilenetv3_large_{n:03}": partial(v3, LARGE, 1280, n / 100) for n in (75, 100)},
}


# ---- EfficientNet (Tan and Le, 2019): grow the width, the depth and the image together ----
#
# B0 is a stack of these blocks, each with a gate, and with SiLU as its activation. Making such a
# network only wider, only deeper or only finer soon stops helping. So B1 to B4 scale all three at
# once, by factors that a small search found.


B0 = [  # kernel, expansion, channels, stride, blocks
    (3, 1, 16, 1, 1),
    (3, 6, 24, 2, 2),
    (5, 6, 40, 2, 2),
    (3, 6, 80, 2, 3),
    (5, 6, 112, 1, 3),
    (5, 6, 192, 2, 4),
    (3, 6, 320, 1, 1),
]
# width, depth, and the image's side in timm
SCALES = [(1.0, 1.0, 224), (1.0, 1.1, 240), (1.1, 1.2, 256), (1.2, 1.4, 288), (1.4, 1.8, 320)]


def b0_gate(at: str, channels: int, wide: int) -> Layer:
    return excitation(at, channels // 4, wide, SiLU, Sigmoid)


def efficientnet(width: float, depth: float, classes: int) -> list[Layer]:
    groups = []
    for kernel, expansion, channels, stride, count in B0:
        first = Block(kernel, expansion, rounded(channels * width), stride, SiLU, b0_gate)
        groups.append(repeated(first, math.ceil(count * depth)))
    return network(rounded(32 * width), groups, rounded(1280 * width), classes)


EFFICIENTNETS = {
    f"efficientnet_b{n}": partial(efficientnet, w, d) for n, (w, d, _) in enumerate(SCALES)
}
SIDES = {name: side for name, (*_, side) in zip(EFFICIENTNETS, SCALES, strict=True)}
