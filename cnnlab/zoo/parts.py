"""What the builders are written in: layers as a config has them, each with its name in timm.

Every family names its blocks alike. `block1_1` to `block4_N` make maps of 1/4, 1/8, 1/16 and 1/32
of the input's side, or larger ones in block1. What comes before them is the stem. Any layers with
weights between them and the `head` are `block5_1`.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from cnnlab.layers import Layer


class Part(NamedTuple):
    kind: str
    options: dict[str, Any]  # those of a container hold lists of further parts
    module: str | None = None  # where timm keeps its tensors


def simple(kind: str, **options: Any) -> Part:
    return Part(kind, options)


def conv(module: str, filters: int, kernel: int, stride: int = 1, **more: Any) -> Part:
    """Padded as in PyTorch: with a stride, `same` would pad less at the top and the left."""
    options = {"filters": filters, "kernel": kernel, "stride": stride, "padding": kernel // 2}
    return Part("conv", options | {"bias": False} | more, module)


def batchnorm(module: str) -> Part:
    return Part("batchnorm", {}, module)


def dense(module: str, units: int) -> Part:
    return Part("dense", {"units": units}, module)


def head(module: str, classes: int) -> list[Part]:
    return [Part("dense", {"units": classes, "name": "head"}, module), simple("softmax")]


def block(stage: int, index: int, layers: list[Part]) -> Part:
    """Layers that run one after another, under one name."""
    return simple("repeat", name=f"block{stage}_{index}", times=1, layers=layers)


def residual(stage: int, index: int, layers: list[Part], **more: Any) -> Part:
    return simple("residual", name=f"block{stage}_{index}", layers=layers, **more)


def as_config(value: Any) -> Any:
    """Parts, or lists of them, as a config's `layers`."""
    if isinstance(value, Part):
        options = {key: as_config(option) for key, option in value.options.items()}
        kind = Layer.built_in_name(value.kind)
        return {kind: options} if options else kind
    return [as_config(item) for item in value] if isinstance(value, list) else value


def with_weights(value: Any) -> Iterator[Part]:
    """Those parts that have tensors, in reading order."""
    if isinstance(value, Part):
        if value.module:
            yield value
        yield from with_weights(list(value.options.values()))
    elif isinstance(value, list):
        for item in value:
            yield from with_weights(item)
