"""MobileNetV2 (Sandler and others, 2018) and MobileNetV3 (Howard and others, 2019), for phones.

V2 is a plain stack of inverted residual blocks: see inverted.py. V3's sizes were found by a search
that timed each candidate on a phone. It adds gates, and hardswish where the maps are small. Its
last wide layer stands after the pool, where it works on one pixel and not on 49.

A number in the name, such as the 100 of mobilenetv2_100, is the width as a percentage.
"""

import math
from functools import partial

from cnnlab.zoo.inverted import Block, body, excitation, repeated, rounded, stem
from cnnlab.zoo.parts import Part, batchnorm, block, conv, dense, head, simple

# expansion, channels, blocks, stride
V2 = [
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
]


def v2(width: float, depth: float, classes: int) -> list[Part]:
    """A deeper one keeps the stem, the single blocks and the end as they are."""
    groups = []
    for expansion, channels, count, stride in V2:
        first = Block(3, expansion, rounded(channels * width), stride, "cnnlab.relu6")
        groups.append(repeated(first, math.ceil(count * depth) if count > 1 else 1))
    ends = width if depth == 1 else 1
    start = rounded(32 * ends)
    last = rounded(1280 * max(ends, 1))
    end = block(5, 1, [conv("conv_head", last, 1), batchnorm("bn2"), simple("cnnlab.relu6")])
    layers = [*stem(start, "cnnlab.relu6"), *body(start, groups), end]
    return [*layers, simple("global_avgpool"), *head("classifier", classes)]


def gate(at: str, channels: int, wide: int) -> Part:
    return excitation(at, rounded(wide / 4), wide, "relu", "cnnlab.hardsigmoid")


RE = "relu"
HS = "cnnlab.hardswish"
SMALL = [
    [Block(3, 1, 16, 2, RE, gate)],
    [Block(3, 4.5, 24, 2, RE), Block(3, 3.67, 24, 1, RE)],
    [Block(5, 4, 40, 2, HS, gate), *repeated(Block(5, 6, 40, 1, HS, gate), 2)],
    repeated(Block(5, 3, 48, 1, HS, gate), 2),
    repeated(Block(5, 6, 96, 2, HS, gate), 3),
]
LARGE = [
    [Block(3, 1, 16, 1, RE)],
    [Block(3, 4, 24, 2, RE), Block(3, 3, 24, 1, RE)],
    repeated(Block(5, 3, 40, 2, RE, gate), 3),
    [Block(3, 6, 80, 2, HS), Block(3, 2.5, 80, 1, HS), *repeated(Block(3, 2.3, 80, 1, HS), 2)],
    repeated(Block(3, 6, 112, 1, HS, gate), 2),
    repeated(Block(5, 6, 160, 2, HS, gate), 3),
]


def v3(table: list[list[Block]], hidden: int, width: float, classes: int) -> list[Part]:
    groups = [[b._replace(channels=rounded(b.channels * width)) for b in group] for group in table]
    at = f"blocks.{len(table)}.0"
    last = rounded(6 * table[-1][-1].channels * width)
    end = [conv(f"{at}.conv", last, 1), batchnorm(f"{at}.bn1"), simple(HS)]
    end += [simple("global_avgpool"), dense("conv_head", hidden), simple(HS)]
    return [*stem(16, HS), *body(16, groups), block(5, 1, end), *head("classifier", classes)]


BUILDERS = {
    **{f"mobilenetv2_{n:03}": partial(v2, n / 100, 1) for n in (35, 50, 75, 100, 140)},
    "mobilenetv2_110d": partial(v2, 1.1, 1.2),
    "mobilenetv2_120d": partial(v2, 1.2, 1.4),
    **{f"mobilenetv3_small_{n:03}": partial(v3, SMALL, 1024, n / 100) for n in (50, 75, 100)},
    **{f"mobilenetv3_large_{n:03}": partial(v3, LARGE, 1280, n / 100) for n in (75, 100)},
}
