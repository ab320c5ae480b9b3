"""The inverted residual block, of which MobileNets and EfficientNets are made.

A full 3×3 convolution mixes places and channels at once. A depthwise one mixes only places, and a
1×1 only channels, and together they take about a ninth of the work. The block widens its input with
a 1×1, filters that depthwise, and narrows it again. So it is a bottleneck turned inside out. No
activation follows the narrow end, where a ReLU would destroy too much of the little that is there.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from cnnlab.zoo.parts import Part, batchnorm, block, conv, dense, residual, simple

MakeGate = Callable[[str, int, int], Part]
"""(where in timm, the block's input channels, its wide channels) → a gate"""


class Block(NamedTuple):
    kernel: int
    expansion: float  # of the channels. 1 leaves out the widening convolution.
    channels: int  # of its output
    stride: int
    activation: str
    gate: MakeGate | None = None


def rounded(channels: float) -> int:
    """To a multiple of 8, which suits the hardware, but never down by more than a tenth."""
    nearest = max(int(channels + 4) // 8 * 8, 8)
    return nearest + 8 if nearest < 0.9 * channels else nearest


def excitation(at: str, narrow: int, wide: int, activation: str, end: str) -> Part:
    """Squeeze-and-excitation: each channel's mean decides, with all the others, its factor."""
    squeeze = [simple("global_avgpool"), dense(f"{at}.conv_reduce", narrow), simple(activation)]
    return simple("cnnlab.gate", layers=[*squeeze, dense(f"{at}.conv_expand", wide), simple(end)])


def stem(channels: int, activation: str) -> list[Part]:
    return [conv("conv_stem", channels, 3, 2), batchnorm("bn1"), simple(activation)]


def body(channels: int, groups: Sequence[Sequence[Block]]) -> list[Part]:
    """`groups` are the blocks as timm numbers them. A stage here ends before each stride."""
    layers = []
    halvings = 0
    counts = Counter[int]()
    for number, group in enumerate(groups):
        for index, one in enumerate(group):
            halvings += one.stride == 2
            counts[stage := max(halvings, 1)] += 1
            keeps_shape = (one.stride, one.channels) == (1, channels)
            branch = _branch(f"blocks.{number}.{index}", channels, one)
            layers.append((residual if keeps_shape else block)(stage, counts[stage], branch))
            channels = one.channels
    return layers


def _branch(at: str, channels: int, one: Block) -> list[Part]:
    widens = one.expansion != 1
    activation = simple(one.activation)
    wide = rounded(channels * one.expansion) if widens else channels
    norms = (batchnorm(f"{at}.bn{number}") for number in (1, 2, 3))
    layers = [conv(f"{at}.conv_pw", wide, 1), next(norms), activation] if widens else []
    depthwise = conv(f"{at}.conv_dw", wide, one.kernel, one.stride, groups="depthwise")
    layers += [depthwise, next(norms), activation]
    if one.gate:
        layers.append(one.gate(f"{at}.se", channels, wide))
    narrow = conv(f"{at}.conv_pwl" if widens else f"{at}.conv_pw", one.channels, 1)
    return [*layers, narrow, next(norms)]


def repeated(first: Block, count: int) -> list[Block]:
    """Only the first of them has a stride."""
    return [first] + [first._replace(stride=1)] * (count - 1)
