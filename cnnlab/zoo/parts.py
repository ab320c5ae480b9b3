"""What the builders share. In a builder, a layer with weights has the name of its module in timm.

Every family names its blocks alike. `block1_1` to `block4_N` make maps of 1/4, 1/8, 1/16 and 1/32
of the input's side, or larger ones in block1. What comes before them is the stem. Any layers with
weights between them and the `head` are `block5_1`.
"""

from typing import Any

from cnnlab.layers import BatchNorm, Conv, Dense, Layer, Repeat, Residual, Softmax


def conv(
    name: str, filters: int, kernel: int, stride: int = 1, bias: bool = False, **more: Any
) -> Conv:
    """Padded as in PyTorch: with a stride, `same` would pad less at the top and the left."""
    return Conv(filters, kernel, stride, kernel // 2, bias, name=name, **more)


def conv_norm(name: str, norm: str, *sizes: Any, **more: Any) -> list[Layer]:
    return [conv(name, *sizes, **more), BatchNorm(name=norm)]


def head(name: str, classes: int) -> list[Layer]:
    return [Dense(classes, name=name), Softmax()]


def block(stage: int, index: int, layers: list[Layer]) -> Layer:
    """Layers that run one after another, under one name."""
    return Repeat(1, layers, name=f"block{stage}_{index}")


def residual(stage: int, index: int, layers: list[Layer], **more: Any) -> Layer:
    return Residual(layers, name=f"block{stage}_{index}", **more)
