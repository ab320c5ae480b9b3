"""EfficientNet (Tan and Le, 2019): grow the width, the depth and the image together.

B0 is a stack of inverted residual blocks (see inverted.py), each with a gate, and with SiLU as its
activation. Making such a network only wider, only deeper or only finer soon stops helping. So B1 to
B4 scale all three at once, by factors that a small search found.
"""

import math
from functools import partial

from cnnlab.zoo.inverted import Block, body, excitation, repeated, rounded, stem
from cnnlab.zoo.parts import Part, batchnorm, block, conv, head, simple

SILU = "cnnlab.silu"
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


def gate(at: str, channels: int, wide: int) -> Part:
    return excitation(at, channels // 4, wide, SILU, "sigmoid")


def efficientnet(width: float, depth: float, classes: int) -> list[Part]:
    groups = []
    for kernel, expansion, channels, stride, count in B0:
        first = Block(kernel, expansion, rounded(channels * width), stride, SILU, gate)
        groups.append(repeated(first, math.ceil(count * depth)))
    start = rounded(32 * width)
    end = block(5, 1, [conv("conv_head", rounded(1280 * width), 1), batchnorm("bn2"), simple(SILU)])
    layers = [*stem(start, SILU), *body(start, groups), end]
    return [*layers, simple("global_avgpool"), *head("classifier", classes)]


BUILDERS = {f"efficientnet_b{n}": partial(efficientnet, w, d) for n, (w, d, _) in enumerate(SCALES)}
SIDES = {name: side for name, (*_, side) in zip(BUILDERS, SCALES, strict=True)}
